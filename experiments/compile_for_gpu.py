"""Compiles a scoring kernel for an H100, and counts its products and the bytes that it moves.

python experiments/compile_for_gpu.py --model=models/llama-3.2-3b.toml --level=edge

It needs no GPU and no weights, only JAX's CUDA libraries: pip install "jax[cuda13]".
"""

import os

from absl import flags

from circuitjax.choices import DTYPES
from circuitjax.cli import binary, options
from circuitjax.cli.declare import Flag, definer
from circuitjax.errors import InputError

_CARD_GB = 85
# What XLA's compiler needs to know of an H100 with 80 GiB.
_TARGET = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 cuda_compute_capability { major: 9 }
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84978434048
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 12 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""

FLAGS = {
    "model": Flag(str, "A model card with a [config].", required=True),
    "dtype": Flag("bfloat16", "The weights' dtype.", DTYPES),
    "level": Flag("node", "The kind of part to score.", ("node", "edge", "neuron")),
    "method": Flag("secant", "The backward rule.", ("secant", "eap")),
    "num_examples": Flag(1024, "How many pairs the batches are planned for.", least=1),
    "tokens": Flag(32, "How many tokens each prompt has.", least=1),
    "shared": Flag(0, "How many first tokens a pair's two prompts share.", least=0),
    "top": Flag(0, "How many kernel launches to list, by the bytes that they move.", least=0),
}
define = definer(FLAGS)


def run(values: flags.FlagValues) -> None:
    """Prints what one example costs."""
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # That check needs a card.

    from benchmarks import counts, program, timing
    from benchmarks.workload import Job
    from jax.experimental import topologies

    from circuitjax.hardware import devices
    from circuitjax.models.model import find_model

    if values.shared >= values.tokens:
        raise InputError("--shared must be less than --tokens, so that a pair's prompts differ.")
    try:
        topology = topologies.get_topology_desc("", "cuda", target_config=_TARGET, topology="1x1x1")
    except (RuntimeError, NotImplementedError) as error:
        raise InputError(f'Cannot compile for CUDA: {error}\npip install "jax[cuda13]"') from error
    hardware = devices.stated_hardware(_CARD_GB, 1, 1)
    source = find_model(values.model, dtype=values.dtype, hardware=hardware, config_only=True)
    named = options.named(values, ("dtype", "level", "method", "tokens", "shared"))
    job = Job(values.model, pairs="random", count=values.num_examples, **named)
    (compiled, _, fit), seconds = timing.timed(
        lambda: counts.kernel(source, job, topology.devices[0])
    )
    print(f"Compiled {fit.what} in {seconds:.0f} s, for batches of {fit.batch:,}.")

    launches = program.launches(compiled.as_text(), source.config.n_layers)
    for dtype, flops in program.flops_by_dtype(launches).items():
        print(f"  Products in {dtype}: {flops / fit.batch / 1e9:,.2f} GFLOP an example")
    moved = sum(each.times * each.bytes for each in launches)
    print(f"  Read and written: {moved / fit.batch / 1e6:,.0f} MB an example")
    print(f"  Launches: {sum(each.times for each in launches):,} a batch")
    working_gb = compiled.memory_analysis().temp_size_in_bytes / 1e9
    print(
        f"  Working memory: {working_gb:.1f} GB, and {(fit.peak - fit.weights) / 1e9:.1f} planned"
    )
    for each in sorted(launches, key=lambda each: -each.times * each.bytes)[: values.top]:
        print(f"  {each.times * each.bytes / moved:6.1%} of the bytes: {each.name}")


if __name__ == "__main__":
    binary.run(__doc__, define, run)
