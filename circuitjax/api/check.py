"""The self-check of a model's port, on the user's own weights."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from circuitjax.errors import InputError
from circuitjax.hardware import tuning
from circuitjax.hardware.sharding import fetch
from circuitjax.methods.scorer import scorer_for
from circuitjax.models import layers, reference
from circuitjax.models.block import Block, Causal
from circuitjax.models.loading import saved
from circuitjax.models.model import Model
from circuitjax.models.transformer import Transformer
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import Edges, Nodes
from circuitjax.parts.ranking import largest
from circuitjax.parts.sublayers import layer_sites
from circuitjax.passes.pairs import Pairs
from circuitjax.passes.reference import patch_edges
from circuitjax.requests.method import Method
from circuitjax.runs.workspace import Workspace
from circuitjax.tasks.metrics import built_in
from circuitjax.tasks.task import Example

_PROMPT = "When Mary and John went out, {} gave a drink to"
# The relative errors that rounding explains in values and in slopes, and the step of a slope.
_LIMITS = {"float32": (1e-3, 2e-2, 0.1), "bfloat16": (5e-2, 2e-1, 0.25)}


@dataclasses.dataclass(frozen=True)
class Check:
    """One comparison. `error` is relative to the size of what is compared; None if not run.

    `note` says what a check that failed or was not run means, and what to do.
    """

    name: str
    error: float | None
    limit: float
    note: str = ""

    @property
    def failed(self) -> bool:
        return self.error is not None and not self.error <= self.limit

    def __str__(self) -> str:
        if self.error is None:
            return f"  skipped  {self.name}"
        verdict = "FAILED" if self.failed else "ok"
        figures = f": error {self.error:.1e}, limit {self.limit:.0e}" if self.limit else ""
        return f"  {verdict:<8} {self.name}{figures}"


def self_check(model: Model, *, has_files: bool = True) -> Iterator[Check]:
    """Runs each check in turn. Hugging Face can load only a model that `has_files` of its own."""
    (limit, slope_limit, least_step), graph = _LIMITS[model.dtype], graph_of(model.config)
    # Scores take the devices' own path. The passes that they are checked against round less.
    plain = dataclasses.replace(model.transformer.tuning, bfloat16_activations=False)
    net = model.transformer.retuned(plain)
    example = _example(model)
    clean_T, corrupted_T = np.array(example.clean), np.array(example.corrupted)
    unchanged, patched = _fetched(_unchanged), _fetched(patch_edges)
    full_SR = np.ones((graph.n_sources, graph.n_readers), np.float32)

    summed_TD, final_TD, clean_TV = unchanged(net, clean_T)
    yield Check("The parts sum to the residual stream", _error(summed_TD, final_TD), limit)

    error = _error(patched(net, clean_T, corrupted_T, full_SR), clean_TV)
    yield Check("The full circuit gives the clean logits", error, limit)
    error = _error(patched(net, clean_T, corrupted_T, 0 * full_SR), unchanged(net, corrupted_T)[2])
    yield Check("The empty circuit gives the corrupted logits", error, limit)

    precise = _fetched(_precise)

    def secant(place: tuple[int, ...], step: float) -> float:
        ends = []
        for change in (-step, step):
            keep_SR = full_SR.copy()
            keep_SR[place] += change
            last_V = np.asarray(precise(net, clean_T, corrupted_T, keep_SR)[-1])
            ends.append(last_V[example.correct[0]] - last_V[example.incorrect[0]])
        return (ends[0] - ends[1]) / (2 * step)

    def slope(place: tuple[int, ...]) -> float:
        """Richardson's extrapolation allows a step that stands well above rounding."""
        return (4 * secant(place, least_step) - secant(place, 2 * least_step)) / 3

    pairs = Pairs([example], built_in("logit_diff"))
    # A node is scaled at its source's whole row of the mask, and an edge at its own entry.
    entries = {
        Nodes(graph): np.arange(1, graph.n_sources)[:, None],
        Edges(graph): np.transpose(graph.edges),
    }
    for parts, places in entries.items():
        scorer = scorer_for(model, pairs, parts, Method("eap"), per_example=False, batch_size=None)
        scores_E = scorer.score(Workspace()).mean
        chosen = largest(scores_E, 4)
        error = _error(
            np.array([slope(tuple(place)) for place in places[chosen]]), scores_E[chosen]
        )
        name = f"The largest {parts.level} scores agree with finite differences"
        yield Check(name, error, slope_limit)

    if not has_files or (model.folder / saved.FILE).exists():
        return
    name = "The logits agree with Hugging Face"
    if not reference.is_installed("torch"):
        note = (
            "The port was NOT checked: torch is not installed, so circuitjax's logits were "
            "compared only with its own. Run `pip install torch`, and check again."
        )
        yield Check(f"{name} (needs torch)", None, limit, note)
        return
    # Rounded activations alone would part the two sides by far more than the limit.
    ours_TV = clean_TV if model.dtype == "float32" else _fetched(_in_float32)(net, clean_T)
    try:
        theirs_TV = reference.logits(model, clean_T)
    except Exception as fault:  # transformers has errors of many kinds for files that it refuses.
        cause = " ".join(str(fault).split())[:300]
        raise InputError(
            f"The port was NOT checked, because Hugging Face cannot run this model: {cause}"
        ) from fault
    yield Check(name, _error(ours_TV, theirs_TV), limit)
    if model.adapter and not reference.is_installed("peft"):
        note = (
            "The adapter's merge was NOT checked: peft is not installed, so Hugging Face was given "
            "the weights as merged here. Run `pip install peft`, and check again."
        )
        yield Check("The adapter is merged as PEFT applies it", None, limit, note)


