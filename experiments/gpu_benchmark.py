"""Times circuitjax beside PyTorch hooks on one GPU, and checks its results against a CPU's.

python experiments/gpu_benchmark.py --out=runs/gpu

The weights are random, and nothing is downloaded. The folder gets gpu_benchmark.csv and .json
after each process, and the logs. The exit status is non-zero if a case fails or its results
disagree. The hooks need a CUDA build of torch. Choose among cards by CUDA_VISIBLE_DEVICES.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from absl import flags

from circuitjax.choices import DTYPES
from circuitjax.cli import binary, options
from circuitjax.cli.declare import Flag, definer
from circuitjax.errors import InputError, one_of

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
    from benchmarks import gpu_suites, runner, workload

    for part in values.parts:
        one_of("A part", part, PARTS)
    models = {
        "large": _settings(values.large_model or CARDS / "llama-3.2-3b.toml"),
        "small": _settings(values.small_model or CARDS / "gpt2.toml"),
    }
    with runner.benchmark(values.out, "gpu_benchmark") as running:
        running.variables = {"XDG_CACHE_HOME": str(running.scratch), "HF_HUB_OFFLINE": "1"}
        peaks = running.peaks([values.dtype, "float32"])
        platform = peaks["float32"]["platform"]
        running.variables[workload.DEVICE_VARIABLE] = "cuda" if platform == "gpu" else "cpu"
        base = workload.Job(dtype=values.dtype, pairs="random", repeats=values.repeats)
        budget = {dtype: values.seconds * 1e9 * peak["gflops"] for dtype, peak in peaks.items()}
        parts = gpu_suites.Parts(models, base, budget, platform == "cpu", running.scratch)
        for part in dict.fromkeys(values.parts):
            running.run(parts.cases(part))


def _settings(card: str | Path) -> Mapping[str, Any]:
    from circuitjax.models.loading import cards

    settings = cards.read_card(card).config
    if settings.get("model_type") not in ("gpt2", "llama"):
        raise InputError(f"{card} needs a [config] with the model_type gpt2 or llama.")
    return settings


if __name__ == "__main__":
    binary.run(__doc__, define, run)
