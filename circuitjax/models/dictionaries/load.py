"""`Dictionary`, and opening one for a model."""

import contextlib
import dataclasses
import math
import os
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import ArrayLike

from circuitjax.errors import InputError, check_integer, check_number, one_of, read_array
from circuitjax.hardware import sharding
from circuitjax.models.dictionaries import formats, locating, placing, transcoder_files
from circuitjax.models.dictionaries.autoencoder import NORMALIZATIONS, Autoencoder
from circuitjax.models.dictionaries.transcoder_files import CONFIG, StoredTranscoder
from circuitjax.models.loading import hub
from circuitjax.models.model import Model
from circuitjax.parts.dictionaries import DictionaryRecord, Records
from circuitjax.parts.features import Features
from circuitjax.parts.graph import graph_of
from circuitjax.parts.sites import site_order, site_width


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dictionary:
    """A sparse autoencoder at one site, or one layer's transcoder. Made by `load_dictionary`."""

    _record: DictionaryRecord
    _stored: formats.Stored
    _width: int
    _placed: dict[Mesh, Any] = dataclasses.field(default_factory=dict)

    @property
    def site(self) -> str:
        """What it encodes, such as `m3` or `resid.8`."""
        return self._record.site

    @property
    def size(self) -> int:
        """How many features it has."""
        return self._record.size

    def encode(self, activations: ArrayLike, feature: int | None = None) -> jax.Array:
        """The features [..., size] of activations [..., width], or that one `feature` [...]."""
        weights, x_D = self._with_weights(activations)
        if feature is None:
            return weights.features(x_D)
        return weights.one_feature(x_D, check_integer("feature", feature, 0, self.size - 1))

    def reconstruct(self, activations: ArrayLike) -> jax.Array:
        """The activations as they are decoded from their features. The rest is the error."""
        weights, x_D = self._with_weights(activations)
        return weights.decode(weights.encode(x_D))

    def __repr__(self) -> str:
        kind, source = self._stored.architecture, self._record.source
        return f"Dictionary({self.size:,} {kind} features of {self.site}, from {source})"

    def _with_weights(self, activations: ArrayLike) -> tuple[Autoencoder, jax.Array]:
        refuse_transcoders([self._record], "`encode` and `reconstruct`")
        x_D = read_array("activations", activations, jnp.asarray)
        if x_D.shape[-1:] != (self._width,):
            raise InputError(
                f"activations has the shape {x_D.shape}, and its last axis must be {self._width}."
            )
        return _weights_on(self, next(iter(self._placed), None) or sharding.make_mesh()), x_D


Source = str | os.PathLike[str] | Dictionary
Sources = Source | Iterable[Source]

# While anything holds a dictionary, opening it again reads no weights.
_OPEN: weakref.WeakValueDictionary[DictionaryRecord, Dictionary] = weakref.WeakValueDictionary()


def open_dictionaries(model: Model, given: Sources, **options: Any) -> list[Dictionary]:
    """The dictionaries of one source or several, from the lowest site up. No matrix is loaded yet.

    `options` are those of `load_dictionary`, which a text may also end with: `PATH,site=m3`.
    """
    found: list[Dictionary] = []
    is_many = isinstance(given, Iterable) and not isinstance(given, str)
    for source in given if is_many else [given]:  # type: ignore[union-attr, list-item]
        if isinstance(source, Dictionary):
            with _naming(source._record.source):
                _check_fit(model, source.site, source._width)
            found.append(source)
        elif isinstance(source, str | os.PathLike):
            name, typed = locating.with_options(os.fspath(source))
            for place, folder in locating.folders(name):
                if (folder / CONFIG).is_file():
                    found += _opened_set(model, place, folder, typed | options)
                else:
                    found.append(_opened(model, place, folder, **typed | options))
        else:
            raise InputError(f"dictionary is {source!r:.60}; give a path or a `Dictionary`.")
    if not found:
        raise InputError("There are no dictionaries: the list is empty.")
    by_site: dict[str, Dictionary] = {}
    for each in found:
        if (other := by_site.setdefault(each.site, each)) is not each:
            raise InputError(
                f"{other._record.source} and {each._record.source} both encode {each.site}. "
                "Give one dictionary for each site."
            )
    if transcoders_in(found) and len({each._record.source for each in found}) > 1:
        raise InputError("A set of transcoders cannot be used with other dictionaries.")
    if 0 < len(transcoders_in(by_site.values())) != model.config.n_layers:
        raise InputError(f"Give one transcoder for each of the layers of {model.name}.")
    return sorted(by_site.values(), key=lambda each: site_order(each.site, model.config.n_layers))


