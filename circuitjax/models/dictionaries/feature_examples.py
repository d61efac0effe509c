"""The top examples that a set of transcoders may publish for each feature."""

import gzip
import json
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import huggingface_hub
import numpy as np

from circuitjax.errors import warn
from circuitjax.models.dictionaries.transcoder_files import fetch, split_source

_INDEX = "features/index.json.gz"
_MOST_EXAMPLES, _MOST_TOKENS = 5, 20


def top_examples(source: str, features: Iterable[tuple[int, int]]) -> dict[str, list[Any]]:
    """For each (layer, index), by its name: activations, each with the text that ends there."""
    found = {}
    try:
        path = fetch(source, _INDEX) / _INDEX
        index = json.loads(gzip.decompress(path.read_bytes())) if path.exists() else {}
        for layer, feature in features if index else ():
            start, stop = index[str(layer)]["offsets"][feature : feature + 2]
            if start < stop:
                with _opened(source, f"features/{index[str(layer)]['filename']}") as file:
                    file.seek(start + 4)  # A record starts with its length.
                    record = json.loads(zlib.decompress(file.read(stop - start - 4), wbits=47))
                top = [x for each in record["examples_quantiles"][:1] for x in each["examples"]]
                found[f"m{layer}.f{feature}"] = [*map(_peak, top[:_MOST_EXAMPLES])]
    except Exception as error:  # Damaged files, and the errors of the hub's HTTP client.
        warn(f"The page lacks some of the examples of {source}, which cannot be read: {error!r}")
    return found


def _opened(source: str, name: str) -> IO[bytes]:
    """A layer's file has gigabytes, so only the bytes that are read come from the hub."""
    if Path(source).is_absolute():
        return Path(source, name).open("rb")
    repository, inside, revision = split_source(source)
    path = f"{repository}/{(inside / name).as_posix()}"
    return huggingface_hub.HfFileSystem().open(path, revision=revision, cache_type="none")


def _peak(example: dict[str, Any]) -> list[Any]:
    at = int(np.argmax(example["tokens_acts_list"]))
    return [example["tokens_acts_list"][at], "".join(example["tokens"][: at + 1][-_MOST_TOKENS:])]
