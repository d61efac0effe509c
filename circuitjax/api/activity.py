"""What a run's largest parts do on an example, recorded with its results for its page to show.

The file has a list for the task's pair or for each explained text, with an entry for each prompt:
its `title`, its `tokens`, some heads' `attention` [queries, keys up to the query], and some
`activations` [tokens]. Over transcoders, it also has the `examples` that their set publishes.
"""

import abc
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from circuitjax import storage
from circuitjax.api.attribute import Attribute
from circuitjax.api.evaluation.evaluate import Evaluate
from circuitjax.api.explain import Explain
from circuitjax.api.explanations import Explanations
from circuitjax.api.forward import forward
from circuitjax.errors import InputError, warn
from circuitjax.figures.viewer import lower_triangle
from circuitjax.models import token_text
from circuitjax.models.dictionaries.feature_examples import top_examples
from circuitjax.models.model import Model
from circuitjax.models.tokenizer import Tokens
from circuitjax.parts.kinds import Nodes
from circuitjax.parts.names import split
from circuitjax.parts.ranking import largest
from circuitjax.results.circuit import kept_scores
from circuitjax.results.evaluation import Evaluation
from circuitjax.results.scores import Scores, by_node
from circuitjax.runs.folder import Run
from circuitjax.runs.protocol import Job, Result
from circuitjax.tasks.task import Example

ACTIVITY = "activity.json"
MOST_GRAPHS = 12
_MOST_TOKENS, _MOST_HEADS, _MOST_UNITS = 40, 160, 300
_MOST_LOOKED_UP = 80  # A graph's nodes whose published examples are read, each by one request.

Prompt = dict[str, Any]


class _Recording(Job[Result]):
    """Adds the file to a job's results. A run in several processes has none."""

    @abc.abstractmethod
    def activity(self, result: Result) -> list[list[Prompt]]:
        """The contents of the file."""

    def save(self, run: Run, result: Result) -> Result:
        saved = super().save(run, result)  # type: ignore[safe-super]
        if self._write(run, result):
            run.result(ACTIVITY)
        return saved

    def load(self, run: Run) -> Result | None:
        result = super().load(run)  # type: ignore[safe-super]
        is_lost = ACTIVITY in run.manifest.get("files", ()) and not (run.path / ACTIVITY).exists()
        if result is not None and is_lost:
            self._write(run, result)
        return result

    def _write(self, run: Run, result: Result) -> bool:
        try:
            found = self.activity(result) if jax.process_count() == 1 else []
        except InputError as error:  # Such as too little memory, which must not cost the results.
            warn(f"The page will not show what the parts do. {error}")
            return False
        if found:
            with storage.atomic(run.path / ACTIVITY) as file:
                file.write(storage.to_json(found, separators=(",", ":")).encode())
        return bool(found)


class RecordingAttribute(_Recording[Scores], Attribute):
    """Records the largest parts on the task's first pair."""

    def activity(self, result: Scores) -> list[list[Prompt]]:
        names = result.names[largest(result.mean, _MOST_UNITS)].tolist()
        if result.shape and not self.dictionaries:
            nodes = Nodes(result.shape.graph).names
            names += nodes[largest(by_node(result).ravel(), len(nodes))].tolist()
        options = {"edit": self.request.edit, "dictionary": self._opened or None}
        return [of_pair(self.model, self.task.examples[0], names, **options)]


class RecordingEvaluate(_Recording[Evaluation], Evaluate):
    """Records the circuit's parts on the first pair that is tested."""

    def activity(self, result: Evaluation) -> list[list[Prompt]]:
        names = [*kept_scores(result.circuit).top(_MOST_UNITS)]
        names += [] if result.circuit.dictionaries else result.circuit.nodes
        dictionary = self.patcher.dictionaries or self.request.dictionary
        options = {"edit": self.request.edit, "dictionary": dictionary}
        return [of_pair(self.model, self.split.tested[0], names, **options)]


class RecordingExplain(_Recording[Explanations], Explain):
    """Records the first graphs' neurons on their texts."""

    def activity(self, result: Explanations) -> list[list[Prompt]]:
        found = []
        for index, tokens in enumerate(self.texts[:MOST_GRAPHS]):
            graph = result[index]
            names = graph.to_frame()["name"][:_MOST_UNITS]
            options = {"edit": self.request.edit, "dictionary": self.dictionaries or None}
            prompt = of_prompt(self.model, "The prompt", tokens, names, **options)
            if records := self.features.dictionaries:
                top = [i for i in names.index[:_MOST_LOOKED_UP] if graph.neuron[i] >= 0]
                features = zip(graph.layer[top].tolist(), graph.neuron[top].tolist(), strict=True)
                prompt["examples"] = top_examples(records[0].source, sorted({*features}))
            found.append([prompt])
        return found


def read(folder: Path) -> list[list[Prompt]]:
    """A run's file, or nothing if it has none."""
    try:
        return json.loads((folder / ACTIVITY).read_bytes())
    except FileNotFoundError:
        return []
    except ValueError as error:
        raise InputError(f"{folder / ACTIVITY} is damaged. Remove it, and try again.") from error


def of_pair(model: Model, pair: Example, names: Sequence[str], **options: Any) -> list[Prompt]:
    """`of_prompt` for the clean prompt and for the corrupted one."""
    prompts = {"Clean": pair.clean, "Corrupted": pair.corrupted}
    return [of_prompt(model, *each, names, **options) for each in prompts.items()]


def of_prompt(
    model: Model, title: str, tokens: Tokens, names: Iterable[str], **options: Any
) -> Prompt:
    """The heads, neurons, experts' gates and features among `names`.

    Of a long prompt, only the end is kept. An ellipsis then stands for the earlier tokens, and gets
    all the attention that they do. `options` are those of `forward`.
    """
    parts = dict.fromkeys(split(name).part for name in names)
    heads = [x for part in parts if (x := re.fullmatch(r"a(\d+)\.h(\d+)", part))][:_MOST_HEADS]
    units = [x for part in parts if (x := re.fullmatch(r"(m(\d+)\.[ne]|[\w.]+\.f)(\d+)", part))]
    start = max(0, len(tokens) - _MOST_TOKENS)

    def site_of(unit: re.Match[str]) -> str:
        if not unit[2]:
            return f"{unit[1]}*"
        return "m*.gates" if model.config.n_experts else "m*.n*"

    sites = sorted({*map(site_of, units), *(["a*.pattern"] if heads else [])})
    cache = [f"{site}@{start}:" for site in sites]
    seen = forward(model, list(tokens), cache=cache, **options)
    read = {site: np.asarray(seen[name], float) for site, name in zip(sites, cache, strict=True)}

    def pattern(head: re.Match[str]) -> list[list[float]]:
        pattern_TU = read["a*.pattern"][int(head[1]), 0, int(head[2])]
        if start:
            pattern_TU = np.c_[pattern_TU[:, :start].sum(1), pattern_TU[:, start:]]
        return lower_triangle(pattern_TU)

    def activations(unit: re.Match[str]) -> list[float | None]:
        values_BTF = read[site_of(unit)][int(unit[2])] if unit[2] else read[site_of(unit)]
        values = [float(f"{x:.3g}") for x in np.nan_to_num(values_BTF[0, :, int(unit[3])])]
        return [None, *values] if start else [*values]

    texts = token_text.in_context(model.tokenizer, tokens)[start:]
    return {
        "title": title,
        "tokens": ["\N{HORIZONTAL ELLIPSIS}", *texts] if start else texts,
        "attention": {head[0]: pattern(head) for head in heads},
        "activations": {unit[0]: activations(unit) for unit in units},
    }
