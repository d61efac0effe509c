"""Checks and times circuitjax on the devices that are present. It downloads nothing.

python experiments/accelerator.py --out=runs/accelerator

Each model has its card's real sizes and random weights, and runs in a process of its own. The exit
status is non-zero if a check fails or a model cannot run.
"""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from absl import flags
from benchmarks.cases import Case, against_a_cpu
from benchmarks.workload import Job

from circuitjax.cli import binary, options
from circuitjax.cli.declare import Flag, definer

CARDS = Path(__file__).resolve().parents[1] / "models"
DEFAULTS = "gpt2", "gemma-2-2b", "qwen3-4b"
PARTS = "checks", "nodes", "edges", "sweep", "circuits", "search"

FLAGS = {
    "models": Flag([], "The model cards to run. By default GPT-2, Gemma 2 2B and Qwen3 4B."),
    **options.REQUIRED_OUT,
    "part": Flag(PARTS, "A part to run. Give the flag again for more.", PARTS, repeated=True),
    "num_examples": Flag(int, "How many pairs to run. By default 16 on a CPU, else 512.", least=1),
    "prompt_tokens": Flag(60, "The tokens in a prompt. A pair differs in its last half.", least=2),
    "repeats": Flag(3, "How many passes to time, after one that compiles.", least=1),
    "model_shards": options.DEVICES["model_shards"],
}
define = definer(FLAGS)


def run(values: flags.FlagValues) -> None:
    """Prints each model's results, and saves all in accelerator.json."""
    from benchmarks import runner

    from circuitjax.models.loading import cards

    paths = values.models or [CARDS / f"{name}.toml" for name in DEFAULTS]
    dtypes = {str(Path(path).resolve()): cards.read_card(path).dtype for path in paths}
    with runner.benchmark(values.out, "accelerator") as running:
        peak, *_ = running.peaks(dtypes.values()).values()
        base = Job(
            pairs="random",
            count=values.num_examples or (16 if peak["platform"] == "cpu" else 512),
            tokens=values.prompt_tokens,
            shared=values.prompt_tokens // 2,
            method="secant",
            **options.named(values, ("repeats", "model_shards")),
        )
        for card, dtype in dtypes.items():
            running.run(_cases(base.but(model=card, dtype=dtype), values.part))


def _cases(job: Job, parts: Sequence[str]) -> Iterator[Case]:
    name = Path(job.model).stem
    case = functools.partial(Case, name, shares_process=True)
    timed = {
        "nodes": ("ours.scores", job),
        "edges": ("ours.scores", job.but(level="edge")),
        "sweep": ("ours.sweep", job),
        "circuits": ("ours.circuits", job),
    }
    if job.dtype == "float32":
        timed["search"] = "search.sampled", job
    yield from (case(f"{name}_{part}", *timed[part]) for part in timed if part in parts)
    if "checks" in parts:
        yield case(f"{name}_checks", "agreement.self_checks", job)
        shallow = job.but(layers=2, dtype="float32")
        yield from against_a_cpu(case, f"{name}_shallow", shallow, tolerance=1e-3)


if __name__ == "__main__":
    binary.run(__doc__, define, run)
