"""The forward pass over a batch's suffixes, with named sites to record and to nudge.

The gradient with respect to a zero nudge is the gradient at its site.
"""

import dataclasses
import functools
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp

from circuitjax.models import layers
from circuitjax.models.transformer import HIDDEN, Block, Qkv, Transformer
from circuitjax.patching import packed
from circuitjax.patching.pairs import PairBatch

# Arrays [L, B, T, ...] by site. The sites, in order: resid, q, k, v (raw, and k and v for each
# query head), z, attn (the heads' sum before any norm), mlp_in, neurons, mlp.
Sites = Mapping[str, jax.Array]

_AT_EVERY_POSITION = ("resid", "k", "v")
_KEEP_PRODUCTS = jax.checkpoint_policies.save_only_these_names(layers.PRODUCT)


@dataclasses.dataclass(frozen=True)
class SuffixPass:
    """A batch with its prefix already run. Made and used inside one compiled function."""

    net: Transformer
    batch: PairBatch
    past: packed.KeysAndValues | None

    @classmethod
    def after_prefix(cls, net: Transformer, batch: PairBatch) -> "SuffixPass":
        """Runs the prefix, if the batch has one."""
        has_prefix = batch.prefix.rows.shape[1] > 0
        return cls(net, batch, packed.keys_and_values(net, batch.prefix) if has_prefix else None)

    @property
    def positions(self) -> jax.Array:
        """[B, T]."""
        return self.batch.prefix.lengths[:, None] + jnp.arange(self.batch.clean.shape[1])

    def embed(self, tokens_BT: jax.Array) -> jax.Array:
        """The stream before the first layer."""
        return self.net.embed(tokens_BT, self.positions)

    def zero_nudges(self, sites: Collection[str]) -> Sites:
        """Nudges that change nothing."""
        config = self.net.config
        heads = (config.n_heads, config.d_head)
        widths = {"q": heads, "k": heads, "v": heads, "z": heads, "neurons": (config.d_mlp,)}
        dtype = jnp.promote_types(self.net.embedding.dtype, jnp.float32)
        leading = (config.n_layers, *self.batch.clean.shape)
        return {s: jnp.zeros(leading + widths.get(s, (config.d_model,)), dtype) for s in sites}

    def __call__(
        self, resid_BTD: jax.Array, record: Collection[str], nudges: Sites
    ) -> tuple[jax.Array, Sites]:
        """The final stream at the answer positions [B, A, D], and the recorded sites.

        The last layer runs only at the answer positions, and records zeros at the others.
        """
        last = self.net.config.n_layers - 1

        # The backward pass keeps the weight products and recomputes the rest, which is cheap.
        @functools.partial(jax.checkpoint, policy=_KEEP_PRODUCTS, prevent_cse=False)
        def step(resid: jax.Array, inputs: tuple[jax.Array, Sites]) -> tuple[jax.Array, Sites]:
            return self._layer(inputs[0], resid, record, inputs[1], answers_only=False)

        lower_nudges = {site: nudge[:last] for site, nudge in nudges.items()}
        resid_BTD, lower = jax.lax.scan(step, resid_BTD, (jnp.arange(last), lower_nudges))
        top_nudges = {site: nudge[last] for site, nudge in nudges.items()}
        resid_BAD, top = self._layer(last, resid_BTD, record, top_nudges, answers_only=True)
        return resid_BAD, {site: jnp.concatenate([lower[site], top[site][None]]) for site in record}

    def attend(self, block: Block, raw: Qkv, query_at: jax.Array | None = None) -> jax.Array:
        """z [B, T, H, K] from raw q, k and v. By default there is a query at every position."""
        (q, k, v), key_at = raw, self.positions
        query_at = key_at if query_at is None else query_at
        k, v, key_at = self._with_past(block, block.keys(k, key_at), v, key_at)
        return block.attend((block.queries(q, query_at), k, v), query_at, key_at)

    def at_answers(self, x_BT: jax.Array) -> jax.Array:
        """[B, T, ...] to [B, A, ...]."""
        return jax.vmap(packed.take)(x_BT, self.batch.read_at)

    def spread(self, x_BA: jax.Array) -> jax.Array:
        """[B, A, ...] to [B, T, ...], with zeros at the other positions."""
        here_BAT = self.batch.read_at[..., None] == jnp.arange(self.batch.clean.shape[1])
        here_BAT &= self.batch.targets.valid[..., None]
        return layers.einsum("bat,ba...->bt...", here_BAT.astype(x_BA.dtype), x_BA)

    def _layer(
        self,
        index: int | jax.Array,
        resid: jax.Array,
        record: Collection[str],
        nudges: Sites,
        *,
        answers_only: bool,
    ) -> tuple[jax.Array, Sites]:
        recorded = {}

        def site(name: str, value: jax.Array) -> jax.Array:
            narrowed = answers_only and name not in _AT_EVERY_POSITION
            if name in record:
                recorded[name] = self.spread(value) if narrowed else value
            if name not in nudges:
                return value
            return value + (self.at_answers(nudges[name]) if narrowed else nudges[name])

        block = self.net.layer(index)
        resid = site("resid", resid)
        asking = self.at_answers(resid) if answers_only else None
        query_at = self.at_answers(self.positions) if answers_only else None
        q, k, v = block.project(resid, asking)
        if "k" in nudges:
            k, v = block.ungroup(k), block.ungroup(v)
        z = site("z", self.attend(block, (site("q", q), site("k", k), site("v", v)), query_at))
        attn = block.attn_out_norm(site("attn", block.out(block.merge(z))))
        resid = resid if asking is None else asking
        neurons = site("neurons", block.neurons(site("mlp_in", block.mlp_input(resid, attn))))
        return resid + attn + site("mlp", block.mlp_output(neurons)), recorded

    def _with_past(
        self, block: Block, k_BTGK: jax.Array, v_BTGK: jax.Array, key_at_BT: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Keys, values and their positions, with the prefix's in front."""
        if self.past is None:
            return k_BTGK, v_BTGK, key_at_BT
        prefix = self.batch.prefix

        def join(past_LNGK: jax.Array, own_BTGK: jax.Array) -> jax.Array:
            past_BPGK = packed.take(past_LNGK[block.index[...]], prefix.rows)
            copies = own_BTGK.shape[2] // past_BPGK.shape[2]
            return jnp.concatenate([jnp.repeat(past_BPGK, copies, axis=2), own_BTGK], axis=1)

        past_at_P = jnp.arange(prefix.rows.shape[1])
        past_at_BP = jnp.where(past_at_P < prefix.lengths[:, None], past_at_P, HIDDEN)
        key_at = jnp.concatenate([past_at_BP, key_at_BT], axis=1)
        return join(self.past.keys, k_BTGK), join(self.past.values, v_BTGK), key_at
