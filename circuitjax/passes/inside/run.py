"""The pass behind `forward` and `generate`: `Block.run`, with a user's reads and edits as sites."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from circuitjax.errors import InputError
from circuitjax.hardware import tuning
from circuitjax.hardware.devices import total_memory
from circuitjax.models import layers
from circuitjax.models.block import MASKED, Block, Function, Qkv
from circuitjax.models.dictionaries import load
from circuitjax.models.dictionaries.transcoder import Transcoder
from circuitjax.models.model import Model
from circuitjax.models.tokenizer import Tokens
from circuitjax.models.transformer import Transformer
from circuitjax.parts.config import Config
from circuitjax.parts.sublayers import mlp_of
from circuitjax.passes.ablated import Ablation, memory
from circuitjax.passes.inside.constraint import Constraint, Held
from circuitjax.passes.inside.edits import Write
from circuitjax.passes.inside.hooks import Autoencoders, Hooks
from circuitjax.passes.inside.selection import Selection, form_of, stacked, width_for
from circuitjax.passes.planner import Planner
from circuitjax.passes.unpadded import Unpadded
from circuitjax.tasks.tokens import Array, padded

# The keys, after their norm and rotation, and the values of every layer, as attention multiplies
# them: [L, B, G, K, U] and [L, B, G, U, K].
KeysValues = tuple[jax.Array, jax.Array]


class Batch(NamedTuple):
    """Texts, padded on the right, where no token sees the padding.

    Where that saves work, weights multiply only the real tokens, as N rows. Attention and the
    user's functions still see [B, T].
    """

    tokens: Array  # [B, T]
    lengths: Array  # [B]
    offsets: Array = None  # [B]: the position of the first token. None is 0, with no earlier keys.
    unpadded: Unpadded | None = None
    places: Array = None  # [B, T]: for a circuit by place, each position's cell of places.

    @classmethod
    def of(cls, ids: Sequence[Tokens], config: Config, *, packs: bool = True) -> "Batch":
        """Its sizes are among a few, so that few kernels are compiled."""
        lengths_B = np.array(list(map(len, ids)), np.int32)
        shape = len(ids), min(width_for(int(lengths_B.max())), config.max_positions)
        tokens_BT, count = padded(ids, shape), width_for(int(lengths_B.sum()), finely=True)
        if count > 0.9 * tokens_BT.size or not packs:
            return cls(tokens_BT, lengths_B)
        return cls(tokens_BT, lengths_B, unpadded=Unpadded.of(lengths_B.tolist(), shape[1], count))

    @property
    def n_rows(self) -> int:
        return len(self.unpadded.cells) if self.unpadded else self.tokens.size

    @property
    def starts(self) -> Array:
        return 0 * self.lengths if self.offsets is None else self.offsets

    @property
    def positions(self) -> Array:
        return self.starts[:, None] + jnp.arange(self.tokens.shape[1])

    def packed(self, x_BT: jax.Array) -> jax.Array:
        return self.unpadded.packed(x_BT) if self.unpadded else x_BT

    def unpacked(self, x_N: jax.Array) -> jax.Array:
        return self.unpadded.unpacked(x_N) if self.unpadded else x_N


class _Fixed(NamedTuple):
    """What every layer is given. Reads and writes are stacked as in `Hooks`."""

    batch: Batch
    reads: list[Selection]
    writes: list[Write]
    dictionaries: Autoencoders
    ablation: Any = None  # An `Ablation`, and from the start of the pass what its `on` gave.
    constraint: Constraint | None = None  # Its batch is not packed.

    def hooks(self, config: Config, layer: jax.Array, found: Sequence[jax.Array]) -> Hooks:
        own = self.reads, self.writes, list(found), self.dictionaries
        return Hooks(layer, self.batch.starts, *own, config.n_layers)

    def with_net(self, net: Transformer | None) -> "_Fixed":
        """A kernel gives its masked pass back without the weights, which it would copy."""
        if self.ablation is None:
            return self
        return self._replace(ablation=(self.ablation[0].replace(net=net), self.ablation[1]))


class _Carry(NamedTuple):
    resid: jax.Array
    found: list[jax.Array]
    past: KeysValues | None
    written: Any = None  # As in `Streams`.
    pending: jax.Array | None = None  # As in `Hooks`.
    unedited: jax.Array | None = None  # The stream beside `resid`, under a `Constraint`.


@dataclasses.dataclass
class _Attention:
    """The texts' tokens see each other, or the earlier ones in a cache. They join any cache."""

    batch: Batch
    past: KeysValues | None
    site: Callable[[str, jax.Array], jax.Array]

    @property
    def tokens(self) -> jax.Array:
        return self.batch.tokens

    def query_rows(self, resid_D: jax.Array) -> jax.Array:
        return resid_D

    def attend(self, block: Block, raw: Qkv, edit_pattern: Function | None = None) -> jax.Array:
        at_BT, (q, k, v) = self.batch.positions, map(self.batch.unpacked, raw)
        q, v = self.site("q_rot", block.queries(q, at_BT)), v.astype(block.activation_dtype)
        k = self.site("k_rot", block.keys(k, at_BT))
        if self.past is not None:
            layer = block.index[...] % len(self.past[0])
            if self.past[0].shape[2] == block.config.n_heads:
                k, v = block.ungroup(k), block.ungroup(v)
            texts_B1, (keys, values) = jnp.arange(len(q))[:, None], self.past
            keys = keys.at[layer, texts_B1, :, :, at_BT].set(k)
            self.past = keys, values = keys, values.at[layer, texts_B1, :, at_BT].set(v)
            if self.batch.offsets is not None:
                k, v = keys[layer].transpose(0, 3, 1, 2), values[layer].swapaxes(1, 2)
        z_BTHK = block.attend((q, k, v), at_BT, jnp.arange(k.shape[1]), edit_pattern)
        return self.batch.packed(z_BTHK)


