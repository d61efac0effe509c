"""Learned masks, on any graph: gradient descent on a ranking, whose top k is the circuit.

Each step runs the hard top-k mask, which is what will be evaluated, and sends the gradient through
a sigmoid around the cut. With k closing on one size this learns one circuit, and with k spread
widely, one ranking for all sizes.
"""

import functools
from collections.abc import Callable, Generator, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from circuitjax.errors import InputError
from circuitjax.hardware import sharding, threads, tuning
from circuitjax.methods.estimates import EstimatingScorer
from circuitjax.models.model import hardware_of
from circuitjax.models.transformer import Transformer
from circuitjax.passes.loop import Driver, Loop, State, Step
from circuitjax.passes.masked import BatchMetric, Masked
from circuitjax.requests.method import Method
from circuitjax.results.scores import Scores

_TRAINING_BATCH = 8

# A weight starts as -log(rank), so these two are in factors of e in rank.
_LEARNING_RATE = 0.1
_SOFTNESS = 1.0

_LEAST_SHARE = 0.001  # The smallest circuit that is trained, and the smallest that MIB evaluates.
_FIRST_SPREAD = 2.0  # A fixed size is approached from within this factor either way.
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly over [0, 1) in any run of steps.


class Learned(EstimatingScorer):
    """Starts from an estimate's ranking. `batch_size` is the training's, and changes the result."""

    trains = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "batch_size", self.batch_size or _TRAINING_BATCH)
        if self.pairs.metric.is_distance and self.method.objective == "maximize":
            raise InputError(
                "No circuit does better than the model under kl: use the objective match."
            )

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"batch_size": self.batch_size}

    def score(self, driver: Driver) -> Scores:
        scores_1E, batches = self.estimate(driver)[None], list(self.patcher.batches())

        def prepare(number: int) -> tuple[Masked, BatchMetric]:
            return self.patcher.prepare(batches[number][1])

        masked, metric = prepare(0)
        batch_bytes = sum(x.nbytes for x in jax.tree.leaves((masked.replace(net=None), metric)))
        may_stay = batch_bytes * len(batches) < hardware_of(self.model).memory / 10
        batch = functools.cache(prepare) if may_stay else prepare
        sizes_1 = None
        if self.method.sparsity:
            sizes_1 = np.array([max(1, round((1 - self.method.sparsity) * self.parts.size))])
        loop = training_loop(masked.net, batch, len(batches), scores_1E, sizes_1, self.method)
        (ranks_E,) = driver.run(loop)["ranks"]
        return self.scores(-1 / ranks_E, kept=None if sizes_1 is None else ranks_E <= sizes_1)


def training_loop(
    net: Transformer,
    batch: Callable[[int], tuple[Masked, BatchMetric]],
    n_batches: int,
    scores_ME: np.ndarray,
    sizes_M: np.ndarray | None,
    method: Method,
) -> Loop:
    """Trains M rankings on any graph, starting from `scores_ME`. Ends with `ranks` [M, E].

    `sizes_M` fixes each circuit's size. Without it, sizes are spread evenly in their logarithm.
    """
    keys_ME = -np.abs(scores_ME) if method.objective == "match" else scores_ME
    weights_ME, (count, size) = -jnp.log(ranks(keys_ME).astype(np.float32)), scores_ME.shape
    initial, structure = jax.tree.flatten((weights_ME, _optimizer(method).init(weights_ME)))
    offset = np.random.default_rng(method.seed).random()

    def train(state: tuple, done: int) -> Iterator[tuple[Step, jax.Array]]:
        """Each step, whose state stays on the devices, and whether its gradient is finite."""
        for step in range(done, method.train_steps):
            epoch, place = divmod(step, n_batches)
            number = np.random.default_rng([method.seed, epoch]).permutation(n_batches)[place]
            draw = (offset + step * _GOLDEN) % 1
            if sizes_M is None:
                chosen_M = np.full(count, np.ceil(size * _LEAST_SHARE**draw))
            else:  # At one size throughout, the entries at the cut only trade places.
                spread = (2 * draw - 1) * (1 - step / method.train_steps)
                chosen_M = np.minimum(np.round(sizes_M * _FIRST_SPREAD**spread), size)
            state, is_finite = _step(*batch(number), state, chosen_M.astype(np.int32), method)
            yield _step_after(state, step + 1), is_finite

    def steps(saved: State | None) -> Generator[Step, None, State]:
        leaves = [saved[f"leaf{i}"] for i in range(len(initial))] if saved else initial
        state = jax.tree.unflatten(structure, sharding.replicate(sharding.mesh_of(net), leaves))
        done = int(saved["done"]) if saved else 0
        yield (step := _step_after(state, done))
        for step, is_finite in threads.queued(train(state, done), net.tuning.queued_calls):
            if not is_finite:
                raise InputError(
                    f"The metric's gradient is not finite at training step {step.done}."
                )
            yield step
        return {"ranks": ranks(-sharding.fetch(step.state()["leaf0"]))}

    return Loop("training", "training", method.train_steps, " steps", steps)


def top_k(weights_E: jax.Array, size: jax.Array) -> jax.Array:
    """1 for the `size` largest weights and 0 for the rest, with the gradient of a soft choice."""
    cut = jnp.sort(jax.lax.stop_gradient(weights_E))[-jnp.maximum(size, 1)]
    soft_E = jax.nn.sigmoid((weights_E - cut) / _SOFTNESS)
    slope_E = jax.lax.stop_gradient(soft_E * (1 - soft_E))
    # The cut moves so that the size stays: an entry gains only what others near the cut lose.
    soft_E -= slope_E * soft_E.sum() / slope_E.sum()
    return (weights_E >= cut) + (soft_E - jax.lax.stop_gradient(soft_E))


def ranks(keys_ME: np.ndarray) -> np.ndarray:
    """Each entry's place, from 1, with the least key first."""
    return np.argsort(np.argsort(keys_ME, axis=1, kind="stable"), axis=1) + 1


def _step_after(state: tuple, done: int) -> Step:
    leaves = {f"leaf{i}": leaf for i, leaf in enumerate(jax.tree.leaves(state))}
    return Step(done, lambda: leaves | {"done": np.array(done)})


def _optimizer(method: Method) -> optax.GradientTransformation:
    return optax.adam(optax.cosine_decay_schedule(_LEARNING_RATE, method.train_steps))


@functools.partial(tuning.jit, static_argnames="method")
def _step(
    masked: Masked, metric: BatchMetric, state: tuple, sizes_M: jax.Array, method: Method
) -> tuple[tuple, jax.Array]:
    def loss(weights_ME: jax.Array) -> jax.Array:
        logits = masked(jax.vmap(top_k)(weights_ME, sizes_M))
        matching = method.objective == "match"
        return (metric.distance(logits) if matching else -metric.signed_mean(logits)).sum()

    weights_ME, moments = state
    grad_ME = jax.grad(loss)(weights_ME)
    update_ME, moments = _optimizer(method).update(grad_ME, moments)
    return (optax.apply_updates(weights_ME, update_ME), moments), jnp.isfinite(grad_ME).all()
