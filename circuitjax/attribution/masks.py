"""EAP and integrated gradients on any graph, as the gradient in its mask."""

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.masked import Masked, Yardstick
from circuitjax.sharding import fetch


def mask_scores(masked: Masked, yardstick: Yardstick, size: int, steps: int | None) -> np.ndarray:
    """Minus the gradient [P, E] at the full circuit, or its mean on `steps` masks from empty up."""
    levels = [1.0] if steps is None else [step / steps for step in range(steps)]
    full_PE = jnp.ones((len(yardstick.weights), size))
    return -np.mean([fetch(_gradient(masked, yardstick, x * full_PE)) for x in levels], axis=0)


@jax.jit
def _gradient(masked: Masked, yardstick: Yardstick, keep_PE: jax.Array) -> jax.Array:
    return jax.grad(lambda keep: yardstick.merit(masked(keep)).sum())(keep_PE)
