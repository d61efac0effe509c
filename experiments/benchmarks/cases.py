"""What the benchmark runs, how large, and what each case is compared with."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from circuitjax.errors import InputError

SUITES = ("attribution", "sweep", "circuits", "search")
ON_REQUEST = ("paths",)  # Needs the published graphs.
PEAK = "peak_xla"


def _size(default: int, about: str) -> Any:
    return dataclasses.field(default=default, metadata={"about": about})


@dataclasses.dataclass(frozen=True)
class Sizes:
    """How much work the cases do. A baseline never takes more than circuitjax does."""

    num_examples: int = _size(1024, "Pairs that circuitjax scores.")
    hooks_examples: int = _size(256, "Pairs that the PyTorch hooks score.")
    peer_examples: int = _size(16, "Pairs for a peer; TransformerLens's edges take an eighth.")
    repeats: int = _size(3, "Timed passes of an attribution case.")
    sweep_examples: int = _size(64, "Pairs in a sweep.")
    num_masks: int = _size(64, "Masks in circuitjax's sweeps.")
    hooks_masks: int = _size(8, "Masks in the PyTorch sweep.")
    sweep_repeats: int = _size(1, "Timed passes of a sweep.")
    num_texts: int = _size(32, "Two-token texts that are searched together.")


@dataclasses.dataclass(frozen=True)
class Case:
    """One measurement, in one process.

    Attributes:
      function: `module.function` in this package. It returns a dict of JSON values, and its scores
        as the array `rows`, or as `mean`, the mean of the first `examples` rows.
      environment: `jax` or `torch` for this interpreter, or the name of a peer.
      reference: The case whose `rows` this one must reproduce.
      baselines: The cases whose rates this one's is divided by.
      extrapolated: Whether its times are scaled up from a sample.
    """

    suite: str
    name: str
    function: str
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    environment: str = "jax"
    reference: str | None = None
    baselines: tuple[str, ...] = ()
    extrapolated: bool = False

    @property
    def is_peer(self) -> bool:
        """Whether it needs an environment of its own."""
        return self.environment not in ("jax", "torch")


def all_cases(sizes: Sizes) -> list[Case]:
    """Every case, each after its reference."""
    machine = [
        Case("machine", PEAK, "peak.xla"),
        Case("machine", "peak_torch", "peak.pytorch", environment="torch"),
    ]
    return [
        *machine,
        *_attribution(sizes),
        *_sweep(sizes),
        *_circuits(sizes),
        *_search(sizes),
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
    needed = {PEAK, *(case.name for case in asked), *(case.reference for case in asked)}
    return [case for case in cases if case.name in needed]


def _check_known(kind: str, names: Sequence[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise InputError(f"There is no {kind} {name!r}. Choose from {', '.join(known)}.")


def _attribution(sizes: Sizes) -> list[Case]:
    def case(name: str, function: str, arguments: Mapping[str, Any], **rest: Any) -> Case:
        return Case("attribution", name, function, arguments, **rest)

    whole = {"count": sizes.num_examples, "repeats": sizes.repeats}
    quarter = {"count": max(1, sizes.num_examples // 4), "repeats": 1}
    hooks = whole | {"count": min(sizes.hooks_examples, sizes.num_examples)}
    few = whole | {"count": min(sizes.peer_examples, sizes.num_examples)}
    fewest = {"count": max(1, few["count"] // 8), "repeats": 1}
    return [
        case("nodes", "attribution.nodes", whole, baselines=("hooks_nodes", "lens_nodes")),
        case(
            "edges",
            "attribution.edges",
            whole,
            reference="nodes",
            baselines=("hooks_nodes", "lens_edges", "auto_circuit_edges"),
        ),
        case("hooks_nodes", "hooks.nodes", hooks, environment="torch", reference="nodes"),
        case("nodes_quarter", "attribution.nodes", quarter),
        case("edges_quarter", "attribution.edges", quarter),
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
        case("first_result", "startup.first_result", {"count": min(16, sizes.num_examples)}),
        case("readme_command", "startup.readme_command", {}),
    ]


def _sweep(sizes: Sizes) -> list[Case]:
    def case(name: str, function: str, arguments: Mapping[str, Any], **rest: Any) -> Case:
        common = {"count": sizes.sweep_examples, "repeats": sizes.sweep_repeats}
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


def _circuits(sizes: Sizes) -> list[Case]:
    def case(name: str, function: str, arguments: Mapping[str, Any], **rest: Any) -> Case:
        return Case("circuits", name, function, arguments, **rest)

    swept = {"count": sizes.sweep_examples, "repeats": sizes.sweep_repeats}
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
        case("eap", "attribution.edges", quarter, baselines=("eap_ig",)),
        case("eap_ig", "attribution.integrated_edges", quarter | {"repeats": 1}),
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
