"""What a removed part carries under zero and the means: a constant for each group of tokens."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.choices import ABLATIONS, SPAN_MEANS
from circuitjax.errors import InputError
from circuitjax.hardware import sharding, tuning
from circuitjax.models import layers
from circuitjax.models.block import Block, Sites
from circuitjax.models.dictionaries.autoencoder import Autoencoder
from circuitjax.models.model import Model, hardware_of
from circuitjax.models.transformer import Transformer
from circuitjax.parts.features import Features
from circuitjax.parts.kinds import Parts
from circuitjax.parts.sites import token_shape
from circuitjax.passes import links
from circuitjax.passes.loop import State
from circuitjax.passes.pairs import PairBatch, Pairs
from circuitjax.passes.suffix import SuffixPass
from circuitjax.requests.request import check_ablation
from circuitjax.results.survey import Survey


def opened(ablation: Any, model: Model) -> str | Survey:
    """A user's ablation as its name, or as a survey of this model."""
    if isinstance(ablation, str) and ablation in ABLATIONS:
        return ablation
    check_ablation(ablation)
    survey = ablation if isinstance(ablation, Survey) else Survey.load(ablation)
    if survey.settings["model_commit"] != model.commit:
        raise InputError(
            f"The survey is of {survey.settings['model']}, so its means are not those of "
            f"{model.name}. Survey this model."
        )
    return survey


def settings(ablation: Any, model: Model) -> dict[str, str]:
    """What a run records of its means, so that it is not resumed under other ones."""
    if isinstance(ablation := opened(ablation, model), Survey):
        return {"means": f"of the survey {ablation.digest}"}
    if ablation in SPAN_MEANS:
        return {"means": "by span and order of spans"}
    return {"means": "first position apart"} if ablation == "mean" else {}


def constants(
    model: Model, pairs: Pairs | None, parts: Parts, ablation: Any, batch_size: int
) -> State:
    """The parts' sites [L, groups, ...], `token` [groups, D], and for links their `shares`.

    Zeros have one row. Only means over the pairs need those.
    """
    if isinstance(ablation, Survey):
        return ablation.constants(parts.sites)
    if ablation == "zero":
        config = model.config
        return {"token": np.zeros((1, config.d_model), np.float32)} | {
            site: np.zeros((config.n_layers, 1, *token_shape(config, site)), np.float32)
            for site in parts.sites
        }
    assert pairs is not None
    n_cells = pairs.places.n_cells if parts.has_links and pairs.places else 0
    sums = _batches(model, pairs, batch_size, sites=tuple(parts.sites), n_cells=n_cells)
    means = _means(pairs, (found for _, found in sums))
    return {name: x if name == "token" else x.swapaxes(0, 1) for name, x in means.items()}


def at_tokens(
    net: Transformer, batch: PairBatch, resid_BTD: jax.Array, constants: Sites, n_cells: int = 0
) -> Sites:
    """Zeros or means [L, 1 or groups, ...] at each position. The input keeps its positions."""
    other = dict(constants)
    if not other:
        return {"input": resid_BTD}
    token_D = other.pop("token")
    if "z" in other:
        _, other["attn"] = net.scan(
            lambda block, _, z: (None, block.sum_heads(z)), None, other["z"]
        )
    if n_cells and "shares" not in other:
        other["shares"] = jnp.zeros_like(other["z"])[:, :, None]
    if batch.groups is None:
        other = {site: x_L1[:, None] for site, x_L1 in other.items()}
    else:
        token_D = token_D[batch.groups]
        other = {site: x_LP[:, batch.groups] for site, x_LP in other.items()}
    return other | {"input": resid_BTD - net.embed_tokens(batch.clean) + token_D}


