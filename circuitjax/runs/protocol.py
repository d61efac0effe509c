"""The one protocol of a run: open it, return it if it is finished, or else compute and save."""

import abc
import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar

from circuitjax import storage
from circuitjax.doubts import accepted_in
from circuitjax.errors import noting
from circuitjax.hardware.devices import MemoryEstimate
from circuitjax.models.model import Model
from circuitjax.requests.calls import Running
from circuitjax.runs.folder import STATE, Run, open_run
from circuitjax.runs.progress import Clock

Result = TypeVar("Result")


class Job(abc.ABC, Generic[Result]):
    """One call of a command. A subclass is a dataclass that makes its plan once, on first use.

    Only `compute` may read the model's weights.

    Attributes:
      uses_state: Whether its loops save in the folder `STATE`, which is removed at the end. In a
        job that does not, a user's task may have that name.
    """

    command: ClassVar[str]
    uses_state: ClassVar[bool] = True
    model: Model | None
    batch_size: int | None

    @abc.abstractmethod
    def memory(self) -> list[MemoryEstimate]:
        """The memory of each kind of batch. Refuses what cannot be done or would not fit."""

    def in_batches_of(self, size: int) -> Self:
        """The same job with that `batch_size`."""
        return dataclasses.replace(self, batch_size=size)  # type: ignore[type-var]

    def arithmetic(self) -> dict[str, float]:
        """The FLOPs of each part of the work, by a name for it. A job may not know them."""
        return {}

    @abc.abstractmethod
    def settings(self) -> dict[str, Any]:
        """All that saved work depends on, as JSON values. A folder with other ones is refused."""

    def analysis(self) -> dict[str, Any]:
        """Entries of the manifest that may change within a folder, to give other results."""
        return {}

    def input_warnings(self) -> Sequence[str]:
        """The warnings that were given as its input was read, for the manifest."""
        return ()

    @abc.abstractmethod
    def compute(self, run: Run) -> Result:
        """Does the work that the run has not saved."""

    @abc.abstractmethod
    def save(self, run: Run, result: Result) -> Result:
        """Writes each `run.result`, and adds to the manifest. Returns the result to hand back."""

    @abc.abstractmethod
    def load(self, run: Run) -> Result | None:
        """The result of a finished run, or None if its files no longer hold it."""


class RequestedJob(Job[Result]):
    """A job whose options are one request."""

    request: Running

    @property
    def batch_size(self) -> int | None:  # type: ignore[override]
        return self.request.batch_size

    def in_batches_of(self, size: int) -> Self:
        request = dataclasses.replace(self.request, batch_size=size)
        return dataclasses.replace(self, request=request)  # type: ignore[type-var]


def run_job(job: Job[Result], out: str | os.PathLike[str] | None, progress: bool = True) -> Result:
    """The job's result. With a folder as `out`, the same call carries on from what that holds."""
    job.memory()  # Refuses before any folder is made.
    if out is None:
        return job.compute(Run(progress=progress))
    with open_run(out, job.command, job.settings(), progress=progress) as run:
        analysis = json.loads(storage.to_json(job.analysis()))  # As the manifest would hold it.
        is_alike = all(run.manifest.get(name) == value for name, value in analysis.items())
        result = job.load(run) if run.manifest["finished"] and is_alike else None
        if result is None:
            result = _compute_and_save(job, run, analysis)
        if job.uses_state:
            (run / STATE).clean_up()
        return result


def _compute_and_save(job: Job[Result], run: Run, analysis: dict[str, Any]) -> Result:
    if job.batch_size is None and run.manifest.get("batch_size"):  # It carries on as it began.
        job = job.in_batches_of(run.manifest["batch_size"])
    if not run.finished:  # The whole results of another analysis stay until they are replaced.
        run.mark_unfinished()
    run.record(batch_size=job.batch_size, memory=_planned(job.memory()))
    with noting() as warnings, Clock() as clock:
        result = job.compute(run)
    of_model = job.model.warnings if job.model else ()
    warnings = [*dict.fromkeys([*of_model, *job.input_warnings(), *warnings])]
    timing = _added(clock.timing, run.manifest.get("timing", {}))
    commit = run.manifest["settings"]["model_commit"]
    noted = {"warnings": warnings, "accepted": accepted_in(warnings)}
    with run.finishing(**analysis, **noted, model_commit=commit, timing=timing):
        return job.save(run, result)


def _planned(memory: Sequence[MemoryEstimate]) -> dict[str, Any]:
    peak_gb = max((each.peak for each in memory), default=0) / 1e9
    return {"plan": [*dict.fromkeys(map(str, memory))], "planned_gb": peak_gb}


def _added(seconds: Mapping[str, float], before: Mapping[str, float]) -> dict[str, float]:
    """A folder's timing adds up over its analyses."""
    return {kind: round(each + before.get(kind, 0), 3) for kind, each in seconds.items()}
