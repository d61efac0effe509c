"""What is made of the measurements: agreement, ratios, the files and the printed table."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from circuitjax import storage

from .cases import Case

# The table's headings, each with the template of its cells.
_COLUMNS = {
    "examples": "{examples}",
    "masks": "{masks}",
    "batch": "{batch_size}",
    "per second": "{rate:.4g}",
    "spread": "{rate_low:.4g} to {rate_high:.4g}",
    "of peak": "{share_of_peak:.0%}",
    "padding": "{padding:.0%}",
    "compile s": "{compile_s:.1f}",
    "peak GB": "{peak_gb:.2f}",
    "plan GB": "{plan_gb:.2f}",
    "difference": "{difference:.1e}",
}
_SPEEDUPS = {"speedup": "", "cold_speedup": " from cold", "start_speedup": " with its start"}


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What a case gave. `error` is empty unless it failed or disagreed with its reference."""

    case: Case
    values: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    arrays: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    versions: Mapping[str, str] = dataclasses.field(default_factory=dict)
    error: str = ""


def checked(outcome: Outcome, reference: Outcome) -> Outcome:
    """Adds the difference from the reference, and an error if it is too large."""
    name, limit = reference.case.name, outcome.case.tolerance
    if not reference.arrays:
        return dataclasses.replace(outcome, error=f"Not checked, because {name} failed.")
    found, expected = _comparable(outcome, reference)
    if found.shape != expected.shape:
        error = f"Its scores have shape {found.shape}, and those of {name} {expected.shape}."
        return dataclasses.replace(outcome, error=error)
    difference = np.abs(found - expected).max()
    if outcome.case.relative:
        difference = np.linalg.norm(found - expected) / min(map(np.linalg.norm, (found, expected)))
    if not np.isfinite(difference):
        return dataclasses.replace(outcome, error=f"Its scores or those of {name} are not finite.")
    error = f"It differs from {name} by {difference:.1e}, and the limit is {limit:.0e}."
    values = {**outcome.values, "difference": float(difference)}
    return dataclasses.replace(outcome, values=values, error=error if difference > limit else "")


def _comparable(*both: Outcome) -> list[np.ndarray]:
    """The rows that both cases have, or the mean of those rows if one has only that."""
    if all("rows" in each.arrays for each in both):
        count = min(len(each.arrays["rows"]) for each in both)
        return [each.arrays["rows"][:count] for each in both]
    count = min(each.case.job.count for each in both)
    return [
        x.arrays["mean"] if "mean" in x.arrays else x.arrays["rows"][:count].mean(0, np.float64)
        for x in both
    ]


def best_round(earlier: Outcome | None, latest: Outcome) -> Outcome:
    """The faster measurement of a peak, with the GFLOP/s of all so far as `rounds`."""
    if latest.error:
        return latest
    rounds = [*(earlier.values["rounds"] if earlier else []), latest.values["gflops"]]
    best = earlier if earlier and rounds[-1] < max(rounds) else latest
    return dataclasses.replace(best, values={**best.values, "rounds": rounds})


def with_ratios(measured: Iterable[Outcome]) -> list[Outcome]:
    """Adds `speedup` over baselines, `share_of_peak` and `growth`. A failed case is in none."""
    outcomes = list(measured)
    sound = {outcome.case.name: outcome.values for outcome in outcomes if not outcome.error}
    failed = {outcome.case.name for outcome in outcomes if outcome.error}

    def ratios(case: Case) -> Iterator[tuple[str, Any]]:
        values = sound.get(case.name, {})
        baselines = [name for name in case.baselines if name in sound]
        for kind in "", "cold_", "start_":
            if (rate := f"{kind}rate") in values and baselines:
                yield f"{kind}speedup", {x: values[rate] / sound[x][rate] for x in baselines}
        peaks = [sound[name] for name in case.peaks if name in sound]
        if "useful_gflops" in values and peaks and not failed.intersection(case.peaks):
            yield "share_of_peak", values["useful_gflops"] / max(each["gflops"] for each in peaks)
        if values and (tenth := sound.get(case.tenth or "")):
            yield "growth", {name: values[name] / tenth[name] for name in ("pass_s", "peak_gb")}

    return [
        dataclasses.replace(outcome, values={**outcome.values, **dict(ratios(outcome.case))})
        for outcome in outcomes
    ]


def tidy(outcomes: Sequence[Outcome]) -> pd.DataFrame:
    """A row for each number. A case that gave none has one row, to show that it failed."""
    rows = []
    for outcome in outcomes:
        case = outcome.case
        numbers = [item for item in _leaves(outcome.values) if isinstance(item[1], int | float)]
        for quantity, value in numbers or [("", np.nan)]:
            status = "failed" if outcome.error else "ok"
            rows.append((case.suite, case.name, quantity, float(value), status))
    return pd.DataFrame(rows, columns=["suite", "case", "quantity", "value", "status"])


def save(path: Path, outcomes: Sequence[Outcome], machine: Mapping[str, Any]) -> None:
    """Writes the numbers as a CSV file, and beside it with jobs, versions and errors as JSON."""
    cases = [
        dataclasses.asdict(outcome.case)
        | {"values": outcome.values, "versions": outcome.versions, "error": outcome.error}
        for outcome in outcomes
    ]
    storage.write_table(path.with_suffix(".csv"), tidy(outcomes))
    storage.write_json(path, {"machine": machine, "cases": cases})


def summary(outcomes: Sequence[Outcome]) -> str:
    """A table of the cases that have a rate, their ratios, then every value of the others."""
    rated = [outcome for outcome in outcomes if "rate" in outcome.values]
    others = [outcome for outcome in outcomes if "rate" not in outcome.values and outcome.values]
    cells = {
        outcome.case.name: [_cell(template, outcome.values) for template in _COLUMNS.values()]
        for outcome in rated
    }
    table = pd.DataFrame.from_dict(cells, orient="index", columns=list(_COLUMNS))
    parts = [
        table.loc[:, table.any()].to_string() if rated else "",
        "\n".join(line for outcome in rated for line in _comparisons(outcome)),
        *map(_listing, others),
        "\n".join(f"{each.case.name} FAILED. {each.error}" for each in outcomes if each.error),
    ]
    return "\n\n".join(filter(None, parts))


def _comparisons(outcome: Outcome) -> Iterator[str]:
    for kind, words in _SPEEDUPS.items():
        for baseline, ratio in outcome.values.get(kind, {}).items():
            yield f"{outcome.case.name} is {ratio:.2f} times as fast as {baseline}{words}"
    if growth := outcome.values.get("growth"):
        yield (
            f"{outcome.case.name} takes {growth['pass_s']:.1f} times the time of "
            f"{outcome.case.tenth}, and {growth['peak_gb']:.2f} times the memory"
        )


def _cell(template: str, values: Mapping[str, Any]) -> str:
    if "rate_low" in template and values.get("repeats") == 1:  # One pass has no spread.
        return ""
    try:
        return template.format_map(values)
    except KeyError:
        return ""


def _listing(outcome: Outcome) -> str:
    lines = [outcome.case.name]
    for name, value in _leaves(outcome.values):
        lines.append(f"  {name:<36} {f'{value:.5g}' if isinstance(value, float) else value}")
    return "\n".join(lines)


def _leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The scalars of a JSON value, under dotted names."""
    if isinstance(value, Mapping | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{name}.{key}".removeprefix("."))
    else:
        yield name, value
