"""What a survey adds up over its batches, and the figures that follow from it."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from circuitjax.methods.top_examples import Top
from circuitjax.models.model import Model
from circuitjax.parts.config import Config
from circuitjax.parts.features import Features
from circuitjax.parts.sites import Site
from circuitjax.parts.sublayers import mlp_of
from circuitjax.passes.corpus import Piece, Wanted
from circuitjax.passes.loop import State


def _ablated(config: Config) -> tuple[str, ...]:
    """Every survey has the means of these, so that any circuit can be ablated to them."""
    return "resid", "z", mlp_of(config).units, "mlp"


def _fires(config: Config, site: Site) -> bool:
    """Whether a site's parts are neurons or experts. An expert fires as its gate does."""
    return site.kind in (mlp_of(config).units, mlp_of(config).firing)


@dataclasses.dataclass(frozen=True)
class Totals:
    """Its arrays are in a loop's state, which numbers the layers of neurons, then dictionaries."""

    model: Model
    sites: Mapping[str, Site]
    features: Features
    top_n: int

    @functools.cached_property
    def wanted(self) -> Wanted:
        config, sites = self.model.config, self.sites.values()
        kinds = {*_ablated(config), *(site.kind for site in sites if not site.width)}
        neurons = {i for site in sites if _fires(config, site) for i in site.layers(config)}
        return Wanted(tuple(sorted(kinds)), tuple(sorted(neurons)), tuple(self.features.inputs))

    def add(
        self, state: State, pieces: Sequence[Piece], sums: State, firing: Sequence[Any]
    ) -> None:
        """Takes in what `summarise` found in a batch of these pieces."""
        for name, x in sums.items():
            state[f"sums/{name}"] = state.get(f"sums/{name}", 0) + x.astype(np.float64)
        state["texts"] = state.get("texts", np.int64(0)) + sum(not piece.start for piece in pieces)
        for number, (count_X, largest_SX, at_SX) in enumerate(firing):
            state[f"fired/{number}"] = state.get(f"fired/{number}", 0) + count_X.astype(np.int64)
            keys = [f"top/{number}/{field}" for field in Top._fields]
            if keys[0] not in state:
                state |= zip(keys, Top.empty(len(count_X), self.top_n), strict=True)
            is_sparse = self.model.config.n_experts or number >= len(self.wanted.neurons)
            floor = 0 if is_sparse else -np.inf  # Most gates and features are just 0.
            Top(*(state[key] for key in keys)).add(pieces, largest_SX, at_SX, floor)

    def arrays(self, state: State) -> State:
        """The arrays of a `Survey`."""
        count_2, records = state["sums/count"], self.features.dictionaries

        def mean(name: str, axis: int = 0) -> np.ndarray:
            sums_2 = np.moveaxis(state[f"sums/{name}"], axis, -1)
            return np.moveaxis(sums_2 / count_2, -1, axis).astype(np.float32)

        tensors = {kind: mean(f"layers/{kind}", 1) for kind in self.wanted.kinds}
        found = {f"layers/{kind}": tensors[kind] for kind in _ablated(self.model.config)}
        found |= {"token": mean("token")}
        found |= {"loss": state["sums/loss"][0] / count_2[1], "num_texts": state["texts"]}
        found |= {"num_tokens": count_2[1].astype(np.int64)}
        tensors["resid"] = np.vstack([tensors["resid"], mean("final")[None]])
        for number, record in enumerate(records):
            for kind in ["features"] if record.reads else ["features", "error"]:
                x_2 = mean(f"{kind}/{number}")
                found[f"dictionary/{record.site}/{record.digest}/{kind}"] = x_2
                tensors[f"{record.site}.{kind}"] = x_2[None]
        for name, site in self.sites.items():
            layer: Any = slice(None) if site.layer is None else 0
            unit: Any = ... if site.unit is None else site.unit
            x_L2 = tensors[site.kind][[0] if site.width else site.layers(self.model.config)]
            found[f"first/{name}"], found[f"mean/{name}"] = (x_L2[layer, i, unit] for i in (0, 1))
            if fired_LX := [state[f"fired/{number}"] for number, _ in self._followed(site)]:
                found[f"firing/{name}"] = (np.stack(fired_LX) / count_2[1])[layer, unit]
        parts = [f"{prefix}{i}" for (_, prefix), units in self._units.items() for i in units]
        return found | {"parts": np.array(parts, str)}

    def examples(self, state: State) -> pd.DataFrame:
        """The rows of `Survey.to_frame`."""
        frames = [self._examples(state, *key, units=units) for key, units in self._units.items()]
        columns = ["part", "text", "position", "activation", "context"]
        return pd.concat(frames or [pd.DataFrame(columns=columns)], ignore_index=True)

    def _followed(self, site: Site) -> Iterator[tuple[int, str]]:
        """The number of each layer of neurons or dictionary in a site, and its names' start."""
        config, neurons = self.model.config, self.wanted.neurons
        if _fires(config, site):
            letter = mlp_of(config).letter
            yield from ((neurons.index(i), f"m{i}.{letter}") for i in site.layers(config))
        for number, record in enumerate(self.features.dictionaries, len(neurons)):
            if site.kind == f"{record.site}.features":
                yield number, f"{record.site}.f"

    @functools.cached_property
    def _units(self) -> dict[tuple[int, str], list[int]]:
        """For each of those, the neurons or features that the sites name."""
        found: dict[tuple[int, str], set[int]] = {}
        for site in self.sites.values():
            count = site.width or self.model.config.n_experts or self.model.config.d_mlp
            own = range(count) if site.unit is None else [site.unit]
            for key in self._followed(site):
                found.setdefault(key, set()).update(own)
        return {key: sorted(units) for key, units in found.items()}

    def _examples(
        self, state: State, number: int, prefix: str, *, units: list[int]
    ) -> pd.DataFrame:
        top = Top(*(state[f"top/{number}/{field}"][units] for field in Top._fields))
        order_XP = np.lexsort((top.text, -top.activation))
        rows, ranks = np.nonzero(np.isfinite(np.take_along_axis(top.activation, order_XP, 1)))
        where = rows, order_XP[rows, ranks]
        contexts, which = np.unique(top.context[where], axis=0, return_inverse=True)
        texts = self.model.tokenizer.backend.decode_batch(
            [x[x >= 0].tolist() for x in contexts], False
        )
        found = {name: getattr(top, name)[where] for name in ("text", "position", "activation")}
        parts = np.strings.add(prefix, np.array(units).astype(str))[rows]
        return pd.DataFrame({"part": parts, **found, "context": np.array(texts, object)[which]})
