"""What identifies a dictionary, in scores, circuits and their files."""

import json
from typing import Any, NamedTuple

from circuitjax.errors import InputError


class DictionaryRecord(NamedTuple):
    """What scores and circuits keep of a dictionary: enough to find it and to recognize it.

    Attributes:
      site: What it encodes, such as `m3` or `resid.8`.
      size: How many features it has.
      digest: A hash of its files.
      centred: Whether the activation's mean over the width is taken away before encoding.
      scale: What the activation is multiplied by before encoding.
      source: Its folder, or its place on the hub.
      reads: For a transcoder, which form of the MLP's input it encodes. It predicts `site`.
    """

    site: str
    size: int
    digest: str
    centred: bool
    scale: float
    source: str
    reads: str = ""

    @property
    def identity(self) -> dict[str, Any]:
        """All but where it is kept, as JSON values."""
        return {name: x for name, x in self._asdict().items() if name != "source" and x != ""}


Records = tuple[DictionaryRecord, ...]


def to_text(records: Records) -> str:
    return json.dumps([record._asdict() for record in records])


def records_of(listed: Any) -> Records:
    """The records in a file's JSON."""
    kinds = {name: x for name, x in DictionaryRecord.__annotations__.items() if name != "reads"}
    is_list = isinstance(listed, list) and listed and all(isinstance(x, dict) for x in listed)
    allowed = kinds, DictionaryRecord.__annotations__
    if not is_list or any({k: type(v) for k, v in x.items()} not in allowed for x in listed):
        raise InputError(f"its dictionaries must be a list, each with {', '.join(kinds)}.")
    if min(x["size"] for x in listed) < 1 or len({x["site"] for x in listed}) < len(listed):
        raise InputError("its dictionaries must have different sites, and a size of 1 or more.")
    return tuple(DictionaryRecord(**each) for each in listed)
