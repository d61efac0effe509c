"""Pieces of texts packed end to end, and the kernel that sums up one batch of them."""

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.hardware.sharding import on_each_replica
from circuitjax.models import layers
from circuitjax.models.block import MARK, Block, Function, Qkv, Sites, unmarked
from circuitjax.models.dictionaries.autoencoder import Autoencoder
from circuitjax.models.dictionaries.transcoder import Transcoder
from circuitjax.models.tokenizer import Tokens
from circuitjax.models.transformer import Transformer
from circuitjax.parts.sites import token_shape
from circuitjax.parts.sublayers import mlp_of
from circuitjax.passes import reading
from circuitjax.passes.ablated import Ablation
from circuitjax.tasks.tokens import Array

# Attention costs a longer row more, and a shorter one is harder to fill.
ROW_TOKENS = 128
# A batch has room for one piece in this many tokens.
_TOKENS_A_PIECE = 4
LOGITS_AT_ONCE = 512


class Piece(NamedTuple):
    """Tokens that run by themselves: all of a text, or a part of it from the position `start`."""

    text: int
    start: int
    tokens: Tokens


class Rows(NamedTuple):
    """A batch [B, T]. It is also the attention of its layers, where no piece sees another."""

    tokens: Array
    positions: Array  # In each token's own piece.
    pieces: Array  # The number of each token's piece in the batch, or for padding, -1.

    def query_rows(self, resid_D: jax.Array) -> jax.Array:
        return resid_D

    def attend(self, block: Block, raw: Qkv, edit_pattern: Function | None = None) -> jax.Array:
        return block.attend(*self.finished(block, raw), edit_pattern)

    def finished(self, block: Block, raw: Qkv) -> tuple[Qkv, jax.Array, jax.Array]:
        at_BT = self.positions | (self.positions == 0).cumsum(1) << MARK
        q, k = block.queries(raw[0], self.positions), block.keys(raw[1], self.positions)
        return (q, k, raw[2]), at_BT, at_BT


def row_length(tokens: int) -> int:
    """The length of the rows that a piece of that many tokens goes into."""
    return max(ROW_TOKENS, 1 << (tokens - 1).bit_length())


def packed_rows(pieces: Sequence[Piece], length: int) -> list[list[Piece]]:
    """Fills each row in turn with the longest pieces that still fit."""
    left, rows = sorted(pieces, key=lambda piece: len(piece.tokens)), list[list[Piece]]()
    while left:
        rows.append(row := list[Piece]())
        room = length
        while len(row) < length // _TOKENS_A_PIECE and (
            fitting := bisect.bisect_right(left, room, key=lambda piece: len(piece.tokens))
        ):
            row.append(left.pop(fitting - 1))
            room -= len(row[-1].tokens)
    return rows


def arrays_of(rows: Sequence[Sequence[Piece]], shape: tuple[int, int]) -> Rows:
    found, number = Rows(*(np.full(shape, fill, np.int32) for fill in (0, 0, -1))), 0
    for row, pieces in enumerate(rows):
        end = 0
        for piece in pieces:
            own = row, slice(end, end := end + len(piece.tokens))
            found.tokens[own], found.positions[own] = piece.tokens, range(len(piece.tokens))
            found.pieces[own], number = number, number + 1
    return found


class Wanted(NamedTuple):
    """What a kernel is compiled to find.

    Attributes:
      kinds: The tensors whose sums are taken in every layer.
      neurons: The layers whose neurons' or experts' firing is followed.
      locations: The layer and the site that each dictionary reads.
    """

    kinds: tuple[str, ...]
    neurons: tuple[int, ...]
    locations: tuple[tuple[int, str], ...]


