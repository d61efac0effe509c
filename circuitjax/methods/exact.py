"""Activation patching: the change in the metric when one part at a time is replaced."""

import dataclasses
import functools
from typing import Any

import numpy as np

from circuitjax.hardware.devices import MemoryEstimate
from circuitjax.methods.estimates import EstimatingScorer
from circuitjax.parts.kinds import Stream
from circuitjax.parts.ranking import largest
from circuitjax.passes.loop import Driver
from circuitjax.passes.patcher import Patcher
from circuitjax.passes.sweep import check_effects_fit, effects
from circuitjax.results.scores import Scores

# How many edges, neurons or features are patched by default.
_DEFAULT_COUNT = 100


class Exact(EstimatingScorer):
    """Patches the parts whose estimates are largest."""

    @property
    def count(self) -> int:
        """How many parts are patched."""
        default = self.parts.per_place if self.parts.is_few else _DEFAULT_COUNT
        return min(self.method.top_n or default, self.parts.per_place)

    @property
    def row_size(self) -> int:
        return (1 + len(self.parts.places)) * self.count

    def memory(self) -> list[MemoryEstimate]:
        check_effects_fit(len(self.pairs.examples), self.row_size)
        return super().memory() + (self._stream.plan.memory if self.parts.places else [])

    def score(self, driver: Driver) -> Scores:
        parts = self.parts
        estimate_PE = self.estimate(driver).reshape(-1, parts.per_place)
        chosen = np.sort(largest(np.abs(estimate_PE).sum(0), self.count))
        everywhere = np.arange(max(1, len(parts.places)))
        places = self.patcher.pairs.differing_places
        alone = list(np.array(places, int)[:, None])
        found_BPE = _patch("exact", self.patcher, chosen, [everywhere, *alone], driver)
        whole_BE = found_BPE[:, 0]
        fields: dict[str, Any] = {}
        if parts.places:
            layers_L = np.arange(parts.graph.n_layers)
            stream_BPL = _patch("stream", self._stream, layers_L, alone, driver)
            fields["estimate_by_span"] = estimate_PE[:, chosen]
            for name, x_BPE in ("by_span", found_BPE[:, 1:]), ("stream_by_span", stream_BPL):
                scores_BPE = np.zeros((len(x_BPE), len(parts.places), x_BPE.shape[2]), np.float32)
                scores_BPE[:, places] = x_BPE
                fields[name] = scores_BPE.mean(0, dtype=np.float64)
                fields[f"per_example_{name}"] = scores_BPE if self.per_example else None
        return self.scores(
            whole_BE.mean(0, dtype=np.float64),
            names=parts.whole.names[chosen],
            per_example=whole_BE if self.per_example else None,
            estimate=estimate_PE.sum(0)[chosen],
            estimate_method=self.estimator.method.name,
            **fields,
        )

    @functools.cached_property
    def _stream(self) -> Patcher:
        stream = Stream(self.parts.graph, self.parts.places)
        return dataclasses.replace(self.patcher, parts=stream, gradient=False)


def _patch(
    name: str, patcher: Patcher, chosen: np.ndarray, where: list[np.ndarray], driver: Driver
) -> np.ndarray:
    """The effect of each chosen part at each set of places: [B, sets, parts]."""
    removed = [index + patcher.parts.per_place * places for index in chosen for places in where]
    return (
        effects(name, patcher, removed, driver).reshape(-1, len(chosen), len(where)).swapaxes(1, 2)
    )