def run(
    net: Transformer,
    batch: Batch,
    writes: Sequence[Write],
    reads: Sequence[Selection] = (),
    shapes: Sequence[tuple[int, ...]] = (),
    dictionaries: Autoencoders | None = None,
    cache: Sequence[KeysValues] = (),
    ablation: Ablation | None = None,
    constraint: Constraint | None = None,
) -> tuple[jax.Array, tuple[jax.Array, ...], list[KeysValues]]:
    """Each text's last logits [B, V], each read in its shape, and the cache with these tokens.

    A token's slot in the cache is its position. The given cache, from `empty_cache`, is used up.
    """
    fixed = _Fixed(batch, list(reads), list(writes), dictionaries or {}, ablation, constraint)
    given = fixed, tuple(shapes)
    if not (views := net.views()) or (batch.n_rows > net.tuning.batch_rows and not cache):
        logits_BV, found, past = _whole(net, *given, cache[0] if cache else None)
        return logits_BV, found, [past]
    (fixed, carry), form = _start_alone(net, *given), jax.tree.structure(net.blocks)
    fixed, filled = fixed.with_net(net), []
    for weights, past in itertools.zip_longest(views, cache):
        carry = _layer_alone(form, weights, fixed, carry._replace(past=past))
        filled.append(carry.past)
    logits_BV, found = _end_alone(net, fixed, carry._replace(past=None), *_placed(*given))
    return logits_BV, found, filled


