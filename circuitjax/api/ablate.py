"""The metric and the accuracy of a model with some of its parts ablated."""

import dataclasses

import numpy as np

from circuitjax.api.masks import Masks
from circuitjax.errors import InputError
from circuitjax.figures import display
from circuitjax.models.model import ModelSource, as_model
from circuitjax.passes import verdicts
from circuitjax.requests.calls import AblateRequest
from circuitjax.requests.request import takes
from circuitjax.runs.workspace import Workspace
from circuitjax.tasks.task import Task


@dataclasses.dataclass(frozen=True, eq=False)
class Outcomes:
    """How each example fares under each mask. Every array is [masks, examples].

    Attributes:
      metric: The metric on the clean prompt.
      top_token: Whether every token of the answer is the top one of the vocabulary.
      best_label: Whether the answer is likelier than every other label (or than the wrong answer,
        where a task has no labels). Under either accuracy, a tie is not right. Under a `Readout`,
        both are NaN.
    """

    metric: np.ndarray
    top_token: np.ndarray
    best_label: np.ndarray

    def _repr_html_(self) -> str:
        import pandas as pd

        means = pd.DataFrame({name: values.mean(1) for name, values in vars(self).items()})
        title = f"Means over {self.metric.shape[1]:,} examples"
        return display.table(title, means.rename_axis("mask").reset_index())


@takes(AblateRequest)
def ablate(model: ModelSource, task: Task, request: AblateRequest) -> Outcomes:
    """Evaluates a stack of masks on the clean prompts, compiling once for each length bucket.

    A component with `keep` false is replaced: a head at its
    attention-weighted values, an MLP at what it adds to the stream, a neuron at its activation.
    A removed feature or error is replaced in the sum that makes up its dictionary's site.

    Args:
      model: From `load_model`, or what it takes.
      task: From `load_task`. Its `examples` are evaluated.

    >>> import circuitjax
    >>> model = circuitjax.load_model("openai-community/gpt2")
    >>> task = circuitjax.load_task(model, "ioi", num_examples=8)
    >>> keep = np.ones((2, 156), bool)
    >>> keep[1, 12] = False  # m0
    >>> intact, ablated = ablate(model, task, keep).metric.mean(axis=1)
    >>> bool(ablated < intact / 2)
    True
    """
    masks = Masks(as_model(model), task, request, request.progress)
    if len(masks.leading) > 1 or 0 in masks.leading:
        raise InputError(
            "keep must be [masks, parts], with one mask or more. Only with `by` has it an axis "
            "of places."
        )
    if any(x.keep.dtype != bool and not np.isin(x.keep, (0, 1)).all() for x in masks.stacks):
        raise InputError("Masks must hold only True (kept) and False (ablated), or 1 and 0.")
    driver = Workspace(progress=request.progress)
    found = [verdicts.outcomes(patcher, keep > 0, driver) for patcher, keep in masks.patchers()]
    return Outcomes(**{n: np.concatenate([x[n] for x in found])[masks.order] for n in found[0]})
