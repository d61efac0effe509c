"""Every case of the benchmark, by suite."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from circuitjax.errors import InputError

from . import workload
from .cases import NARROW_PEAK, PEAK, Case, Sizes

SUITES = ("secant", "attribution", "sweep", "hard", "growth", "circuits", "search")
ON_REQUEST = ("rules", "exact", "features", "graphs", "profile", "paths")

# bfloat16 keeps eight bits of each factor, and the largest scores are about 10.
_NARROW_TOLERANCE = 0.5
# In logits, for sums of a few edges each.
_GRAPH_TOLERANCE = 1e-3


def all_cases(sizes: Sizes) -> list[Case]:
    """Every case, each after its reference."""
    machine = [
        Case("machine", PEAK, "peak.xla"),
        Case("machine", NARROW_PEAK, "peak.xla", {"dtype": "bfloat16"}),
        Case("machine", "peak_torch", "peak.pytorch", environment="torch"),
    ]
    return [
        *machine,
        *_secant(sizes),
        *_attribution(sizes),
        _rules(sizes),
        *_exact(sizes),
        _features(sizes),
        *_sweep(sizes),
        *_hard(sizes),
        *_growth(sizes),
        *_circuits(sizes),
        *_graphs(sizes),
        *_search(sizes),
        *_profile(),
        *_paths(),
    ]


def choose(
    sizes: Sizes, suites: Sequence[str], names: Sequence[str], *, with_peers: bool
) -> list[Case]:
    """The named cases, or else the suites', with their references and the machine's peak."""
    cases = all_cases(sizes)
    _check_known("suite", suites, SUITES + ON_REQUEST)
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
    """The cases, with the peaks again after each suite: a machine's speed drifts."""
    peaks = [case for case in cases if case.suite == "machine"]
    turns: list[Case] = []
    for suite, members in itertools.groupby(cases, lambda case: case.suite):
        turns += [*members, *(peaks if suite in SUITES else [])]
    return turns


