"""Every case of the benchmark, by suite."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from circuitjax.errors import InputError

from . import workload
from .cases import NARROW_PEAK, PEAK, Case, Sizes

SUITES = ("secant", "attribution", "hard", "sweep", "notebook", "methods", "growth", "commands")
# bfloat16 keeps eight bits of each factor, and the largest scores are about 10.
_NARROW_TOLERANCE = 0.5
# For logits, and for sums of a few edges each.
_LOGIT_TOLERANCE = 1e-3
_TORCH: dict[str, Any] = {"environment": "torch"}

# Makes a case of one suite, from its other fields.
Maker = Callable[..., Case]


def all_cases(sizes: Sizes) -> list[Case]:
    """Every case, each after its reference."""
    machine = [
        Case("machine", PEAK, "peak.xla"),
        Case("machine", NARROW_PEAK, "peak.xla", {"dtype": "bfloat16"}),
        Case("machine", "peak_torch", "peak.pytorch", environment="torch"),
    ]
    suites = _secant, _attribution, _hard, _sweep, _notebook, _methods, _growth, _commands
    made = (
        cases(functools.partial(Case, name), sizes)
        for name, cases in zip(SUITES, suites, strict=True)
    )
    return [*machine, *itertools.chain(*made)]


def choose(
    sizes: Sizes, suites: Sequence[str], names: Sequence[str], *, with_peers: bool
) -> list[Case]:
    """The named cases, or else the suites', with their references and the machine's peak."""
    cases = all_cases(sizes)
    _check_known("suite", suites, SUITES)
    _check_known("case", names, [case.name for case in cases])
    if names:
        asked = [case for case in cases if case.name in names]
        if not with_peers and any(case.is_peer for case in asked):
            raise InputError("A peer's case needs --peers=DIR, a folder for its environment.")
    else:
        asked = [case for case in cases if case.suite in ("machine", *suites)]
        asked = [case for case in asked if with_peers or not case.is_peer]
    needed = {PEAK, *(case.name for case in asked)}
    for case in 2 * cases[::-1]:  # A reference can have one of its own.
        if case.name in needed:
            needed |= {name for name in (case.reference, case.peaks[0]) if name}
    return [case for case in cases if case.name in needed]


def schedule(cases: Sequence[Case]) -> list[Case]:
    """The cases, with XLA's peak again after each suite: a machine's speed drifts."""
    peaks = [case for case in cases if case.suite == "machine"]
    turns: list[Case] = []
    for suite, members in itertools.groupby(cases, lambda case: case.suite):
        turns += [*members, *(peaks[:1] if suite in SUITES else [])]
    return turns


def _check_known(kind: str, names: Sequence[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise InputError(f"There is no {kind} {name!r}. Choose from {', '.join(known)}.")


def _pairs(sizes: Sizes, divisor: int = 1, **more: Any) -> dict[str, Any]:
    return {"count": max(1, sizes.num_examples // divisor), "repeats": sizes.repeats, **more}


def _secant(case: Maker, sizes: Sizes) -> Iterator[Case]:
    for name, pairs, divisor in ("secant", "ioi", 1), ("secant_apart", "apart", 4):
        hooks, reference = f"hooks_ig_{pairs}", f"ig_reference_{pairs}"
        ours = _pairs(sizes, divisor, pairs=pairs, method="secant")
        theirs = _pairs(sizes, 8, pairs=pairs, method="eap_ig")
        yield case(name, "attribution.edges", ours, baselines=(hooks,))
        yield case(reference, "attribution.integrated_nodes", {"count": 4, "pairs": pairs})
        yield case(hooks, "hooks.nodes", theirs, reference=reference, **_TORCH)
    yield case("secant_costs", "secant.costs", _pairs(sizes, 4))


def _attribution(case: Maker, sizes: Sizes) -> Iterator[Case]:
    whole, few = _pairs(sizes), {"count": sizes.peer_examples, "repeats": sizes.repeats}
    lens, auto = {"environment": "transformer_lens"}, {"environment": "auto_circuit"}
    yield case("nodes", "attribution.nodes", whole, baselines=("hooks_nodes", "lens_nodes"))
    peers = "hooks_nodes", "lens_edges", "auto_circuit_edges"
    yield case("edges", "attribution.edges", whole, reference="nodes", baselines=peers)
    yield case("hooks_nodes", "hooks.nodes", _pairs(sizes, 2), reference="nodes", **_TORCH)
    yield case("edge_reference", "attribution.edge_reference", {"count": few["count"]})
    yield case("lens_nodes", "lens.nodes", few, reference="nodes", **lens)
    yield case("lens_edges", "lens.edges", few | {"count": 1}, reference="edge_reference", **lens)
    yield case("auto_circuit_edges", "auto_circuit.edges", few, reference="edge_reference", **auto)


def _hard(case: Maker, sizes: Sizes) -> Iterator[Case]:
    apart, hooks = _pairs(sizes, 4, pairs="apart"), ("hooks_apart",)
    yield case("apart", "attribution.nodes", apart, baselines=hooks)
    yield case("hooks_apart", "hooks.nodes", apart, reference="apart", **_TORCH)
    for name, how in (
        ("mixed_lengths", {"pairs": "arc"}),
        ("both_ways", {"pairs": "both_ways"}),
        ("grouped_query", {"model": workload.GROUPED_MODEL}),
    ):
        arguments = _pairs(sizes, 2, **how)
        yield case(name, "attribution.nodes", arguments)
        alone = how | {"count": arguments["count"]}
        yield case(f"{name}_alone", "attribution.alone", alone, reference=name)
    narrow = {"reference": "nodes", "tolerance": _NARROW_TOLERANCE, "peaks": (NARROW_PEAK,)}
    yield case("bfloat16", "attribution.nodes", _pairs(sizes, 2, dtype="bfloat16"), **narrow)


def _sweep(case: Maker, sizes: Sizes) -> Iterator[Case]:
    pairs = {"count": sizes.sweep_examples, "repeats": sizes.repeats}
    ours, theirs = (pairs | {"masks": max(1, sizes.num_masks // x)} for x in (1, 3))
    precise = {"count": sizes.sweep_examples, "masks": min(4, theirs["masks"])}
    yield case("float64", "hooks.precise_sweep", precise, **_TORCH)
    yield case("sweep", "sweep.sweep", ours, reference="float64", baselines=("hooks_sweep",))
    yield case("hooks_sweep", "hooks.sweep", theirs, reference="float64", **_TORCH)
    yield case("circuits", "circuits.circuits", pairs, baselines=("auto_circuit_circuits",))
    few = pairs | {"count": min(sizes.peer_examples, sizes.sweep_examples)}
    auto = {"environment": "auto_circuit", "reference": "circuits"}
    yield case("auto_circuit_circuits", "auto_circuit.circuits", few | {"repeats": 1}, **auto)


def _notebook(case: Maker, sizes: Sizes) -> Iterator[Case]:
    both = "loop", "batch", "generate"
    for prefix, model, jobs in (
        ("", workload.MODEL, (*both, "edits", "short", "generate_many", "lens")),
        ("grouped_", workload.GROUPED_MODEL, both),
    ):
        for job in jobs:
            name, repeats = prefix + job, {"batch": 1, "short": 20}.get(job, sizes.repeats)
            how = {"model": model, "job": job, "repeats": repeats}
            yield case(name, "notebook.run", how | {"tool": "ours"}, baselines=(f"torch_{name}",))
            checked = {"reference": name, "tolerance": _LOGIT_TOLERANCE, **_TORCH}
            yield case(f"torch_{name}", "notebook.run", how | {"tool": "theirs"}, **checked)


def _methods(case: Maker, sizes: Sizes) -> Iterator[Case]:
    ours = {"count": sizes.peer_examples, "repeats": sizes.repeats}
    yield case("exact", "attribution.exact", ours, baselines=("hooks_exact",))
    theirs = ours | {"count": max(1, sizes.peer_examples // 2)}
    yield case("hooks_exact", "hooks.exact", theirs, reference="exact", **_TORCH)
    texts = {"count": min(sizes.num_texts, sizes.num_examples), "repeats": sizes.repeats}
    yield case("graphs", "graphs.short_prompts", texts, baselines=("hooks_graphs",))
    checked = {"reference": "graphs", "tolerance": _LOGIT_TOLERANCE, **_TORCH}
    yield case("hooks_graphs", "graph_hooks.short_prompts", texts, **checked)
    yield case("long_graph", "graphs.long_prompt")
    yield case("features", "features.costs", _pairs(sizes, 2, command_count=sizes.num_examples))
    yield case("functions", "calls.functions", {"small": 4, "large": sizes.sweep_examples})


def _growth(case: Maker, sizes: Sizes) -> Iterator[Case]:
    few = {"count": sizes.peer_examples, "repeats": 1}
    generation = {"tool": "ours", "model": workload.MODEL, "job": "generate", "repeats": 1}
    for name, function, arguments, size, least in (
        ("many_pairs", "attribution.edges", few, "count", max(1, sizes.num_examples // 5)),
        ("long_pairs", "attribution.edges", few | {"pairs": "apart"}, "copies", 1),
        ("many_masks", "sweep.sweep", few, "masks", 8),
        ("long_generation", "notebook.run", generation, "tokens", 64),
    ):
        yield case(f"{name}_tenth", function, arguments | {size: least})
        yield case(name, function, arguments | {size: 10 * least}, tenth=f"{name}_tenth")


def _commands(case: Maker, sizes: Sizes) -> Iterator[Case]:
    yield case("tested_circuit", "startup.tested_circuit")
    yield case("commands", "calls.commands")
    yield case("many_texts", "search.many_texts", {"count": sizes.num_texts})
    yield case("one_text", "search.many_texts", {"count": 1})
    if "CIRCUITJAX_REFERENCE_DATA" in os.environ:  # That folder has the published graphs.
        yield case("paths", "paths.resampled", {"count": 40_000, "flags": []})
