"""A run's `report.html`: one file, with its figures inside, that works offline."""

import base64
import contextlib
import dataclasses
import io
import json
import re
import warnings as warning_filters
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from circuitjax import storage
from circuitjax.errors import InputError
from circuitjax.figures import place_labels, values, viewer
from circuitjax.figures.display import counted, shared_name
from circuitjax.runs.folder import DRAWN, FIGURES, MANIFEST, PAGE, read_manifest, remove_report

_BOOKKEEPING = (
    *("files", "tables", "text_columns", "state", "finished"),
    *("warnings", "sample_warnings", "example_prompts"),
)
_PATHS = re.compile(r".*model|settings\.(first|second|run_\d+)")  # Shown by their last names.
_MOST_ROWS = 500
_LEADING = 3
_MISSING = "\N{EN DASH}"
_DOTS_PER_INCH, _PIXELS_PER_INCH = 130, 96
# The page's text is set by the browser, which has fonts for more scripts. The salt fixes the ids.
_SVG: Any = {"svg.fonttype": "none", "svg.hashsalt": "circuitjax"}
_HEADINGS = {
    "top_k": "K (%)",
    "circuits": "Made of",
    "cpr": "CPR",
    "cmd": "CMD",
    "mlps": "MLPs",
    "mlp_share": "MLP share",
    "p_value": "p-value",
    "num_eval": "Held-out examples",
    "can_do": "Model can do it",
}
_LOCK = ".report.lock"
_LONGEST_WAIT_S = 300


@dataclasses.dataclass(frozen=True)
class Section:
    """A heading, then text, a figure and a table, each optional. All text is shown as typed.

    Attributes:
      name: The stem of the figure's PNG and PDF files.
      graphs: For the viewer, which takes the figure's place on the page. The page shows the first
        section's. Of a later section with graphs, only the figure is saved.
      is_open: Whether the table is unfolded even under a figure.
      headings: What to call some of the table's columns. A column `x` shares its cells with any
        interval `x_low` to `x_high`.
    """

    title: str
    text: str = ""
    table: pd.DataFrame | None = None
    figure: Figure | None = None
    name: str = ""
    graphs: Sequence[viewer.Graph] = ()
    is_open: bool = False
    headings: Mapping[str, str] = dataclasses.field(default_factory=dict)


def write_page(
    folder: str | Path,
    title: str,
    sections: Sequence[Section],
    findings: Sequence[str] = (),
    warnings: Sequence[str] = (),
    examples: Sequence[str] = (),
    leading: int = _LEADING,
) -> Path:
    """Writes `report.html` and `figures/`, and returns the page's path.

    The page starts with the `leading` findings, the warnings with the manifest's, and the example
    prompts, by default the manifest's. The other findings and the manifest follow the sections. An
    earlier page's figures are removed.
    """
    folder = Path(folder).expanduser()
    with _alone(folder):
        parts = _replace_figures(folder, sections)
        manifest = read_manifest(folder) if (folder / MANIFEST).exists() else {}
        settings = list(_flatten({k: v for k, v in manifest.items() if k not in _BOOKKEEPING}))
        models = [text for key, text in settings if _PATHS.fullmatch(key)]

        def shareable(text: str) -> str:
            for model in models:
                text = text.replace(model, shared_name(model))
            return text

        said = dict.fromkeys(map(shareable, [*warnings, *manifest.get("warnings", ())]))
        shown = pd.DataFrame([(k, shareable(x)) for k, x in settings], columns=["setting", "value"])
        html = viewer.render(
            title=shareable(title),
            examples=examples or manifest.get("example_prompts", ()),
            findings=findings[:leading],
            more_findings=findings[leading:],
            warnings=[warning for warning in said if warning not in findings[:leading]],
            sections=parts,
            settings=settings and _cells(shown, {}),
        )
        with storage.atomic(folder / PAGE) as file:
            file.write(html.encode(errors="replace"))
    return folder / PAGE


