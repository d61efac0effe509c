"""Where unfinished work is kept, and the one loop that saves and resumes it."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path

import tqdm

from circuitjax import storage
from circuitjax.hardware import cluster, sharding
from circuitjax.passes.loop import Loop, State
from circuitjax.runs import saved
from circuitjax.runs.checkpoints import Checkpoints
from circuitjax.runs.progress import announce, progress_bar
from circuitjax.runs.rows import Rows, SparseRows


@dataclasses.dataclass(frozen=True)
class Workspace:
    """A folder, and whether to show progress. With no folder, nothing is saved or found."""

    folder: Path | None = None
    progress: bool = False

    def __truediv__(self, name: str) -> "Workspace":
        return Workspace(None if self.folder is None else self.folder / name, self.progress)

    def run(self, loop: Loop, bar: tqdm.tqdm | None = None) -> State:
        """Runs a loop from its saved state, which it saves again every so often.

        The loop gets a progress bar of its own, unless it is to advance a longer one.
        """
        folder = (self / loop.name).folder if loop.name else None
        checkpoints, rows = Checkpoints(folder), None
        if loop.rows_shape:
            rows = (SparseRows if loop.is_sparse else Rows)((self / "rows").folder, loop.rows_shape)
            if not rows.is_resumed:  # The state counts rows as done that are no longer there.
                saved.remove(folder)
                rows.reset()
        steps = loop.steps(checkpoints.load())
        step, before = next(steps), 0 if bar is None else bar.n
        with contextlib.ExitStack() as stack:
            if bar is None:
                own = progress_bar(
                    loop.total, loop.label, loop.unit, show=self.progress, done=step.done
                )
                bar = stack.enter_context(own)
            while True:
                try:
                    step = next(steps)
                except StopIteration as end:
                    result = sharding.fetch(end.value or step.state())
                    return result | {"rows": rows.whole()} if rows else result
                for indices, values in step.rows:
                    assert rows is not None
                    rows.write(indices, values)
                bar.set_description(loop.label + step.note, refresh=False)
                bar.miniters = 0  # Redraws by the clock, even if the bar has not moved.
                bar.update(before + step.done - bar.n)
                checkpoints.offer(step.state)

    def once(self, name: str, compute: Callable[[], State]) -> State:
        """The arrays that `compute` gives or gave before. Then deletes the subfolder `name`."""
        if not (arrays := self.read(f"{name}.npz")):
            self.write(f"{name}.npz", arrays := compute())
        (self / name).clean_up()
        return arrays

    def read(self, name: str, unshared: str = "") -> State | None:
        """A saved `.npz`, as `saved.read` gives it."""
        return None if self.folder is None else saved.read(self.folder / name, unshared)

    def read_all(self) -> list[State]:
        """Every whole `.npz` in the folder."""
        if (folder := self.folder) is None:
            return []
        names = cluster.agreed(lambda: sorted(path.name for path in folder.glob("*.npz")))
        return [arrays for name in names if (arrays := self.read(name))]

    def write(self, name: str, arrays: State) -> None:
        if self.folder is not None:
            storage.write_arrays(self.folder / name, **arrays)

    def clean_up(self) -> None:
        """Removes state that is no longer needed. If NFS or Windows refuses, the run goes on."""
        with contextlib.suppress(OSError):
            saved.remove(self.folder)

    def announce(self, message: str) -> None:
        announce(message, self.progress)
