"""The arithmetic and the memory that a model takes."""

import functools
import math
import time

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from circuitjax.models import layers, shapes
from circuitjax.models.config import Config


def parameter_count(config: Config) -> int:
    """Every weight, with a tied head counted once."""
    return sum(math.prod(shape) for shape in shapes.weight_shapes(config).values())


def weight_bytes(config: Config, dtype: DTypeLike) -> int:
    """The memory that the weights take."""
    return parameter_count(config) * jnp.dtype(dtype).itemsize


def token_flops(config: Config) -> float:
    """The weight products of one token through all layers."""
    matrices = [shape for shape in shapes.layer_shapes(config).values() if len(shape) == 2]
    return 2.0 * config.n_layers * sum(math.prod(shape) for shape in matrices)


def forward_flops(config: Config, tokens: float, read: float) -> float:
    """A pass over `tokens`, where the last layer makes only keys and values for all but `read`."""
    keys_and_values = 4.0 * config.d_model * config.n_kv_heads * config.d_head
    skipped = token_flops(config) / config.n_layers - keys_and_values
    return tokens * token_flops(config) - (tokens - read) * skipped


def compile_cost_in_tokens(config: Config) -> float:
    """Roughly how many tokens the device runs through the model while one kernel compiles."""
    return (5e11 if jax.default_backend() == "cpu" else 5e14) / token_flops(config)


@functools.cache
def matmul_rate(dtype: DTypeLike) -> float:
    """FLOP/s of a large product, measured in a fraction of a second. For time estimates only."""
    size = 1024 if jax.default_backend() == "cpu" else 4096
    x, weight = jnp.ones((size, size)), jnp.ones((size, size), dtype)
    product = jax.jit(functools.partial(layers.weigh, "ni,io->no"))
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        product(x, weight).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)