def _check_known(kind: str, names: Sequence[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise InputError(f"There is no {kind} {name!r}. Choose from {', '.join(known)}.")


def _secant(sizes: Sizes) -> list[Case]:
    def beside_hooks(name: str, pairs: str, count: int) -> list[Case]:
        ours = {"count": count, "repeats": sizes.repeats, "pairs": pairs, "method": "secant"}
        theirs = ours | {"count": max(1, count // 4), "method": "eap_ig"}
        checked = {"count": theirs["count"], "pairs": pairs}
        hooks, reference = f"hooks_ig_{pairs}", f"ig_reference_{pairs}"
        return [
            Case("secant", name, "attribution.edges", ours, baselines=(hooks,)),
            Case("secant", reference, "attribution.integrated_nodes", checked),
            Case("secant", hooks, "hooks.nodes", theirs, environment="torch", reference=reference),
        ]

    count = min(sizes.hard_examples, sizes.num_examples)
    half = {"count": max(1, count // 2), "repeats": sizes.repeats}
    memory = [
        Case("secant", f"memory_{method}_{tokens}", "secant.memory", arguments)
        for tokens, most in ((15, 64), (500, 2))
        for method in ("eap", "secant")
        for arguments in [{"method": method, "tokens": tokens, "count": min(most, count)}]
    ]
    return [
        *beside_hooks("secant", "ioi", count),
        *beside_hooks("secant_apart", "apart", half["count"]),
        Case("secant", "secant_costs", "secant.costs", half),
        *memory,
    ]


def _attribution(sizes: Sizes) -> list[Case]:
    def case(name: str, function: str, arguments: Mapping[str, Any], **rest: Any) -> Case:
        return Case("attribution", name, function, arguments, **rest)

    whole = {"count": sizes.num_examples, "repeats": sizes.repeats}
    tenth = whole | {"count": max(1, sizes.num_examples // 10)}
    hooks = whole | {"count": min(sizes.hooks_examples, sizes.num_examples)}
    few = whole | {"count": min(sizes.peer_examples, sizes.num_examples)}
    fewest = whole | {"count": max(1, few["count"] // 8)}
    return [
        case(
            "nodes",
            "attribution.nodes",
            whole,
            baselines=("hooks_nodes", "lens_nodes"),
            tenth="nodes_tenth",
        ),
        case(
            "edges",
            "attribution.edges",
            whole,
            reference="nodes",
            baselines=("hooks_nodes", "lens_edges", "auto_circuit_edges"),
            tenth="edges_tenth",
        ),
        case("hooks_nodes", "hooks.nodes", hooks, environment="torch", reference="nodes"),
        case("nodes_tenth", "attribution.nodes", tenth),
        case("edges_tenth", "attribution.edges", tenth),
        case("edge_reference", "attribution.edge_reference", {"count": few["count"]}),
        case("lens_nodes", "lens.nodes", few, environment="transformer_lens", reference="nodes"),
        case(
            "lens_edges",
            "lens.edges",
            fewest,
            environment="transformer_lens",
            reference="edge_reference",
        ),
        case(
            "auto_circuit_edges",
            "auto_circuit.edges",
            few,
            environment="auto_circuit",
            reference="edge_reference",
        ),
        case(
            "first_result", "startup.first_result", whole | {"count": min(16, sizes.num_examples)}
        ),
        case("readme_command", "startup.readme_command", {"repeats": sizes.repeats}),
    ]


def _rules(sizes: Sizes) -> Case:
    arguments = {"count": max(1, sizes.num_examples // 8), "repeats": 2 * sizes.repeats + 1}
    return Case("rules", "rules", "rules.costs", arguments)


def _exact(sizes: Sizes) -> list[Case]:
    ours = {"count": min(sizes.peer_examples, sizes.num_examples), "repeats": sizes.repeats}
    theirs = ours | {"count": max(1, ours["count"] // 4)}
    return [
        Case("exact", "exact", "attribution.exact", ours, baselines=("hooks_exact",)),
        Case("exact", "hooks_exact", "hooks.exact", theirs, environment="torch", reference="exact"),
    ]


def _features(sizes: Sizes) -> Case:
    counts = {"count": min(sizes.hard_examples, sizes.num_examples), "repeats": sizes.repeats}
    arguments = counts | {"command_count": min(1000, sizes.num_examples)}
    return Case("features", "features", "features.costs", arguments)


def _sweep(sizes: Sizes) -> list[Case]:
    def case(name: str, function: str, arguments: Mapping[str, Any], **rest: Any) -> Case:
        common = {"count": sizes.sweep_examples, "repeats": sizes.repeats}
        return Case("sweep", name, function, {**common, **arguments}, **rest)

    whole = {"masks": sizes.num_masks}
    few = {"masks": min(sizes.hooks_masks, sizes.num_masks)}
    equal = {"masks": max(1, sizes.num_masks // 4), "copies": 4}
    upper = {"first_layer": 6}
    return [
        case("sweep", "sweep.sweep", whole, baselines=("hooks_sweep",)),
        case("hooks_sweep", "hooks.sweep", few, environment="torch", reference="sweep"),
        case("sweep_equal", "sweep.sweep", equal, reference="sweep", baselines=("sweep",)),
        case("sweep_upper", "sweep.sweep", whole | upper, baselines=("sweep",)),
        case(
            "hooks_sweep_upper",
            "hooks.sweep",
            {"masks": min(2, sizes.num_masks), **upper},
            environment="torch",
            reference="sweep_upper",
        ),
    ]


def _hard(sizes: Sizes) -> list[Case]:
    def case(name: str, function: str, arguments: Mapping[str, Any], **rest: Any) -> Case:
        common = {"count": sizes.hard_examples, "repeats": sizes.repeats}
        return Case("hard", name, function, {**common, **arguments}, **rest)

    def checked(name: str, **arguments: Any) -> list[Case]:
        arguments["count"] = sizes.hard_examples
        alone = Case("hard", f"{name}_alone", "attribution.alone", arguments, reference=name)
        return [case(name, "attribution.nodes", arguments), alone]

    few = {"count": max(1, sizes.hard_examples // 8)}
    apart = {"count": max(1, sizes.hard_examples // 2), "pairs": "apart"}
    hooks = ("hooks_apart",)
    return [
        case("apart", "attribution.nodes", apart, baselines=hooks),
        case("apart_edges", "attribution.edges", apart, reference="apart", baselines=hooks),
        case("hooks_apart", "hooks.nodes", apart, environment="torch", reference="apart"),
        *checked("mixed_lengths", pairs="arc"),
        case("mixed_sweep", "sweep.sweep", few | {"pairs": "arc", "masks": 4}),
        *checked("grouped_query", model=workload.GROUPED_MODEL),
        case(
            "bfloat16",
            "attribution.nodes",
            {"count": min(sizes.hard_examples, sizes.num_examples), "dtype": "bfloat16"},
            reference="nodes",
            tolerance=_NARROW_TOLERANCE,
            peaks=(NARROW_PEAK,),
        ),
    ]


def _growth(sizes: Sizes) -> list[Case]:
    """For the examples, see `nodes_tenth` and `edges_tenth`."""

    def both(name: str, function: str, size: str, least: int, **arguments: Any) -> list[Case]:
        arguments |= {"count": min(16, sizes.sweep_examples), "repeats": sizes.repeats}
        return [
            Case("growth", f"{name}_tenth", function, arguments | {size: least}),
            Case("growth", name, function, arguments | {size: 10 * least}, tenth=f"{name}_tenth"),
        ]

    return [
        *both("long_pairs", "attribution.edges", "copies", 1, pairs="apart"),
        *both("many_masks", "sweep.sweep", "masks", 8),
    ]


def _profile() -> list[Case]:
    hard = ("apart", "apart_edges", "mixed_lengths", "grouped_query", "bfloat16")
    works = ("nodes", "edges", "sweep", "search", *hard)
    return [Case("profile", f"profile_{w}", "profile.shares", {"work": w}) for w in works]


def _circuits(sizes: Sizes) -> list[Case]:
    def case(name: str, function: str, arguments: Mapping[str, Any], **rest: Any) -> Case:
        return Case("circuits", name, function, arguments, **rest)

    swept = {"count": sizes.sweep_examples, "repeats": sizes.repeats}
    few = swept | {"count": min(sizes.peer_examples, sizes.sweep_examples)}
    quarter = {"count": max(1, sizes.num_examples // 4), "repeats": sizes.repeats}
    return [
        case(
            "circuits",
            "circuits.circuits",
            swept,
            baselines=("plain_forward", "auto_circuit_circuits"),
        ),
        case("plain_forward", "circuits.plain_forward", quarter),
        case(
            "auto_circuit_circuits",
            "auto_circuit.circuits",
            few,
            environment="auto_circuit",
            reference="circuits",
        ),
    ]


def _graphs(sizes: Sizes) -> list[Case]:
    arguments = {"count": min(sizes.num_graphs, sizes.num_examples), "repeats": sizes.repeats}
    return [
        Case("graphs", "graphs", "graphs.short_prompts", arguments, baselines=("hooks_graphs",)),
        Case(
            "graphs",
            "hooks_graphs",
            "graph_hooks.short_prompts",
            arguments,
            environment="torch",
            reference="graphs",
            tolerance=_GRAPH_TOLERANCE,
        ),
        Case("graphs", "long_graph", "graphs.long_prompt"),
    ]


def _search(sizes: Sizes) -> list[Case]:
    return [
        Case("search", "many_texts", "search.many_texts", {"count": sizes.num_texts}),
        Case("search", "one_text", "search.one_text"),
        Case("search", "plain_search", "search.plain_search", extrapolated=True),
        Case("search", "long_texts", "search.long_texts", {"count": 8, "tokens": 30}),
        Case("search", "token_scaling", "search.token_scaling"),
    ]


def _paths() -> list[Case]:
    return [
        Case("paths", "paths", "paths.resampled", {"count": 40_000, "flags": ["--nocluster"]}),
        Case("paths", "clustered_paths", "paths.resampled", {"count": 40_000, "flags": []}),
        Case("paths", "refusal", "paths.refusal", {"count": 40_000}),
    ]
