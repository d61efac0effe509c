"""The options of `load_task` and of each command, for Python and the command line alike."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from circuitjax import choices as known
from circuitjax.requests.method import Method
from circuitjax.requests.request import Call


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prompting(Call):
    """How a text becomes a prompt.

    Attributes:
      bos: Whether a prompt starts with a beginning-of-sequence (BOS) token: `always`, `never`, or
        `auto` to follow the tokenizer or the chat template.
      chat: Put each prompt, a user's message or a list of messages, in the chat template.
      prefill: With `chat`, the text that starts the model's answer.
    """

    bos: str = "auto"
    chat: bool | Sequence[Mapping[str, str]] = False
    prefill: str = ""

    @property
    def prompting(self) -> dict[str, Any]:
        """These three options, as keyword arguments and as a run's settings."""
        chat = self.chat if isinstance(self.chat, Sequence | Mapping) else bool(self.chat)
        return {"bos": self.bos, "chat": chat, "prefill": self.prefill}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Steered(Call):
    """A model with edits built in.

    Attributes:
      edit: As in `forward`, with functions that do the same to each token. Every run is made with
        these edits.
    """

    edit: Mapping[str, Any] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Running(Call):
    """Where and how long work runs.

    Attributes:
      batch_size: The most examples in a batch. By default it is chosen to fit in memory.
      out: The folder for the run's files. The same call carries on from it, or returns its result.
      progress: Whether long work shows a bar.
    """

    batch_size: int | None = None
    out: str | os.PathLike[str] | None = None
    progress: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskRequest(Prompting):
    """The options of `load_task`.

    Attributes:
      num_examples: How many pairs to use. By default 256, or all the rows of a file.
      num_eval: How many pairs to set aside for evaluation, and never score.
      seed: The seed of generated pairs and of every other random choice. With `num_eval`, any seed
        but 0 also shuffles a file's rows, and so gives another split.
      counterfactual: Which of the task's counterfactuals to use, such as `abc` for IOI.
      digits: How many digits each number of the addition task has.
      align: For prompts of unequal length: `refuse` them, match their tokens from the `end`, or
        match their `spans` by name.
      skip_invalid: Leave out, and record, the rows that cannot be used.
      columns: The roles of a table's columns, as in `clean:sentence,correct:answer`.
      encoding: The file's encoding, such as `cp1250`, if it is not Unicode.
      preset: `mib` follows the Mechanistic Interpretability Benchmark: a BOS token, the symbol
        counterfactual, and labels with no leading space.
      split: With `held_out`, the task's examples are the `num_eval` pairs that are set aside.
    """

    num_examples: int | None = None
    num_eval: int = 0
    seed: int = 0
    counterfactual: str | None = None
    digits: int = 2
    align: str = "refuse"
    skip_invalid: bool = False
    columns: str | Mapping[str, str] | None = None
    encoding: str | None = None
    preset: str | None = None
    split: str = "examples"

    choices: ClassVar = {
        "bos": known.BOS_MODES,
        "align": known.ALIGNMENTS,
        "preset": known.TASK_PRESETS,
        "split": ("examples", "held_out"),
    }
    least: ClassVar = {"num_examples": 1, "num_eval": 0, "digits": 1, "seed": None}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measuring(Running, Steered):
    """What is measured on pairs.

    Attributes:
      metric: `logit_diff`, `logprob`, `logprob_diff`, `prob_diff`, `kl`, a `Readout`, or a JAX
        function of `(logits [V], correct_id, incorrect_id)`. By default that of any scores, or the
        task's.
      dictionary: The folder of transcoders or of each autoencoder, here or on the hub. A local one
        may hold several. Options follow the path, as in `PATH,site=m3,centre=true`.
    """

    metric: str | Callable[..., Any] | None = None
    dictionary: Any = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttributeRequest(Measuring):
    """The options of `attribute`.

    Attributes:
      level: The kind of part to score: `node` (heads and MLPs), `edge`, `neuron`, `expert`, or each
        `feature` of a `dictionary`.
      method: A name from the table of methods in docs/circuits.md, or a `Method` with its options.
      by: Also score each part at each `position`, or in each named `span`.
      spot_check: Patch this many top parts exactly, and as many random ones, to test the scores.
      per_example: Keep each example's scores. By default only runs of nodes and features do.
      shared_kv: Score one key and one value edge for each key-value head, not each query head.
    """

    level: str = "node"
    method: str | Method = "secant"
    by: str | None = None
    spot_check: int | None = None
    per_example: bool | None = None
    shared_kv: bool = False

    choices: ClassVar = {"level": known.LEVELS, "by": known.BY}
    least: ClassVar = {"batch_size": 1, "spot_check": 0}


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateRequest(Measuring):
    """The options of `evaluate`.

    Attributes:
      scores: From `attribute`, by any method; or a `Circuit`. An unknown sign is tried both ways.
        Scores by position or span select circuits by place.
      top_n: Select the circuit of this many parts. By default it is the given circuit, or else the
        smallest that reaches a faithfulness of 0.9 on the scored pairs.
      threshold: Select the parts whose absolute score is at least this.
      greedy: With `top_n`, grow the circuit backward from the logits.
      ranking: `absolute` selects the largest scores first, and `helpful` the most negative.
      ablation: What replaces a removed part's output. It is `counterfactual`, `zero`, `mean`,
        `span_mean`, `corrupted_span_mean`, or a survey or its folder. By default as in the scoring.
      sizes: More circuit sizes for the curve, in parts. They do not enter CPR or CMD.
      num_random: How many random rankings to average for the baseline curve.
      checks: More tests of the circuit: `minimality` removes each part in turn, `completeness`
        removes sets of its parts from it and from the model, and `stability` selects it again from
        resamples of the scored pairs.
      seed: The seed of the random rankings, and of the bootstrap.
    """

    scores: Any = dataclasses.field(kw_only=False)
    top_n: int | None = None
    threshold: float | None = None
    greedy: bool = False
    ranking: str = "absolute"
    ablation: str | Any = None
    sizes: Sequence[int] = ()
    num_random: int = 3
    checks: Sequence[str] = ()
    seed: int = 0

    choices: ClassVar = {"ranking": known.CIRCUIT_RANKINGS}
    least: ClassVar = {"batch_size": 1, "top_n": 0, "num_random": 0, "seed": 0}

    @property
    def check_names(self) -> list[str]:
        return sorted({self.checks} if isinstance(self.checks, str) else {*self.checks})


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExplainRequest(Running, Steered, Prompting):
    """The options of `explain`.

    Attributes:
      target: The one token to explain, with any space before it. By default the predicted one, or
        with a `dictionary` the likeliest ones.
      dictionary: A set of transcoders, here or on the hub. Its features take the neurons' place.
      top_n: How many neurons (by default 300) or features (7,500) a graph holds: those of largest
        absolute attribution.
      num_ablated: How many of the most helpful neurons are zeroed in the real model, as a test.
      node_threshold: The share of all influence that the drawn nodes must reach.
      edge_threshold: The share that the drawn edges must reach.
      seed: The seed of the random neurons that are zeroed for comparison.
    """

    target: str | int | Iterable[str | int | None] | None = None
    dictionary: Any = None
    top_n: int | None = None
    num_ablated: int = 20
    node_threshold: float = 0.8
    edge_threshold: float = 0.98
    seed: int = 0

    choices: ClassVar = {"bos": known.BOS_MODES}
    least: ClassVar = {"batch_size": 1, "top_n": 1, "num_ablated": 1, "seed": 0}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SurveyRequest(Running, Steered, Prompting):
    """The options of `survey`.

    Attributes:
      sites: The sites to report, such as `m3.neurons`, `a5.z`, `resid.*` or `m3.f*`.
      top_n: How many texts to keep for each neuron and feature of those sites.
      circuit: Keep only this circuit's parts. On the command line, it is the circuit's JSON file.
      ablation: What replaces the other parts: `zero` by default, or another survey or its folder.
      dictionary: As in `attribute`, for sites, edits and means of features.
      max_tokens: A text is cut into pieces of this many tokens, or of the model's context if that
        is less. Each piece runs alone.
      batch_size: The most rows of packed texts in a batch. By default as many as fit in memory.
    """

    sites: Sequence[str] = ()
    top_n: int = 20
    circuit: str | Any = None
    ablation: str | Any = None
    dictionary: Any = None
    max_tokens: int = 2048

    choices: ClassVar = {"bos": known.BOS_MODES}
    least: ClassVar = {"batch_size": 1, "top_n": 1, "max_tokens": 2}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PruneRequest(Running, Prompting):
    """The options of `prune`.

    Attributes:
      preset: Follow the text of Chen et al.'s `paper`, or its `authors`' code. It sets `senders`
        and `mlp_norms`.
      senders: What a deleted edge subtracts: its sender (`live`), or that circuit of layer 0
        (`layer0`).
      mlp_norms: How often the MLP circuit's input is normalized: 1 or 2.
      order: The order in which edges are tried. `breadth1` goes up through the receivers,
        `breadth2` reverses them within each layer, `breadth3` goes down, `breadth4` is random, and
        `depth` goes by sender. The first two are fastest.
      criterion: What a graph keeps: the `top` tokens, or a loss whose `loss_increase` or
        `loss_ratio` is within `loss_bound`.
      top_n: How many top tokens must keep their order.
      loss_bound: The bound of `loss_increase` (by default 5 nats) or of `loss_ratio` (1).
      repeat: Try the kept edges again until no more can be deleted.
      seed: The seed of the random order, `breadth4`.
    """

    preset: str = "paper"
    senders: str | None = None
    mlp_norms: int | None = None
    order: str = "breadth1"
    criterion: str = "top"
    top_n: int = 1
    loss_bound: float | None = None
    repeat: bool = False
    seed: int = 0

    choices: ClassVar = {
        "bos": known.BOS_MODES,
        "preset": known.PRESETS,
        "senders": known.SENDERS,
        "order": known.ORDERS,
        "criterion": known.CRITERIA,
    }
    least: ClassVar = {"batch_size": 1, "mlp_norms": 1, "top_n": 1, "seed": 0}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PatchRequest(Steered):
    """The options of `patch`.

    Attributes:
      keep: A `Circuit` or a list of them. Or masks, with 1 for kept: [..., parts] in the order of
        the scores' `names`, or for edges [..., source, reader].
      ablation: The replacement: `counterfactual`, the source on the corrupted prompt; `zero`;
        `mean`, over the clean prompts, with the first position apart; `span_mean`, over each
        span's tokens in the clean prompts; `corrupted_span_mean`, in the corrupted prompts; or a
        `Survey` or its folder, for the means of a corpus.
      metric: As in `attribute`.
      level: What a mask's entries are. By default the level that has as many parts, and if two
        have, the first of `node`, `edge` and `neuron`.
      by: With `position` or `span`, masks are [..., places, parts], as `Scores.by_span` is. A
        `Circuit` knows its own places.
      shared_kv: As in `attribute`.
      dictionary: As in `attribute`, for a mask over features. A `Circuit` knows where its own are.
      batch_size: The most examples in a batch. By default it is chosen to fit in memory.
    """

    keep: Any = dataclasses.field(kw_only=False)
    ablation: str | Any = "counterfactual"
    metric: str | Callable[..., Any] | None = None
    level: str | None = None
    by: str | None = None
    shared_kv: bool = False
    dictionary: Any = None
    batch_size: int | None = None

    choices: ClassVar = {"level": known.LEVELS, "by": known.BY}
    least: ClassVar = {"batch_size": 1}
    guessed_levels: ClassVar = "node", "edge", "neuron"


@dataclasses.dataclass(frozen=True, kw_only=True)
class AblateRequest(PatchRequest):
    """The options of `ablate`.

    Attributes:
      ablation: As in `patch`, but `zero` by default.
      level: As in `patch`, but neurons come before edges.
      progress: Whether long work shows a bar.
    """

    ablation: str | Any = "zero"
    progress: bool = True

    guessed_levels: ClassVar = "node", "neuron", "edge"
