"""What `evaluate` returns."""

import dataclasses
from typing import TYPE_CHECKING, Any

import pandas as pd

from circuitjax.errors import InputError
from circuitjax.figures import display
from circuitjax.results import evidence
from circuitjax.results.circuit import Circuit

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CHECKS_FILE = "checks.csv"


def has_checks(summary: dict[str, Any]) -> bool:
    """Whether a run with this summary wrote that file."""
    return bool({"needed_parts", "mean_frequency"} & {*summary["circuit"]})


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """Made by `evaluate`, which warns where these numbers are no finding.

    Attributes:
      cpr: MIB's circuit performance ratio: the area under the faithfulness curve of the most
        helpful parts. Higher is better. It is NaN, and so is `cmd`, if most parts were not scored
        or the model is no better than the empty circuit.
      cmd: MIB's circuit-model distance: the area between 1 and the curve of the largest parts.
        0 is a perfect match.
      curve: A row for each `ranking` and `requested` size, with `kept` and `faithfulness`.
      circuit: The one that was given or selected, or else the smallest that reaches 0.9 on the
        scored pairs.
      summary: All of `summary.json`: the intervals, the baseline, and that circuit's figures.
      checks: After `minimality` or `stability`, a row for each kept part, with the `drop` in
        faithfulness without it, or its `frequency` in resamples.
    """

    cpr: float
    cmd: float
    curve: pd.DataFrame
    circuit: Circuit
    summary: dict[str, Any]
    checks: pd.DataFrame | None = None

    def __repr__(self) -> str:
        if evidence.inability(self.summary):
            return "Evaluation(no finding: the model is no better than the empty circuit)"
        circuit = display.counted(self.circuit.size, self.circuit.level)
        faithfulness = self.summary["circuit"]["faithfulness"]
        text = f"a circuit of {circuit} has faithfulness {faithfulness:.3f}"
        if not evidence.why_no_curve(self.summary):
            text += f"; cpr={self.cpr:.3f}, cmd={self.cmd:.3f}"
        return f"Evaluation({text})"

    def to_frame(self) -> pd.DataFrame:
        """A copy of `curve`."""
        return self.curve.copy()

    def plot(self) -> "Figure":
        """Draws faithfulness against the circuit's size. `circuit.plot()` draws the circuit."""
        from circuitjax.results.plots.curves import curves  # It imports matplotlib.

        if reason := evidence.inability(self.summary) or evidence.why_no_curve(self.summary):
            raise InputError(f"{reason} `circuit.plot()` draws the circuit.")
        return curves(self.curve, self.summary, self.circuit.places)

    def _repr_html_(self) -> str:
        unable = evidence.inability(self.summary)
        if reason := evidence.why_no_curve(self.summary):
            own = pd.DataFrame([self.summary["circuit"]])
            return display.table(unable or reason, own) + self.circuit._repr_html_()
        curves = self.curve.pivot_table("faithfulness", "requested", "ranking").reset_index()
        title = f"Faithfulness by size and ranking: CPR {self.cpr:.3f}, CMD {self.cmd:.3f}"
        title = f"{unable} {title}" if unable else title
        return display.table(title, curves.rename_axis(columns=None)) + self.circuit._repr_html_()
