"""The report of the reuse study over a training run's checkpoints."""

from collections.abc import Iterator
from pathlib import Path

from circuitjax.reports import charts
from circuitjax.reports.page import Section
from circuitjax.reports.reuse_grid import Tables, write_grid_page
from circuitjax.studies.reuse.paper import at_threshold


def write(folder: Path) -> None:
    """Draws the report from the merged tables."""
    title = "Circuit reuse over pretraining"
    write_grid_page(folder, title, "checkpoint", _figures, last_only=True)


def _figures(tables: Tables, top_k: float, threshold: float) -> Iterator[Section]:
    reuse = tables["reuse"][tables["reuse"]["top_k"] == top_k]
    figure = charts.lines(reuse, "checkpoint", "reuse", "P", "task", label="reuse", graded=True)
    text = f"At K = {top_k:g}%, with 95% intervals."
    yield Section("Reuse (Figure 3, top)", text, None, figure, "reuse")

    if "necessity" in tables:
        frame = at_threshold(tables["necessity"], 95)
        frame = frame[frame["top_k"] == top_k]
        text = (
            f"At K = {top_k:g}% and P = {frame['P'].iloc[0]}, with 95% intervals. Necessity is "
            "the gap between the two ablations; it says nothing where the table's can_do is no."
        )
        names = {"baseline": "intact", "control": "without control", "ablated": "without shared"}
        lines = charts.stack(frame, "model", **names)
        figure = charts.lines(lines, "checkpoint", "value", "model", "task", label="accuracy")
        table = frame[["checkpoint", "task", *names, "necessity", "empty", "can_do"]]
        yield Section("Accuracy (Figure 3, bottom)", text, table, figure, "accuracy")
