"""The machine's best float32 matrix rate, which makes rates on different machines comparable."""

import functools
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

SHAPES = ((512, 768, 3072), (1024, 768, 3072), (2048, 2048, 2048))


def xla() -> dict[str, Any]:
    """Through a compiled product."""
    import jax

    product = jax.jit(functools.partial(jax.numpy.matmul, precision="highest"))
    rates = _best_rates(
        jax.device_put, lambda left, right: product(left, right).block_until_ready()
    )
    return rates | {"device": jax.devices()[0].device_kind}


def pytorch() -> dict[str, Any]:
    """Through `torch.matmul`."""
    import torch

    return _best_rates(torch.tensor, torch.matmul) | {"threads": torch.get_num_threads()}


def _best_rates(place: Callable[..., Any], multiply: Callable[..., Any]) -> dict[str, Any]:
    """GFLOP/s of each shape, and of the best. Taking the fastest trial leaves out the warm-up."""
    generator = np.random.default_rng(0)
    rates = {}
    for rows, inner, columns in SHAPES:
        left = place(generator.standard_normal((rows, inner), np.float32))
        right = place(generator.standard_normal((inner, columns), np.float32))
        trials = timeit.repeat(functools.partial(multiply, left, right), number=3, repeat=8)
        rates[f"{rows}x{inner}x{columns}"] = 3 * 2 * rows * inner * columns / min(trials) / 1e9
    return {"gflops": max(rates.values()), "gflops_by_shape": rates}
