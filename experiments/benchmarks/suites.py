"""Every case of experiments/benchmark.py, by suite."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

from circuitjax.errors import InputError, one_of

from .cases import PEAKS, Case, Maker, peak, with_hooks
from .workload import GROUPED_MODEL, MODEL, SMALL_MODEL, Job

SUITES = ("secant", "attribution", "hard", "sweep", "notebook", "methods", "growth", "commands")
# bfloat16 keeps eight bits of each factor, and the largest scores are about 10.
_NARROW_TOLERANCE = 0.5
# For logits, and for sums of a few edges each.
_LOGIT_TOLERANCE = 1e-3


def _size(default: int, about: str) -> Any:
    return dataclasses.field(default=default, metadata={"about": about})


@dataclasses.dataclass(frozen=True)
class Sizes:
    """How much work the cases do. A baseline never takes more than circuitjax does."""

    num_examples: int = _size(256, "Pairs that circuitjax scores. Slower cases take a part.")
    peer_examples: int = _size(8, "Pairs for a peer, and for exact patching.")
    repeats: int = _size(2, "Timed passes of each case but the commands.")
    sweep_examples: int = _size(64, "Pairs in a sweep.")
    num_masks: int = _size(24, "Masks in circuitjax's sweep. PyTorch's takes a third.")
    num_texts: int = _size(32, "Texts that are searched together, or get attribution graphs.")
    num_lines: int = _size(1000, "Lines in a survey.")

    def job(self, divisor: int = 1, **fields: Any) -> Job:
        """A timed job on a part of the pairs."""
        return Job(count=max(1, self.num_examples // divisor), repeats=self.repeats).but(**fields)


def all_cases(sizes: Sizes) -> list[Case]:
    """Every case, each after its reference."""
    cases = [*map(peak, PEAKS), Case("machine", "peak_torch", "peak.pytorch", environment="torch")]
    suites = _secant, _attribution, _hard, _sweep, _notebook, _methods, _growth, _commands
    for name, suite in zip(SUITES, suites, strict=True):
        cases += suite(functools.partial(Case, name), sizes)
    return cases


def choose(
    sizes: Sizes, suites: Sequence[str], names: Sequence[str], *, with_peers: bool
) -> list[Case]:
    """The named cases, or else the suites', with their references and the machine's peak."""
    cases = all_cases(sizes)
    for suite in suites:
        one_of("A suite", suite, SUITES)
    for name in names:
        one_of("A case", name, [case.name for case in cases])
    if names:
        asked = [case for case in cases if case.name in names]
        if not with_peers and any(case.is_peer for case in asked):
            raise InputError("A peer's case needs --peers=DIR, a folder for its environment.")
    else:
        asked = [case for case in cases if case.suite in ("machine", *suites)]
        asked = [case for case in asked if with_peers or not case.is_peer]
    needed = {PEAKS["float32"], *(case.name for case in asked)}
    for case in reversed(cases):  # A reference can have one of its own.
        if case.name in needed:
            needed |= {name for name in (case.reference, case.peaks[0]) if name}
    return [case for case in cases if case.name in needed]


def schedule(cases: Sequence[Case]) -> list[Case]:
    """The cases, with XLA's peak again after each suite: a machine's speed drifts."""
    turns: list[Case] = []
    for suite, members in itertools.groupby(cases, lambda case: case.suite):
        turns += members
        if suite != "machine":
            turns.append(peak("float32"))
    return turns


def _secant(case: Maker, sizes: Sizes) -> Iterator[Case]:
    for name, pairs, divisor in ("secant", "ioi", 1), ("secant_apart", "apart", 4):
        hooks, reference = f"hooks_ig_{pairs}", f"ig_reference_{pairs}"
        ours = sizes.job(divisor, pairs=pairs, level="edge", method="secant")
        theirs = sizes.job(8, pairs=pairs, method="eap_ig")
        yield case(name, "ours.scores", ours, baselines=(hooks,))
        yield case(reference, "ours.scores", theirs.but(count=4, repeats=0))
        yield case(hooks, "theirs.scores", theirs, environment="torch", reference=reference)
    yield case("secant_costs", "ours.secant_costs", sizes.job(4))


def _attribution(case: Maker, sizes: Sizes) -> Iterator[Case]:
    nodes = case("nodes", "ours.scores", sizes.job(), baselines=("lens_nodes",))
    yield from with_hooks(nodes, count=sizes.job(2).count)
    peers = "hooks_nodes", "lens_edges", "auto_circuit_edges"
    yield case("edges", "ours.scores", sizes.job(level="edge"), reference="nodes", baselines=peers)
    few = sizes.job(count=sizes.peer_examples, level="edge")
    yield case("edge_reference", "ours.scores", few.but(repeats=0), {"per_example": True})
    lens = functools.partial(case, environment="transformer_lens")
    yield lens("lens_nodes", "lens.scores", few.but(level="node"), reference="nodes")
    yield lens("lens_edges", "lens.scores", few.but(count=1), reference="edge_reference")
    auto = functools.partial(case, environment="auto_circuit")
    yield auto("auto_circuit_edges", "auto_circuit.edges", few, reference="edge_reference")


def _hard(case: Maker, sizes: Sizes) -> Iterator[Case]:
    yield from with_hooks(case("apart", "ours.scores", sizes.job(4, pairs="apart")))
    for name, job in (
        ("mixed_lengths", sizes.job(2, pairs="arc")),
        ("both_ways", sizes.job(2, pairs="both_ways")),
        ("grouped_query", sizes.job(2, model=GROUPED_MODEL)),
    ):
        yield case(name, "ours.scores", job)
        yield case(f"{name}_alone", "ours.alone", job, reference=name)
    narrow = sizes.job(2, dtype="bfloat16")
    yield case("bfloat16", "ours.scores", narrow, reference="nodes", tolerance=_NARROW_TOLERANCE)


def _sweep(case: Maker, sizes: Sizes) -> Iterator[Case]:
    job = sizes.job(count=sizes.sweep_examples, masks=sizes.num_masks)
    their_masks = max(1, sizes.num_masks // 3)
    precise = job.but(dtype="float64", masks=min(4, their_masks), repeats=0)
    yield case("float64", "theirs.sweep", precise, environment="torch")
    yield from with_hooks(case("sweep", "ours.sweep", job, reference="float64"), masks=their_masks)
    yield case("circuits", "ours.circuits", job, baselines=("auto_circuit_circuits",))
    few = job.but(count=min(sizes.peer_examples, job.count), repeats=1)
    auto = functools.partial(case, environment="auto_circuit")
    yield auto("auto_circuit_circuits", "auto_circuit.circuits", few, reference="circuits")


def _notebook(case: Maker, sizes: Sizes) -> Iterator[Case]:
    def both_tools(name: str, call: str, job: Job, **limit: float) -> Iterator[Case]:
        ours, theirs = ({"tool": tool, "call": call} for tool in ("ours", "theirs"))
        yield case(name, "notebook.run", job, ours, baselines=(f"torch_{name}",))
        checked = {"environment": "torch", "reference": name, **limit}
        yield case(f"torch_{name}", "notebook.run", job, theirs, **checked)

    common = "loop", "batch", "generate"
    for prefix, model, calls in (
        ("", MODEL, (*common, "edits", "short", "generate_many", "lens")),
        ("grouped_", GROUPED_MODEL, common),
    ):
        for call in calls:
            job = Job(model, tokens=48, repeats={"batch": 1, "short": 20}.get(call, sizes.repeats))
            yield from both_tools(prefix + call, call, job, tolerance=_LOGIT_TOLERANCE)
    yield from both_tools("survey", "survey", Job(count=sizes.num_lines, repeats=1))


def _methods(case: Maker, sizes: Sizes) -> Iterator[Case]:
    exact = sizes.job(count=sizes.peer_examples, method="exact")
    yield from with_hooks(case("exact", "ours.scores", exact), count=max(1, exact.count // 2))
    texts = sizes.job(count=min(sizes.num_texts, sizes.num_examples))
    yield from with_hooks(case("graphs", "ours.graphs", texts, tolerance=_LOGIT_TOLERANCE))
    yield case("long_graph", "ours.long_graph", sizes.job(tokens=1000))
    yield from _transcoders(case, sizes)
    yield from _experts(case, sizes)
    yield case("features", "features.costs", sizes.job(2), {"command_count": sizes.num_examples})
    yield case("functions", "calls.functions", Job(SMALL_MODEL, count=sizes.sweep_examples))


def _transcoders(case: Maker, sizes: Sizes) -> Iterator[Case]:
    """Neither baseline shares work between prompts, so one prompt gives its rate for many."""
    one, ours = Job(tokens=16, repeats=sizes.repeats), "transcoder_graphs.ours"
    baselines = "hooks_transcoders", "tracer_transcoders"
    yield case("transcoders", ours, one, baselines=baselines)
    yield case(
        "many_transcoders", ours, one.but(count=sizes.num_texts, repeats=1), baselines=baselines
    )
    for tool, environment in ("hooks", "torch"), ("tracer", "circuit_tracer"):
        how = {"environment": environment, "reference": "transcoders"}
        yield case(f"{tool}_transcoders", f"transcoder_graphs.{tool}", one, **how)
    yield case("long_transcoders", ours, Job(tokens=1000), {"top_n": 100})


def _experts(case: Maker, sizes: Sizes) -> Iterator[Case]:
    """The first pairs share as much of their prompts as IOI's do, and the others share nothing."""
    apart = sizes.job(pairs="random", tokens=16)
    for name, job in ("experts", apart.but(tokens=32, shared=20)), ("experts_apart", apart):
        yield case(name, "experts.scores", job, baselines=(f"hooks_{name}",))
        few = job.but(count=max(1, job.count * 8 // job.tokens))
        # Rounding may send a token to another expert in one tool, which changes that pair's row.
        checked = {"environment": "torch", "reference": name, "relative": True, "tolerance": 0.01}
        yield case(f"hooks_{name}", "experts.hooked", few, **checked)
    yield case("experts_costs", "experts.costs", apart)


def _growth(case: Maker, sizes: Sizes) -> Iterator[Case]:
    """The smaller scoring runs already fill the two batches that a CPU runs at once."""
    few, apart = Job(count=sizes.peer_examples, level="edge", repeats=1), sizes.job(8).count
    generation = {"tool": "ours", "call": "generate"}
    for name, function, job, arguments, size, least in (
        ("many_pairs", "ours.scores", few, {}, "count", 2 * sizes.job(5).count),
        ("long_pairs", "ours.scores", few.but(pairs="apart", count=apart), {}, "copies", 1),
        ("many_masks", "ours.sweep", few, {}, "masks", 8),
        ("long_generation", "notebook.run", few, generation, "tokens", 64),
    ):
        yield case(f"{name}_tenth", function, job.but(**{size: least}), arguments)
        yield case(name, function, job.but(**{size: 10 * least}), arguments, tenth=f"{name}_tenth")


def _commands(case: Maker, sizes: Sizes) -> Iterator[Case]:
    yield case("tested_circuit", "commands.tested_circuit")
    yield case("commands", "commands.others", Job(SMALL_MODEL))
    yield case("many_texts", "search.command", Job(SMALL_MODEL, count=sizes.num_texts))
    yield case("one_text", "search.command", Job(SMALL_MODEL, count=1))
    if "CIRCUITJAX_REFERENCE_DATA" in os.environ:  # That folder has the published graphs.
        yield case("paths", "commands.skill_paths", Job(count=40_000))
