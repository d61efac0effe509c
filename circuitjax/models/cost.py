"""The arithmetic and the memory that a model takes."""

import math

import jax.numpy as jnp
from jax.typing import DTypeLike

from circuitjax.hardware import sharding
from circuitjax.models import shapes
from circuitjax.parts.config import Config
from circuitjax.parts.sublayers import sublayers


def parameter_count(config: Config) -> int:
    """Every weight, with a tied head counted once."""
    return sum(math.prod(shape) for shape in shapes.weight_shapes(config).values())


def weight_bytes(config: Config, dtype: DTypeLike, shards: int = 1) -> int:
    """The memory that the weights take on each of the devices that share them."""
    return jnp.dtype(dtype).itemsize * sum(
        math.prod(shape) // (1 if sharding.sharded_axis(name, shape, shards) is None else shards)
        for name, shape in shapes.weight_shapes(config).items()
    )


def layer_bytes(config: Config, shards: int = 1) -> float:
    """One layer's matrices in float32, which a loop over the layers copies out of the stack."""
    return 2 * token_flops(config) / config.n_layers / shards


def token_flops(config: Config) -> float:
    """The weight products of one token through all layers."""
    return config.n_layers * sum(each.flops for each in sublayers(config))


def forward_flops(config: Config, tokens: float, read: float) -> float:
    """A pass over `tokens`, where the last layer makes only keys and values for all but `read`."""
    keys_and_values = 2.0 * config.d_model * sum(each.past for each in sublayers(config))
    skipped = token_flops(config) / config.n_layers - keys_and_values
    return tokens * token_flops(config) - (tokens - read) * skipped
