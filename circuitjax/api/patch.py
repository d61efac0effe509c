"""The metric of circuits, as a function that can be differentiated in their masks."""

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.api.masks import Masks
from circuitjax.hardware import tuning
from circuitjax.models.model import ModelSource, as_model
from circuitjax.passes.masked import BatchMetric, Masked
from circuitjax.requests.calls import PatchRequest
from circuitjax.requests.request import takes
from circuitjax.tasks.task import Task


@takes(PatchRequest)
def patch(model: ModelSource, task: Task, request: PatchRequest) -> jax.Array:
    """The metric on each clean prompt when only some parts are kept. Differentiable in `keep`.

    Reader r sees sum_s keep[s, r] output_s + (1 - keep[s, r]) replacement_s, where the outputs are
    those of this same run. At the full circuit, the gradient in `keep` is minus the EAP score.
    Only reverse mode is defined. Unlike `ablate`, it replaces with the counterfactual by default.
    With bfloat16 weights on an accelerator, 1 - keep of an edge is rounded to bfloat16.

    Args:
      model: From `load_model`, or what it takes.
      task: From `load_task`. Its `examples` are evaluated.

    Returns:
      [..., examples].

    >>> import circuitjax
    >>> model = circuitjax.load_model("openai-community/gpt2")
    >>> task = circuitjax.load_task(model, "ioi", num_examples=2)
    >>> empty, full = patch(model, task, np.arange(2)[:, None, None] * np.ones((157, 445)))
    >>> bool(empty.mean() < 0 < full.mean())
    True
    """
    model = as_model(model)
    with jax.ensure_compile_time_eval():  # `patch` may be called inside a user's jit.
        _ = model.transformer
    masks, found = Masks(model, task, request), []
    for patcher, keep_ME in masks.patchers(gradient=True):
        values, order = [], []
        for indices, batch in patcher.batches():
            values.append(_map_masks(*patcher.prepare(batch), keep_ME[:, None])[:, : len(indices)])
            order += indices
        found.append(jnp.concatenate(values, 1)[:, np.argsort(order)])
    return jnp.concatenate(found)[masks.order].reshape(*masks.leading, len(task.examples))


@tuning.jit
def _map_masks(masked: Masked, metric: BatchMetric, keep_M1E: jax.Array) -> jax.Array:
    return jax.lax.map(lambda keep_1E: metric.values(masked(keep_1E)), keep_M1E)
