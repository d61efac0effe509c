"""Redraw a run's report.html from its files, or compare runs. It needs no model.

circuitjax report runs/ioi
circuitjax report runs/ioi runs/learned

Any number of runs of `evaluate`, of any models, are compared by their faithfulness curves.
"""

from pathlib import Path

from absl import flags

from circuitjax.cli import options
from circuitjax.cli.declare import Flag, definer
from circuitjax.errors import InputError

FLAGS = {
    "out": Flag(str, "The folder for a comparison. By default A-vs-B, beside A."),
    "survey": Flag(
        str, "A run of `survey`, whose top examples the page's neurons and features show."
    ),
}
define = definer(FLAGS)


def run(values: flags.FlagValues, folder: str, *others: str) -> None:
    """Draws the report and prints its path."""
    from circuitjax.reports import draw

    if not others:
        if values.out:
            raise InputError("--out is for a comparison of runs. One run's report is in it.")
        print(draw.write_report(folder, values.survey))
        return
    if values.survey:
        raise InputError("--survey is for the report of one run.")

    from circuitjax.api.compare_runs import compare_runs
    from circuitjax.reports.compare_runs import findings

    paths = [Path(each).expanduser().resolve() for each in (folder, *others)]
    out = values.out or paths[0].parent / "-vs-".join(path.name for path in paths)
    options.print_findings(findings(compare_runs(folder, others[0], out, others[1:])))
    print(draw.write_report(out))
