"""Replacing features and errors, for the passes that run masks. The axis X is a dictionary's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from circuitjax.hardware import sharding
from circuitjax.models import layers
from circuitjax.models.block import Block, Function
from circuitjax.models.dictionaries.autoencoder import Autoencoder
from circuitjax.models.dictionaries.load import Dictionary, refuse_transcoders, weights_of
from circuitjax.models.model import Model
from circuitjax.parts.features import Features
from circuitjax.parts.kinds import Parts
from circuitjax.passes import means
from circuitjax.passes.loop import State
from circuitjax.passes.nodes import PairPass, Run, Sizes
from circuitjax.passes.pairs import Pairs
from circuitjax.passes.planner import Planner
from circuitjax.results.survey import Survey

# A dictionary's features [..., X] and its error [..., D].
Split = tuple[jax.Array, jax.Array]


class SiteRows(NamedTuple):
    """What a pass knows of the rows of one site. Each is None where it does not matter."""

    cells: jax.Array | None
    groups: jax.Array | None
    corrupted: jax.Array | None


class Swapper(struct.PyTreeNode):
    """Dictionaries, and what their removed parts carry.

    Attributes:
      constants: For each dictionary, zeros or means, with a row for each group or one for all. With
        None, a removed part carries its value on the corrupted run.
    """

    weights: tuple[Autoencoder, ...]
    constants: tuple[Split, ...] | None
    parts: Features = struct.field(pytree_node=False)

    def edits(
        self, layer: jax.Array | int, keep_PE: jax.Array, rows_at: Callable[[str], SiteRows]
    ) -> dict[str, Function]:
        """One layer's edits. The mask's leading axes, before its cells, are the stream's first."""

        def edit(site: str, x: jax.Array) -> jax.Array:
            for which, (own_layer, own_site) in enumerate(self.parts.locations):
                if own_site != site:
                    continue
                keep_PX = keep_PE[..., self.parts.starts[which] : self.parts.starts[which + 1]]
                # A mask of numbers may be differentiated, even where it keeps everything.
                is_needed = (layer == own_layer) & (keep_PX.dtype != bool or ~keep_PX.all())
                swap = functools.partial(self._swapped, which, keep_PX, rows_at(site), site)
                x = jax.lax.cond(is_needed, swap, lambda x: x, x)
            return x

        return {site: functools.partial(edit, site) for site in self.parts.sites}

    def _swapped(
        self, which: int, keep_PX: jax.Array, rows: SiteRows, site: str, x: jax.Array
    ) -> jax.Array:
        """decode(mixed features) + mixed error, as a change, so that keeping all is exact."""
        weights = self.weights[which]

        def flat(y: jax.Array) -> jax.Array:
            return layers.widen(jax.lax.collapse(y, -2) if site == "z" else y)

        def by_row(table_PX: jax.Array, rows_N: jax.Array | None) -> jax.Array:
            if rows_N is None or table_PX.shape[-2] == 1:
                return table_PX
            return jnp.take(table_PX, rows_N, -2, mode="clip")

        if self.constants is None:
            assert rows.corrupted is not None
            other_X, other_error_D = weights.split(flat(rows.corrupted))
        else:
            other_X, other_error_D = (by_row(each, rows.groups) for each in self.constants[which])
        x_D, gone_X = flat(x), 1 - by_row(keep_PX, rows.cells).astype(jnp.float32)
        code, gone_X, error_gone_1 = weights.encode(x_D), gone_X[..., :-1], gone_X[..., -1:]
        # The error's own change needs the decoded features too, so one product serves both.
        moved_X = gone_X * (other_X - code.features) + error_gone_1 * code.features
        rest_D = other_error_D - x_D + code.gain * weights.b_dec + code.shift
        return (x_D + weights.written(moved_X, code) + error_gone_1 * rest_D).reshape(x.shape)


class FeaturePass(PairPass):
    """A mask over features and errors. Each dictionary encodes what those below it have changed."""

    @classmethod
    def unchanging(
        cls,
        model: Model,
        pairs: Pairs | None,
        parts: Any,
        ablation: Any,
        dictionaries: Sequence[Dictionary],
        batch_size: int,
    ) -> tuple[State | None, Swapper]:
        """The zeros or means are the `Swapper`'s, and not at the sites."""
        refuse_transcoders(parts.dictionaries)
        weights, parts = weights_of(model, dictionaries), parts.whole
        if ablation == "counterfactual":
            return None, Swapper(weights, None, parts)
        constants: list[Any] = [(np.zeros((1, 1), np.float32),) * 2] * len(weights)
        if isinstance(ablation, Survey):
            constants = ablation.feature_means(parts.dictionaries)
        elif ablation != "zero":
            assert pairs is not None
            constants = means.feature_means(model, pairs, parts, weights, batch_size)
        placed = sharding.replicate(sharding.mesh_of(model.transformer), tuple(constants))
        return {}, Swapper(weights, placed, parts)

    @classmethod
    def memory(cls, planner: Planner, parts: Parts, sizes: Sizes) -> tuple[float, int]:
        """The corrupted sites, and one dictionary's work."""
        refuse_transcoders(parts.dictionaries)
        work = (12 if sizes.gradient else 5) * planner.features(sizes.suffix)
        sites = 2 * planner.recorded(sizes.suffix, parts.sites)
        return sites + work, sizes.n_cells * parts.per_place

    def dense(self, keep_ME: jax.Array) -> jax.Array:
        keep_PE = self.by_cell(keep_ME[0])
        return keep_PE > 0 if keep_ME.dtype == bool else keep_PE

    def layer(self, block: Block, written: None, dense: jax.Array, run: Run) -> tuple:
        def rows_at(site: str) -> SiteRows:
            cells = self.batch.in_suffix(self.batch.places) if self.places else None
            corrupted = self.other[site][block.index[...]] if site in self.other else None
            return SiteRows(cells, self.batch.groups, corrupted)

        return run(self.shared.edits(block.index[...], dense, rows_at)), None
