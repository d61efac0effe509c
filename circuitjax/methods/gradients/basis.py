"""How the gradient at a layer's sites becomes the scores of one kind of part.

`Basis` is for parts that are slices of a site: heads, MLPs and neurons. Edges and features have a
subclass each, and `batch.basis_of` is the one place that chooses among them.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from circuitjax.hardware.devices import Hardware
from circuitjax.methods.gradients.rows import row_size
from circuitjax.models.block import Sites
from circuitjax.models.rules import GRADIENT, Rule
from circuitjax.parts.config import Config
from circuitjax.parts.kinds import Parts
from circuitjax.passes.edits import Edit, Gate
from circuitjax.passes.suffix import Result, SuffixPass
from circuitjax.tasks.tokens import Array


class Found(NamedTuple):
    """What one backward pass finds. It is linear in the gradient, so passes can be averaged."""

    parts: Any  # [B or 1, E], or by place [B, T, E]. A subclass of `Basis` has its own form.
    input: Array = None  # [B]
    stream: Array = None  # By place, [B, T, L].
    z_grad: Array = None  # For edges between spans, [L, B, T, H, K].


class Backward(NamedTuple):
    """A batch's two runs, and what the backward pass read."""

    run: SuffixPass
    clean: Result
    corrupted: Result
    changes: Sites  # Corrupted less clean.
    grads: Sites  # What each site's edit read.
    input_change: jax.Array  # [B, T, D]
    final_grad: jax.Array  # [B, T, D]


@dataclasses.dataclass(frozen=True)
class Basis:
    """What a kernel is compiled to score.

    Attributes:
      rule: What the backward pass follows.
      summed: Whether a kernel gives only the sum of the examples' scores.
      tile_tokens: For edges, the most tokens in a tile. With None, they are scored by layer.
      context: More sites that it needs of both runs.
      is_sparse: Whether the rows of scores are SciPy's sparse arrays.
    """

    parts: Parts
    rule: Rule = GRADIENT
    summed: bool = False
    tile_tokens: int | None = None

    context: ClassVar[tuple[str, ...]] = ()
    is_sparse: ClassVar = False
    has_tiles: ClassVar = False

    @property
    def changed_sites(self) -> tuple[str, ...]:
        """The sites whose change is scored."""
        return (*dict.fromkeys([*self.parts.sites, *(["resid"] if self.parts.places else [])]),)

    @property
    def compared_sites(self) -> tuple[str, ...]:
        """The sites that may be needed of both runs. The compiler drops those that are not."""
        return (*dict.fromkeys([*self.changed_sites, *self.context]),)

    def zeros(self, run: SuffixPass, resid_BTD: jax.Array) -> Sites:
        """The zeros of each site's edit."""
        by_token = run.net.config.n_layers, *resid_BTD.shape[:2]
        leading = by_token if self.parts.places else by_token[:2]
        counts = ({"resid": 1} if self.parts.places else {}) | self.parts.sites
        return {site: jnp.zeros((*leading, n), resid_BTD.dtype) for site, n in counts.items()}

    def edit(self, site: str, zeros: jax.Array, change: jax.Array | None) -> Edit:
        """What reads the gradient at a site."""
        return Gate(zeros, change)

    def found(self, back: Backward) -> Found:
        """The scores, from what the edits read."""
        scores_LBQ = jnp.concatenate([back.grads[site] for site in self.parts.sites], axis=-1)
        scores_BE = jax.lax.collapse(jnp.moveaxis(scores_LBQ, 0, -2), -2)
        if self.summed and not self.parts.places:
            scores_BE = scores_BE.sum(0, keepdims=True)
        return Found(scores_BE, stream=self._stream(back))

    def row_maker(self) -> Any:
        """A pytree that `rows` needs as an argument of the kernel, if there is one."""
        return None

    def rows(self, run: SuffixPass, found: Found, runs: tuple[Sites, Sites], maker: Any) -> Any:
        """Each example's row of scores, or their sum. See `gradients.rows`."""
        if not self.parts.places:
            return found.parts
        places_BTP = jax.nn.one_hot(run.batch.in_suffix(run.batch.places), len(self.parts.places))
        formula = "btp,bt...->p..." if self.summed else "btp,bt...->bp..."
        pieces = (
            jnp.einsum(formula, places_BTP, x_BTE, precision="highest")
            for x_BTE in (found.parts, found.stream)
        )
        return jnp.hstack([x.reshape(1 if self.summed else len(x), -1) for x in pieces])

    def sparse_rows(self, rows: Any, weights: Sequence[Any], mesh: Mesh, ahead: int) -> Any:
        """Each replica's sparse rows on the host, from a kernel's. None if they are dense."""
        return None

    def movers(self, numbers: Mapping[str, np.ndarray]) -> Any:
        """In the form of `Found.parts`, the number of each part's site and layer."""
        sites = self.parts.sites.items()
        return np.hstack([numbers[site][:, None].repeat(n, axis=1) for site, n in sites]).ravel()

    def batches_at_once(self, hardware: Hardware) -> int:
        return hardware.host_threads

    def token_flops(self, config: Config) -> float:
        """The products that scoring adds to the passes, for one token."""
        return 0

    def numbers(self, config: Config, prefix: int, suffix: int) -> tuple[float, float]:
        """What one example adds to the passes' own memory: narrow numbers, and float32 ones."""
        parts = self.parts
        if not parts.places:
            return 0, 0
        # The corrupted stream, each token's scores, and the row as it is joined.
        by_token = config.n_layers * config.d_model + parts.per_place
        return 0, suffix * by_token + 2 * row_size(parts)

    def _stream(self, back: Backward) -> jax.Array | None:
        return jnp.moveaxis(back.grads["resid"][..., 0], 0, -1) if self.parts.places else None
