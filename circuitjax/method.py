"""A way to score the parts of a model, with its options. Importing this needs no JAX."""

import dataclasses
import math
from typing import Any

from circuitjax.errors import InputError, one_of, whole

ABLATIONS = ("zero", "mean", "counterfactual")

# The options that each method reads.
OPTIONS = {
    "eap": (),
    "eap_ig": ("ig_steps", "ig_over"),
    "exact": ("top_n", "against", "ablation"),
    "acdc": ("threshold", "ablation"),
    "learned": ("objective", "sparsity", "train_steps", "seed", "ablation"),
    "greedy": ("ablation",),
}
CHOICES = {
    "name": tuple(OPTIONS),
    "ig_over": ("inputs", "activations"),
    "against": ("eap", "eap_ig"),
    "objective": ("match", "maximize"),
    "ablation": ABLATIONS,
}
_LEAST = {"ig_steps": 1, "top_n": 1, "train_steps": 1, "seed": 0}


def is_signed(method: str) -> bool:
    """Whether a method's scores tell help from harm. The others' tell how much parts matter."""
    return method not in ("acdc", "learned", "greedy")


@dataclasses.dataclass(frozen=True)
class Method:
    """How `attribute` scores. An option of another method is refused.

    Attributes:
      name: `eap`, `eap_ig`, `exact`, `acdc`, `learned` or `greedy`.
      ig_steps: `eap_ig`: the points at which the gradient is taken.
      ig_over: `eap_ig`: what moves from corrupted to clean, the `inputs` or, one sublayer at a
        time, the `activations`.
      top_n: `exact`: how many parts to patch. By default all nodes, or 100 edges.
      against: `exact`: the approximation that picks them and is compared with the result.
      threshold: `acdc`: a part goes if that moves the circuit less than this from the model.
      objective: `learned`: `match` the model's metric, or `maximize` the metric.
      sparsity: `learned`: the share of parts to remove. By default one ranking serves all.
      train_steps: `learned`: how many batches to train on.
      seed: `learned`: of the order of batches and sizes.
      ablation: What a removed part carries: its `counterfactual`, `zero` or its `mean`.

    >>> Method("eap_ig", ig_steps=10).settings()
    {'method': 'eap_ig', 'ig_steps': 10, 'ig_over': 'inputs'}
    """

    name: str = "eap"
    _: dataclasses.KW_ONLY
    ig_steps: int = 5
    ig_over: str = "inputs"
    top_n: int | None = None
    against: str = "eap"
    threshold: float = 0.01
    objective: str = "match"
    sparsity: float | None = None
    train_steps: int = 1000
    seed: int = 0
    ablation: str = "counterfactual"

    def __post_init__(self) -> None:
        for name, allowed in CHOICES.items():
            one_of("method" if name == "name" else name, getattr(self, name), allowed)
        for field in dataclasses.fields(self)[1:]:
            if field.name not in OPTIONS[self.name] and getattr(self, field.name) != field.default:
                owners = ", ".join(name for name in OPTIONS if field.name in OPTIONS[name])
                raise InputError(f"{field.name} is an option of {owners}, and not of {self.name}.")
        for name, least in _LEAST.items():
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole(name, getattr(self, name), least))
        if not 0 < self.threshold < math.inf:
            raise InputError(f"threshold is {self.threshold}; it must be above 0.")
        if self.sparsity is not None and not 0 < self.sparsity < 1:
            raise InputError(f"sparsity is {self.sparsity}; it is a share, above 0 and below 1.")

    @property
    def uses_masks(self) -> bool:
        """Whether it runs the model under masks, where the others only take gradients."""
        return "ablation" in OPTIONS[self.name]

    @property
    def is_search(self) -> bool:
        """Whether it tries the parts one by one, on all the examples at once."""
        return self.name in ("acdc", "greedy")

    @property
    def scores_examples(self) -> bool:
        """Whether each example has scores of its own."""
        return self.name in ("eap", "eap_ig", "exact")

    def settings(self) -> dict[str, Any]:
        """Its name and its own options, as JSON values."""
        return {"method": self.name} | {name: getattr(self, name) for name in OPTIONS[self.name]}
