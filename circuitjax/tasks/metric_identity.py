"""What identifies a metric among a run's settings."""

import hashlib
import inspect
import linecache
from collections.abc import Mapping
from typing import Any

import jax

from circuitjax.tasks.metrics import Function, Metric, MetricFunction


def metric_settings(metric: Metric, vocab_size: int) -> dict[str, Any]:
    """A fitted metric's name. A user's function also has digests of its file and of its program."""
    if metric.function is None:
        return {"metric": metric.name}
    code = hashlib.sha256(_source(metric.function).encode()).hexdigest()[:16]
    found = {"metric": metric.name, "metric_code": code, "metric_program": metric.program}
    # The program drops unused arguments.
    return found | (
        {"metric_reads": metric.answers_read(vocab_size)} if isinstance(metric, Function) else {}
    )


def undecisive(manifest: Mapping[str, Any]) -> str:
    """Which of a run's two digests of its metric does not show that the metric has changed.

    The program decides, but another JAX may write the same function as another program.
    """
    is_same_jax = manifest.get("versions", {}).get("jax") == jax.__version__
    has_program = is_same_jax and manifest.get("settings", {}).get("metric_program")
    return "metric_code" if has_program else "metric_program"


def _source(function: MetricFunction) -> str:
    """A function's whole file, so that a run is not taken as finished after an edit to a helper."""
    inner = inspect.unwrap(getattr(function, "func", function))
    code = getattr(inner if hasattr(inner, "__code__") else inner.__call__, "__code__", None)  # type: ignore[operator]
    if code is None:
        return ""
    linecache.checkcache(code.co_filename)  # It also knows a notebook's cells.
    return "".join(linecache.getlines(code.co_filename)) or code.co_code.hex()
