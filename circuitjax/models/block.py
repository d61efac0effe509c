"""The one layer, with its named sites.

A pass runs it with its own way to attend, and with pure functions that edit some sites. Its
nonlinear steps are named too, so that a backward rule can wrap them (`models/rules.py`). Its
pieces are methods, for the few passes whose mathematics needs a layer body of their own.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from circuitjax.hardware.tuning import Tuning
from circuitjax.models import attention, experts, layers
from circuitjax.models.layers import Linear, Norm
from circuitjax.models.rules import GRADIENT, Steps
from circuitjax.parts import sublayers
from circuitjax.parts.config import Config

Sites = Mapping[str, jax.Array]
# From an activation to what takes its place. `passes/edits.py` has those that are pytrees.
Function = Callable[[jax.Array], jax.Array]
# From a site's name and its activation to what takes its place.
AtSite = Callable[[str, jax.Array], jax.Array]
Qkv = tuple[jax.Array, jax.Array, jax.Array]

# A token id or a position takes this many bits, and the bits above them mark it. A position's mark
# is its branch: a query sees only the keys of its own branch, and those of branch 0.
MARK = 20

# The position of a key that no query may see.
HIDDEN = 2**30

# The attention logit of a key that its query does not see.
MASKED = -1e30


def unmarked(x: Any) -> Any:
    """Token ids or positions without their marks."""
    return x & (2**MARK - 1)


class LayerOutputs(NamedTuple):
    """What one layer adds to the residual stream; from `Transformer.parts`, every layer."""

    heads: jax.Array  # [..., T, H, D]: each head's share, after any norm on their sum.
    attention_bias: jax.Array  # [..., T, D]: belongs to no head.
    mlp: jax.Array  # [..., T, D]


class Attention(Protocol):
    """How the rows of a stream see each other."""

    @property
    def tokens(self) -> Any:
        """Each row's token with its marks. Only a steered model reads them."""

    def query_rows(self, resid_D: jax.Array) -> jax.Array:
        """The rows whose output is needed. The others give only their keys and values."""

    def attend(self, block: "Block", raw: Qkv, edit_pattern: Function | None = None) -> jax.Array:
        """z for those rows, from q, k and v before their norm and rotation."""


@dataclasses.dataclass(frozen=True)
class Causal:
    """Attention within whole sequences [..., T, D].

    To compute only some rows, `pick` takes them from the stream and `query_at` has their positions.
    """

    pick: Function | None = None
    query_at: jax.Array | None = None
    tokens: jax.Array | None = None

    def query_rows(self, resid_D: jax.Array) -> jax.Array:
        return self.pick(resid_D) if self.pick else resid_D

    def attend(self, block: "Block", raw: Qkv, edit_pattern: Function | None = None) -> jax.Array:
        (q, k, v), key_at = raw, jnp.arange(raw[1].shape[-3])
        if len(key_at) == 1 and not edit_pattern:  # A lone token needs no q and no k.
            return block.ungroup(v)
        query_at = key_at if self.query_at is None else self.query_at
        qkv = block.queries(q, query_at), block.keys(k, key_at), v
        return block.attend(qkv, query_at, key_at, edit_pattern)


class Mlp(Protocol):
    """How a layer's second half computes. Its `Sublayer` declares its weights and its sites."""

    def __call__(
        self, block: "Block", mlp_in_D: jax.Array, site: AtSite, used: Collection[str]
    ) -> jax.Array:
        """Its output before any norm. A site that is costly to form is formed only if `used`."""


def _dense(block: "Block", mlp_in_D: jax.Array, site: AtSite, used: Collection[str]) -> jax.Array:
    return block.down(site("neurons", block.neurons(mlp_in_D)).astype(block.activation_dtype))


_MLPS: dict[type, Mlp] = {sublayers.Mlp: _dense, sublayers.Mixture: experts.mixture}