def empty_cache(net: Transformer, n_texts: int, heads: int, room: int) -> list[KeysValues]:
    """Keys and values for `room` positions: one stack, or where layers run apart, one for each."""
    config, count = net.config, len(net.views()) or 1
    leading, dtype = (config.n_layers // count, n_texts, heads), net.blocks.activation_dtype
    keys, values = (*leading, config.d_head, room), (*leading, room, config.d_head)
    # Layers run apart only on a CPU, which takes NumPy's zeros with no kernel to compile.
    zeros: Any = jnp.zeros if count == 1 else np.zeros
    return [(zeros(keys, np.float32), zeros(values, dtype)) for _ in range(count)]


def _placed(given: _Fixed, shapes: tuple) -> tuple[tuple[int, ...], tuple]:
    """For the reads in the order of their stacks, each one's place among those given."""
    return tuple(itertools.chain(*_alike(given.reads))), shapes


def _alike(reads: Sequence[Selection]) -> list[list[int]]:
    places = collections.defaultdict(list)
    for place, read in enumerate(reads):
        places[form_of(read)].append(place)
    return list(places.values())


def _start(net: Transformer, given: _Fixed, shapes: tuple) -> tuple[_Fixed, _Carry]:
    reads, blank, batch = [], [], given.batch
    for places in _alike(given.reads):
        reads.append(stack := stacked([given.reads[place] for place in places]))
        size = len(places), stack.n_layers, math.prod(shapes[places[0]]) // stack.n_layers
        blank.append(jnp.zeros(size, jnp.float32))
    in_order = sorted(given.writes, key=lambda x: x.where.kind)  # A tensor's keep their order.
    writes = [stacked(list(alike)) for _, alike in itertools.groupby(in_order, form_of)]
    resid_ND = net.embed(batch.packed(batch.tokens), batch.packed(batch.positions))
    fixed, written = given._replace(reads=reads, writes=writes), None
    if given.ablation is not None:
        masked, dense = given.ablation.on(net, batch.tokens, batch.positions, batch.places)
        fixed = fixed._replace(ablation=(masked, dense))
        resid_ND, written = masked.begin(resid_ND)
    pending_LBTD = None
    if any(isinstance(x, Transcoder) and x.w_dec is not None for x in given.dictionaries.values()):
        pending_LBTD = jnp.zeros((net.config.n_layers, *batch.tokens.shape, net.config.d_model))
    unedited_ND = None if given.constraint is None else jnp.copy(resid_ND)
    return fixed.with_net(None), _Carry(resid_ND, blank, None, written, pending_LBTD, unedited_ND)


def _end(
    net: Transformer, fixed: _Fixed, carry: _Carry, places: tuple[int, ...], shapes: tuple
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    batch, hooks = fixed.batch, fixed.hooks(net.config, jnp.int32(net.config.n_layers), carry.found)
    resid_BTD = batch.unpacked(carry.resid)
    if fixed.ablation is not None:
        resid_BTD = fixed.ablation[0].end(resid_BTD, carry.written, fixed.ablation[1])
    resid_BTD = hooks.both("resid", resid_BTD)
    last = jnp.arange(len(resid_BTD)), batch.lengths - 1 - batch.starts
    at = ... if hooks.uses("logits") else last
    if fixed.constraint is not None and (unedited_BTD := carry.unedited) is not None:
        _, held = fixed.constraint.unedited(net.final_norm, lambda norm: norm(unedited_BTD[at]))
        net = layers.with_steps(net, lambda name, f, *inputs: held.get(name, f(*inputs)))
    logits_BV = net.logits(resid_BTD[at])
    if hooks.uses("logits"):
        logits_BV = hooks.both("logits", logits_BV)[last]
    values = dict(zip(places, itertools.chain(*hooks.found), strict=True))
    return logits_BV, tuple(values[place].reshape(shape) for place, shape in enumerate(shapes))


def _layer(block: Block, fixed: _Fixed, carry: _Carry) -> _Carry:
    """`Block.run`, with any circuit's edits and then the user's."""
    batch, hooks = fixed.batch, fixed.hooks(block.config, block.index[...], carry.found)
    hooks.pending = carry.pending
    held: Held = {}

    def shared(kind: str, x_BTGK: jax.Array) -> jax.Array:
        x_BTGK, own = hooks.both(kind, x_BTGK), f"head_{kind}"
        return hooks.both(own, block.ungroup(x_BTGK)) if hooks.uses(own) else x_BTGK

    def pattern(x_BHTU: jax.Array) -> jax.Array:
        is_token_B11U = jnp.arange(x_BHTU.shape[-1]) < batch.lengths[:, None, None, None]
        x_BTHU = jnp.where(is_token_B11U, hooks.edit("pattern", x_BHTU.swapaxes(1, 2)), 0)
        return hooks.read("pattern", x_BTHU).swapaxes(1, 2)

    def step(name: str, function: Callable[..., jax.Array], *inputs: jax.Array) -> jax.Array:
        function = (lambda *_: held[name]) if name in held else function
        if name == "mlp.activation" and hooks.uses("pre"):
            return function(on_rows(functools.partial(hooks.both, "pre"))(inputs[0]))
        if name == "attention.softmax" and hooks.uses("attn_logits"):
            is_seen_BTHU = (x_BTHU := inputs[0].swapaxes(1, 2)) > MASKED
            x_BTHU = hooks.edit("attn_logits", jnp.where(is_seen_BTHU, x_BTHU, 0))
            hooks.read("attn_logits", jnp.where(is_seen_BTHU, x_BTHU, 0))
            return function(jnp.where(is_seen_BTHU, x_BTHU, MASKED).swapaxes(1, 2))
        return function(*inputs)

    def on_rows(edit: Function) -> Function:
        return lambda x_N: batch.packed(edit(batch.unpacked(x_N)))

    kinds = "resid", "q", "z", "heads", "attn_out", "mid", *mlp_of(block.config).sites(1)
    edits: dict[str, Function]
    edits = {kind: functools.partial(hooks.both, kind) for kind in kinds if hooks.uses(kind)}
    for kind in (kind for kind in "kv" if hooks.uses(kind) or hooks.uses(f"head_{kind}")):
        edits[kind] = functools.partial(shared, kind)
    edits = {site: on_rows(edit) for site, edit in edits.items()}
    if hooks.uses("pattern"):
        edits["pattern"] = pattern
    attention = _Attention(batch, carry.past, shared)
    block = layers.with_steps(block, step)
    hooks.norm = block.mlp_in_norm

    def run(first: Mapping[str, Function], _: None = None) -> jax.Array:
        both = {site: lambda x, s=site: edits[s](first[s](x)) for site in first.keys() & edits}
        return block.run(carry.resid, attention, {**first, **edits, **both})[0]

    if (constraint := fixed.constraint) is not None:
        plain = _Attention(batch, None, lambda _, x: x)
        (unedited_BTD, sites), held = constraint.unedited(
            block, lambda own: own.run(carry.unedited, plain, record=("mlp_in", "mlp"))
        )
        hooks.unedited, hooks.inside = sites["mlp_in"], constraint.inside
        resid_BTD = run(constraint.mlp_edits(block, sites))
        return _Carry(resid_BTD, hooks.found, None, None, hooks.pending, unedited_BTD)
    if fixed.ablation is None:
        return _Carry(run({}), hooks.found, attention.past, None, hooks.pending)
    masked, dense = fixed.ablation
    block.steering = nnx.data(masked.net.steering)
    resid_BTD, written = masked.layer(block, carry.written, dense, run)
    return _Carry(resid_BTD, hooks.found, attention.past, written, hooks.pending)


_start_alone = tuning.jit(_start, static_argnames="shapes")
_end_alone = tuning.jit(_end, static_argnames=("places", "shapes"))


@functools.partial(tuning.jit, static_argnames="form", donate_argnames="carry")
def _layer_alone(form: Any, weights: Sequence[Array], fixed: _Fixed, carry: _Carry) -> _Carry:
    return _layer(jax.tree.unflatten(form, weights), fixed, carry)


@functools.partial(tuning.jit, static_argnames="shapes", donate_argnames="past")
def _whole(net: Transformer, given: _Fixed, shapes: tuple, past: KeysValues | None) -> tuple:
    fixed, carry = _start(net, given, shapes)
    fixed = fixed.with_net(net)

    @jax.checkpoint  # A backward pass would otherwise keep a copy of every layer's weights.
    def step(carry: _Carry, index: jax.Array) -> tuple[_Carry, None]:
        return _layer(net.layer(index), fixed, carry), None

    carry, _ = jax.lax.scan(step, carry._replace(past=past), jnp.arange(net.config.n_layers))
    return *_end(net, fixed, carry, *_placed(given, shapes)), carry.past


def weights_of(model: Model) -> Transformer:
    """The transformer. If its weights are still to be read, that is outside any user's trace."""
    with jax.core.eval_context():
        return model.transformer


def used_weights(
    model: Model,
    dictionaries: Sequence[load.Dictionary],
    kinds: Sequence[str],
    writes: Sequence[Write],
) -> Autoencoders:
    """Those of the dictionaries that some read or edit of these kinds needs.

    A transcoder gets the decoder rows of the features that `writes` edit.
    """
    used = [x for x in dictionaries if {f"{x.site}.features", f"{x.site}.error"} & set(kinds)]
    found = dict(zip((x.site for x in used), load.weights_of(model, used), strict=True))
    for stored in load.transcoders_in(used):
        site = str(stored.site)
        if units := [x.where.unit for x in writes if x.where.kind == f"{site}.features"]:
            is_whole = any(unit is None for unit in units)
            rows_R = np.arange(len(stored.b_enc)) if is_whole else np.unique(np.array(units))
            found[site] = found[site].replace(rows=rows_R, w_dec=stored.decoder_rows(rows_R))
    return found


def check_memory(
    planner: Planner,
    count: int,
    width: int,
    kinds: Sequence[str],
    kept: Sequence[Sequence[int]],
    ablation: Ablation | None = None,
) -> None:
    """Refuses a batch whose working arrays, with results of the shapes `kept`, cannot fit."""
    config = planner.model.config
    streams = 6 + config.n_heads * ("heads" in kinds)
    if any(x.reads for x in planner.dictionaries):  # Their pending writes, and an unedited run.
        streams += config.n_layers + 6
    each = 2 * planner.layer(width, width) + 3 * planner.features(width)
    each += 4 * width * streams * config.d_model + planner.logits(1 + width * ("logits" in kinds))
    each += memory(planner, ablation.parts, width) if ablation else 0
    needed = count * each + 4 * sum(map(math.prod, kept))
    if needed > (present := total_memory()):
        raise InputError(
            f"A batch of {count:,} x {width:,} tokens needs about {needed / 1e9:.1f} GB "
            f"beside the weights, and the device has {present / 1e9:.1f}. Give fewer texts at a "
            "time, or ask for less of each."
        )
