"""How well dictionaries reconstruct a user's own prompts, and what a poor result suggests."""

import weakref
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.doubts import doubt
from circuitjax.errors import InputError, warn
from circuitjax.hardware import sharding, tuning
from circuitjax.models.dictionaries import load
from circuitjax.models.dictionaries.autoencoder import Autoencoder, centre
from circuitjax.models.model import Model
from circuitjax.models.tokenizer import Tokens
from circuitjax.parts.sites import DICTIONARY_SITES, dictionary_sites, locate, site_width
from circuitjax.passes import transcoding
from circuitjax.passes.site_reader import TokenRows, read_sites

# The tokens that quality is measured on, and those that other sites and centrings are tried on.
_SAMPLE, _TRIAL = 512, 96
_LEAST_EXPLAINED = 0.5
_LEAST_PREDICTED = 0.25  # A transcoder does not see what it predicts, and so explains less.
# Another centring is suggested if it leaves less than this share of the error.
_BETTER = 0.7
_MOST_SEARCHED = 3

# Those that passed their test, or were accepted.
TESTED: weakref.WeakSet[load.Dictionary] = weakref.WeakSet()


class Quality(NamedTuple):
    """One dictionary on some tokens. With fewer than two, the numbers are NaN."""

    site: str
    variance_explained: float
    active_features: float
    tokens: int

    def __str__(self) -> str:
        if not np.isfinite(self.variance_explained):
            return f"The prompts have too few tokens to test the dictionary of {self.site}."
        return (
            f"The dictionary of {self.site} explains {self.variance_explained:.0%} of the variance "
            f"in {self.tokens:,} tokens, with {self.active_features:,.0f} active features a token."
        )


def measure(
    model: Model, dictionaries: Sequence[load.Dictionary], prompts: Sequence[Tokens]
) -> list[Quality]:
    """Each one's quality, which is doubted where it suggests the wrong site, model or centring.

    First tokens are left out. Their norm is huge in most models, and would be all the variance.
    """
    parts, found, searched = load.features_of(model, dictionaries), [], 0
    with jax.core.eval_context():  # A user's jit may be tracing.
        if parts.are_transcoders:
            return _of_transcoders(model, dictionaries, parts.inputs[0][1], prompts)
        has_bos, longest = prompts[0][0] == model.tokenizer.bos_id, max(map(len, prompts))
        rows, used_N = _sample(model, prompts, parts.sites, _SAMPLE)
        for dictionary, location in zip(dictionaries, parts.locations, strict=True):
            for remark in load.unlike_training(dictionary, has_bos=has_bos, length=longest):
                warn(remark)
            (weights,) = load.weights_of(model, [dictionary])
            site, x_ND = dictionary.site, rows.at(location)
            unexplained, _, active = _measured(weights, x_ND, used_N)
            found.append(Quality(site, 1 - unexplained, active, int(used_N.sum())))
            hints = _centring_hint(model, weights, site, x_ND[:_TRIAL], used_N[:_TRIAL])
            if 1 - unexplained < _LEAST_EXPLAINED or active > x_ND.shape[1]:
                if not hints and (searched := searched + 1) <= _MOST_SEARCHED:
                    hints = _site_hint(model, weights, site, prompts)
                hints.insert(0, "That is poor, so its site, model or centring may be wrong.")
                if trained_on := load.trained_on(dictionary):
                    hints.append(f"Its files say that it was trained on {trained_on}.")
            if hints:
                doubt("poor_dictionary", " ".join([str(found[-1]), *hints]))
            TESTED.add(dictionary)
    return found


