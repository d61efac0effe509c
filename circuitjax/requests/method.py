"""The table of methods, and a user's choice of one.

A method's flags, help, checks and the meaning of its scores all come from its row.
"""

import dataclasses
import math
from typing import Any, ClassVar

from circuitjax.errors import InputError, check_number, one_of
from circuitjax.requests.request import Request, ablation_name


@dataclasses.dataclass(frozen=True)
class MethodRow:
    """All that the rest of circuitjax knows of a method.

    Attributes:
      scorer: Its subclass of `Scorer`, as "module:Class" in this package.
      summary: What it is, for `--help`.
      meaning: What a part's score is, for reports and `run.json`.
      options: The fields of `Method` that it reads.
      is_local: Whether it takes the metric's gradient on the clean run alone, where kl is flat.
      is_share: Whether a score is a share of the whole change, and no estimate of the effect of
        corrupting one part.
      against_masks: The gradient method that it starts from where there is no corrupted run.
      uses_masks: Whether it runs the model under masks. The others only take gradients.
      is_search: Whether it tries the parts one by one, on all the examples at once.
      is_signed: Whether its scores tell help from harm, and not only how much a part matters.
      scores_examples: Whether each example has scores of its own.
      scores_places: Whether it can score by position and by span.
      scores_features: Whether it can score the features of dictionaries.
      metric: Its default metric, where that is not the task's.
      takes_metric: Whether a user may choose another one.
    """

    scorer: str
    summary: str
    meaning: str
    options: tuple[str, ...] = ()
    is_local: bool = False
    is_share: bool = False
    against_masks: str = "eap"
    uses_masks: bool = False
    is_search: bool = False
    is_signed: bool = True
    scores_examples: bool = True
    scores_places: bool = True
    scores_features: bool = True
    metric: str | None = None
    takes_metric: bool = True


METHODS = {
    "secant": MethodRow(
        "secant:Secant",
        "secants between the two runs",
        "the part's share of the whole change in the metric, from the clean to the corrupted "
        "prompt. The method exact gives the effect of corrupting the part alone",
        is_share=True,
    ),
    "eap": MethodRow(
        "eap:Eap",
        "attribution patching",
        "a first-order estimate of the change in the metric when the part alone is corrupted",
        is_local=True,
    ),
    "eap_ig": MethodRow(
        "eap_ig:EapIg",
        "integrated gradients",
        "about the part's share of the whole change in the metric, from the mean gradient on runs "
        "between the clean and the corrupted one. The method exact gives the effect of corrupting "
        "the part alone",
        is_share=True,
        options=("ig_steps", "ig_over"),
    ),
    "relp": MethodRow(
        "relp:Relp",
        "relevance patching",
        "an estimate of the change in the metric when the part alone is corrupted, from a gradient "
        "that follows the rules of layer-wise relevance propagation",
        is_local=True,
    ),
    "attnlrp": MethodRow(
        "attnlrp:AttnLrp",
        "attention-aware relevance",
        "the part's relevance to the change in the metric, from a gradient that follows the rules "
        "of attention-aware layer-wise relevance propagation",
        is_local=True,
    ),
    "gim": MethodRow(
        "gim:Gim",
        "gradient interaction modifications",
        "the part's relevance to the change in the metric, from a gradient with constant norms, a "
        "softened softmax, and products that share their gradient between their factors",
        is_local=True,
    ),
    "exact": MethodRow(
        "exact:Exact",
        "activation patching of one part at a time",
        "the change in the metric when the part alone is replaced",
        options=("top_n", "against", "ablation"),
        uses_masks=True,
    ),
    "path": MethodRow(
        "path:Path",
        "path patching",
        "the change in the metric when only the chosen receivers see the part replaced",
        options=("senders", "receivers", "ablation"),
        uses_masks=True,
        scores_places=False,
        scores_features=False,
    ),
    "acdc": MethodRow(
        "acdc:Acdc",
        "automatic circuit discovery",
        "how much further the circuit moved from the model when the part was removed, negated",
        options=("threshold", "ablation"),
        uses_masks=True,
        is_search=True,
        is_signed=False,
        scores_examples=False,
        scores_places=False,
        scores_features=False,
        metric="kl",
    ),
    "learned": MethodRow(
        "learned:Learned",
        "a mask learned by gradient descent",
        "-1 / rank, where rank is the part's place in the learned ranking",
        options=("objective", "sparsity", "train_steps", "seed", "against", "ablation"),
        against_masks="eap_ig",
        uses_masks=True,
        is_signed=False,
        scores_examples=False,
        scores_places=False,
        scores_features=False,
    ),
    "greedy": MethodRow(
        "greedy:Greedy",
        "pruning that keeps the top token",
        "how much the top token's logit margin falls when a kept part is removed, negated",
        options=("ablation",),
        uses_masks=True,
        is_search=True,
        is_signed=False,
        scores_examples=False,
        scores_places=False,
        scores_features=False,
        metric="logit_diff",
        takes_metric=False,
    ),
}

