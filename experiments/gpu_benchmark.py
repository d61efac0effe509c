"""Times circuitjax beside PyTorch hooks on one GPU, and checks its results against a CPU's.

python experiments/gpu_benchmark.py --out=runs/gpu

The weights are random, and nothing is downloaded. Each row is printed as it ends, and saved in
gpu_benchmark.json. The exit status is non-zero if a part cannot run or its results disagree. The
hooks need a CUDA build of torch. With several cards, choose one by CUDA_VISIBLE_DEVICES.
"""

import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from circuitjax.choices import DTYPES
from circuitjax.cli import binary, options
from circuitjax.cli.declare import Flag, definer
from circuitjax.errors import InputError, one_of

if TYPE_CHECKING:
    from benchmarks.gpu.parts import Benchmark, Row

CARDS = Path(__file__).resolve().parents[1] / "models"
PARTS = ["secant", "large", "small", "graphs", "loading", "command", "search", "agreement"]

FLAGS = {
    **options.REQUIRED_OUT,
    "dtype": Flag(
        "bfloat16", "Both tools' dtype. The parts command and search always use float32.", DTYPES
    ),
    "parts": Flag(PARTS, "The parts to run."),
    "large_model": Flag(
        str, "A Llama or GPT-2 model card for secant, large and loading. By default Llama 3.2 3B."
    ),
    "small_model": Flag(str, "A Llama or GPT-2 model card for the other parts. By default GPT-2."),
    "seconds": Flag(
        1.0, "A slower GPU gets fewer pairs, so that a pass needs this long at its peak.", least=0
    ),
    "repeats": Flag(3, "How many passes to time, after one that warms up.", least=1),
}
define = definer(FLAGS)


def run(values: flags.FlagValues) -> None:
    """Runs each part in turn. One that fails does not stop the others."""
    from benchmarks.gpu.parts import Benchmark

    from circuitjax import storage

    for part in values.parts:
        one_of("A part", part, PARTS)
    cards = {
        "large": _card(values.large_model or CARDS / "llama-3.2-3b.toml"),
        "small": _card(values.small_model or CARDS / "gpt2.toml"),
    }
    out, start, rows = Path(values.out).expanduser().resolve(), time.perf_counter(), []
    if (path := out / "gpu_benchmark.json").exists():
        raise InputError(f"{path} is there already. Remove it, or change --out.")
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out) as scratch:  # It holds gigabytes of weights.
        benchmark = Benchmark(cards, values.dtype, values.seconds, values.repeats, Path(scratch))
        for part in ("peak", *values.parts):
            for row in _rows(benchmark, part):
                line = f"{'FAILED: ' if row.failed else ''}{row.name}: {row.text}."
                print(textwrap.fill(line, 100, subsequent_indent="    "), flush=True)
                rows.append(row._asdict())
                about = {"format_version": storage.FORMAT_VERSION, "dtype": values.dtype}
                seconds = time.perf_counter() - start
                storage.write_json(path, about | {"seconds": seconds, "rows": rows})
    print(f"The benchmark took {time.perf_counter() - start:.0f} s. Its rows are in {path}")
    if failed := [row["name"] for row in rows if row["failed"]]:
        sys.exit(f"Failed: {'; '.join(failed)}.")


def _card(path: str | Path) -> tuple[str, Mapping[str, Any]]:
    from circuitjax.models.loading import cards

    settings = cards.read_card(path).config
    if settings.get("model_type") not in ("gpt2", "llama"):
        raise InputError(f"{path} needs a [config] with the model_type gpt2 or llama.")
    return Path(path).stem, settings


def _rows(benchmark: "Benchmark", part: str) -> Iterator["Row"]:
    from benchmarks.gpu.parts import Row
    from benchmarks.gpu.processes import FailedError

    try:
        yield from getattr(benchmark, part)()
    except FailedError as error:
        yield Row(f"The part {part}", str(error).rstrip("."), {}, failed=True)


if __name__ == "__main__":
    binary.run(__doc__, define, run)
