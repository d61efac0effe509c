"""The pass behind `forward` and `generate`: `Block.run`, with a user's reads and edits as sites."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.errors import InputError
from circuitjax.hardware.devices import total_memory
from circuitjax.models.block import Block, Function, Qkv
from circuitjax.models.dictionaries import load
from circuitjax.models.dictionaries.autoencoder import Autoencoder
from circuitjax.models.model import Model
from circuitjax.models.tokenizer import Tokens
from circuitjax.models.transformer import Transformer
from circuitjax.parts.config import Config
from circuitjax.parts.sites import locate
from circuitjax.passes.inside.edits import Write
from circuitjax.passes.inside.selection import Selection, form_of, stacked
from circuitjax.tasks.tokens import bucket, padded

# The keys, after their norm and rotation, and the values of every layer: each [L, B, U, G, K].
KeysValues = tuple[jax.Array, jax.Array]

# The dictionaries that a pass reads or edits, by site.
Autoencoders = Mapping[str, Autoencoder]


@dataclasses.dataclass
class _Hooks:
    """Edits and then reads the tensors of one layer.

    Each of `reads` and `writes` is a stack of alike ones, so that hundreds compile as one does.
    `found` has an array [reads, layers, values] for each stack of reads.
    """

    layer: jax.Array
    offset_B: jax.Array
    reads: Sequence[Selection]
    writes: Sequence[Write]
    found: list[jax.Array]
    dictionaries: Autoencoders
    n_layers: int

    def uses(self, kind: str) -> bool:
        return any(each.kind == kind for each in (*self.reads, *(w.where for w in self.writes)))

    def edit(self, kind: str, x_BT: jax.Array) -> jax.Array:
        def apply(x_BT: jax.Array, write: Write) -> tuple[jax.Array, None]:
            edit = functools.partial(write, offset_B=self.offset_B)
            return jax.lax.cond(write.where.has(self.layer), edit, lambda x: x, x_BT), None

        for stack in self.writes:
            if stack.where.kind == kind:
                x_BT = jax.lax.scan(apply, x_BT, stack)[0]
        return x_BT

    def read(self, kind: str, x_BT: jax.Array) -> jax.Array:
        def note(read: Selection, found_LX: jax.Array) -> jax.Array:
            slot = jnp.where(read.has(self.layer), self.layer - read.first_layer, read.n_layers)
            value = read.shown(read.take(x_BT, self.offset_B, fill=0))
            return found_LX.at[slot].set(value.ravel(), mode="drop")

        for place, stack in enumerate(self.reads):
            if stack.kind == kind:
                self.found[place] = jax.vmap(note)(stack, self.found[place])
        return x_BT

    def both(self, kind: str, x_BT: jax.Array) -> jax.Array:
        x_BT = self.edit(kind, x_BT)
        for site in self.dictionaries:
            layer, own = locate(site, self.n_layers)
            if ("resid" if own == "out" else own) == kind:
                x_BT, self.found = jax.lax.cond(
                    self.layer == layer + (own == "out"),
                    functools.partial(self._through_dictionary, site),
                    lambda *same: same,
                    x_BT,
                    self.found,
                )
        return self.read(kind, x_BT)

    def _through_dictionary(
        self, site: str, x_BT: jax.Array, found: list[jax.Array]
    ) -> tuple[jax.Array, list[jax.Array]]:
        """Edits and reads its features and its error, and adds their change to the activation."""
        hooks = dataclasses.replace(self, found=list(found), dictionaries={})
        weights, x_BTD = self.dictionaries[site], jax.lax.collapse(x_BT, 2)
        code, change_BTD = weights.encode(x_BTD), jnp.zeros_like(x_BTD)
        features_BTX = hooks.both(f"{site}.features", code.features)
        if features_BTX is not code.features:
            change_BTD += weights.written(features_BTX - code.features, code)
        if hooks.uses(f"{site}.error"):
            error_BTD = x_BTD - weights.decode(code)
            change_BTD += hooks.both(f"{site}.error", error_BTD) - error_BTD
        return x_BT + change_BTD.reshape(x_BT.shape), hooks.found


@dataclasses.dataclass
class _Attention:
    """Rows at the positions `at_BT` see each other, or join the key-value cache and see that."""

    at_BT: jax.Array
    past: KeysValues | None
    new: KeysValues | None = None

    def query_rows(self, resid_D: jax.Array) -> jax.Array:
        return resid_D

    def attend(self, block: Block, raw: Qkv, edit_pattern: Function | None = None) -> jax.Array:
        q, k, v = block.queries(raw[0], self.at_BT), block.keys(raw[1], self.at_BT), raw[2]
        k, v = self.new = k, v.astype(block.activation_dtype)
        if self.past is not None:
            layer = block.index[...]
            if self.past[0].shape[3] == block.config.n_heads:
                k, v = block.ungroup(k), block.ungroup(v)
            slots = layer, jnp.arange(len(q))[:, None], self.at_BT
            self.past = self.past[0].at[slots].set(k), self.past[1].at[slots].set(v)
            k, v = self.past[0][layer], self.past[1][layer]
        return block.attend((q, k, v), self.at_BT, jnp.arange(k.shape[1]), edit_pattern)


def run(
    net: Transformer,
    tokens_BT: jax.Array,
    lengths_B: jax.Array,
    writes: Sequence[Write],
    reads: Sequence[Selection] = (),
    found: Sequence[jax.Array] = (),
    past: KeysValues | None = None,
    dictionaries: Autoencoders | None = None,
) -> tuple[jax.Array, list[jax.Array], KeysValues]:
    """Each text's last logits [B, V], what was read into `found`, and the keys and values.

    Texts are padded on the right, where no token sees the padding. With `past`, `tokens_BT` has
    only each text's last token. A token's slot in the cache is its position. `reads` and `found`
    are as in `_Hooks`.
    """
    offset_B = jnp.zeros_like(lengths_B) if past is None else lengths_B - 1
    at_BT = offset_B[:, None] + jnp.arange(tokens_BT.shape[1])
    in_order = sorted(writes, key=lambda write: write.where.kind)  # A tensor's keep their order.
    writes = [stacked(list(alike)) for _, alike in itertools.groupby(in_order, form_of)]

    def hooks_at(layer: jax.Array, found: Sequence[jax.Array]) -> _Hooks:
        n_layers = net.config.n_layers
        return _Hooks(layer, offset_B, reads, writes, list(found), dictionaries or {}, n_layers)

    def step(block: Block, carry: tuple) -> tuple[tuple, KeysValues | None]:
        resid_BTD, found, past = carry
        hooks = hooks_at(block.index[...], found)
        attention = _Attention(at_BT, past)
        resid_BTD = _layer(block, resid_BTD, attention, hooks, lengths_B)
        return (resid_BTD, hooks.found, attention.past), attention.new

    (resid_BTD, found, past), new = net.scan(step, (net.embed(tokens_BT, at_BT), list(found), past))
    hooks = hooks_at(jnp.int32(net.config.n_layers), found)
    resid_BTD = hooks.both("resid", resid_BTD)
    last = jnp.arange(len(tokens_BT)), lengths_B - 1 - offset_B
    if hooks.uses("logits"):
        logits_BV = hooks.both("logits", net.logits(resid_BTD))[last]
    else:
        logits_BV = net.logits(resid_BTD[last])
    return logits_BV, hooks.found, past or new


def _layer(
    block: Block, resid_BTD: jax.Array, attention: _Attention, hooks: _Hooks, lengths_B: jax.Array
) -> jax.Array:
    """`Block.run`. The heads' outputs are formed from its z, and their change is added back."""
    kept: dict[str, jax.Array] = {}

    def shared(kind: str, x_BTGK: jax.Array) -> jax.Array:
        x_BTGK, own = hooks.both(kind, x_BTGK), f"head_{kind}"
        return hooks.both(own, block.ungroup(x_BTGK)) if hooks.uses(own) else x_BTGK

    def pattern(x_BHTU: jax.Array) -> jax.Array:
        is_token_B11U = jnp.arange(x_BHTU.shape[-1]) < lengths_B[:, None, None, None]
        x_BTHU = jnp.where(is_token_B11U, hooks.edit("pattern", x_BHTU.swapaxes(1, 2)), 0)
        return hooks.read("pattern", x_BTHU).swapaxes(1, 2)

    def z(x_BTHK: jax.Array) -> jax.Array:
        return kept.setdefault("z", hooks.both("z", x_BTHK))

    def attn(x_BTD: jax.Array) -> jax.Array:
        if hooks.uses("heads"):
            heads_BTHD = block.head_outputs(kept["z"])
            x_BTD += (hooks.both("heads", heads_BTHD) - heads_BTHD).sum(2)
        return x_BTD

    kinds = "resid", "q", "attn_out", "mid", "mlp_in", "neurons", "mlp"
    edits: dict[str, Function] = {kind: functools.partial(hooks.both, kind) for kind in kinds}
    edits |= {"z": z, "attn": attn}
    edits |= {kind: functools.partial(shared, kind) for kind in "kv"}
    if hooks.uses("pattern"):
        edits["pattern"] = pattern
    return block.run(resid_BTD, attention, edits)[0]


