"""The report of a reuse run: the paper's figures, and those of the analyses that it lacks."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from circuitjax.figures import charts
from circuitjax.reports.page import Section, write_page
from circuitjax.reports.reuse import reuse_answer, reuse_findings, reuse_members
from circuitjax.runs.folder import read_manifest
from circuitjax.runs.tables import Tables, read_tables

# The K and the P that figures are drawn at, by column.
Where = dict[str, float]

K = "K (%)"
_SOURCE = (
    'The study, and the figure numbers in the headings, are those of Li and Subramani, "How Much '
    'Do Circuits Tell Us?".'
)
_UNABLE_NOTE = "\N{DAGGER} marks a task that the model cannot do."
_FLAG_NOTE = f"{_UNABLE_NOTE} \N{EMPTY SET} marks an empty set. Vertical lines are 95% intervals."
DROPS = {"own_drop": "own", "other_drop": "others'"}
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
    # The figures show one K and P, or one of them against the other. The tables have every K.
    at_p = {name: charts.rows_at(table, {"threshold": threshold}) for name, table in tables.items()}
    where = {"top_k": top_k, "threshold": threshold}
    sections = [
        reuse_members.section(tables, top_k, threshold, manifest.get("sizes")),
        *_consistency(tables, at_p, where),
        *_overlap(at_p, where),
        *_specificity(at_p, where),
        *_composition(tables, where),
    ]
    title = f"Circuit reuse in {manifest['settings']['model']}"
    findings = [*reuse_answer.answer(tables), *reuse_findings.findings(tables), _SOURCE]
    warnings, leading = reuse_findings.cautions(tables), tables["reuse"]["task"].nunique()
    write_page(folder, title, [each for each in sections if each], findings, warnings, (), leading)


def labelled(table: pd.DataFrame) -> pd.DataFrame:
    """Adds the columns that label charts. `marked` is the task, flagged if it cannot be done."""
    labels: dict[str, pd.Series] = {}
    if "top_k" in table:
        labels |= {K: table["top_k"], "K": table["top_k"].map("K = {:g}%".format)}
    if "threshold" in table:
        labels["P"] = table["threshold"].map("{:g}%".format)
    if "circuits" in table:
        labels["made_of"] = table["circuits"].replace(reuse_members.MADE_OF)
    if "task" in table:
        labels["marked"] = table["task"]
    if "can_do" in table:
        labels["marked"] = table["task"].where(table["can_do"], table["task"] + " \N{DAGGER}")
    return table.assign(**labels)


def _consistency(tables: Tables, at_p: Tables, where: Where) -> Iterator[Section]:
    def by_size(name: str, frame: pd.DataFrame) -> Figure | None:
        frame = _with_values(labelled(frame), name, "circuits", "task")
        if frame["top_k"].nunique() < 2:
            return None
        frame = _distinct_thresholds(frame, name)
        return charts.lines(frame, K, name, "P", "marked", row="made_of", label=name, graded=True)

    def accuracies(name: str, **columns: str) -> Figure | None:
        frame = _shown(at_p[name], where, "baseline", "circuits", "task")
        frame = charts.stack(frame, "model", baseline="intact", **columns)
        return _bars(frame, "marked", "model", "made_of", "accuracy")

    yield _section("reuse", "", tables, by_size("reuse", tables["reuse"]))
    for name in "unrelated", "dictionaries", "accuracy":
        if name in tables:
            yield _section(name, "", at_p, None)
    if (table := tables.get("necessity")) is not None:
        figure = by_size("necessity", charts.blank(table, "necessity", table["empty"]))
        yield _section("necessity", "", tables, figure)
        if figure := accuracies("necessity", control="without control", ablated="without shared"):
            text = f"{_at(where)} {_FLAG_NOTE}"
            yield Section(
                "Accuracy without the shared set", text, None, figure, "necessity_accuracy"
            )
    if "sufficiency" in tables:
        figure = accuracies("sufficiency", control="only control", kept="only shared")
        yield _section("sufficiency", _at(where), tables, figure)


def _overlap(at_p: Tables, where: Where) -> Iterator[Section]:
    if "overlap" not in at_p:
        return
    frame, figure = _shown(at_p["overlap"], where, "jaccard", "circuits"), None
    if frame["task"].nunique() > 2:  # Two tasks have one number, which the table gives.
        observed = frame.assign(value=frame["jaccard"], kind=frame["made_of"])
        plain = observed[observed["circuits"] == "plain"]
        chance = charts.stack(plain, "kind", chance="chance", chance_by_kind="chance by kind")
        both = pd.concat([plain, chance, observed]).drop_duplicates(["kind", "task", "other"])
        figure = charts.matrices(both, "task", "other", "value", "kind", label="Jaccard (%)")
    yield _section("overlap", _at(where), at_p, figure)

    sizes = charts.rows_at(at_p["decomposition"], where)
    sizes = sizes.groupby(["circuits", "task", "group"], sort=False, as_index=False)
    means = sizes[["size", "heads", "mlps"]].mean()
    frame = means[
        (means["circuits"] == "plain")
        & means.groupby(["circuits", "group"])["size"].transform("any")
    ]
    frame = frame.assign(group=frame["group"].map(_GROUPS))
    frame = charts.stack(frame, "kind", mlps="MLPs", heads="heads")
    figure = _bars(frame, "task", "kind", "group", "components")
    yield _section("decomposition", _at(where), {"decomposition": means}, figure)


def _specificity(at_p: Tables, where: Where) -> Iterator[Section]:
    text = f"{_at(where)} {_FLAG_NOTE}"
    if "specificity" in at_p:
        frame = charts.stack(_shown(at_p["specificity"], where, "gap", "circuits"), "set", **DROPS)
        yield _section("specificity", text, at_p, _bars(frame, "marked", "set", "made_of", "drop"))
        frame, figure = _shown(at_p["cross_task"], where, "drop", "circuits"), None
        if len(frame := charts.blank(frame, "drop", frame["empty"])):
            axes = "marked", "ablated_task", "drop", "made_of"
            figure = charts.matrices(frame, *axes, label="drop (points)", signed=True)
        yield _section("cross_task", f"{_at(where)} {_UNABLE_NOTE}", at_p, figure)
    if "selective" in at_p:
        frame = at_p["selective"][at_p["selective"]["circuits"] == "plain"]
        frame, figure = frame.assign(group=frame["group"].map(_GROUPS)), None
        if len(frame := _shown(frame, {}, "size", "group", "top_k")):
            drops = {"target_relative": "the task", "others_relative": "the other tasks"}
            frame, axes = charts.stack(frame, "on", **drops), ("marked", "value", "on", "group")
            figure = charts.bars(frame, *axes, row="K", label="relative drop")
        text = f"The figure uses P = {where['threshold']:g}%. {_FLAG_NOTE}"
        yield _section("selective", text, at_p, figure)
    if "variants" in at_p:
        yield _section("variants", "", at_p, None)


def _composition(tables: Tables, where: Where) -> Iterator[Section]:
    if "composition" not in tables:
        return
    frame, figure = _with_values(labelled(tables["composition"]), "mlp_share", "circuits"), None
    if frame["top_k"].nunique() > 1:
        figure = charts.lines(frame, K, "mlp_share", "task", "made_of", label="MLP share")
    yield _section("composition", "", tables, figure)
    frame, figure = _shown(tables["layers"], where, "cumulative", "circuits"), None
    if len(frame):
        axes = "layer", "cumulative", "task", "made_of"
        figure = charts.lines(frame, *axes, label="cumulative share")
    yield _section("layers", f"The figure is at K = {where['top_k']:g}%.", tables, figure)


def _at(where: Where) -> str:
    return f"The figures use K = {where['top_k']:g}% and P = {where['threshold']:g}%."


def _shown(table: pd.DataFrame, where: Where, value: str, *panels: str) -> pd.DataFrame:
    """The rows at one K and P, less the panels in which every set is empty."""
    frame = labelled(charts.rows_at(table, where))
    is_set = frame[value].where(~frame["empty"]) if "empty" in frame else frame[value]
    return _with_values(frame.assign(shown=is_set), "shown", *panels)


def _with_values(frame: pd.DataFrame, value: str, *panels: str) -> pd.DataFrame:
    """Leaves out each row or column of panels that would be blank."""
    for column in panels:
        frame = frame[frame.groupby(column)[value].transform("count") > 0]
    return frame


def _distinct_thresholds(frame: pd.DataFrame, value: str) -> pd.DataFrame:
    """Thresholds whose lines would lie on each other become one line, labelled with all of them."""
    alike: dict[bytes, list[pd.DataFrame]] = {}
    for _, line in frame.groupby("threshold"):
        alike.setdefault(line[value].to_numpy().tobytes(), []).append(line)
    return pd.concat(
        lines[0].assign(P=", ".join(f"{line['threshold'].iloc[0]:g}" for line in lines) + "%")
        for lines in alike.values()
    )


def _bars(frame: pd.DataFrame, x: str, hue: str, column: str, label: str) -> Figure | None:
    return charts.bars(frame, x, "value", hue, column, label=label) if len(frame) else None


def _section(name: str, where: str, tables: Tables, figure: Figure | None) -> Section:
    title, text = _TEXTS[name]
    table = tables[name].replace({"circuits": reuse_members.MADE_OF})
    own = _COLUMNS.get(name, {})
    if own:  # The accuracy of the intact model has its interval in one table only.
        ends = [f"{x}{end}" for x in own for end in ("_low", "_high") if x != "baseline"]
        table = table.filter(["task", "circuits", "top_k", "threshold", *own, *ends])
        text += f" {name}.csv has more columns."
    headings = own | {"threshold": "P (%)"}
    return Section(title, f"{text} {where}".strip(), table, figure, name, headings=headings)


# The columns that are shown of the widest tables, with their headings.
_COLUMNS = {
    "reuse": {"reuse": "Reuse", "circuit_size": "Circuit's size", "shared_size": "Set's size"},
    "necessity": {
        "necessity": "Necessity",
        "baseline": "Accuracy intact",
        "ablated": "Without the set",
        "control": "Without random sets",
        "p_value": "p-value",
        "can_do": "Model can do it",
    },
    "sufficiency": {
        "sufficiency": "Sufficiency",
        "baseline": "Accuracy intact",
        "kept": "Only the set",
        "control": "Only random sets",
        "can_do": "Model can do it",
    },
}


_TEXTS = {
    "reuse": (
        "Reuse (Figure 2, top)",
        "An example's circuit is its top K% of components. A task's shared set is the components "
        "in at least P% of its circuits, and reuse is how much of a circuit that set makes up.",
    ),
    "unrelated": (
        "The control that needs no task",
        "The same prompts were scored with an unrelated word corrupted. In both counts the members "
        "of a task's shared set that are shared there too, and so recur whatever is changed. "
        "The last two columns say how far each kind of change moves the metric, on average.",
    ),
    "dictionaries": (
        "The dictionaries",
        "The share of each site's variance that its dictionary reconstructs on a task's prompts, "
        "and how many features fire at a token. The rest is the error, which is never ablated.",
    ),
    "accuracy": (
        "Can the model do the tasks?",
        "It can if the 95% interval of the best-label accuracy lies above chance, and so does "
        "that of the accuracy in use. Chance is what a model that ignores the question would get.",
    ),
    "necessity": (
        "Necessity (Figure 2, bottom)",
        "Necessity is the accuracy without a random set of as many heads and MLPs, less that "
        "without the shared set, as a share of the intact accuracy. " + _UNABLE_NOTE,
    ),
    "sufficiency": (
        "Sufficiency (Figure 1)",
        "The accuracy with only the shared set kept, or only a matched random set.",
    ),
    "overlap": (
        "Overlap between tasks (Figures 5a and 6)",
        "The Jaccard index of two tasks' shared sets, blank if both are empty. Chance is its "
        "expected value for random sets of as many heads and MLPs; chance by kind also fixes "
        "their head and MLP counts.",
    ),
    "decomposition": (
        "What two tasks share (Figure 10)",
        "The components in both tasks' shared sets or in only one, as the mean over partners.",
    ),
    "specificity": (
        "A task's own set against the others' (Figure 4)",
        "The drop in a task's accuracy without its own shared set, and the mean drop without "
        "each other task's. Specific circuits would make the first the larger. Empty sets, and "
        "those of tasks that the model cannot do, are left out of that mean.",
    ),
    "cross_task": (
        "Every set on every task",
        "The drop in the accuracy of a row's task without the shared set of a column's, blank "
        "where that set is empty.",
    ),
    "selective": (
        "Selective ablation (Figures 5b, 8 and 9)",
        "The drop from removing each part of two tasks' shared sets, as the mean over partners. "
        "A relative drop, with its interval, is the drop divided by the intact accuracy. "
        "Others cannot do counts the other tasks that the model cannot do, which are left out.",
    ),
    "variants": (
        "Are finer or contrastive circuits more specific?",
        "Gap is the fall in a task's accuracy without its own shared set, minus the mean fall "
        "without another task's. It is averaged over the tasks that the model can do and "
        "that have sets to compare, and gain is how far it exceeds the gap of heads and MLPs. "
        "The verdict rests on gain, not overlap.",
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
