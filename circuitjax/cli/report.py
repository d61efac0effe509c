"""Redraws a run's report.html and figures from its files. Needs no model.

Example: circuitjax report runs/ioi
"""

from absl import flags


def define(values: flags.FlagValues) -> None:
    """The command has no flags."""


def run(values: flags.FlagValues, folder: str) -> None:
    """Draws the report and prints its path."""
    from circuitjax.reports.draw import write_report

    print(write_report(folder))