def feature_means(
    model: Model, pairs: Pairs, parts: Features, weights: Sequence[Autoencoder], batch_size: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each dictionary's features [groups, X] and error [groups, D]."""
    assert pairs.groups is not None
    n_groups, located = pairs.groups.size, list(zip(weights, parts.locations, strict=True))
    batches = _batches(model, pairs, batch_size, sites=tuple(parts.sites), summed=False)
    sums = (
        [
            _feature_sums(own, sites_BL[site][:, layer], batch.groups, n_groups)
            for own, (layer, site) in located
        ]
        for batch, sites_BL in batches
    )
    return _means(pairs, sums)


def _batches(
    model: Model, pairs: Pairs, batch_size: int, **options: Any
) -> Iterator[tuple[PairBatch, Sites]]:
    assert pairs.groups is not None and not pairs.has_prefix
    net = model.transformer.changed(None, pairs.steering.layers)
    replicas = hardware_of(model).replicas
    options |= {"n_groups": pairs.groups.size, "corrupted": pairs.groups.is_corrupted}
    for _, batch in pairs.batches(pairs.plan(1e18, lambda *_: batch_size, multiple=replicas)):
        batch = sharding.split(sharding.mesh_of(net), batch)
        yield batch, _read(net, batch, **options)


def _means(pairs: Pairs, batch_sums: Iterator[Any]) -> Any:
    """From each batch's pytree of sums [groups, ...], which are added up in float64."""
    groups = pairs.groups
    assert groups is not None
    found = (jax.tree.map(lambda x: x.astype(np.float64), sharding.fetch(x)) for x in batch_sums)
    totals = functools.reduce(functools.partial(jax.tree.map, np.add), found)
    lengths = (len(clean) for clean, _ in pairs.sequences)
    tokens_N = np.concatenate([*map(groups.of_tokens, pairs.examples, lengths)])
    counts_P = np.bincount(tokens_N, minlength=groups.size)
    is_empty_P = groups.pooled(counts_P) == 0

    def pooled(x_P: np.ndarray) -> np.ndarray:
        """A group with no token, as the answer's may be, takes all tokens but each first."""
        sums_P = groups.pooled(x_P)
        sums_P[is_empty_P] = x_P.sum(0) - sums_P[0]
        return sums_P

    divisors_P = np.maximum(pooled(counts_P), 1)
    return jax.tree.map(lambda x_P: (pooled(x_P).T / divisors_P).T.astype(np.float32), totals)


def _by_group(x_BT: jax.Array, groups_BT: jax.Array, n_groups: int) -> jax.Array:
    weights_BTP = jax.nn.one_hot(groups_BT, n_groups)
    return jnp.einsum("btp,bt...->p...", weights_BTP, layers.widen(x_BT), precision="highest")


@functools.partial(
    tuning.jit, static_argnames=("sites", "n_groups", "corrupted", "n_cells", "summed")
)
def _read(
    net: Transformer,
    batch: PairBatch,
    *,
    sites: tuple[str, ...],
    n_groups: int,
    corrupted: bool,
    n_cells: int = 0,
    summed: bool = True,
) -> Sites:
    """Each site's sums [groups, L, ...], or else its values [B, L, T, ...].

    A corrupted prompt is read at the clean positions' partners.
    """
    clean = SuffixPass(net, batch, None)
    run = clean.corrupted if corrupted else clean

    def reduced(x_BT: jax.Array) -> jax.Array:
        x_BT = clean.at_partners(x_BT) if corrupted else x_BT
        return _by_group(x_BT, batch.groups, n_groups) if summed else x_BT

    def keep(block: Block, seen: Sites) -> Sites:
        found = {site: seen[site] for site in sites}
        if n_cells:
            found["shares"] = links.shares(run, block, (seen["q"], seen["k"], seen["v"]), n_cells)
        return jax.tree.map(reduced, found)

    found = net.record(run.embed(run.batch.clean), run, (*sites, *"qkv"), keep)
    found = {name: x_LP.swapaxes(0, 1) for name, x_LP in found.items()}
    return found | {"token": reduced(net.embed_tokens(run.batch.clean))}


@functools.partial(tuning.jit, static_argnames="n_groups")
def _feature_sums(
    weights: Autoencoder, x_BT: jax.Array, groups_BT: jax.Array, n_groups: int
) -> tuple[jax.Array, ...]:
    parts = weights.split(layers.widen(jax.lax.collapse(x_BT, 2)))
    return tuple(_by_group(each, groups_BT, n_groups) for each in parts)
