"""The report of a reuse run: the paper's figures, and those of the analyses that it lacks."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from circuitjax.reports import charts, reuse_findings
from circuitjax.reports.page import Section, write_page
from circuitjax.reports.reuse_labels import FLAG_NOTE, UNABLE_NOTE, K, labelled
from circuitjax.runs.folder import read_manifest
from circuitjax.runs.tables import read_tables

_GROUPS = {
    "core": "shared core",
    "task_only": "task only",
    "other_only": "other only",
    "core_control": "control for the core",
}


def write(folder: Path) -> None:
    """Draws the report from the run's tables."""
    manifest, tables = read_manifest(folder), read_tables(folder)
    top_k, threshold = reuse_findings.focus(tables)
    # A figure with a panel for each K has room for one P.
    at_p = {
        name: table[table["threshold"] == threshold] if "threshold" in table else table
        for name, table in tables.items()
    }
    sections = [
        *_consistency(tables, at_p, threshold),
        *_overlap(at_p, top_k, threshold),
        *_specificity(at_p, top_k, threshold),
        *_composition(tables),
    ]
    write_page(
        folder,
        f"Circuit reuse in {manifest['settings']['model']}",
        sections,
        findings=reuse_findings.findings(tables),
        warnings=[*reuse_findings.cautions(tables), *manifest["warnings"]],
    )


def _consistency(
    tables: reuse_findings.Tables, at_p: reuse_findings.Tables, threshold: float
) -> Iterator[Section]:
    def by_size(name: str) -> Section:
        frame = labelled(tables[name])
        if name != "reuse":
            frame = charts.blank(frame, name, frame["empty"])
        figure = charts.lines(
            frame.sort_values("threshold", kind="stable"),
            *(K, name, "P", "marked"),
            row="circuits",
            label=name,
            graded=True,
        )
        return Section(*_TEXTS[name], tables[name], figure, name)

    def accuracies(name: str, title: str, **columns: str) -> Section:
        frame = charts.stack(labelled(at_p[name]), "model", baseline="intact", **columns)
        figure = charts.bars(
            frame, "marked", "value", "model", "K", row="circuits", label="accuracy"
        )
        text = f"At P = {threshold:g}%. {FLAG_NOTE}"
        return Section(title, text, None, figure, f"{name}_accuracy")

    yield by_size("reuse")
    if "accuracy" in tables:
        yield Section(*_TEXTS["accuracy"], tables["accuracy"])
    if "necessity" in tables:
        yield by_size("necessity")
        title = "Accuracy without the shared set"
        yield accuracies("necessity", title, control="without control", ablated="without shared")
    if "sufficiency" in tables:
        section = accuracies("sufficiency", "", control="only control", kept="only shared")
        title, text = _TEXTS["sufficiency"]
        yield Section(
            title, f"{text} {section.text}", tables["sufficiency"], section.figure, "sufficiency"
        )


def _overlap(at_p: reuse_findings.Tables, top_k: float, threshold: float) -> Iterator[Section]:
    if "overlap" not in at_p:
        return
    frame = labelled(at_p["overlap"])
    observed = frame.assign(value=frame["jaccard"], kind=frame["circuits"])
    plain = frame[frame["circuits"] == "plain"]
    chance = charts.stack(plain, "kind", chance="chance", chance_by_kind="chance by kind")
    both = pd.concat([observed[observed["kind"] == "plain"], chance, observed]).drop_duplicates(
        ["kind", "task", "other", "K"]
    )
    figure = charts.matrices(both, "task", "other", "value", "K", row="kind", label="Jaccard (%)")
    yield _section("overlap", f"At P = {threshold:g}%.", at_p, figure)

    sizes = at_p["decomposition"][at_p["decomposition"]["top_k"] == top_k]
    sizes = sizes.groupby(["circuits", "task", "group"], sort=False, as_index=False)
    means = sizes[["size", "heads", "mlps"]].mean()
    frame = means[means["circuits"] == "plain"]
    frame = frame.assign(group=frame["group"].map(_GROUPS))
    frame = charts.stack(frame, "kind", mlps="MLPs", heads="heads")
    figure = charts.bars(frame, "task", "value", "kind", "group", label="components")
    where = f"At K = {top_k:g}% and P = {threshold:g}%."
    yield _section("decomposition", where, {"decomposition": means}, figure)


