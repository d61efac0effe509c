"""The settings of the reuse study, and its two presets."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from circuitjax.choices import ALIGNMENTS, BOS_MODES, METRICS
from circuitjax.errors import InputError, one_of
from circuitjax.requests.method import METHODS, Method
from circuitjax.requests.request import Request

HELD_OUT_PARTS = ("accuracy", "necessity", "sufficiency", "cross_task", "selective")
PARTS = ("reuse", "overlap", "composition", *HELD_OUT_PARTS)

PRESETS: dict[str, dict[str, Any]] = {
    "paper": {
        "method": "eap",
        "score": "node",
        "metric": None,  # Each task's own, which for the paper's six is the logit difference.
        "reuse_formula": "overlap",
        "accuracy": "top_token",
        "split": "extra",
        "digits": 2,
        "bos": "auto",
    },
    "authors": {
        "method": "eap",
        "score": "outgoing",
        "metric": "logprob",
        "reuse_formula": "size_ratio",
        "accuracy": "by_task",
        "split": "within",
        "digits": 3,
        "bos": "always",
    },
}
_NO_PRESET = PRESETS["paper"] | {"method": Method.name}

CHOICES: dict[str, tuple[str, ...]] = {
    "preset": tuple(PRESETS),
    "score": ("node", "outgoing"),
    "metric": tuple(name for name in METRICS if name not in ("kl", "logprob_diff")),
    "method": tuple(name for name, row in METHODS.items() if row.scores_examples),
    "reuse_formula": ("overlap", "size_ratio"),
    "accuracy": ("top_token", "best_label", "by_task"),
    "split": ("extra", "within"),
    "bos": BOS_MODES,
    "level": ("node", "neuron", "expert", "feature"),
    "by": ("span",),
    "align": ALIGNMENTS,
}

# The settings that are handed to `load_task` as they are, and that no preset sets.
TASK_OPTIONS = "counterfactual", "align", "chat", "prefill", "skip_invalid", "columns", "encoding"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReuseSettings(Request):
    """How `study_reuse` works. From `score` to `method`, None takes the preset's value.

    Attributes:
      preset: Follow the text of Li and Subramani's `paper`, or the code of its `authors`. With no
        preset, the settings are the paper's, except that the method is `secant`.
      score: A component's score is the absolute score of its `node`, or the sum of the absolute
        scores of its `outgoing` edges.
      metric: The metric to attribute. By default the preset's.
      reuse_formula: How reuse is measured: `overlap` is the paper's Equation 2, and `size_ratio` is
        min(size of the shared set, size of a circuit) / size of a circuit.
      accuracy: An answer is right if it is the model's `top_token`, or its `best_label` among the
        task's labels. `by_task` uses the first for addition, and the second for other tasks.
      split: The held-out pairs are `extra` to `num_examples`, or a fifth of them (`within`).
      digits: How many digits each number of the addition task has.
      bos: Whether prompts start with a BOS token: `always`, `never` or `auto` (as tokenized).
      method: The name of a `Method` that scores each example, such as `secant` or `exact`.
        Both presets use `eap`.
      ig_steps: As in `Method`.
      ig_over: As in `Method`.
      num_examples: How many pairs of each task to score. By default 1,000, or all of a file.
      num_eval: How many pairs of each task to hold out for measuring accuracy. By default as many
        as are scored, up to 200, or a fifth of a file.
      counterfactual: Which of the tasks' counterfactuals to use, such as `abc` for IOI.
      align: For prompts of unequal length: `refuse`, match from the `end`, or match by `spans`.
      chat: Whether to put each prompt in the model's chat template, as a user's message.
      prefill: With `chat`, the text that starts the model's answer.
      skip_invalid: Whether to leave out the rows that cannot be used, instead of refusing them.
      columns: The roles of the files' columns, as in `clean:sentence,correct:answer`.
      encoding: The files' encoding, such as `cp1250`, if it is not Unicode.
      top_k: The circuit sizes K, in percent of the components.
      thresholds: The percentages P. A component is shared if at least P% of the circuits have it.
      level: `node` studies heads and MLPs. `neuron` or `expert` adds circuits of heads and those,
        and `feature` circuits of the features of `dictionary`.
      contrastive: Whether to also study circuits that are ranked against the other tasks.
      parts: The analyses to do. Reuse is always measured.
      ablation_top_k: The sizes K at which to ablate. By default all of `top_k`.
      ablation_thresholds: The percentages P at which to ablate. By default all of `thresholds`.
      ablation: What replaces a part: `zero`, `mean`, `counterfactual` or a survey's folder.
      num_controls: How many random sets are drawn as controls for each ablated set.
      only_capable: Whether to ablate only on the tasks that the model can do.
      seed: The seed of generated pairs, random controls and the bootstrap.
      batch_size: How many pairs a batch has. By default it is set by the device's memory.
      dictionary: As in `attribute`. It adds circuits of features, at any `level`.
      by: `span` adds circuits of heads and MLPs at each of a task's named spans.
      unrelated_control: Whether to also score the prompts corrupted at an unrelated word. Reuse
        and overlap that appear there too belong to the model, and not to a task.

    >>> ReuseSettings(preset="authors", digits=2).resolved().metric
    'logprob'
    """

    preset: str | None = None
    score: str | None = None
    metric: str | None = None
    reuse_formula: str | None = None
    accuracy: str | None = None
    split: str | None = None
    digits: int | None = None
    bos: str | None = None
    method: str | None = None
    ig_steps: int = Method.ig_steps
    ig_over: str = Method.ig_over
    num_examples: int | None = None
    num_eval: int | None = None
    counterfactual: str | None = None
    align: str = "refuse"
    chat: bool | Sequence[Mapping[str, str]] = False
    prefill: str = ""
    skip_invalid: bool = False
    columns: str | None = None
    encoding: str | None = None
    top_k: Sequence[float] = (1, 5, 10, 20, 30)
    thresholds: Sequence[float] = (95, 96, 97, 98, 99, 100)
    level: str = "node"
    contrastive: bool = False
    parts: Sequence[str] = PARTS
    ablation_top_k: Sequence[float] = ()
    ablation_thresholds: Sequence[float] = ()
    ablation: str = "zero"
    num_controls: int = 5
    only_capable: bool = False
    seed: int = 0
    batch_size: int | None = None
    dictionary: Any = None
    by: str | None = None
    unrelated_control: bool = True

    choices: ClassVar = CHOICES
    least: ClassVar = {
        **dict.fromkeys(("num_examples", "digits", "ig_steps", "num_controls", "batch_size"), 1),
        **dict.fromkeys(("num_eval", "seed"), 0),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.level == "feature" and self.dictionary is None:
            raise InputError("Circuits of features need --dictionary (in Python, dictionary=).")
        if self.scoring.uses_masks:
            self._check_patching()
        for part in self.parts:
            one_of("parts", part, PARTS)
        for name in ("top_k", "thresholds"):
            given = _percentages(name, getattr(self, name))
            ablated = _percentages(f"ablation_{name}", getattr(self, f"ablation_{name}"))
            if not given:
                raise InputError(f"{name} is empty. Give at least one percentage.")
            if missing := [value for value in ablated if value not in given]:
                raise InputError(f"ablation_{name} has {missing[0]}, which {name} lacks. Add it.")
            object.__setattr__(self, name, given)
            object.__setattr__(self, f"ablation_{name}", ablated)
        object.__setattr__(self, "parts", tuple(part for part in PARTS if part in self.parts))

    def _check_patching(self) -> None:
        """Patching each edge, neuron or feature in turn would take minutes for each example."""
        if (self.score or self._preset["score"]) == "outgoing":
            raise InputError(
                f"The method {self.method} patches nodes, and the score outgoing sums edges. Add "
                "--score=node, or use the method secant."
            )
        if self.level != "node" or self.dictionary is not None:
            raise InputError(
                f"The method {self.method} patches heads and MLPs. For neurons, experts or "
                "features, use a gradient method, such as secant."
            )

    @property
    def scoring(self) -> Method:
        """The method with its options."""
        return Method(
            self.method or self._preset["method"], ig_steps=self.ig_steps, ig_over=self.ig_over
        )

    @property
    def _preset(self) -> dict[str, Any]:
        return PRESETS[self.preset] if self.preset else _NO_PRESET

    def resolved(self) -> "ReuseSettings":
        """The same settings, with the preset's values and the ablations' K and P written out."""
        preset = {
            name: value for name, value in self._preset.items() if getattr(self, name) is None
        }
        return dataclasses.replace(
            self,
            **preset,
            ablation_top_k=self.ablation_top_k or self.top_k,
            ablation_thresholds=self.ablation_thresholds or self.thresholds,
        )


def _percentages(name: str, values: Sequence[float]) -> tuple[float, ...]:
    """Sorted and distinct. Whole numbers are ints, so that tables show 10 and not 10.0."""
    try:
        numbers = sorted({float(value) for value in values})
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a list of numbers such as 5,10: {error}") from error
    for number in numbers:
        if not 0 < number <= 100:
            raise InputError(f"{name} has {number:g}; a percentage above 0 is at most 100.")
    return tuple(int(number) if number.is_integer() else number for number in numbers)
