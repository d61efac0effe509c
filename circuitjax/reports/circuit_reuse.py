"""The report of the reuse study over several models."""

from collections.abc import Iterator
from pathlib import Path

from circuitjax.reports import charts
from circuitjax.reports.page import Section
from circuitjax.reports.reuse_grid import Tables, write_grid_page
from circuitjax.reports.reuse_labels import K
from circuitjax.studies.reuse.paper import at_threshold

_ONLY_INFORMATIVE = "Tasks that a model cannot do, and empty sets, are left out."


def write(folder: Path) -> None:
    """Draws the report from the merged tables."""
    write_grid_page(folder, "Circuit reuse across models", "model", _figures)


def _figures(tables: Tables, top_k: float, threshold: float) -> Iterator[Section]:
    for name, place in (("reuse", "top"), ("necessity", "bottom")):
        if name in tables:
            frame = at_threshold(tables[name], 97)
            text = f"At P = {frame['P'].iloc[0]}, with 95% intervals."
            if name == "necessity":
                text = f"{text} {_ONLY_INFORMATIVE}"
                frame = charts.blank(frame, name, frame["empty"] | ~frame["can_do"])
            figure = charts.lines(frame, K, name, "model", "task", label=name)
            yield Section(f"{name.capitalize()} (Figure 2, {place})", text, None, figure, name)

    where = f"At P = {threshold:g}%."
    at_p = {name: t[t["threshold"] == threshold] for name, t in tables.items() if "threshold" in t}
    if "specificity" in at_p:
        frame = at_p["specificity"][at_p["specificity"]["top_k"] == top_k]
        frame = charts.stack(frame, "set", own_drop="own", other_drop="others'")
        frame = charts.blank(frame, "value", frame["empty"] | ~frame["can_do"])
        figure = charts.bars(frame, "task", "value", "set", "model", label="drop")
        text = (
            f"At K = {top_k:g}% and P = {threshold:g}%. A task is left out if the model cannot do "
            "it or its own set is empty. Another task's empty set counts as no drop."
        )
        title = "A task's own set against the others' (Figure 4)"
        yield Section(title, text, None, figure, "specificity")
    if "overlap" in at_p:
        figure = charts.matrices(
            at_p["overlap"], "task", "other", "jaccard", "K", row="model", label="Jaccard (%)"
        )
        yield Section("Overlap between tasks (Figure 6)", where, None, figure, "overlap")
    if "layers" in tables:
        figure = charts.lines(
            tables["layers"], "layer", "cumulative", "task", "K", row="model", label="share"
        )
        yield Section("Depth (Figure 7)", "Cumulative share by layer.", None, figure, "layers")
