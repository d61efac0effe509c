"""The machine's best matrix rate, which puts other rates in proportion."""

import functools
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

from .workload import Job, device

CPU_SHAPES = ((512, 768, 3072), (1024, 768, 3072), (2048, 2048, 2048))
GPU_SHAPES = ((8192, 768, 3072), (8192, 8192, 8192))


def xla(job: Job) -> dict[str, Any]:
    """Through a compiled product that sums in float32."""
    import jax
    import jax.numpy as jnp

    how: dict[str, Any] = {"precision": "highest", "preferred_element_type": jnp.float32}
    product = jax.jit(functools.partial(jnp.matmul, **how))
    place, first = functools.partial(jnp.asarray, dtype=job.dtype), jax.devices()[0]
    gflops = _gflops(first.platform, place, lambda *x: product(*x).block_until_ready())
    about = {"device": first.device_kind, "platform": first.platform, "devices": jax.device_count()}
    return {"gflops": gflops, **about}


def pytorch(_: Job) -> dict[str, Any]:
    """Through `torch.matmul`."""
    import torch

    place = functools.partial(torch.tensor, device=device())
    gflops = _gflops(device(), place, lambda *x: torch.matmul(*x)[0, 0].item())
    return {"gflops": gflops, "threads": torch.get_num_threads()}


def _gflops(platform: str, place: Callable, multiply: Callable) -> float:
    """GFLOP/s of the fastest trial."""
    generator = np.random.default_rng(0)
    rates = []
    for rows, inner, columns in CPU_SHAPES if platform == "cpu" else GPU_SHAPES:
        left = place(generator.standard_normal((rows, inner), np.float32))
        right = place(generator.standard_normal((inner, columns), np.float32))
        trials = timeit.repeat(functools.partial(multiply, left, right), number=3, repeat=12)
        rates.append(3 * 2 * rows * inner * columns / min(trials) / 1e9)
    return max(rates)
