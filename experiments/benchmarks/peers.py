"""An environment for each peer: they need versions that exclude one another's and ours."""

import subprocess
import sys
from pathlib import Path
from typing import IO

TORCH = "torch==2.13.0"

# The arguments of each `pip install`. Torch is named again so that no peer replaces it.
INSTALLS = {
    "transformer_lens": (TORCH, f"{TORCH} transformer-lens==4.5.0"),
    "circuit_tracer": (
        TORCH,
        f"{TORCH} circuit-tracer==0.5.0 transformer-lens==2.16.1 transformers==4.57.3 "
        "datasets==4.4.1 pyarrow==21.0.0",
    ),
    "auto_circuit": (
        TORCH,
        f"{TORCH} transformer-lens==2.18.0 transformers==4.57.6 numpy==1.26.4 pyarrow==21.0.0 "
        "blobfile ordered-set attrs plotly",
        "--no-deps auto-circuit==1.0.1",
    ),
}


def interpreter(peers: Path, name: str, log: IO[bytes]) -> Path:
    """The Python of `peers/name`, after installing what that environment lacks."""
    folder = peers / name
    python, record = folder / "bin" / "python", folder / "installed.txt"
    wanted = "\n".join(INSTALLS[name])
    if not (record.exists() and record.read_text() == wanted):
        print(f"Installing {name} in {folder}.", file=sys.stderr)
        commands = [[sys.executable, "-m", "venv", str(folder)]]
        commands += [
            [str(python), "-m", "pip", "install", *step.split()] for step in INSTALLS[name]
        ]
        for command in commands:
            subprocess.run(command, stdout=log, stderr=log, check=True)
        record.write_text(wanted)
    return python