def bucketed(ids: Sequence[Tokens], config: Config) -> np.ndarray:
    """The texts [B, T], padded to one of a few widths, so that few kernels are compiled."""
    return padded(ids, (len(ids), min(bucket(max(map(len, ids))), config.max_positions)))


def weights_of(model: Model) -> Transformer:
    """The transformer. If its weights are still to be read, that is outside any user's trace."""
    with jax.core.eval_context():
        return model.transformer


def used_weights(
    model: Model, dictionaries: Sequence[load.Dictionary], kinds: Sequence[str]
) -> Autoencoders:
    """Those of the dictionaries that some read or edit of these kinds needs."""
    used = [x for x in dictionaries if {f"{x.site}.features", f"{x.site}.error"} & set(kinds)]
    return dict(zip((x.site for x in used), load.weights_of(model, used), strict=True))


def check_memory(
    config: Config,
    lengths: Sequence[int],
    kinds: Sequence[str],
    kept: Sequence[Sequence[int]],
    features: int = 0,
) -> None:
    """Refuses a batch whose working arrays, with results of the shapes `kept`, cannot fit.

    `features` is the size of the largest dictionary.
    """
    width = max(lengths)
    row = 3 * features + 2 * config.d_mlp + 6 * config.d_model + 2 * config.n_heads * width
    row += config.vocab_size * ("logits" in kinds) + config.n_heads * config.d_model * (
        "heads" in kinds
    )
    needed = 4 * (len(lengths) * (width * row + config.vocab_size) + sum(map(math.prod, kept)))
    if needed > (memory := total_memory()):
        raise InputError(
            f"A batch of {len(lengths):,} x {width:,} tokens needs about {needed / 1e9:.1f} GB "
            f"beside the weights, and the device has {memory / 1e9:.1f}. Give fewer texts at a "
            "time, or ask for less of each."
        )
