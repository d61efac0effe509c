"""Runs the cases that a JSON file lists: `python -m benchmarks.worker FILE`."""

import importlib
import importlib.metadata
import json
import pkgutil
import resource
import sys
import traceback
from pathlib import Path
from typing import Any

import numpy as np

from . import workload

_LIBRARIES = ("circuitjax", "jax", "jaxlib", "numpy", "torch", "transformers")
_PEERS = ("transformer_lens", "auto_circuit", "circuit_tracer")


def main(listing: str) -> None:
    """Writes each case's arrays to NAME.npz in the shared folder, and all else to NAME.json."""
    for case in json.loads(Path(listing).read_text()):
        result = _run(case)
        error, stem = result.pop("error", ""), workload.folder() / case["name"]
        arrays = {key: value for key, value in result.items() if isinstance(value, np.ndarray)}
        values = {key: value for key, value in result.items() if key not in arrays}
        used = [library for library in (*_LIBRARIES, *_PEERS) if library in sys.modules]
        versions = {library: importlib.metadata.version(library) for library in used}
        np.savez(f"{stem}.npz", allow_pickle=False, **arrays)
        found = {"values": values, "versions": versions, "error": error}
        Path(f"{stem}.json").write_text(json.dumps(found))


def _run(case: dict[str, Any]) -> dict[str, Any]:
    try:
        work = pkgutil.resolve_name(f"{__package__}.{case['function'].replace('.', ':', 1)}")
        result = work(workload.Job(**case["job"]), **case["arguments"])
    except Exception as error:  # The other cases may still run.
        traceback.print_exc()
        return {"error": f"{type(error).__name__}: {error}".partition("\n")[0]}
    return result if "peak_gb" in result else result | {"peak_gb": _peak_bytes() / 1e9}


def _peak_bytes() -> int:
    """This process's peak memory: on its accelerator if it uses one, and else resident."""
    if "circuitjax.hardware.devices" in sys.modules:  # A peer may import JAX too.
        return importlib.import_module("circuitjax.hardware.devices").peak_memory()
    if workload.device() == "cuda":
        return sys.modules["torch"].cuda.max_memory_allocated()
    if sys.platform == "linux":  # There, `ru_maxrss` starts at the parent's size.
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    main(sys.argv[1])