def _specificity(at_p: reuse_findings.Tables, top_k: float, threshold: float) -> Iterator[Section]:
    where = f"At P = {threshold:g}%. {FLAG_NOTE}"
    if "specificity" in at_p:
        frame = charts.stack(
            labelled(at_p["specificity"]), "set", own_drop="own", other_drop="others'"
        )
        figure = charts.bars(frame, "marked", "value", "set", "K", row="circuits", label="drop")
        yield _section("specificity", where, at_p, figure)
        frame = labelled(at_p["cross_task"])
        figure = charts.matrices(
            charts.blank(frame, "drop", frame["empty"]),
            *("marked", "ablated_task", "drop", "K"),
            row="circuits",
            label="drop (points)",
            signed=True,
        )
        yield _section("cross_task", f"At P = {threshold:g}%. {UNABLE_NOTE}", at_p, figure)
    if "selective" in at_p:
        frame = labelled(at_p["selective"])
        frame = frame[frame["circuits"] == "plain"].assign(group=frame["group"].map(_GROUPS))
        frame = charts.stack(frame, "on", target_drop="the task", others_drop="the other tasks")
        figure = charts.bars(frame, "marked", "value", "on", "K", row="group", label="drop")
        yield _section("selective", where, at_p, figure)
    if "variants" in at_p:
        yield _section("variants", f"At P = {threshold:g}%.", at_p, None)


def _composition(tables: reuse_findings.Tables) -> Iterator[Section]:
    if "composition" in tables:
        frame = labelled(tables["composition"])
        figure = charts.lines(frame, K, "mlp_share", "task", "circuits", label="MLP share")
        yield _section("composition", "", tables, figure)
        frame = labelled(tables["layers"])
        figure = charts.lines(
            frame, "layer", "cumulative", "task", "K", row="circuits", label="cumulative share"
        )
        yield _section("layers", "", tables, figure)


def _section(
    name: str, where: str, tables: reuse_findings.Tables, figure: Figure | None
) -> Section:
    title, text = _TEXTS[name]
    return Section(title, f"{text} {where}".strip(), tables[name], figure, name)


_TEXTS = {
    "reuse": (
        "Reuse (Figure 2, top)",
        "An example's circuit is its top K% of components. A task's shared set is the components "
        "in at least P% of its circuits, and reuse is how much of a circuit that set makes up.",
    ),
    "accuracy": (
        "Can the model do the tasks?",
        "It can if the 95% interval of the best-label accuracy lies above chance, and so does "
        "that of the accuracy in use. Chance is what a model that ignores the question would get.",
    ),
    "necessity": (
        "Necessity (Figure 2, bottom)",
        "The accuracy without a random set of as many heads and MLPs, less the accuracy without "
        "the shared set, over the intact accuracy. Nothing is drawn where that accuracy is zero "
        "or the set is empty. control_reused counts the set's members that a control had to take. "
        + UNABLE_NOTE,
    ),
    "sufficiency": (
        "Sufficiency (Figure 1)",
        "The accuracy with only the shared set kept, or only a matched random set.",
    ),
    "overlap": (
        "Overlap between tasks (Figures 5a and 6)",
        "The Jaccard index of two tasks' shared sets, blank if both are empty. Chance is its "
        "expected value for random sets of the plain sets' sizes; chance by kind also fixes "
        "their head and MLP counts.",
    ),
    "decomposition": (
        "What two tasks share (Figure 10)",
        "The components in both tasks' shared sets or in only one, as the mean over partners.",
    ),
    "specificity": (
        "A task's own set against the others' (Figure 4)",
        "The drop in a task's accuracy without its own shared set, and the mean drop without "
        "each other task's. Specific circuits would make the first the larger.",
    ),
    "cross_task": (
        "Every set on every task",
        "The drop in the accuracy of a row's task without the shared set of a column's, blank "
        "where that set is empty.",
    ),
    "selective": (
        "Selective ablation (Figures 5b, 8 and 9)",
        "The drop from removing each part of two tasks' shared sets, as the mean over partners. "
        "others_cannot_do counts the other tasks that the model cannot do: they dilute that mean.",
    ),
    "variants": (
        "Are neuron or contrastive circuits more specific?",
        "gap is the own-minus-other drop, as the mean over the tasks that the model can do and "
        "that have sets to compare, and gain is how far it exceeds the plain circuits'. The "
        "verdict rests on gain, not overlap.",
    ),
    "composition": (
        "MLPs and heads (Tables 1 and 8 to 13)",
        "The share of an example's circuit that is MLPs, or their neurons.",
    ),
    "layers": (
        "Depth (Figure 7)",
        "The share of an example's circuit that is at or below each layer.",
    ),
}
