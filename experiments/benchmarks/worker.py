"""Runs one case: `python -m benchmarks.worker MODULE.FUNCTION ARGUMENTS_AS_JSON RESULT_STEM`."""

import importlib
import importlib.metadata
import json
import resource
import sys
from pathlib import Path

import numpy as np

from . import workload

_LIBRARIES = ("circuitjax", "jax", "jaxlib", "numpy", "torch", "transformers")
_PEERS = ("transformer_lens", "auto_circuit")


def peak_bytes() -> int:
    """This process's peak memory: on a GPU if it uses one, and else resident."""
    if workload.device() != "cpu":
        if "jax" in sys.modules:
            return sys.modules["jax"].devices()[0].memory_stats()["peak_bytes_in_use"]
        return sys.modules["torch"].cuda.max_memory_allocated()
    if sys.platform == "linux":  # There, `ru_maxrss` starts at the parent's size.
        lines = Path("/proc/self/status").read_text().splitlines()
        return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM:"))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main(function: str, arguments: str, stem: str) -> None:
    """Writes the case's arrays to STEM.npz, and all else to STEM.json."""
    module, name = function.split(".")
    work = getattr(importlib.import_module(f".{module}", __package__), name)
    result = work(**json.loads(arguments))
    arrays = {key: value for key, value in result.items() if isinstance(value, np.ndarray)}
    values = {key: value for key, value in result.items() if key not in arrays}
    values.setdefault("peak_gb", peak_bytes() / 1e9)
    used = [library for library in (*_LIBRARIES, *_PEERS) if library in sys.modules]
    versions = {library: importlib.metadata.version(library) for library in used}
    np.savez(f"{stem}.npz", allow_pickle=False, **arrays)
    Path(f"{stem}.json").write_text(json.dumps({"values": values, "versions": versions}))


if __name__ == "__main__":
    main(*sys.argv[1:])