def transcoders_in(dictionaries: Iterable[Dictionary]) -> list[StoredTranscoder]:
    """The files of those that are transcoders."""
    return [x._stored for x in dictionaries if isinstance(x._stored, StoredTranscoder)]


def stored_transcoders(records: Records) -> list[StoredTranscoder]:
    """The same for the records of transcoders that are open."""
    return transcoders_in(_OPEN[record] for record in records)


def refuse_transcoders(records: Iterable[DictionaryRecord], what: str = "patching") -> None:
    """Stops the work that only autoencoders can do."""
    if any(record.reads for record in records):
        raise InputError(
            f"Transcoders cannot be used for {what}. They serve `explain`, `attribute` and "
            "`survey`, and their features can be edited in `forward` and `generate`."
        )


def features_of(model: Model, dictionaries: Iterable[Dictionary]) -> Features:
    return Features(graph_of(model.config), dictionaries=tuple(x._record for x in dictionaries))


def reopened(model: Model, records: Records, given: Sources | None = None) -> list[Dictionary]:
    """The dictionaries of some records: among those `given`, or else where they were."""
    if given is not None:
        found = open_dictionaries(model, given)
    else:
        try:
            found = [_OPEN.get(record) or _reopened(model, record) for record in records]
        except InputError as error:
            raise InputError(
                f"{error}\nIf the circuit's dictionaries have moved, give them again with "
                "--dictionary (in Python, dictionary=)."
            ) from error
    by_site = {each.site: each for each in found}
    for record in records:
        if record.site not in by_site or by_site[record.site]._record.identity != record.identity:
            raise InputError(
                f"These features of {record.site} are of the dictionary that was at "
                f"{record.source} (centre={record.centred}, scale={record.scale:g}), and no "
                "dictionary here has the same files and options."
            )
    return [by_site[record.site] for record in records]


def weights_of(model: Model, dictionaries: Iterable[Dictionary]) -> tuple[Any, ...]:
    """Each `Autoencoder` on every device of the model, or each `Transcoder` sharded as it is."""
    with jax.core.eval_context():  # A user's jit may be tracing.
        return tuple(_weights_on(x, sharding.mesh_of(model.transformer)) for x in dictionaries)


def trained_on(dictionary: Dictionary) -> str:
    """The name of its model, if its files give one."""
    return dictionary._stored.model_name


def unlike_training(dictionary: Dictionary, *, has_bos: bool, length: int) -> Iterator[str]:
    """How prompts differ from the texts that its files say it was trained on."""
    stored = dictionary._stored
    subject = f"The dictionary of {dictionary.site} was trained on texts"
    if stored.has_bos and not has_bos:
        yield f"{subject} that start with BOS, and these prompts do not. Set bos to always."
    if isinstance(stored.context, int) and length > stored.context:
        yield f"{subject} of {stored.context:,} tokens, and a prompt here has {length:,}."


def weight_bytes(dictionaries: Iterable[Dictionary]) -> int:
    return sum(8 * each.size * each._width for each in dictionaries)


def _reopened(model: Model, record: DictionaryRecord) -> Dictionary:
    name, options = locating.with_options(record.source)
    source, folder = locating.folders(name)[0]
    refuse_transcoders([record])
    normalize = options.get("normalize") or formats.read_folder(folder).normalization
    return _opened(model, source, folder, record.site, record.centred, record.scale, normalize)


def _opened_set(
    model: Model, source: str, folder: Path, options: dict[str, Any]
) -> list[Dictionary]:
    with _naming(source):
        if options:
            raise InputError(f"it is a set of transcoders, which takes no {', '.join(options)}.")
        layers = transcoder_files.read_set(source, folder, model.config)
    found = []
    for x in layers:
        digest, size = hub.fingerprint(x.files), len(x.b_enc)
        record = DictionaryRecord(str(x.site), size, digest, False, 1.0, source, x.reads)
        found.append(_OPEN.setdefault(record, Dictionary(record, x, model.config.d_model)))
    return found