def _fetched(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = tuning.jit(function)
    return lambda *arguments: fetch(compiled(*arguments))


def _unchanged(net: Transformer, tokens_T: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The sum of the embedding and all parts, the final stream and the logits, from one kernel."""
    final_TD, parts = net.parts(tokens_T)
    added_TD = (parts.heads.sum(2) + parts.attention_bias + parts.mlp).sum(0)
    return net.embed(tokens_T) + added_TD, final_TD, net.logits(final_TD)


def _widened(weights: Any) -> Any:
    """The stacks of experts stay as they are, since their product widens each matrix it reads."""
    return jax.tree.map(
        lambda x: layers.widen(x) if x.dtype == "bfloat16" and x.ndim < 4 else x, weights
    )


def _precise(
    net: Transformer, clean_T: jax.Array, corrupted_T: jax.Array, keep_SR: jax.Array
) -> jax.Array:
    """`patch_edges` for a finite difference, which rounding or a change of route would swamp.

    So its arithmetic is float32, and each token keeps the experts that it has on the clean run.
    """
    sites = {"router"} & layer_sites(net.config).keys()
    clean = net.record(net.embed(clean_T), Causal(), sites)

    def held(block: Block, mlp_in_TD: jax.Array) -> jax.Array:
        def step(name: str, function: Callable[..., jax.Array], *inputs: jax.Array) -> jax.Array:
            if name == "mlp.choice":
                return function(clean["router"][block.index[...]])
            return function(*inputs)

        return layers.with_steps(block, step).mlp(mlp_in_TD)

    return patch_edges(net, clean_T, corrupted_T, keep_SR, cast=_widened, mlp=held)


def _in_float32(net: Transformer, tokens_T: jax.Array) -> jax.Array:
    """The logits of bfloat16 weights in float32 arithmetic. One layer is widened at a time."""
    final_TD, _ = net.scan(lambda block, x: (_widened(block)(x), None), net.embed(tokens_T))
    return _widened(net).logits(final_TD)


def _example(model: Model) -> Example:
    """An IOI pair, or random tokens for a model whose vocabulary cannot spell one."""
    config, tokenizer = model.config, model.tokenizer
    with contextlib.suppress(InputError):
        prompts = [tokenizer.encode_prompt(_PROMPT.format(name)) for name in ("John", "Mary")]
        length = min(*map(len, prompts), config.max_positions)  # Names may differ in length.
        clean, corrupted = (prompt[-length:] for prompt in prompts)
        correct, incorrect = (tokenizer.encode(name)[-1:] for name in (" Mary", " John"))
        ids = {*clean, *corrupted, *correct, *incorrect}
        is_pair = length and correct and incorrect and clean != corrupted and correct != incorrect
        if is_pair and tokenizer.unknown_id not in ids and max(ids) < config.vocab_size:
            return Example(clean, corrupted, correct, incorrect)
    tokens_T = np.random.default_rng(0).integers(
        config.vocab_size, size=min(8, config.max_positions)
    )
    others_T = (tokens_T + 1) % config.vocab_size
    return Example(tuple(tokens_T.tolist()), tuple(others_T.tolist()), (0,), (1,))


def _error(found: jax.Array | np.ndarray, expected: jax.Array | np.ndarray) -> float:
    """The worst row's distance over its spread: a shift common to all logits would hide errors."""
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    centre = expected.mean(-1, keepdims=True) if expected.ndim > 1 else 0
    distance = np.linalg.norm(found - expected, axis=-1)
    return float(np.max(distance / np.linalg.norm(expected - centre, axis=-1)))
