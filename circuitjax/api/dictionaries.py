"""Loading a dictionary, and testing it on the first prompts that it is used on."""

import os
from collections.abc import Sequence
from typing import Any

from circuitjax.errors import InputError
from circuitjax.methods import dictionary_quality
from circuitjax.models.dictionaries import load
from circuitjax.models.dictionaries.load import Dictionary, Sources
from circuitjax.models.model import Model, ModelSource, as_model
from circuitjax.models.tokenizer import Tokens
from circuitjax.runs.progress import announce
from circuitjax.tasks.prompts import encode_prompt


def load_dictionary(
    model: ModelSource,
    source: str | os.PathLike[str],
    *,
    site: str | None = None,
    centre: bool | None = None,
    scale: float | None = None,
    normalize: str | None = None,
) -> Any:
    """Opens a sparse autoencoder of SAELens, Gemma Scope or Gemma Scope 2, to use many times.

    A set of transcoders gives a list, with a `Dictionary` for each layer.

    Its matrices are read on first use. That also prints the variance that it explains on those
    prompts, and stops if that suggests the wrong site, model or centring.

    Args:
      model: From `load_model`, or what it takes. Its weights are not read.
      source: A folder, or a folder on the hub as `owner/repository/folder`.
      site: What it encodes: `resid.8`, `resid.8.mid`, `m8`, `a8` or `a8.z`. By default the site
        that its files or its path name.
      centre: Whether to take the mean over the width away before encoding. By default only for
        dictionaries that are known to be trained on TransformerLens's centred stream.
      scale: A factor on the activations, for weights that lack their normalization.
      normalize: How each token is normalized before encoding, in place of what its files say:
        `none`, `constant_norm_rescale` or `layer_norm`.

    Raises:
      InputError: Its format or kind is not supported, or its width is not the site's.
    """
    options = {"site": site, "centre": centre, "scale": scale, "normalize": normalize}
    given = {name: value for name, value in options.items() if value is not None}
    found = load.open_dictionaries(as_model(model), source, **given)
    if load.transcoders_in(found):
        return found
    if len(found) > 1:
        raise InputError(
            f"{source} holds {len(found)} dictionaries. Load each of its folders, or give the "
            "path itself as `dictionary`."
        )
    return found[0]


def started(
    model: Model, prompts: Sequence[Tokens], dictionaries: Sequence[Dictionary], bos: str
) -> list[Tokens]:
    """With transcoders, prompts start with a special token, since the first gets no features."""
    if bos != "auto" or not load.transcoders_in(dictionaries):
        return list(prompts)
    tokenizer = model.tokenizer
    start = tokenizer.bos_id if tokenizer.pad_start is None else tokenizer.pad_start
    added = tokenizer.backend.get_added_tokens_decoder()
    special = {start, *(token for token, each in added.items() if each.special)}
    return [
        each if start is None or each[0] in special else encode_prompt(model, (start, *each))
        for each in prompts
    ]


def opened(model: Model, given: Sources | None) -> list[Dictionary]:
    """The dictionaries `given`, if any."""
    return [] if given is None else load.open_dictionaries(model, given)


def tested(
    model: Model, dictionaries: Sequence[Dictionary], prompts: Sequence[Tokens], show: bool = True
) -> list[Dictionary]:
    """The same dictionaries, once the new ones have passed their test on these prompts."""
    if prompts and (new := [x for x in dictionaries if x not in dictionary_quality.TESTED]):
        new = [*dictionaries] if load.transcoders_in(new) else new  # A set is tested as a whole.
        for quality in dictionary_quality.measure(model, new, prompts):
            announce(str(quality), show)
    return [*dictionaries]
