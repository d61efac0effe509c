"""The names and shapes of a transformer's weights, and models made without a checkpoint."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from circuitjax.hardware import sharding, tuning
from circuitjax.hardware.tuning import Tuning
from circuitjax.models.transformer import Transformer
from circuitjax.parts.config import Config
from circuitjax.parts.sublayers import Shapes, sublayers

_DRAWN_AT_ONCE = 2**22


def layer_shapes(config: Config) -> Shapes:
    """The weights that each layer has."""
    shapes = {name: shape for each in sublayers(config) for name, shape in each.weights.items()}
    if config.input_norms:
        shapes |= _norm(config, "attn_in_norm") | _norm(config, "mlp_in_norm")
    if config.output_norms:
        shapes |= _norm(config, "attn_out_norm") | _norm(config, "mlp_out_norm")
    return shapes


def weight_shapes(config: Config) -> Shapes:
    """Every weight, those of the layers stacked on a leading axis."""
    shapes: Shapes = {"embedding": (config.vocab_size, config.d_model)}
    if not config.tied:
        shapes["head"] = shapes["embedding"]
    if config.rotary is None:
        shapes["positions"] = (config.max_positions, config.d_model)
    shapes |= _norm(config, "final_norm")
    return shapes | {name: (config.n_layers, *s) for name, s in layer_shapes(config).items()}


def abstract_transformer(config: Config, dtype: DTypeLike, tuned: Tuning) -> Transformer:
    """A transformer of shapes alone, for tracing at any size."""
    shapes = weight_shapes(config)
    return jax.eval_shape(
        lambda: Transformer(
            config, {name: jnp.zeros(s, dtype) for name, s in shapes.items()}, tuned
        )
    )


def random_transformer(
    config: Config, dtype: DTypeLike, seed: int = 0, mesh: Mesh | None = None
) -> Transformer:
    """Random weights. Gains and biases are random too: ones and zeros would hide faults."""
    rng, weights, mesh = np.random.default_rng(seed), {}, mesh or sharding.make_mesh()
    for name, shape in weight_shapes(config).items():
        values = np.empty(shape, dtype)
        flat, is_gain = values.reshape(-1), name.endswith("norm.weight")
        scale = 0.3 if is_gain else 0.2 if name.endswith("bias") else config.d_model**-0.5
        for start in range(0, len(flat), _DRAWN_AT_ONCE):
            part = flat[start : start + _DRAWN_AT_ONCE]
            drawn = scale * rng.standard_normal(len(part), np.float32)
            part[...] = drawn + (is_gain and config.norm != "rms_one_plus")
        weights[name] = sharding.place_weight(mesh, name, shape, values.__getitem__)
    return Transformer(config, weights, tuning.for_mesh(mesh))


def _norm(config: Config, name: str) -> Shapes:
    kinds = ("weight", "bias") if config.norm == "layer" else ("weight",)
    return {f"{name}.{kind}": (config.d_model,) for kind in kinds}
