"""Times circuitjax beside PyTorch tools on GPT-2 in float32, and checks that they agree.

Usage: python experiments/benchmark.py --out=DIR [--suites=attribution,sweep] [--peers=DIR]

Each case runs in a process of its own, one after another: keep the machine quiet. DIR gets
benchmark.csv, benchmark.json, a chart and each case's log. The exit status is non-zero if a case
fails or disagrees with circuitjax. The baselines need the `torch` extra.
"""

import dataclasses
from pathlib import Path

from absl import flags
from benchmarks import suites

from circuitjax.cli import binary, options
from circuitjax.cli.declare import Flag, definer
from circuitjax.errors import InputError

_CASES = ", ".join(case.name for case in suites.all_cases(suites.Sizes()))
_SIZES = {
    size.name: Flag(size.default, size.metadata["about"], least=1)
    for size in dataclasses.fields(suites.Sizes)
}
FLAGS = {
    **options.REQUIRED_OUT,
    "suites": Flag(list(suites.SUITES), "The suites to run."),
    "device": Flag("cpu", "The device that circuitjax and the hooks run on.", ("cpu", "cuda")),
    "cases": Flag([], f"Run only some cases, and those they are checked against, of: {_CASES}."),
    "peers": Flag(
        str,
        "A folder for the environments of TransformerLens and auto-circuit, which are installed "
        "there with pip if they are missing. Without it, their cases are left out.",
    ),
    **_SIZES,
}
define = definer(FLAGS)


def run(values: flags.FlagValues) -> None:
    """Runs the chosen cases and prints their table."""
    import jax
    from benchmarks import chart, inputs, runner, workload

    jax.config.update("jax_platforms", "cpu")  # This process leaves the device to the cases.
    sizes = suites.Sizes(**options.named(values, _SIZES))
    peers = Path(values.peers).expanduser().resolve() if values.peers else None
    chosen = suites.choose(sizes, values.suites, values.cases, with_peers=peers is not None)
    if values.device != "cpu" and any(case.is_peer for case in chosen):
        raise InputError("The peers run on the CPU only: leave out --device.")
    with runner.benchmark(values.out, "benchmark") as running:
        running.peer_folder = peers
        running.variables = {
            "JAX_PLATFORMS": values.device,
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # A case can start a command on the device.
            workload.DEVICE_VARIABLE: values.device,
        }
        inputs.write_ioi(running.scratch, max(sizes.num_examples, sizes.sweep_examples))
        running.run(suites.schedule(chosen))
        if figure := chart.draw(list(running.outcomes.values())):
            figure.savefig(running.path.with_suffix(".png"), dpi=110)


if __name__ == "__main__":
    binary.run(__doc__, define, run)
