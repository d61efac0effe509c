"""What the two experiments of the reuse study do once they have their cells."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from absl import flags

from circuitjax.cli import reuse_flags
from circuitjax.errors import InputError

if TYPE_CHECKING:
    from circuitjax.studies.reuse.grid import Cell, Experiment


def run(values: flags.FlagValues, experiment: "Experiment", cells: Sequence["Cell"]) -> None:
    """Runs, merges and reports. Fails at the end if any cell did."""
    from circuitjax.reports import draw
    from circuitjax.studies.reuse import grid

    settings = reuse_flags.settings(values)
    missing = grid.run_grid(experiment, cells, values.tasks, settings, values.out)
    draw.ensure_report(values.out)
    print(f"The merged tables and report.html are in {values.out}")
    if missing:
        raise InputError(f"The tables lack {', '.join(missing)}. Run again to retry only those.")
