"""Adds to a page's graphs what their parts do on the run's examples, and on a survey's."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path

from circuitjax import storage
from circuitjax.api import activity
from circuitjax.errors import InputError, warn
from circuitjax.figures.viewer import Graph
from circuitjax.parts.names import split
from circuitjax.results.survey import TOP
from circuitjax.runs.folder import MANIFEST, read_manifest

_MOST_EXAMPLES, _MOST_CHARACTERS = 5, 100


def added(graphs: Sequence[Graph], run: Path, survey: Path | None) -> list[Graph]:
    """The graphs of `run`, with its `activity.json` and the rows of the survey's `top.csv`."""
    recorded = itertools.cycle(activity.read(run) or [[]])  # A task's graphs share one pair.
    graphs = [dataclasses.replace(graph, activity=next(recorded)) for graph in graphs]
    graphs = [*map(_with_published, graphs)]
    if survey is None:
        return graphs
    if (survey / MANIFEST).exists():
        ours, theirs = (read_manifest(each)["settings"] for each in (run, survey))
        if theirs.get("model_commit") not in (None, ours["model_commit"]):
            raise InputError(f"{survey} surveyed other weights than those of {run}.")
    table = storage.read_table(survey / TOP, ["part", "context"])
    if lacking := sorted({"part", "activation", "context"} - {*table}):
        raise InputError(f"{survey / TOP} is not a survey's: it lacks {', '.join(lacking)}.")
    table = table.groupby("part").head(_MOST_EXAMPLES)
    table = table.assign(context=table["context"].str[-_MOST_CHARACTERS:])
    found = []
    for graph in graphs:
        own = table[table["part"].isin({split(name).part for name in graph.nodes})].groupby("part")
        examples = {part: x[["activation", "context"]].to_numpy().tolist() for part, x in own}
        found.append(dataclasses.replace(graph, examples={**graph.examples, **examples}))
    if not any(graph.examples for graph in found):
        warn(f"{survey} has no example of a neuron or feature on this page. Check its --sites.")
    return found


def _with_published(graph: Graph) -> Graph:
    """Moves any examples that a set of transcoders publishes to where the viewer shows them."""
    examples = {k: x for prompt in graph.activity for k, x in prompt.get("examples", {}).items()}
    prompts = [{k: x for k, x in prompt.items() if k != "examples"} for prompt in graph.activity]
    return dataclasses.replace(graph, activity=prompts, examples=examples)
