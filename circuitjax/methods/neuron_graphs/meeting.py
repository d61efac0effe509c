"""The edges of a graph of thousands of nodes, as a sparse matrix.

Low sources go up to a middle depth and high targets come down to it, so each passes under half as
many layers as it would alone. There the two meet in one product. A long prompt's sources would not
fit in memory at that depth, and then all targets go the whole way down.

Axes: S is a vector that is written to the stream, and R is a target.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np
from scipy import sparse

from circuitjax.hardware import sharding
from circuitjax.methods.neuron_graphs import edges
from circuitjax.methods.neuron_graphs.edges import Carried, Shape
from circuitjax.methods.neuron_graphs.linear import Ends, Frozen, Linearized
from circuitjax.methods.neuron_graphs.replacement import Replacement
from circuitjax.passes.inside.selection import width_for

MOST_HELD_BYTES = 2**28  # Of the sources at the middle depth.
_WIDTHS = 16
_NO_DEPTH = 2**20  # That of padding.


@dataclasses.dataclass(frozen=True)
class Meeting:
    """One prompt's sources and targets, on the host and with no axis B."""

    model: Replacement
    frozen: Frozen
    sources: Ends
    targets: Ends
    shape: Shape

    @property
    def length(self) -> int:
        return int(self.targets.position.max()) + 1

    def middle(self) -> int:
        """The depth at which the fewest rows pass through layers."""
        sources, targets, length = self.sources, self.targets, self.length

        def rows(depth: int) -> float:
            if (sources.depth < depth).sum() * length * sources.vector[0].nbytes > MOST_HELD_BYTES:
                return np.inf
            upward = (depth - sources.depth).clip(0) @ (length - sources.position)
            return upward + (targets.depth - depth).clip(0) @ (targets.position + 1)

        return min(range(targets.depth.max() + 1), key=rows)

    def columns(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Some targets at a time, and their weights [S, those] from the sources below them."""
        sources, targets, middle, length = self.sources, self.targets, self.middle(), self.length
        ends = self.model.everywhere(tuple(map(_padded, (sources, targets))))
        linearized = Linearized(self.frozen, *ends)
        # Both kinds are in the order of their depth, so the low ones come first.
        n_low, n_met = (int((each.depth < middle).sum()) for each in (sources, targets))
        # They are held by position, so that those that reach any one position come first.
        order_S = np.argsort(sources.position[:n_low], kind="stable")
        place_S = np.argsort(order_S)
        held_TSD = np.zeros((length, n_low, sources.vector.shape[1]), np.float32)
        low_SR = np.zeros((n_low, n_met), np.float32)
        rising = np.arange(n_low), middle - sources.depth[:n_low], length - sources.position[:n_low]
        for nodes, weights_RX, parts_TXD in self._carry(linearized, rising, middle, upward=True):
            low_SR[nodes], held_TSD[:, place_S[nodes]] = weights_RX[:n_met].T, parts_TXD
        yield np.arange(n_met), low_SR

        reach_T = np.bincount(sources.position[:n_low], minlength=length).cumsum()
        high = np.arange(n_met, len(targets.depth))
        falling = high, targets.depth[high] - middle, targets.position[high] + 1
        for nodes, weights_SX, parts_TXD in self._carry(linearized, falling, middle, upward=False):
            if parts_TXD is not None:
                met_XS = np.zeros((len(nodes), n_low), np.float32)
                for at, count in enumerate(reach_T):
                    is_here_X = targets.position[nodes] >= at
                    met_XS[is_here_X, :count] += parts_TXD[at, is_here_X] @ held_TSD[at, :count].T
                weights_SX[order_S] = met_XS.T
            yield nodes, weights_SX[: len(sources.depth)]

    def _carry(
        self, linearized: Linearized, carried: tuple, middle: int, *, upward: bool
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray | None]]:
        """Some nodes at a time, their weights with the other kind, and their rows at the middle."""
        net, skips, length = self.model.net, self.model.skips, self.length
        if not len(carried[0]):
            return
        # Rounding a long prompt's rows up lets nodes of one depth share a span.
        step = max(1, length // _WIDTHS)
        rows = np.minimum(-(-carried[2] // step) * step, length)
        made = edges.make_chunks(
            [Carried(carried[0], carried[1], rows, length)], self.shape, upward=upward
        )
        replicas = self.model.mesh.shape[sharding.REPLICAS]
        each = [made[first::replicas] for first in range(replicas)]
        how = {"rows": self.shape.rows, "upward": upward}
        done = np.zeros(carried[0].max() + 1, bool)
        until = np.int32(middle) if middle else None
        for _, chunk, found in edges.run_chunks(net, linearized, each, until, skips, **how):
            # Padding repeats some nodes, which are taken only once.
            is_real_YZX = np.broadcast_to(chunk.width[..., None] > 0, chunk.members.shape)
            nodes, first = np.unique(chunk.members[is_real_YZX], return_index=True)
            nodes, first = nodes[~done[nodes]], first[~done[nodes]]
            done[nodes] = True
            group, span, member = (index[first] for index in np.nonzero(is_real_YZX))
            (weights_YRZX, parts_YNXD), parts_TXD = found, None
            if parts_YNXD is not None:
                offset_TX = np.arange(length)[:, None] - chunk.start[group, span]
                is_reached_TX = (offset_TX >= 0) & (offset_TX < chunk.width[group, span])
                row_TX = (chunk.width.cumsum(1) - chunk.width)[group, span] + offset_TX
                parts_TXD = parts_YNXD[group, row_TX * is_reached_TX, member]
                parts_TXD[~is_reached_TX] = 0
            yield nodes, weights_YRZX[group, :, span, member].T, parts_TXD

    def weights(self, owners: sparse.csr_array, layers: tuple[np.ndarray, ...]) -> sparse.csr_array:
        """[R, nodes].

        Args:
          owners: [nodes, S], which sums the vectors that each node writes.
          layers: The layer at which each source is written, and at which each target reads.
        """
        order, pieces = [], []
        for nodes, weights_SX in self.columns():
            own = slice(len(weights_SX))
            weights_SX *= layers[0][own, None] < layers[1][nodes]
            pieces.append(sparse.csr_array((owners[:, own] @ weights_SX).T))
            order.append(nodes)
        pieces = [sparse.vstack(pieces, "csr")]  # This frees the pieces before the next copy.
        return pieces[0][np.argsort(np.concatenate(order))]


def _padded(ends: Ends) -> Ends:
    """As a batch of one, in one of a few sizes, so that few kernels are compiled."""
    more = width_for(len(ends.depth)) - len(ends.depth)
    return Ends(
        np.pad(ends.vector, ((0, more), (0, 0)))[None],
        np.pad(ends.depth, (0, more), constant_values=_NO_DEPTH).astype(np.int32)[None],
        np.pad(ends.position, (0, more)).astype(np.int32)[None],
    )
