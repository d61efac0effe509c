"""What identifies a metric among a run's settings."""

import hashlib
import inspect
import linecache
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from circuitjax.tasks.metrics import Function, Metric, MetricFunction


def metric_settings(metric: Metric, vocab_size: int) -> dict[str, Any]:
    """Its name. A user's function also has digests of its file and of the program it computes."""
    if not isinstance(metric, Function):
        return {"metric": metric.name}
    return {
        "metric": metric.name,
        "metric_code": _digest(_source(metric.function)),
        "metric_program": _digest(_program(metric.function, vocab_size)),
        "metric_reads": metric.answers_read(vocab_size),  # The program drops unused arguments.
    }


def undecisive(manifest: Mapping[str, Any]) -> str:
    """Which of a run's two digests of its metric does not show that the metric has changed.

    The program decides, but another JAX may write the same function as another program.
    """
    is_same_jax = manifest.get("versions", {}).get("jax") == jax.__version__
    has_program = is_same_jax and manifest.get("settings", {}).get("metric_program")
    return "metric_code" if has_program else "metric_program"


def _program(function: MetricFunction, vocab_size: int) -> str:
    """Its value and gradient as StableHLO, with every constant that it closes over."""

    def metric(*arguments: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.value_and_grad(function)(*arguments)

    token = jax.ShapeDtypeStruct((), jnp.int32)
    traced = jax.jit(metric).trace(jax.ShapeDtypeStruct((vocab_size,), jnp.float32), token, token)
    return traced.lower(lowering_platforms=("cpu",)).as_text()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _source(function: MetricFunction) -> str:
    """A function's whole file, so that a run is not taken as finished after an edit to a helper."""
    inner = inspect.unwrap(getattr(function, "func", function))
    code = getattr(inner if hasattr(inner, "__code__") else inner.__call__, "__code__", None)  # type: ignore[operator]
    if code is None:
        return ""
    linecache.checkcache(code.co_filename)  # It also knows a notebook's cells.
    return "".join(linecache.getlines(code.co_filename)) or code.co_code.hex()