@contextlib.contextmanager
def _alone(folder: Path) -> Iterator[None]:
    """Waits for any other command that is drawing this report."""
    try:
        with filelock.FileLock(folder / _LOCK, timeout=_LONGEST_WAIT_S):
            yield
    except filelock.Timeout as error:
        raise InputError(
            f"Another command is drawing the report in {folder}. If none is running, delete "
            f"{folder / _LOCK}."
        ) from error


def _replace_figures(folder: Path, sections: Sequence[Section]) -> list[dict[str, Any]]:
    """Removes the old report and saves the new figures. Returns the sections for the template."""
    stems = [section.name or f"figure{i}" for i, section in enumerate(sections, 1)]
    remove_report(folder)
    if drawn := [stem for section, stem in zip(sections, stems, strict=True) if section.figure]:
        with storage.atomic(folder / FIGURES / DRAWN) as file:
            file.write("".join(f"{stem}.png\n{stem}.pdf\n" for stem in drawn).encode())
    parts: list[dict[str, Any]] = []
    for section, stem in zip(sections, stems, strict=True):
        table = None if section.table is None else _cells(section.table, section.headings)
        figure, is_replaced = section.figure, bool(section.graphs)
        chart = figure and _save_figure(figure, folder / FIGURES, stem, is_replaced)
        if not (parts and is_replaced):
            parts.append(vars(section) | {"table": table, "chart": chart})
    return parts


def _save_figure(figure: Figure, folder: Path, stem: str, is_replaced: bool) -> dict[str, Any]:
    """Saves a PNG and a PDF. Returns the figure for the page, unless the viewer replaces it."""
    with warning_filters.catch_warnings():
        warning_filters.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently")
        place_labels.in_any_script(figure).set_dpi(_DOTS_PER_INCH)
        if engine := figure.get_layout_engine():  # Lay out once, or each file is drawn twice.
            engine.execute(figure)
            figure.set_layout_engine(None)
        for kind, metadata in ("png", {}), ("pdf", {"CreationDate": None}):
            with storage.atomic(folder / f"{stem}.{kind}") as file:
                figure.savefig(file, format=kind, dpi=_DOTS_PER_INCH, metadata=metadata)
        if is_replaced:
            return {}
        with matplotlib.rc_context(_SVG):
            figure.savefig(
                svg := io.BytesIO(), format="svg", dpi=_DOTS_PER_INCH, metadata={"Date": None}
            )
    image = base64.b64encode(svg.getvalue().replace(b"'DejaVu Sans'", b"'DejaVu Sans', sans-serif"))
    width = round(figure.get_figwidth() * _PIXELS_PER_INCH)
    return {"image": image.decode(), "width": width, "readings": values.read(figure)}


def _cells(table: pd.DataFrame, headings: Mapping[str, str]) -> dict[str, Any]:
    shown = table.head(_MOST_ROWS)
    texts = {name: [*map(_cell, column.astype(object))] for name, column in shown.items()}
    for name in table:
        if {*(ends := [f"{name}_low", f"{name}_high"])} <= {*table}:
            rows = zip(texts[name], *map(texts.pop, ends), strict=True)
            texts[name] = [x if a == _MISSING else f"{x} ({a} to {b})" for x, a, b in rows]
    plain = {name: re.sub("^num_", "", str(name)).replace("_", " ") for name in texts}
    plain = {name: text[:1].upper() + text[1:] for name, text in plain.items()}
    cut = f"the first {len(shown)} of " if len(shown) < len(table) else ""
    return {
        "summary": f"Table: {cut}{counted(len(table), 'row')}",
        "columns": [(plain | _HEADINGS | {**headings})[name] for name in texts],
        "numeric": [table[name].dtype.kind in "iuf" for name in texts],
        "rows": list(zip(*texts.values(), strict=True)),
    }


def _cell(value: Any) -> str:
    if pd.isna(value) is True:
        return _MISSING
    if isinstance(value, bool | np.bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return str(value)


def _flatten(entries: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in entries.items():
        if isinstance(value, Mapping) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield f"{prefix}{key}", text