def _of_transcoders(
    model: Model, dictionaries: Sequence[load.Dictionary], reads: str, prompts: Sequence[Tokens]
) -> list[Quality]:
    """A set is judged as a whole, since even a good one has layers that it predicts badly."""
    rows, used_N = _sample(model, prompts, (reads, "mlp"), _SAMPLE)
    inputs_LND, outputs_LND = sharding.fetch((rows.sites[reads], rows.sites["mlp"]))
    files, count = load.transcoders_in(dictionaries), int(used_N.sum())
    each = zip(load.weights_of(model, dictionaries), inputs_LND, strict=True)
    features = [transcoding.encode(weights, x_ND, used_N) for weights, x_ND in each]
    explained_L = np.full(len(files), np.nan)
    if count > 1:
        errors_LND = transcoding.errors(files, features, inputs_LND, outputs_LND)[:, used_N]
        if np.isfinite(outputs_LND[:, used_N]).all() and not np.isfinite(errors_LND).all():
            layer = np.isfinite(errors_LND).all((1, 2)).argmin()
            raise InputError(f"The transcoders' weights that write to m{layer} are not finite.")
        variance_L = outputs_LND[:, used_N].var(1, ddof=1).sum(-1)
        np.divide(
            np.square(errors_LND).mean(1).sum(-1), variance_L, explained_L, where=variance_L > 0
        )
        explained_L = 1 - explained_L
    if (typical := np.median(explained_L)) < _LEAST_PREDICTED:
        trained_on = f" Its files name {files[0].model_name}." if files[0].model_name else ""
        doubt(
            "poor_dictionary",
            f"In the median layer, the transcoders explain {typical:.0%} of the variance of the "
            f"MLP's output in {count:,} tokens. That is poor, so the set's model or its "
            f"feature_input_hook may be wrong.{trained_on}",
        )
    TESTED.update(dictionaries)
    return [
        Quality(dictionary.site, float(explained), own.nnz / max(count, 1), count)
        for dictionary, explained, own in zip(dictionaries, explained_L, features, strict=True)
    ]


def _sample(
    model: Model, prompts: Sequence[Tokens], sites: Collection[str], tokens: int
) -> tuple[TokenRows, np.ndarray]:
    """Prompts from all over the list, and which of their rows count."""
    distinct = list(dict.fromkeys(prompt[:tokens] for prompt in prompts))
    count = min(len(distinct), tokens // max(map(len, distinct)))
    texts = [distinct[index * len(distinct) // count] for index in range(count)]
    (rows,) = read_sites(model.transformer, texts, sites, tokens)
    return rows, (rows.texts >= 0) & (rows.positions > 0)


def _centring_hint(
    model: Model, weights: Autoencoder, site: str, x_ND: jax.Array, used_N: np.ndarray
) -> list[str]:
    if (model.config.norm != "layer" or site.endswith(".z")) and not weights.centred:
        return []
    other = weights.replace(centred=not weights.centred)
    own_error, other_error = (_measured(each, x_ND, used_N)[1] for each in (weights, other))
    if not other_error < _BETTER * own_error or own_error < 1e-3:
        return []
    return [
        f"With ,centre={str(other.centred).lower()} after its path, its error is "
        f"{1 - other_error / own_error:.0%} smaller."
    ]


def _site_hint(
    model: Model, weights: Autoencoder, own_site: str, prompts: Sequence[Tokens]
) -> list[str]:
    config = model.config
    sites = dictionary_sites(config.n_layers)
    rows, used_N = _sample(model, prompts, [*DICTIONARY_SITES, "out"], _TRIAL)
    unexplained = {
        site: _measured(weights, rows.at(locate(site, config.n_layers)), used_N)[0]
        for site in sites
        if site_width(config, site) == len(weights.b_dec)
        and not (config.parallel and site.endswith(".mid"))
    }
    best = min(unexplained, key=lambda site: np.nan_to_num(unexplained[site], nan=np.inf))
    if best == own_site or not 1 - unexplained[best] >= _LEAST_EXPLAINED:
        return []
    return [f"It explains {1 - unexplained[best]:.0%} of {best}: add ,site={best} after its path."]


def _measured(weights: Autoencoder, x_ND: jax.Array, used_N: np.ndarray) -> list[float]:
    found = sharding.fetch(_kernel(weights, x_ND, used_N))
    return [float(x) if np.isfinite(x) else np.nan for x in found]


@tuning.jit
def _kernel(weights: Autoencoder, x_ND: jax.Array, used_N: jax.Array) -> tuple[jax.Array, ...]:
    """The share of variance that is unexplained, the same after centring, and the active count."""
    code, where = weights.encode(x_ND), used_N[:, None]
    target_ND = centre(x_ND) if weights.centred else x_ND
    error_ND = target_ND - weights.decode(code)

    def share(error_ND: jax.Array, of_ND: jax.Array) -> jax.Array:
        variance = of_ND.var(0, ddof=1, where=where).sum()
        return jnp.square(error_ND).mean(0, where=where).sum() / variance

    active = (code.features > 0).sum(1).mean(where=used_N)
    return share(error_ND, target_ND), share(centre(error_ND), centre(x_ND)), active
