"""The compiled kernels of a sweep on a prefix tree."""

import jax
import jax.numpy as jnp

from circuitjax.hardware.sharding import on_each_replica
from circuitjax.models.block import Block, Sites
from circuitjax.models.transformer import Transformer
from circuitjax.parts.kinds import Parts
from circuitjax.passes import labels
from circuitjax.passes.edits import masks
from circuitjax.passes.features import SiteRows, Swapper
from circuitjax.passes.packing import Packed
from circuitjax.passes.tree import Tree, take
from circuitjax.tasks.metrics import Metric


@on_each_replica("rows", "picked_N", static=["parts"])
def record(
    net: Transformer,
    rows: Packed,
    picked_N: jax.Array | None = None,
    *,
    parts: Parts,
) -> Sites:
    """The parts' sites [L, N, ...] on each row's second token.

    Given the indices `picked_N`, it is those rows.
    """

    def keep(_: Block, sites: Sites) -> Sites:
        return sites if picked_N is None else jax.tree.map(lambda x: take(x, picked_N), sites)

    resid_ND = net.embed(rows.tokens[:, labels.REPLACING], rows.positions)
    return net.record(resid_ND, Tree(rows), parts.sites, keep)


@on_each_replica(
    "batch", "replacements", "streams_LMND", static=["parts", "metric"], donate=["streams_LMND"]
)
def ablate_batch(
    net: Transformer,
    batch: labels.LabelBatch,
    replacements: Sites,
    keep_MPE: jax.Array,
    streams_LMND: jax.Array,
    start: jax.Array,
    swapper: Swapper | None = None,
    *,
    parts: Parts,
    metric: Metric,
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """Runs M masks on one batch, as the rows of one product. Returns streams and outcomes [M, B].

    `replacements` are [L, N, ...], or [L, 1, ...] if all rows have the same. `streams_LMND` holds
    each layer's input from the call before. The masks equal that call's below the layer `start`, so
    those layers are not run again. The masks have a row for each cell, or one for all positions.
    Features have a `swapper`.
    """
    packed, last = batch.packed, net.config.n_layers - 1

    def run_features(index: jax.Array | int, resid_MND: jax.Array, rows: Tree) -> jax.Array:
        def rows_at(site: str) -> SiteRows:
            def own(x_N: jax.Array) -> jax.Array:
                return x_N if rows.only is None or site == "resid" else take(x_N, rows.only)

            cells_N, groups_N = (own(packed.tokens[:, x]) for x in (labels.CELL, labels.GROUP))
            other_N = own(replacements[site][index]) if replacements else None
            return SiteRows(cells_N, groups_N, other_N)

        assert swapper is not None
        return net.layer(index).run(resid_MND, rows, swapper.edits(index, keep_MPE, rows_at))[0]

    def run_nodes(index: jax.Array | int, resid_MND: jax.Array, rows: Tree) -> jax.Array:
        keep_MPQ = keep_MPE.reshape(*keep_MPE.shape[:2], last + 1, -1)[:, :, index]

        def mlp_unless_ablated(mlp_in_MND: jax.Array) -> jax.Array:
            """Slices the layer anew, so that the weights of a skipped MLP are never read."""
            is_needed = keep_MPQ[..., -1].any()
            return jax.lax.cond(
                is_needed, lambda x: net.layer(index).mlp(x), jnp.zeros_like, mlp_in_MND
            )

        def own_rows(x_LN: jax.Array) -> jax.Array:
            x_N = x_LN[index]
            return x_N if rows.only is None or len(x_N) == 1 else take(x_N, rows.only)

        keep_MNQ = keep_MPQ
        if keep_MNQ.shape[1] > 1:
            keep_MNQ = take(keep_MNQ, rows.query_rows(packed.tokens)[:, labels.CELL], axis=1)
        edits = masks(parts, keep_MNQ, jax.tree.map(own_rows, replacements))
        mlp = mlp_unless_ablated if "mlp" in edits else None
        return net.layer(index).run(resid_MND, rows, edits, mlp=mlp)[0]

    run = run_nodes if swapper is None else run_features

    def step(index: jax.Array, streams: jax.Array) -> jax.Array:
        return streams.at[index + 1].set(run(index, streams[index], Tree(packed)))

    streams_LMND = streams_LMND.at[0].set(
        net.embed(packed.tokens[:, labels.CLEAN], packed.positions)
    )
    streams_LMND = jax.lax.fori_loop(start, last, step, streams_LMND)
    final_MAD = run(last, streams_LMND[last], Tree(packed, only=batch.read_rows))
    return streams_LMND, jax.vmap(lambda final: _outcomes(net, final, batch, metric))(final_MAD)


def _outcomes(
    net: Transformer, final_AD: jax.Array, batch: labels.LabelBatch, metric: Metric
) -> tuple[jax.Array, ...]:
    logits_AV = net.logits(final_AD)

    def at_metric(tokens: jax.Array | None) -> jax.Array:
        if tokens is None:
            return logits_AV[batch.metric_reads]
        return net.logits(final_AD[batch.metric_reads], tokens)  # Rounds as attribution does.

    return metric(at_metric, batch.targets), *labels.judge(logits_AV, batch)