class Block(nnx.Module):
    """All layers, stacked on a leading axis. The methods need one: see `Transformer.layer`."""

    def __init__(self, config: Config, weights: Mapping[str, jax.Array], tuning: Tuning) -> None:
        def linear(name: str) -> Linear:
            return Linear(weights[f"{name}.weight"], weights.get(f"{name}.bias"))

        def norm(name: str) -> Norm:
            return Norm(name, config, weights.get(f"{name}.weight"), weights.get(f"{name}.bias"))

        self.config, self.tuning = config, tuning
        self.step: Steps = GRADIENT
        self.steering: Any = nnx.data(None)  # `Transformer.layer` hands it down.
        self.index = nnx.Variable(jax.device_put(np.arange(config.n_layers, dtype=np.int32)))
        self.attn_in_norm, self.attn_out_norm = norm("attn_in_norm"), norm("attn_out_norm")
        self.q, self.k, self.v, self.out = linear("q"), linear("k"), linear("v"), linear("out")
        self.q_norm, self.k_norm = norm("q_norm"), norm("k_norm")
        self.mlp_in_norm, self.mlp_out_norm = norm("mlp_in_norm"), norm("mlp_out_norm")
        self.gate = linear("gate") if config.gated else None
        self.router = linear("router") if "router.weight" in weights else None
        self.up, self.down = linear("up"), linear("down")

    @property
    def activation_dtype(self) -> np.dtype:
        """The dtype of stored values, z and hidden MLP values. Queries and keys stay float32."""
        dtype = self.out.weight.dtype
        return dtype if self.tuning.bfloat16_activations else jnp.promote_types(dtype, jnp.float32)

    def __call__(self, resid_TD: jax.Array) -> jax.Array:
        """The residual stream after this layer."""
        return self.run(resid_TD, Causal())[0]

    def run(
        self,
        resid_D: jax.Array,
        attender: Attention,
        edits: Mapping[str, Function] | None = None,
        record: Collection[str] = (),
        mlp: Function | None = None,
    ) -> tuple[jax.Array, Sites]:
        """The stream after this layer, and the recorded sites as they were before any edit.

        Args:
          resid_D: The stream that enters the layer.
          attender: How its rows attend, and which of them are computed.
          edits: For some `layer_sites`, a function whose result takes the activation's place.
          record: The sites to return. Any steering is a part of the model, and comes first.
          mlp: Takes the place of `self.mlp`, for a pass that can skip the MLP's work.
        """
        edits, recorded = edits or {}, {}
        used = {*edits, *record, *(self.steering.sites if self.steering else ())}
        assert used <= set(sublayers.layer_sites(self.config)), f"{used} are not all sites."
        inner = sublayers.mlp_of(self.config).sites(1).keys() - {"mlp_in", "mlp"}
        assert not (mlp and inner & used), "Only the layer's own MLP has sites inside it."

        def site(name: str, value: jax.Array) -> jax.Array:
            if self.steering:
                value = self.steering(self, attender, name, value)
            if name in record:
                recorded[name] = value
            return edits[name](value) if name in edits else value

        resid_D = site("resid", resid_D)
        query_D = attender.query_rows(resid_D)
        q, k, v = self.project(resid_D, attender.query_rows)
        edit_pattern = functools.partial(site, "pattern") if "pattern" in used else None
        z_HK = site(
            "z", attender.attend(self, (site("q", q), site("k", k), site("v", v)), edit_pattern)
        )
        attn_D = self.sum_heads(z_HK)
        if "heads" in used:  # They are formed only on request, and their change is added back.
            heads_HD = self.head_outputs(z_HK)
            attn_D += (site("heads", heads_HD) - heads_HD).sum(-2)
        attn_D = site("attn_out", self.attn_out_norm(site("attn", attn_D)))
        mid_D = site("mid", query_D + attn_D)
        mlp = mlp or functools.partial(self.mlp, site=site, used=used)
        mlp_D = site("mlp", mlp(site("mlp_in", query_D if self.config.parallel else mid_D)))
        return site("out", mid_D + mlp_D), recorded

    def parts(self, resid_TD: jax.Array) -> LayerOutputs:
        """This layer's additions to the stream, one by one."""
        _, sites = self.run(resid_TD, Causal(), record=("z", "attn", "mlp"))
        heads_THD, total_TD, norm = self.head_outputs(sites["z"]), sites["attn"], self.attn_out_norm
        bias_TD = norm.share(jnp.broadcast_to(self.out.offset(), total_TD.shape), total_TD)
        return LayerOutputs(norm.share(heads_THD, total_TD[..., None, :]), bias_TD, sites["mlp"])

    def head(self, head: jax.Array) -> "Block":
        """This layer with one query head and its kv head. No norm may span the heads."""
        config, block = self.config, jax.tree.map(lambda weight: weight, self)
        kv_head = head // (config.n_heads // config.n_kv_heads)

        def own(x: jax.Array, index: jax.Array, axis: int = -1) -> jax.Array:
            return jax.lax.dynamic_slice_in_dim(x, index * config.d_head, config.d_head, axis)

        block.config = dataclasses.replace(config, n_heads=1, n_kv_heads=1)
        block.q = jax.tree.map(lambda x: own(x, head), self.q)
        block.k, block.v = jax.tree.map(lambda x: own(x, kv_head), (self.k, self.v))
        block.out = Linear(own(self.out.weight[...], head, 0))
        return block

    def project(self, resid_D: jax.Array, query_rows: Function) -> Qkv:
        """Raw q [..., H, K] of the `query_rows`, and raw k and v [..., G, K] of all rows."""
        normed_D = self.attn_in_norm(resid_D)
        return (
            self.split(self.q(query_rows(normed_D).astype(self.activation_dtype))),
            self.split(self.k(normed_D.astype(self.activation_dtype))),
            self.split(self._read(self.v, normed_D)),
        )

    def project_each(self, *inputs_HD: jax.Array, heads_first: bool = False) -> Qkv:
        """Raw q, k and v [..., H, K], where each head has its own input to each: [..., H, D].

        With `heads_first` the three inputs are [H, ..., D], so that no stream is transposed.
        """

        def each(linear: Linear, resid_HD: jax.Array) -> jax.Array:
            normed_HD = self.attn_in_norm(resid_HD)
            weight_DHK = self.ungroup(self.split(linear.weight[...]))
            if heads_first:
                raw_HK = layers.weigh("h...d,hdk->h...k", normed_HD, weight_DHK.swapaxes(0, 1))
                raw_HK = jnp.moveaxis(raw_HK, 0, -2)
            else:
                raw_HK = layers.weigh("...hd,dhk->...hk", normed_HD, weight_DHK)
            return raw_HK + self.ungroup(self.split(linear.offset()))

        q, k, v = map(each, (self.q, self.k, self.v), inputs_HD)
        return q, k, v

    def queries(self, raw_HK: jax.Array, positions: jax.Array) -> jax.Array:
        """Raw queries after their norm and rotation."""
        if self.config.qk_norm == "all_heads":
            raw_HK = self.split(self.q_norm(self.merge(raw_HK)))
        else:
            raw_HK = self.q_norm(raw_HK)
        return layers.rotate(self.config, self.index[...], raw_HK, positions)

    def keys(self, raw_GK: jax.Array, positions: jax.Array) -> jax.Array:
        """Raw keys, one for each kv head or for each query head, after their norm and rotation."""
        if self.config.qk_norm == "all_heads":
            # With a copy of each kv head for each of its queries, the gain repeats likewise.
            copies = raw_GK.shape[-2] // self.config.n_kv_heads
            norm = jax.tree.map(
                lambda gain: self.merge(jnp.repeat(self.split(gain), copies, axis=-2)), self.k_norm
            )
            raw_GK = self.split(norm(self.merge(raw_GK)))
        else:
            raw_GK = self.k_norm(raw_GK)
        return layers.rotate(self.config, self.index[...], raw_GK, positions)

    def pattern(
        self, q_THK: jax.Array, k_UGK: jax.Array, query_at_T: jax.Array, key_at_U: jax.Array
    ) -> jax.Array:
        """Attention probabilities [..., H, T, U]. A query sees keys at or before its position."""
        return self.softmax(self.attention_logits(q_THK, k_UGK, query_at_T, key_at_U))

    def softmax(self, logits_U: jax.Array) -> jax.Array:
        return self.step("attention.softmax", jax.nn.softmax, logits_U)

    def attention_logits(
        self, q_THK: jax.Array, k_UGK: jax.Array, query_at_T: jax.Array, key_at_U: jax.Array
    ) -> jax.Array:
        """The softmax's input [..., H, T, U], scaled and capped. It is `MASKED` at unseen keys."""
        config = self.config
        logits_HTU = self.step("attention.match", attention.match_keys, q_THK, k_UGK)
        logits_HTU *= config.attention_scale
        if config.scale_by_inverse_layer:
            logits_HTU /= (self.index[...] + 1).astype(logits_HTU.dtype)
        visible_1TU = self._visible(query_at_T, key_at_U)[..., None, :, :]
        logits_HTU = layers.capped(self.step, "attention", logits_HTU, config.attention_cap)
        return jnp.where(visible_1TU, logits_HTU, MASKED)

    def attend(
        self,
        qkv: Qkv,
        query_at_T: jax.Array,
        key_at_U: jax.Array,
        edit_pattern: Function | None = None,
    ) -> jax.Array:
        """Attention-weighted values z [..., T, H, K], from finished queries and keys."""
        pattern_HTU = self.pattern(qkv[0], qkv[1], query_at_T, key_at_U)
        pattern_HTU = edit_pattern(pattern_HTU) if edit_pattern else pattern_HTU
        mix = functools.partial(attention.mix_values, dtype=self.activation_dtype)
        return self.step("attention.mix", mix, pattern_HTU, qkv[2])

    def _visible(self, query_at_T: jax.Array, key_at_U: jax.Array) -> jax.Array:
        """Which keys each query sees [..., T, U]: those up to its own, inside any window."""
        query_T1, key_1U = query_at_T[..., :, None], key_at_U[..., None, :]
        distance_TU, branch_1U = unmarked(query_T1) - unmarked(key_1U), key_1U >> MARK
        is_seen_TU = (distance_TU >= 0) & ((branch_1U == 0) | (branch_1U == query_T1 >> MARK))
        if not self.config.windows:
            return is_seen_TU
        window = jnp.array([w or HIDDEN for w in self.config.windows])[self.index[...]]
        return is_seen_TU & (distance_TU < window)

    def head_outputs(self, z_HK: jax.Array) -> jax.Array:
        """Each head at model width [..., H, D], with no output bias and before any output norm."""
        weight_HKD = self.out.weight[...].reshape(*z_HK.shape[-2:], -1)
        return layers.weigh("...hk,hkd->...hd", z_HK, weight_HKD)

    def sum_heads(self, z_HK: jax.Array) -> jax.Array:
        """The sum of the heads' outputs and the output bias, before any output norm."""
        return self.out(self.merge(z_HK).astype(self.activation_dtype))

    def mlp_input(self, resid_D: jax.Array, attn_D: jax.Array) -> jax.Array:
        """The stream as the MLP reads it, before its norm."""
        return resid_D if self.config.parallel else resid_D + attn_D

    def pre_activations(self, mlp_in_D: jax.Array) -> jax.Array:
        """The inputs of the MLP's activation function [..., F]."""
        return self._read(self.gate or self.up, self.mlp_in_norm(mlp_in_D))

    def neurons(self, mlp_in_D: jax.Array, *, biased: bool = True) -> jax.Array:
        """The inputs of the MLP's last projection [..., F]."""
        normed_D = self.mlp_in_norm(mlp_in_D)
        up_F = self._read(self.up, normed_D, biased=biased)
        activation = layers.ACTIVATIONS[self.config.activation]
        if self.gate is None:
            return self.step("mlp.activation", activation, up_F)
        gate_F = self._read(self.gate, normed_D, biased=biased)
        gate_F = self.step("mlp.activation", activation, gate_F)
        return self.step("mlp.gate", jnp.multiply, gate_F, up_F)

    def mlp(
        self, mlp_in_D: jax.Array, site: AtSite = lambda _, x: x, used: Collection[str] = ()
    ) -> jax.Array:
        """What the MLP adds to the stream."""
        compute = _MLPS[type(sublayers.mlp_of(self.config))]
        return self.mlp_out_norm(compute(self, mlp_in_D, site, used))

    def _read(self, linear: Linear, normed_D: jax.Array, *, biased: bool = True) -> jax.Array:
        """A projection of the normed stream. It and its gradient are stored as activations are."""
        dtype = self.activation_dtype
        return linear(normed_D.astype(dtype), biased=biased, stored_as=dtype)

    def split(self, x: jax.Array) -> jax.Array:
        """[..., heads x K] to [..., heads, K]."""
        return x.reshape(*x.shape[:-1], -1, self.config.d_head)

    def merge(self, x_HK: jax.Array) -> jax.Array:
        """[..., heads, K] to [..., heads x K]."""
        return x_HK.reshape(*x_HK.shape[:-2], -1)

    def ungroup(self, x_GK: jax.Array) -> jax.Array:
        """Gives each query head a copy of its kv head: [..., H, K]."""
        return jnp.repeat(x_GK, self.config.n_heads // x_GK.shape[-2], axis=-2)
