"""Runs an experiment's grid of cells, one run each. It imports JAX, so import it inside `run`."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from circuitjax import storage
from circuitjax.cli import loading, reuse
from circuitjax.errors import InputError
from circuitjax.reports import draw
from circuitjax.runs.folder import open_run
from circuitjax.runs.grid import Cell, Grid, Merge
from circuitjax.studies.grids import reuse as reuse_grids


def run(
    values: flags.FlagValues,
    command: str,
    cells: Sequence[Cell],
    request: Any,
    work: Callable[[Cell, Path], object],
    merge: Merge,
    merge_options: Any = None,
) -> None:
    """Runs this job's cells, then merges and reports all. Fails if any of its own did."""
    request = [request, values.matmul_precision]
    grid = Grid(Path(values.out or "").expanduser(), command, cells, request)
    own = grid.shard(values.shard_index, values.num_shards)
    loading.announce_devices(values)
    if values.dry_run:
        failed = [cell.label for cell in own if not _plan(cell, work)]
    else:
        failed = grid.run(own, work)
        with open_run(grid.folder, command, {}, wait=True) as current:
            missing = (
                grid.merge(current, merge, merge_options) if storage.is_first_process() else None
            )
            if missing is None:
                print("No cell is finished, so no tables were written.")
            else:
                draw.ensure_report(grid.folder)
                count = f"{len(cells) - len(missing)} of {len(cells)} cells"
                print(f"The merged tables of {count} and report.html are in {values.out}")
    if failed:
        raise InputError(f"Failed: {', '.join(failed)}. The same command does only what is left.")


def run_reuse(
    values: flags.FlagValues, experiment: reuse_grids.Experiment, cells: Sequence[Cell]
) -> None:
    """A cell is one model on all the tasks, since the study ablates each task's set on the rest."""
    settings = reuse.settings_of(values)
    flops: collections.Counter[str] = collections.Counter()

    def work(cell: Cell, folder: Path) -> None:
        source = loading.find_named_model(values, cell.model, cell.revision, cell.dtype)
        job = reuse.job_of(values, source, settings)
        loading.run_or_plan(values, source, job, folder)
        if values.dry_run:
            flops.update(job.arithmetic())

    request = values.tasks, dataclasses.asdict(settings) | {"batch_size": None}
    merge = functools.partial(reuse_grids.merge, experiment)
    run(values, experiment.command, cells, request, work, merge)
    loading.print_arithmetic(flops, values.tflops, " of all these cells")


def _plan(cell: Cell, work: Callable[[Cell, Path], object]) -> bool:
    print(f"\n{cell.label}")
    try:
        work(cell, Path())
    except InputError as error:
        print(f"  {error}")
        return False
    return True
