"""Everything that circuitjax does differently on a CPU and on an accelerator, in one record.

A model takes its record when it is loaded, and carries it as a static part of its pytree. So plans
and compiled kernels both follow the devices that hold the weights.
"""

import dataclasses
import functools
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.extend
from jax.sharding import Mesh

from circuitjax.errors import one_of

# Names the record to use in place of the devices' own: "cpu" or "accelerator".
VARIABLE = "CIRCUITJAX_TUNING"

# How many compilations of one function are kept. Each takes about 10 MB and 250 of the 65,530
# memory mappings that Linux allows a process.
MOST_KERNELS = 48


@dataclasses.dataclass(frozen=True)
class SearchTuning:
    """The settings of the greedy search of memory circuits.

    Attributes:
      free_rows: A product of fewer rows than this takes as long as one of this many. A step
        tries further candidates of its texts until it has that many.
      max_window: The most candidates that one text tries in a step.
      max_rows: The most tokens in a batch.
      max_texts: The most texts in a batch.
      max_sender_bytes: The most memory that the outputs of a batch's senders take.
      max_copied_bytes: The most memory that copies of the layers take, transposed for products of
        few rows. A larger model gets no copies.
      bounds_logits: Whether a step first tries to decide from a bound on the logits. Otherwise
        every step multiplies by the whole unembedding.
    """

    free_rows: int
    max_window: int
    max_rows: int
    max_texts: int
    max_sender_bytes: int
    max_copied_bytes: int
    bounds_logits: bool


@dataclasses.dataclass(frozen=True)
class Tuning:
    """How work is cut up and computed. Under any record, results agree up to rounding.

    Attributes:
      name: `"cpu"` or `"accelerator"`.
      batch_rows: The tokens in a batch beyond which the device gets no faster.
      host_threads: The batches that run at once on a single device, each from its own thread.
      queued_calls: The kernel calls that are sent to the device before an earlier one's result is
        fetched, so that the device does not wait for the host.
      compile_flops: Roughly the arithmetic that the device could do while one kernel compiles.
      trimming_share: The share of that which is charged for compiling a last layer that runs only
        at the answers. With 0, a gradient method's last layer runs so wherever that saves work.
      minute_flops: Roughly the arithmetic that the device does in a minute.
      float32_slowdown: How many times less than those two it does with float32 weights.
      peak_product_size: The side of a square product that reaches the device's peak rate.
      bfloat16_activations: With bfloat16 weights, whether the products of edges and of attention's
        values run in bfloat16 too, and v, z and the MLP's hidden layer are stored in it.
      pins_layer_slices: Whether a barrier keeps the slicing of a bfloat16 layer inside its loop.
      host_stacking_bytes: The largest weight whose layers the host transposes and stacks. The
        device does that for a larger one, which repays compiling a kernel for it.
      edge_tile_bytes: The memory for the sources and readers of one tile of tokens. With None,
        edges are scored one reader layer at a time, for all tokens at once.
      skips_unfed_nodes: Whether a circuit of edges runs its heads one at a time, so that it can
        skip those with no edge in.
      search: The settings of the greedy search.
    """

    name: str
    batch_rows: int
    host_threads: int
    queued_calls: int
    compile_flops: float
    trimming_share: float
    minute_flops: float
    float32_slowdown: float
    peak_product_size: int
    bfloat16_activations: bool
    pins_layer_slices: bool
    host_stacking_bytes: float
    edge_tile_bytes: float | None
    skips_unfed_nodes: bool
    search: SearchTuning

    def for_dtype(self, dtype: str) -> "Tuning":
        """This record with the amounts of arithmetic that hold for weights of that dtype."""
        slowdown = 1 if dtype == "bfloat16" else self.float32_slowdown
        return dataclasses.replace(
            self,
            compile_flops=self.compile_flops / slowdown,
            minute_flops=self.minute_flops / slowdown,
            float32_slowdown=1,
        )


CPU = Tuning(
    name="cpu",
    batch_rows=640,
    host_threads=2,
    queued_calls=0,
    compile_flops=5e11,
    trimming_share=1 / 3,
    minute_flops=2e13,
    float32_slowdown=1,
    peak_product_size=1024,
    bfloat16_activations=False,
    pins_layer_slices=True,
    host_stacking_bytes=math.inf,
    edge_tile_bytes=None,
    skips_unfed_nodes=True,
    search=SearchTuning(
        free_rows=32,
        max_window=16,
        max_rows=512,
        max_texts=128,
        max_sender_bytes=2**29,
        max_copied_bytes=2**30,
        bounds_logits=True,
    ),
)

ACCELERATOR = Tuning(
    name="accelerator",
    batch_rows=32_768,
    host_threads=1,
    queued_calls=2,
    compile_flops=5e15,
    trimming_share=0,
    minute_flops=2e16,
    float32_slowdown=15,
    peak_product_size=8192,
    bfloat16_activations=True,
    pins_layer_slices=False,
    host_stacking_bytes=2**27,
    edge_tile_bytes=4e9,
    skips_unfed_nodes=False,
    search=SearchTuning(
        free_rows=256,
        max_window=32,
        max_rows=4096,
        max_texts=1024,
        max_sender_bytes=2**32,
        max_copied_bytes=0,
        bounds_logits=False,
    ),
)

# By platform. BUILD_NOTES.md gives the reason for each.
COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "gpu": {
        "xla_gpu_enable_triton_gemm": False,
        "xla_gpu_enable_dynamic_slice_fusion": False,
        "xla_gpu_autotune_level": 0,
    },
    "cpu": {
        "xla_backend_optimization_level": 1,
        "xla_llvm_disable_expensive_passes": True,
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    },
}


def for_mesh(mesh: Mesh) -> Tuning:
    """The record for these devices, unless the environment names one."""
    if name := os.environ.get(VARIABLE):
        records = {each.name: each for each in (CPU, ACCELERATOR)}
        one_of(VARIABLE, name, records)
        return records[name]
    return CPU if mesh.local_devices[0].platform == "cpu" else ACCELERATOR


def jit(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit` for every kernel that runs a model, with its platform's `COMPILER_OPTIONS`.

    JAX refuses compiler options on a function that another one traces, as a user's own `jax.jit`
    or `jax.grad` does. There the outer function's options hold.
    """
    traces = 0

    @functools.wraps(function)
    def counted(*arguments: Any, **keywords: Any) -> Any:
        nonlocal traces
        traces += 1
        return function(*arguments, **keywords)

    plain: Any = jax.jit(counted, **options)
    tuned: dict[str, Any] = {
        platform: jax.jit(counted, compiler_options=own, **options)
        for platform, own in COMPILER_OPTIONS.items()
    }

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        nonlocal traces
        if traces >= MOST_KERNELS:
            traces = 0
            for each in plain, *tuned.values():
                each.clear_cache()
        platform = jax.default_backend()
        # A CPU's options would raise the level of optimization that this flag lowers.
        is_lowered = platform == "cpu" and jax.config.read("jax_disable_most_optimizations")
        kernel = plain if is_lowered or is_tracing() else tuned.get(platform, plain)
        return kernel(*arguments, **keywords)

    call.trace = tuned["gpu"].trace  # type: ignore[attr-defined]
    return call


def is_tracing() -> bool:
    """Whether a transformation, such as a user's `jax.jit` or `jax.grad`, is in progress."""
    current = jax.extend.core.find_top_trace(())
    with jax.core.eval_context():
        return current is not jax.extend.core.find_top_trace(())
