"""A run's `report.html`: one file, with its figures inside, that works offline."""

import base64
import contextlib
import dataclasses
import io
import json
import warnings as warning_filters
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import jinja2
import pandas as pd
from matplotlib.figure import Figure

from circuitjax import storage
from circuitjax.errors import InputError
from circuitjax.figures.display import shared_name
from circuitjax.runs.folder import DRAWN, FIGURES, MANIFEST, PAGE, read_manifest, remove_report

_BOOKKEEPING = (
    *("files", "tables", "text_columns", "state", "finished"),
    *("warnings", "sample_warnings", "example_prompts"),
)
_PATHS = "model", "settings.first", "settings.second"  # Shown by their last names.
_MOST_ROWS = 500
_DOTS_PER_INCH = 130
_LOCK = ".report.lock"
_LONGEST_WAIT_S = 300


@dataclasses.dataclass(frozen=True)
class Section:
    """A heading, then text, a figure and a table, each optional. All text is shown as typed.

    Attributes:
      name: The stem of the figure's PNG and PDF files.
      diagram: The `drawings` from `diagram.py` for the reader to choose among, and the index of the
        `first`. They take the figure's place where scripts run.
      graphs: From `neuron_graph.layout`: attribution graphs for the reader to choose among.
    """

    title: str
    text: str = ""
    table: pd.DataFrame | None = None
    figure: Figure | None = None
    name: str = ""
    diagram: dict[str, Any] | None = None
    graphs: dict[str, Any] | None = None


def write_page(
    folder: str | Path,
    title: str,
    sections: Sequence[Section],
    findings: Sequence[str] = (),
    warnings: Sequence[str] = (),
    examples: Sequence[str] = (),
) -> Path:
    """Writes `report.html` and `figures/`, and returns the page's path.

    The page starts with the example prompts, by default the manifest's. It shows the manifest's
    warnings after those given, and ends with the manifest. An earlier page's figures are removed.
    """
    folder = Path(folder).expanduser()
    with _alone(folder):
        parts = _replace_figures(folder, sections)
        manifest = read_manifest(folder) if (folder / MANIFEST).exists() else {}
        settings = list(_flatten({k: v for k, v in manifest.items() if k not in _BOOKKEEPING}))
        models = [text for key, text in settings if key.endswith(_PATHS)]

        def shareable(text: str) -> str:
            for model in models:
                text = text.replace(model, shared_name(model))
            return text

        loader = jinja2.PackageLoader("circuitjax", "reports/templates")
        templates = jinja2.Environment(
            loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
        )
        html = templates.get_template("page.html").render(
            title=shareable(title),
            examples=examples or manifest.get("example_prompts", ()),
            findings=findings,
            warnings=list(
                dict.fromkeys(map(shareable, [*warnings, *manifest.get("warnings", ())]))
            ),
            sections=parts,
            manifest=[(key, shareable(text)) for key, text in settings],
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
    parts = []
    for section, stem in zip(sections, stems, strict=True):
        table = None if section.table is None else _cells(section.table)
        image = _save_figure(section.figure, folder / FIGURES, stem) if section.figure else None
        parts.append(vars(section) | {"table": table, "image": image})
    return parts


def _save_figure(figure: Figure, folder: Path, stem: str) -> str:
    """Saves a PNG and a PDF, and returns the PNG in base 64."""
    png = io.BytesIO()
    with warning_filters.catch_warnings():
        # A user's text can be in any script; the tables beside the figure show it in full.
        warning_filters.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently")
        if engine := figure.get_layout_engine():  # Lay out once, or each file is drawn twice.
            figure.set_dpi(_DOTS_PER_INCH)
            engine.execute(figure)
            figure.set_layout_engine(None)
        figure.savefig(png, format="png", dpi=_DOTS_PER_INCH)
        with storage.atomic(folder / f"{stem}.pdf") as file:
            figure.savefig(file, format="pdf", metadata={"CreationDate": None})
    with storage.atomic(folder / f"{stem}.png") as file:
        file.write(png.getvalue())
    return base64.b64encode(png.getvalue()).decode()


def _cells(table: pd.DataFrame) -> dict[str, Any]:
    shown = table.head(_MOST_ROWS)
    values = shown.astype(object).where(shown.notna(), None)
    return {
        "columns": [str(name) for name in table.columns],
        "numeric": [dtype.kind in "iuf" for dtype in table.dtypes],
        "rows": [[_cell(value) for value in row] for row in values.to_numpy().tolist()],
        "total": len(table),
    }


def _cell(value: Any) -> str:
    if value is None:
        return "\N{EN DASH}"
    if isinstance(value, bool):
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
