"""Redraw a run's report.html from its files, or compare two runs. It needs no model.

circuitjax report runs/ioi
circuitjax report runs/ioi runs/learned
"""

from pathlib import Path

from absl import flags

from circuitjax.cli import options
from circuitjax.cli.declare import Flag, definer
from circuitjax.errors import InputError

define = definer({"out": Flag(str, "The folder for a comparison. By default A-vs-B, beside A.")})


def run(values: flags.FlagValues, folder: str, other: str | None = None) -> None:
    """Draws the report and prints its path."""
    from circuitjax.reports import draw

    if other is None:
        if values.out:
            raise InputError("--out is for a comparison of two runs. One run's report is in it.")
        print(draw.write_report(folder))
        return

    from circuitjax.api.compare_runs import compare_runs
    from circuitjax.reports.compare_runs import findings

    first, second = (Path(each).expanduser().resolve() for each in (folder, other))
    out = values.out or first.parent / f"{first.name}-vs-{second.name}"
    options.print_findings(findings(compare_runs(folder, other, out)))
    print(draw.write_report(out))
