"""The same jobs on any devices: `python -m tests.hardware.jobs MODEL OUT SHARDS [PORT PROCESS]`."""

import dataclasses
import sys
from pathlib import Path

import jax
import numpy as np

import circuitjax
from circuitjax import Method, doubts
from circuitjax.hardware import cluster, sharding, tuning
from tests import span_task, tiny

# None divides by two: 7 examples, 5 texts, 3 masks, 25 neurons, 261 tokens, 1 kv head.
SIZES = {"intermediate_size": 25, "vocab_size": 261, "num_key_value_heads": 1}
TASK = tiny.task(7, lengths=(4, 6))
SPANS = span_task.task()
TEXTS = ["Red", "fox", "Red", "sky", "at", "sea"]


@doubts.accepting(["poor_dictionary", "scored_pairs"])
def results(model, out=None, *, every_job=True):
    """Arrays by name. Those that can be are saved in folders under `out`.

    Without `every_job`, it runs the two whose kernels are written apart for a CPU.
    """
    how = {"progress": False}
    keep = np.random.default_rng(0).random((3, 10)) < 0.7
    edges = circuitjax.attribute(model, TASK, level="edge", **how, out=out and out / "edges")
    graphs = circuitjax.prune(model, TEXTS, repeat=True, **how, out=out and out / "graphs")
    if not every_job:
        return {"edges": edges.mean, "graphs": graphs.deleted}
    tested = {"num_random": 0, "out": out and out / "curve"}
    found = circuitjax.evaluate(model, TASK, edges, **tested, **how)
    acdc = Method("acdc", threshold=0.02)
    spans = circuitjax.attribute(
        model, SPANS, level="edge", by="span", **how, out=out and out / "spans"
    )
    links = circuitjax.Circuit.of(spans).keeping(["*", "*@A->*"])
    by_span = circuitjax.Circuit.from_names(model, ["m*", "a0.*@A", "a1.*@END"])
    features = circuitjax.attribute(
        model,
        SPANS,
        level="feature",
        by="span",
        dictionary=model.folder / "sae",
        **how,
        out=out and out / "features",
    )
    top_features = circuitjax.Circuit.of(features).select(top_n=9)
    relu = circuitjax.load_dictionary(model, model.folder / "relu")
    readout = circuitjax.Readout("m0", lambda x: relu.encode(x, feature=3).sum())
    return {
        "readout": circuitjax.attribute(model, TASK, metric=readout, **how).mean,
        "features": features.by_span,
        "feature_means": circuitjax.ablate(
            model, SPANS, top_features, ablation="mean", **how
        ).metric,
        "feature_swaps": sharding.fetch(circuitjax.patch(model, SPANS, top_features)),
        "spans": spans.by_place().mean,
        "links": sharding.fetch(circuitjax.patch(model, SPANS, links, ablation="span_mean")),
        "partners": circuitjax.ablate(
            model, SPANS, by_span, ablation="counterfactual", **how
        ).metric,
        "edges": edges.mean,
        "nodes": circuitjax.attribute(model, TASK, batch_size=3, **how).per_example,
        "means": circuitjax.ablate(model, TASK, keep, ablation="mean", **how).metric,
        "swaps": circuitjax.ablate(model, TASK, keep, ablation="counterfactual", **how).metric,
        "curve": found.curve["value"].to_numpy(),
        "acdc": circuitjax.attribute(model, TASK, level="edge", method=acdc, **how).kept,
        "graphs": graphs.deleted,
    }


def main(folder, out, shards, port=None, process=0):
    if port:
        cluster.join(f"127.0.0.1:{port}", 2, int(process))
    tuning.ACCELERATOR = dataclasses.replace(tuning.ACCELERATOR, host_stacking_bytes=0)
    model = circuitjax.load_model(folder, model_shards=int(shards))
    model.save(saved := Path(out).parent / "saved")
    before, model = (
        model,
        dataclasses.replace(
            circuitjax.load_model(saved, model_shards=int(shards)), folder=model.folder
        ),
    )
    for old, new in zip(
        *map(jax.tree.leaves, (before.transformer, model.transformer)), strict=True
    ):
        assert old.sharding == new.sharding
    is_accelerator = model.transformer.tuning.name == "accelerator"
    found = results(model, Path(out) / "runs", every_job=is_accelerator)
    if port:  # A finished run comes from the first process's folder, which the other does not see.
        again = circuitjax.prune(model, TEXTS, repeat=True, out=Path(out) / "runs/graphs")
        np.testing.assert_array_equal(again.deleted, found["graphs"])
    held = model.transformer.blocks.up.weight[...].addressable_shards[0].data.shape
    Path(out).mkdir(exist_ok=True)
    mesh = sharding.mesh_of(model.transformer).devices.shape
    np.savez(Path(out) / "results.npz", mesh=mesh, held=held, **found)


if __name__ == "__main__":
    main(*sys.argv[1:])
