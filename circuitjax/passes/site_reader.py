"""What dictionaries read, at every token of some texts."""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from circuitjax.hardware import sharding, tuning
from circuitjax.models.block import Block, Causal, Sites
from circuitjax.models.tokenizer import Tokens
from circuitjax.models.transformer import Transformer
from circuitjax.passes import batching, reading
from circuitjax.tasks.tokens import padded


class TokenRows(NamedTuple):
    """One batch, with a row for each token."""

    texts: np.ndarray  # [N]: the index of each row's text, or -1 for padding.
    positions: np.ndarray  # [N]
    sites: Sites  # [L, N, width]

    def at(self, location: tuple[int, str]) -> jax.Array:
        """One layer's site [N, width]."""
        return self.sites[location[1]][location[0]]


def read_sites(
    net: Transformer, texts: Sequence[Tokens], sites: Collection[str], rows: int = 512
) -> Iterator[TokenRows]:
    """Batches of one shape, of about `rows` tokens or else one text."""
    length = max(map(len, texts))
    batches = batching.even_batches(range(len(texts)), max(1, rows // length))
    shape = len(batches[0]), length
    for batch in batches:
        tokens_BT = padded([texts[index] for index in batch], shape)
        texts_BT = padded([[index] * len(texts[index]) for index in batch], shape, fill=-1)
        found = _record(net, sharding.replicate(sharding.mesh_of(net), tokens_BT), tuple(sites))
        yield TokenRows(texts_BT.ravel(), np.tile(np.arange(length), shape[0]), found)


@functools.partial(tuning.jit, static_argnames="sites")
def _record(net: Transformer, tokens_BT: jax.Array, sites: tuple[str, ...]) -> Sites:
    def step(block: Block, resid_BTD: jax.Array) -> tuple[jax.Array, Sites]:
        resid_BTD, _, found = reading.read(sites, block, resid_BTD, Causal(), {})
        return resid_BTD, found

    _, found = net.scan(step, net.embed(tokens_BT))
    return {site: x_LBT.reshape(len(x_LBT), tokens_BT.size, -1) for site, x_LBT in found.items()}
