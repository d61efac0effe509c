"""The metric of circuits, as a function that can be differentiated in their masks."""

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.api.masks import circuit_parts_on, dictionaries_of, parts_of_masks, warn_of_gaps
from circuitjax.doubts import Accept, accepts
from circuitjax.errors import check_batch_size, read_array
from circuitjax.hardware import tuning
from circuitjax.models.dictionaries.load import Sources
from circuitjax.models.model import Model, as_model
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import KINDS, Edges
from circuitjax.passes.masked import BatchMetric, Masked
from circuitjax.passes.pairs import Pairs
from circuitjax.passes.patcher import Patcher
from circuitjax.results.circuit import Circuit
from circuitjax.tasks.metrics import MetricFunction
from circuitjax.tasks.task import Task


@accepts
def patch(
    model: Model | str | os.PathLike[str],
    task: Task,
    keep: Any,
    *,
    ablation: str = "counterfactual",
    metric: str | MetricFunction | None = None,
    shared_kv: bool = False,
    batch_size: int | None = None,
    level: str | None = None,
    by: str | None = None,
    dictionary: Sources | None = None,
    accept: Accept = (),
) -> jax.Array:
    """The metric on each clean prompt when only some parts are kept. Differentiable in `keep`.

    Reader r sees sum_s keep[s, r] output_s + (1 - keep[s, r]) replacement_s, where the outputs are
    those of this same run. At the full circuit, the gradient in `keep` is minus the EAP score.
    Only reverse mode is defined. Unlike `ablate`, it replaces with the counterfactual by default.
    With bfloat16 weights on an accelerator, 1 - keep of an edge is rounded to bfloat16.

    Args:
      model: From `load_model`, or what it takes.
      task: From `load_task`. Its `examples` are evaluated.
      keep: A `Circuit` or a list of them; or one mask or a stack, with 1 for kept: [..., source,
        reader], or [..., parts] for any kind of part, in the order of the scores' `names`.
      ablation: The replacement: `"counterfactual"`, the source on the corrupted prompt; `"zero"`;
        `"mean"`, over the clean prompts, with the first position apart; `"span_mean"`, over each
        span's tokens in the clean prompts; or `"corrupted_span_mean"`, in the corrupted prompts.
      metric: As in `attribute`, or `"kl"`.
      shared_kv: As in `attribute`.
      batch_size: The most examples in a batch. By default chosen from the device's memory.
      level: What the mask's entries are. By default the level that has as many parts, and if two
        have, the first of `"node"`, `"edge"` and `"neuron"`.
      by: With `"position"` or `"span"`, masks are [..., places, parts], as `Scores.by_span` is. A
        `Circuit` knows its own places.
      dictionary: As in `attribute`, for a mask over features. A `Circuit` knows where its own are.
      accept: The kinds of doubtful input that are meant, by the names that their errors give.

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
    check_batch_size(batch_size)
    with jax.ensure_compile_time_eval():  # `patch` may be called inside a user's jit.
        _ = model.transformer
    pairs = Pairs.of(model, task, metric)
    if isinstance(keep, list | tuple) and keep and all(isinstance(x, Circuit) for x in keep):
        how = {
            "ablation": ablation,
            "metric": metric,
            "batch_size": batch_size,
            "dictionary": dictionary,
        }
        return jnp.stack([patch(model, task, each, **how) for each in keep])  # type: ignore[arg-type]
    circuit = keep if isinstance(keep, Circuit) else None
    dictionaries = dictionaries_of(circuit, dictionary, model, task)
    if isinstance(keep, Circuit):
        parts, keep = circuit_parts_on(keep, model, task), jnp.asarray(keep.kept)
    else:
        keep = read_array("keep", keep, jnp.asarray)
        graph, levels = graph_of(model.config, shared_kv=shared_kv), [level] if level else [*KINDS]
        if Edges.level in levels and keep.shape[-2:] == (graph.n_sources, graph.n_readers):
            keep, levels = keep[..., *graph.edges], [Edges.level]
        parts = parts_of_masks(
            keep.shape,
            levels,
            model,
            task,
            pairs.metric,
            by=by,
            shared_kv=shared_kv,
            dictionaries=dictionaries,
        )
        keep = jax.lax.collapse(keep, -2) if parts.places else keep
    pairs = pairs.placed(parts.places)
    warn_of_gaps(pairs)
    patcher = Patcher(
        model, pairs, parts, ablation, batch_size, gradient=True, dictionaries=dictionaries
    )
    keep_M1E, values, order = keep.reshape(-1, 1, keep.shape[-1]), [], []
    for indices, batch in patcher.batches():
        values.append(_map_masks(*patcher.prepare(batch), keep_M1E)[:, : len(indices)])
        order += indices
    return jnp.concatenate(values, 1)[:, np.argsort(order)].reshape(*keep.shape[:-1], len(order))


@tuning.jit
def _map_masks(masked: Masked, metric: BatchMetric, keep_M1E: jax.Array) -> jax.Array:
    return jax.lax.map(lambda keep_1E: metric.values(masked(keep_1E)), keep_M1E)