@on_each_replica("rows", static=["wanted"])
def summarise(
    net: Transformer,
    rows: Rows,
    ablation: Ablation | None,
    dictionaries: Sequence[Autoencoder | Transcoder],
    *,
    wanted: Wanted,
) -> tuple[dict[str, jax.Array], list[tuple[jax.Array, ...]]]:
    """The batch's sums, and `_firing` of each layer of neurons and then each dictionary.

    A site's sums are [..., 2, ...]: over first tokens, and over the others.
    """
    config, resid_BTD = net.config, net.embed(rows.tokens, rows.positions)
    is_later_BT = rows.positions > 0
    weights_2N = jnp.stack([(rows.pieces >= 0) & ~is_later_BT, is_later_BT]).reshape(2, -1) * 1.0

    def summed(x_BT: jax.Array) -> jax.Array:
        x_NX = layers.widen(x_BT).reshape(rows.tokens.size, -1)
        return jnp.matmul(weights_2N, x_NX, precision="highest").reshape(2, *x_BT.shape[2:])

    masked, dense = ablation.on(net, rows.tokens, rows.positions) if ablation else (None, None)
    resid_BTD, written = masked.begin(resid_BTD) if masked else (resid_BTD, None)
    followed = [(layer, mlp_of(config).firing) for layer in wanted.neurons] + [*wanted.locations]
    layers_of = {site: [i for i, own in followed if own == site] for _, site in followed}
    # Each site that is followed has a slot for each of its layers, and a spare one for the others.
    held = {
        site: jnp.zeros((len(own) + 1, *rows.tokens.shape, *token_shape(config, site)))
        for site, own in layers_of.items()
    }

    def step(block: Block, carry: tuple) -> tuple[tuple, Sites]:
        (resid_BTD, written, held), seen = carry, dict[str, jax.Array]()

        def run(edits: Any, mlp: None = None) -> jax.Array:
            after_BTD, _, found = reading.read(
                {*wanted.kinds, *held}, block, resid_BTD, rows, edits
            )
            seen.update(found)
            return after_BTD

        after_BTD, written = masked.layer(block, written, dense, run) if masked else (run({}), None)
        for site, own in layers_of.items():
            slot = jnp.append(jnp.array(own) == block.index[...], True).argmax()
            held[site] = jax.lax.dynamic_update_index_in_dim(
                held[site], layers.widen(seen[site]), slot, 0
            )
        return (after_BTD, written, held), {kind: summed(seen[kind]) for kind in wanted.kinds}

    (resid_BTD, written, held), by_layer = net.scan(step, (resid_BTD, written, held))
    resid_BTD = masked.end(resid_BTD, written, dense) if masked else resid_BTD
    sums = {f"layers/{kind}": x_L2 for kind, x_L2 in by_layer.items()}
    sums |= {"final": summed(resid_BTD), "token": summed(net.embed_tokens(rows.tokens))}
    sums |= {"count": weights_2N.sum(1), "loss": _loss(net, rows, resid_BTD)[None]}
    values = [held[site][layers_of[site].index(layer)] for layer, site in followed]
    for number, weights in enumerate(dictionaries):
        place = len(wanted.neurons) + number
        if isinstance(weights, Transcoder):  # Its error would need its whole decoder.
            values[place] = weights.features(values[place])
        else:
            values[place], error_BTD = weights.split(jax.lax.collapse(values[place], 2))
            sums[f"error/{number}"] = summed(error_BTD)
        sums[f"features/{number}"] = summed(values[place])
    return sums, [_firing(rows, x_BTX) for x_BTX in values]


def _loss(net: Transformer, rows: Rows, final_BTD: jax.Array) -> jax.Array:
    """The sum over the tokens that follow another of their piece."""

    def one(each: tuple[jax.Array, jax.Array]) -> jax.Array:
        logits_V = net.logits(each[0])
        return jax.nn.logsumexp(logits_V) - logits_V[each[1]]

    next_N, is_later_N = (
        jnp.roll(x.ravel(), -1) for x in (unmarked(rows.tokens), rows.positions > 0)
    )
    each = jax.lax.collapse(final_BTD, 0, 2), next_N
    return jax.lax.map(one, each, batch_size=min(LOGITS_AT_ONCE, len(next_N))).sum(where=is_later_N)


def _firing(rows: Rows, x_BTX: jax.Array) -> tuple[jax.Array, ...]:
    """How often each unit is above 0 [X], and in each piece its largest value and position [S, X].

    First tokens are left out.
    """
    count, positions_N1 = rows.tokens.size // _TOKENS_A_PIECE, rows.positions.reshape(-1, 1)
    x_NX = jnp.where(positions_N1 > 0, jax.lax.collapse(x_BTX, 0, 2), -jnp.inf)
    pieces_N = jnp.maximum(rows.pieces.ravel(), 0)
    largest_SX = jax.ops.segment_max(x_NX, pieces_N, count)
    at_NX = jnp.where(x_NX == largest_SX[pieces_N], positions_N1, rows.tokens.shape[1])
    return (x_NX > 0).sum(0), largest_SX, jax.ops.segment_min(at_NX, pieces_N, count)
