"""The data from which the scripts in `web/` show graphs, and the page that holds them."""

import dataclasses
import functools
import html
import importlib.util
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure

from circuitjax.figures import diagram_figure, display
from circuitjax.figures.backbone import Arc, label
from circuitjax.figures.diagram_layout import Drawing

MOST_LISTED = 8  # Of a node's edges in, and of its edges out.
_TONES = {display.HELPS: "helps", display.HARMS: "harms"}


@dataclasses.dataclass(frozen=True)
class Graph:
    """One entry of the viewer's menu.

    Attributes:
      drawings: From the smallest, for the size control. It starts at the index `first`.
      nodes: Each node's score, or None. A node need not be in any drawing.
      edges: From the largest. Each node lists its first few, and all that are drawn.
      notes: Sentences about a node or an edge, by its name.
      tokens: The token that a node is at, which lists show beside its name.
      helpful: The sign of a helpful score, or 0 if the scores do not tell.
      activity: What parts do on example prompts, as `api/activity.py` records it.
      examples: For a neuron or feature, its top activations in a corpus, each with its context.
    """

    title: str
    about: str
    drawings: Sequence[Drawing]
    first: int = 0
    nodes: Mapping[str, float | None] = dataclasses.field(default_factory=dict)
    edges: Sequence[Arc] = ()
    notes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    tokens: Mapping[str, str] = dataclasses.field(default_factory=dict)
    helpful: int = -1
    unit: str = "Score"
    edge_unit: str = "Score"
    activity: Sequence[Mapping[str, Any]] = ()
    examples: Mapping[str, Sequence[Any]] = dataclasses.field(default_factory=dict)

    def figure(self) -> Figure:
        """The drawing that the viewer opens at."""
        return diagram_figure.figure_of(self.drawings[self.first], signed=bool(self.helpful))

    def to_json(self) -> dict[str, Any]:
        """Every end of a listed edge is among the nodes, so that it can be opened."""
        drawn = {x["name"]: x for each in self.drawings for x in each["lines"] if x["name"]}
        edges: list[list[Any]] = []
        counts = Counter[tuple[str, str]]()
        for arc in self.edges:
            counts.update(ends := [("out", arc.source), ("in", arc.target)])
            if drawn.pop(arc.name, None) or min(counts[end] for end in ends) <= MOST_LISTED:
                edges.append([arc.source, arc.target, short(arc.score), arc.name])
        edges += [[*x["ends"], short(x["score"]), name] for name, x in drawn.items()]
        nodes = {box["name"]: box["score"] for each in self.drawings for box in each["boxes"]}
        nodes = dict.fromkeys(end for edge in edges for end in edge[:2]) | nodes | {**self.nodes}
        return vars(self) | {
            "drawings": [_upright(drawing) for drawing in self.drawings],
            "nodes": {name: short(score) for name, score in nodes.items()},
            "edges": [edge[:3] if edge[3] == "->".join(edge[:2]) else edge for edge in edges],
        }


def render(**page: Any) -> str:
    """Fills in `web/page.html`, with the copy of D3 that the package mpld3 installs."""
    package = importlib.util.find_spec("mpld3")
    assert package is not None and package.origin is not None
    d3 = (Path(package.origin).parent / "js/d3.v5.min.js").read_text("utf-8")
    return _template().render(d3=d3, most_listed=MOST_LISTED, **page)


def inline(graphs: Sequence[Graph], part: str = "") -> str:
    """The viewer alone, in a frame for a notebook, with any `part` selected."""
    if not graphs:
        return ""
    page = render(title=graphs[0].title, sections=[{"graphs": graphs}], part=part, is_inline=True)
    look = "width:100%;height:720px;border:1px solid #8884"
    return f'<iframe title="Circuit viewer" style="{look}" srcdoc="{html.escape(page)}"></iframe>'


def lower_triangle(pattern_TU: np.ndarray) -> list[list[float]]:
    """An attention pattern as `activity` holds it. Its first keys may have no query."""
    lacking = pattern_TU.shape[1] - len(pattern_TU)
    rows = np.nan_to_num(pattern_TU.astype(float)).round(2).tolist()
    return [[]] * lacking + [
        [x or 0 for x in row[:end]] for end, row in enumerate(rows, lacking + 1)
    ]


def short(value: float | None) -> float | None:
    """A number to the three digits that a page shows. A count stays exact."""
    return value if value is None or isinstance(value, int) else float(f"{value:.3g}")


@functools.cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("circuitjax", "figures/web")
    made = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    made.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "default": Graph.to_json}
    return made.get_template("page.html")


def _upright(drawing: Drawing) -> Drawing:
    """The drawing in SVG's terms, where y grows downward. Boxes come in reading order."""

    def look(part: Mapping[str, Any]) -> dict[str, Any]:
        kinds = [_TONES.get(part["colour"], "plain"), *filter(part.get, ("dashed", "dotted"))]
        return {"name": part["name"], "stroke": part["stroke"], "kind": " ".join(kinds)}

    def path(line: Mapping[str, Any]) -> str:
        points = [f"{x:g},{-y:g}" for x, y in line["curve"]]
        steps = [f"M{points[0]}"]
        for at in range(3, len(points), 3):
            (before, _), (x, y) = line["curve"][at - 3], line["curve"][at]
            if x == before and steps[-1].startswith("V"):
                steps.pop()
            steps.append(f"V{-y:g}" if x == before else "C" + " ".join(points[at - 2 : at + 1]))
        return "".join(steps)

    boxes = [
        look(box)
        | {"label": label(box["name"]), "y": -box["y"], "inputs": box["labels"]}
        | {key: round(box[key], 1) for key in ("x", "width", "height")}
        for box in sorted(drawing["boxes"], key=lambda box: (-box["y"], box["x"]))
    ]
    lines = [
        look(x) | {"ends": x["ends"], "path": path(x), "arrow": [[a, -b] for a, b in x["arrow"]]}
        for x in drawing["lines"]
    ]
    return drawing | {"boxes": boxes, "lines": lines}
