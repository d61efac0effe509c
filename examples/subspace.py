"""Distributed alignment search (Geiger et al., 2024): which subspace holds the repeated name?"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

import circuitjax

SITE = "resid.3@S2"  # Each prompt's own position of the second mention.


def loss(weights: jax.Array, model: circuitjax.Model, batch: Any) -> jax.Array:
    """Falls as the subspace, taken from the corrupted prompt, brings that prompt's answer."""
    basis = jnp.linalg.qr(weights)[0]
    source = circuitjax.forward(model, batch.corrupted, cache=SITE)[SITE]
    edit = {SITE: lambda x: x + (source - x) @ basis @ basis.T}
    logits = circuitjax.forward(model, batch.clean, edit=edit).logits
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch.incorrect).mean()


def main(name: str = "openai-community/gpt2", epochs: int = 3, count: int = 128) -> list[float]:
    model, optimizer, losses = circuitjax.load_model(name), optax.adam(0.05), []
    task = circuitjax.load_task(model, "ioi", num_examples=count, num_eval=16)
    weights = 0.1 * jax.random.normal(jax.random.key(0), (model.config.d_model, 16))
    state, step = optimizer.init(weights), jax.jit(jax.value_and_grad(loss))
    for epoch in range(epochs + 1):
        losses.append(float(step(weights, model, next(task.batches(16, held_out=True)))[0]))
        print(f"After {epoch} epochs, the loss on held-out pairs is {losses[-1]:.2f}.")
        for batch in task.batches(16, seed=epoch) if epoch < epochs else ():
            update, state = optimizer.update(step(weights, model, batch)[1], state)
            weights = optax.apply_updates(weights, update)
    return losses


if __name__ == "__main__":
    main()
