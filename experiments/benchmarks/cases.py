"""What a case is, and the cases that more than one benchmark has."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from .workload import Job

# For each dtype, the case that measures XLA's best matrix rate.
PEAKS = {"float32": "peak_xla", "bfloat16": "peak_bfloat16"}
ONE_CPU = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", "CIRCUITJAX_TUNING": "cpu"}


@dataclasses.dataclass(frozen=True)
class Case:
    """One measurement.

    Attributes:
      function: `module.function` in this package, which takes the job and the `arguments`. It
        returns a dict of JSON values, with an `error` if a check of its own failed. Its results
        are the array `rows`, or else `mean`, the mean of a row for each pair.
      environment: `jax` or `torch` for this interpreter, or the name of a peer.
      variables: What its process's environment adds.
      shares_process: Whether it runs in one process with its neighbours of the same suite,
        environment and variables. That saves loading, but the peak memory is then of them all.
      reference: The case whose results this one must reproduce.
      tolerance: By how much any number may differ.
      relative: Whether the tolerance is instead a share of the results' norm.
      baselines: The cases whose rates this one's is divided by.
      tenth: The case that is this one with a tenth of the examples, tokens or masks.
    """

    suite: str
    name: str
    function: str
    job: Job = dataclasses.field(default_factory=Job)
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    environment: str = "jax"
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)
    shares_process: bool = False
    reference: str | None = None
    tolerance: float = 2e-4
    relative: bool = False
    baselines: tuple[str, ...] = ()
    tenth: str | None = None

    @property
    def is_peer(self) -> bool:
        """Whether it needs an environment of its own."""
        return self.environment not in ("jax", "torch")

    @property
    def peaks(self) -> tuple[str, ...]:
        """The cases of whose best matrix rate this one's is a share."""
        if self.job.dtype == "bfloat16":
            return (PEAKS["bfloat16"],)
        return PEAKS["float32"], "peak_torch"


# Makes a case of one suite, from its other fields.
Maker = Callable[..., Case]


def peak(dtype: str) -> Case:
    """The case that `PEAKS` names."""
    return Case("machine", PEAKS[dtype], "peak.xla", Job(dtype=dtype))


def with_hooks(ours: Case, **changes: Any) -> tuple[Case, Case]:
    """Our case, and as its baseline the hooks' case of the same job, but for `changes`."""
    theirs = dataclasses.replace(
        ours,
        name=f"hooks_{ours.name}",
        function=f"theirs.{ours.function.partition('.')[2]}",
        job=ours.job.but(**changes),
        environment="torch",
        reference=ours.reference or ours.name,
        baselines=(),
    )
    return dataclasses.replace(ours, baselines=(theirs.name, *ours.baselines)), theirs


def against_a_cpu(case: Maker, prefix: str, job: Job, tolerance: float) -> list[Case]:
    """Scores on the devices, then those of one CPU in float32, which must be near them."""
    # Pairs without a shared start, and pairs with one.
    jobs = {
        f"{prefix}_nodes": job.but(count=4, tokens=32, shared=0),
        f"{prefix}_edges": job.but(count=12, tokens=15, shared=8, level="edge"),
    }
    cases = [case(name, "agreement.scores", each) for name, each in jobs.items()]
    for name, each in jobs.items():
        plain = each.but(dtype="float32", model_shards=1)
        how = {"variables": ONE_CPU, "reference": name, "tolerance": tolerance, "relative": True}
        cases.append(case(f"{name}_on_a_cpu", "agreement.scores", plain, **how))
    return cases