def _opened(
    model: Model,
    source: str,
    folder: Path,
    site: str | None = None,
    centre: bool | None = None,
    scale: float | None = None,
    normalize: str | None = None,
) -> Dictionary:
    config = model.config
    with _naming(source):
        stored = formats.read_folder(folder)
        width, size = stored.sizes()
        if str(stored.hook).endswith(".mlp") and config.output_norms:
            raise InputError(
                f"it encodes {stored.hook} before the norm that follows it in {model.name}, and "
                "no site is there."
            )
        if not (site := site or stored.site):
            cause = (
                f"its hook {stored.hook} is not supported" if stored.hook else "it names no site"
            )
            raise InputError(
                f"{cause}. If it encodes the stream, or the output of an MLP or of attention, add "
                f"the site after its path, as in {source},site=m3."
            )
        site = f"resid.{config.n_layers}" if site == "resid.final" else str(site)
        _check_fit(model, site, width)
        if stored.folds_value_biases and config.qkv_bias and site.endswith(".z"):
            raise InputError(
                "it was trained with fold_value_biases, on heads whose values lack their bias. "
                "That is not supported."
            )
        normalize = normalize or stored.listed_normalization or stored.normalization
        one_of("normalize", normalize, NORMALIZATIONS)
        if not 1 <= (stored.k or 1) <= size:
            raise InputError(f"it has {size:,} features, and its k is {stored.k}.")
        if centre not in (None, True, False):
            raise InputError(f"its centre is {centre!r}; use True or False.")
        if stored.unfolded == "covariance_whitening" and scale != 1:
            raise InputError(
                "its normalize_activations is covariance_whitening, which is not supported. If the "
                "weights already include that, add ,scale=1 after its path."
            )
        if stored.unfolded and scale is None:
            raise InputError(
                f"its normalize_activations is {stored.unfolded}, so its weights may lack their "
                "scale. If they include it, add ,scale=1 after its path. Otherwise add the "
                "norm_scaling_factor from SAELens's pretrained_saes.yaml, as in ,scale=2.5."
            )
        if scale is None:
            scale = 1 / config.embedding_scale if stored.is_of_embedding else 1
        if not 0 < check_number("scale", scale) < math.inf:
            raise InputError(f"its scale is {scale}; use a positive number.")
    if centre is None:  # TransformerLens centres only what is written to a LayerNorm's stream.
        centre = stored.centred and config.norm == "layer" and not site.endswith(".z")
    is_changed = normalize != stored.normalization  # The digest and the source then record it.
    digest = hub.fingerprint(stored.files, normalize if is_changed else "")
    if is_changed:
        source = f"{source},normalize={normalize}"
        stored = dataclasses.replace(stored, normalization=normalize)
    record = DictionaryRecord(site, size, digest, bool(centre), float(scale), source)
    return _OPEN.setdefault(record, Dictionary(record, stored, width))


def _check_fit(model: Model, site: str, width: int) -> None:
    if width != (needed := site_width(model.config, site)):
        raise InputError(
            f"it encodes {width:,} numbers, and {site} of {model.name} has {needed:,}. It is of "
            "another model or site."
        )
    if site.endswith(".mid") and model.config.parallel:
        raise InputError(f"{model.name} has parallel blocks, and so no site {site}.")


def _weights_on(dictionary: Dictionary, mesh: Mesh) -> Any:
    if mesh not in dictionary._placed:
        with _naming(dictionary._record.source), jax.core.eval_context():
            if isinstance(stored := dictionary._stored, StoredTranscoder):
                weights: Any = placing.transcoder(stored, mesh)
            else:
                weights = placing.autoencoder(stored, dictionary._record, mesh)
            dictionary._placed[mesh] = jax.block_until_ready(weights)
    return dictionary._placed[mesh]


@contextlib.contextmanager
def _naming(source: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot use the dictionary {source}: {error}") from error
