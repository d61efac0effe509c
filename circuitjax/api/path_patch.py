"""Path patching as one call, with more kinds of sender than the method `path` takes."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from circuitjax.errors import InputError, check_integer
from circuitjax.methods.path import plan_paths
from circuitjax.models.model import ModelSource, as_model
from circuitjax.models.transformer import Top
from circuitjax.parts.config import Config
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import Nodes
from circuitjax.passes.edges import owners
from circuitjax.passes.pairs import Pairs
from circuitjax.passes.sweep import effects
from circuitjax.results.scores import Scores
from circuitjax.runs.workspace import Workspace
from circuitjax.tasks.metrics import MetricFunction
from circuitjax.tasks.readout import Readout
from circuitjax.tasks.task import Task


def path_patch(
    model: ModelSource,
    task: Task,
    senders: str | Iterable[str],
    receivers: str | Iterable[str] | Readout,
    *,
    together: bool = False,
    ablation: Any = "counterfactual",
    metric: str | MetricFunction | Readout | None = None,
    edit: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> Scores:
    """The change in the metric when the receivers alone see a sender's corrupted output.

    Only the direct path through the residual stream is patched, and everything after the receivers
    is recomputed (Wang et al., 2023, who also let the path pass through MLPs). A sender that helps
    is negative. One that has no edge to any receiver is left out.

    Args:
      model: From `load_model`, or what it takes.
      task: From `load_task`. Its `examples` are evaluated.
      senders: Heads, MLPs or `input`, such as `"a8.h6"` or `"a*"`.
      receivers: Such as `"a9.h9<q>"`, `"a9.h9"` for all its inputs, `"m10"` or `"logits"`. Either
        end may name a place, as in `"a8.h6@END"`, and the path is then patched only there. A
        `Readout` is both the receiver and the metric: its own head or MLP, or else the stream.
      together: Whether to patch all the senders at once, which gives one score, `together`.
      ablation, metric, edit: As in `patch`.
      batch_size: The most examples in a batch. By default chosen from the device's memory.
      progress: Whether long work shows a bar.

    >>> import circuitjax
    >>> model = circuitjax.load_model("openai-community/gpt2")
    >>> task = circuitjax.load_task(model, "ioi", num_examples=4)
    >>> list(path_patch(model, task, "a9.*", "logits").top(1))
    ['a9.h9']
    """
    model = as_model(model)
    if batch_size is not None:
        check_integer("batch_size", batch_size, least=1)
    if isinstance(receivers, Readout) and metric is not None:
        raise InputError("A Readout among the receivers is the metric too. Leave out metric.")
    metric = receivers if isinstance(receivers, Readout) else metric
    pairs, graph = Pairs.of(model, task, metric, edit), graph_of(model.config)
    if isinstance(receivers, Readout):
        receivers = _readers(pairs.metric.reads, model.config)
    patcher, paths = plan_paths(model, task, pairs, senders, receivers, ablation, batch_size)
    if together:
        paths = {"together": np.concatenate(list(paths.values()))}
    effects_BE = effects("paths", patcher, list(paths.values()), Workspace(progress=progress))
    names = np.array(list(paths))
    parts = Nodes(graph) if np.isin(names, Nodes(graph).names).all() else None
    mean_E, name = effects_BE.mean(0), pairs.metric.name
    return Scores(Nodes.level, names, mean_E, effects_BE, name, "path", parts)


def _readers(top: Top | None, config: Config) -> list[str]:
    """The inputs of the nodes that a site lies in. For the stream, `logits` stands for it."""
    if top is None or not (nodes_R := owners(top, config)).any():
        return ["logits"]
    layer = graph_of(config).readers[top.layer * len(nodes_R) :]
    return [layer[reader] for reader in np.flatnonzero(nodes_R)]
