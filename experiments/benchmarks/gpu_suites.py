"""Every case of experiments/gpu_benchmark.py, by part, with the random weights that it needs."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from circuitjax.models import cost, families
from circuitjax.parts.config import Config

from . import checkpoint, graph_work
from .cases import ONE_CPU, Case, Maker, against_a_cpu, with_hooks
from .workload import Job

# The relative errors that rounding explains. Between two tools in bfloat16, both sides round.
_CPU_LIMITS = {"float32": 1e-3, "bfloat16": 5e-2}
_HOOKS_LIMITS = {"float32": 1e-3, "bfloat16": 2e-1}
_AGREEMENT_LAYERS = 3
_PAIR_PASSES = 3 * Job.tokens  # A pair's scores take this many passes of one token.
_GRAPH_PASSES = 40 * graph_work.TOKENS  # The hooks' graph takes about this many.
_SEARCH_PASSES = 10  # The sampled search takes about as long as this many timed passes.
_HALF_SHARED = {"tokens": 60, "shared": 30}


@dataclasses.dataclass
class Parts:
    """Each part is the method of its name.

    Attributes:
      models: The `config.json` of the `"large"` and of the `"small"` model.
      base: The dtype and the repeats of every job.
      budget: For a dtype, the FLOP of a timed pass, so that a slow card ends as soon as a fast one.
      scratch: Where the weights are written.
    """

    models: Mapping[str, Mapping[str, Any]]
    base: Job
    budget: Mapping[str, float]
    is_cpu: bool
    scratch: Path

    def cases(self, part: str) -> list[Case]:
        """Ours in one process, then the hooks' in another. Each tool has the card to itself."""
        limit = _HOOKS_LIMITS[self.base.dtype]
        case = functools.partial(Case, part, shares_process=True, tolerance=limit, relative=True)
        made = getattr(self, part)(case)
        return sorted(made, key=lambda each: (each.environment, each.variables == ONE_CPU))

    def large(self, case: Maker) -> Iterator[Case]:
        """Scores and sweeps of the large model, beside the hooks."""
        job = self._job("large", 1024)
        yield from with_hooks(case("nodes", "ours.scores", job))
        yield from with_hooks(case("nodes_half_shared", "ours.scores", job.but(**_HALF_SHARED)))
        edges = job.but(level="edge")
        yield case("edges", "ours.scores", edges, reference="nodes", baselines=("nodes",))
        yield from with_hooks(case("sweep", "ours.sweep", job))

    def secant(self, case: Maker) -> Iterator[Case]:
        """Secant scores of the large model's edges, beside our EAP and EAP-IG and the hooks'."""
        edges = self._job("large", 256).but(level="edge")
        for suffix, job in ("", edges), ("_half_shared", edges.but(**_HALF_SHARED)):
            others = eap, eap_ig, _ = f"eap{suffix}", f"eap_ig{suffix}", f"hooks_eap_ig{suffix}"
            yield case(f"secant{suffix}", "ours.scores", job.but(method="secant"), baselines=others)
            yield case(eap, "ours.scores", job)
            integrated = case(eap_ig, "ours.scores", job.but(method="eap_ig"))
            yield from with_hooks(integrated, level="node")
        for tokens in 15, min(500, self._config("large").max_positions):
            job = edges.but(count=16, tokens=tokens)
            yield case(f"secant_memory_{tokens}", "ours.secant_memory", job)

    def small(self, case: Maker) -> Iterator[Case]:
        """Node scores of the small model, beside the hooks."""
        yield from with_hooks(case("small_nodes", "ours.scores", self._job("small", 16_384)))

    def graphs(self, case: Maker) -> Iterator[Case]:
        """Attribution graphs of the small model, beside the hooks."""
        yield from with_hooks(case("graphs", "ours.graphs", self._job("small", 512, _GRAPH_PASSES)))

    def loading(self, case: Maker) -> Iterator[Case]:
        """The large model's weights onto the device."""
        yield case("loading", "ours.loading", self.base.but(model=self._folder("large")))

    def command(self, case: Maker) -> Iterator[Case]:
        """The README's command on the small model, in float32."""
        job = Job(self._folder("small"), count=16 if self.is_cpu else 256)
        yield case("command", "commands.twice_from_cold", job)

    def search(self, case: Maker) -> Iterator[Case]:
        """The greedy search on the small model, in float32."""
        config = self._config("small")
        steps = 1.5 * config.n_layers**2 * (2 * config.n_heads + 1)  # Three receivers in a layer.
        step_flops = cost.token_flops(config) + 2 * config.vocab_size * config.d_model
        count = max(1, int(_SEARCH_PASSES * self.budget["float32"] / (steps * step_flops)))
        yield case("search", "search.sampled", Job(self._folder("small"), count=count))

    def agreement(self, case: Maker) -> Iterator[Case]:
        """Scores and graphs of the small model's first layers, against a CPU's in float32."""
        settings, dtype = self.models["small"], self.base.dtype
        depth = "n_layer" if "n_layer" in settings else "num_hidden_layers"
        shallow = {**settings, depth: min(_AGREEMENT_LAYERS, settings[depth])}
        folder = str(checkpoint.write(self.scratch / "shallow", shallow, dtype))
        yield from against_a_cpu(case, "shallow", self.base.but(model=folder), _CPU_LIMITS[dtype])
        yield case("pruned", "agreement.graphs", Job(folder))
        on_a_cpu = functools.partial(case, variables=ONE_CPU)
        yield on_a_cpu("pruned_on_a_cpu", "agreement.same_graphs", Job(folder), {"other": "pruned"})

    def _job(self, size: str, most: int, passes: int = _PAIR_PASSES) -> Job:
        """As many pairs as the budget allows, each of which takes `passes` of one token."""
        affordable = self.budget[self.base.dtype] / (passes * cost.token_flops(self._config(size)))
        return self.base.but(model=self._folder(size), count=max(2, min(most, int(affordable))))

    def _config(self, size: str) -> Config:
        return families.read_config(self.models[size])

    def _folder(self, size: str) -> str:
        if not (folder := self.scratch / size).exists():
            checkpoint.write(folder, self.models[size], self.base.dtype)
        return str(folder)