GRADIENT_METHODS = tuple(name for name, row in METHODS.items() if not row.uses_masks)


def row_of(name: str) -> MethodRow:
    """A method's row. An unknown name is refused."""
    one_of("method", name, METHODS)
    return METHODS[name]


def is_signed(name: str) -> bool:
    """Whether scores tell help from harm. Those that a user made and named are taken to."""
    return name not in METHODS or METHODS[name].is_signed


def is_share(name: str | None) -> bool:
    """Whether scores are shares of the whole change, to compare with exact ones only by rank."""
    return name in METHODS and METHODS[name].is_share


@dataclasses.dataclass(frozen=True)
class Method(Request):
    """How `attribute` scores. An option of another method is refused.

    Attributes:
      name: A name from the table of methods in docs/circuits.md, such as `secant` or `exact`.
      ig_steps: For `eap_ig`, the number of points at which the gradient is taken.
      ig_over: For `eap_ig`, what moves from corrupted to clean: the `inputs`, or the `activations`
        of one sublayer at a time, which costs far more.
      top_n: For `exact`, how many parts to patch. By default all nodes, or 100 finer parts.
      against: The gradient method that picks those parts for `exact`, and that `learned` starts
        from. By default `secant`. With another `ablation` there is no corrupted run, and the
        default is `eap` for `exact` and `eap_ig` for `learned`.
      threshold: For `acdc`, a part is removed if that adds less than this to the circuit's distance
        from the model.
      objective: For `learned`, whether to `match` the model's metric or to `maximize` the metric.
      sparsity: For `learned`, the share of parts to remove. By default it ranks for all sizes.
      train_steps: For `learned`, how many batches to train on.
      seed: For `learned`, the seed of the order of batches and of circuit sizes.
      senders: For `path`, the heads and MLPs to patch one at a time, with commas. `*` is any text.
      receivers: For `path`, the readers that see them patched, such as `a9.h9<q>@END,m10`.
      ablation: For methods that remove parts, what replaces one: `counterfactual`, `zero`,
        `mean`, `span_mean`, `corrupted_span_mean`, or a survey or its folder.

    >>> Method("eap_ig", ig_steps=10).settings()
    {'method': 'eap_ig', 'ig_steps': 10, 'ig_over': 'inputs'}
    """

    name: str = "secant"
    _: dataclasses.KW_ONLY
    ig_steps: int = 5
    ig_over: str = "inputs"
    top_n: int | None = None
    against: str | None = None
    threshold: float = 0.01
    objective: str = "match"
    sparsity: float | None = None
    train_steps: int = 1000
    seed: int = 0
    ablation: str | Any = "counterfactual"
    senders: str = "*"
    receivers: str = "logits"

    choices: ClassVar = {
        "ig_over": ("inputs", "activations"),
        "against": GRADIENT_METHODS,
        "objective": ("match", "maximize"),
    }
    least: ClassVar = {"ig_steps": 1, "top_n": 1, "train_steps": 1, "seed": 0}

    def __post_init__(self) -> None:
        options = row_of(self.name).options
        super().__post_init__()
        if self.against == "secant" and self.ablation != "counterfactual":
            raise InputError(
                f"secant needs a corrupted run, and the ablation {ablation_name(self.ablation)} "
                "has none. Leave out against."
            )
        for name in "senders", "receivers":
            if not isinstance(getattr(self, name), str):
                raise InputError(f"Give {name} as one text, with commas between the names.")
        for field in dataclasses.fields(self)[1:]:
            if field.name not in options and getattr(self, field.name) != field.default:
                owners = ", ".join(n for n, row in METHODS.items() if field.name in row.options)
                raise InputError(f"{field.name} is an option of {owners}, and not of {self.name}.")
        if not 0 < check_number("threshold", self.threshold) < math.inf:
            raise InputError(f"threshold is {self.threshold}; it must be above 0.")
        if self.sparsity is not None and not 0 < check_number("sparsity", self.sparsity) < 1:
            raise InputError(f"sparsity is {self.sparsity}; it is a share, above 0 and below 1.")

    @property
    def uses_masks(self) -> bool:
        """Whether it runs the model under masks, where the others only take gradients."""
        return METHODS[self.name].uses_masks

    @property
    def is_search(self) -> bool:
        """Whether it tries the parts one by one, on all the examples at once."""
        return METHODS[self.name].is_search

    @property
    def estimated_by(self) -> str:
        """`against`, or its default."""
        has_corrupted_run = self.ablation == "counterfactual"
        return self.against or ("secant" if has_corrupted_run else METHODS[self.name].against_masks)

    def settings(self) -> dict[str, Any]:
        """Its name and its own options, as JSON values."""
        values = vars(self) | {
            "against": self.estimated_by,
            "ablation": ablation_name(self.ablation),
        }
        return {"method": self.name} | {name: values[name] for name in METHODS[self.name].options}
