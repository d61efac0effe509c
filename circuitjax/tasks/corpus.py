"""A corpus of any length, which is read as it is needed."""

import dataclasses
import functools
import hashlib
import io
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from circuitjax.errors import InputError
from circuitjax.models.tokenizer import is_conversation
from circuitjax.tasks.tables.headers import column_name
from circuitjax.tasks.tables.layouts import parse_columns
from circuitjax.tasks.tables.texts import read_texts

# A file up to this size is read whole, in any layout that `read_texts` takes.
_WHOLE_BYTES = 2_000_000
_STREAMED = {".parquet": "parquet", ".jsonl": "json", ".csv": "csv", ".txt": "lines"}


@dataclasses.dataclass(frozen=True)
class TextFile:
    """The texts of a file. The options are those of `read_texts`."""

    path: Path
    columns: str | None = None
    encoding: str | None = None
    lines: bool = False
    count: int | None = None

    def __iter__(self) -> Iterator[Any]:
        path = self.path.expanduser()
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        kind = "lines" if self.lines else _STREAMED.get(suffix)
        least = 0 if kind == "parquet" else _WHOLE_BYTES
        if not (kind and path.is_file() and path.stat().st_size > least):
            yield from self._whole
            return
        import pyarrow

        try:
            texts = _lines(path, self.encoding) if kind == "lines" else self._column(path, kind)
            yield from itertools.islice(texts, self.count)
        except (pyarrow.ArrowException, UnicodeError, LookupError) as error:
            raise InputError(
                f"Cannot read {self.path}: {error}\nA large file is streamed, so it must be "
                "Parquet, JSON Lines, plain lines, or a CSV with commas and its header first."
            ) from error

    @functools.cached_property
    def _whole(self) -> Sequence[Any]:
        return read_texts(**dataclasses.asdict(self)).prompts

    def _column(self, path: Path, kind: str) -> Iterator[Any]:
        from pyarrow import csv, dataset, string

        read: Any = kind
        if kind == "csv":
            read = dataset.CsvFileFormat(
                csv.ParseOptions(newlines_in_values=True),
                read_options=csv.ReadOptions(encoding=self.encoding or "utf8"),
                convert_options=csv.ConvertOptions(default_column_type=string()),
            )
        table = dataset.dataset(path, format=read)
        column = parse_columns(self.columns, ["text"]).get("text", "text")
        if not (found := [name for name in table.schema.names if column_name(name) == column]):
            raise InputError(
                f"{self.path} has no column {column}, but {', '.join(table.schema.names):.200}. "
                "Name the column of texts with --columns=text:COLUMN."
            )
        for batch in table.to_batches(columns=found[:1], batch_size=1024, batch_readahead=0):
            yield from batch.column(0).to_pylist()


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    import pyarrow

    with io.TextIOWrapper(pyarrow.input_stream(path), encoding or "utf-8-sig") as file:
        yield from (line.rstrip("\n") for line in file if line.strip())


def corpus_of(texts: Any) -> Iterable[Any]:
    """A user's corpus: a file's path, or texts in anything that can be iterated."""
    if _is_path(texts):
        return TextFile(Path(texts))
    if isinstance(texts, Mapping) or hasattr(texts, "columns") or not isinstance(texts, Iterable):
        raise InputError(
            f"texts is a {type(texts).__name__}. Give a file's path, or the texts themselves, as "
            'in frame["text"].'
        )
    if isinstance(texts, list | tuple) and texts and all(map(_is_path, texts)):
        raise InputError("These texts are paths. Give one file's path, or the texts themselves.")
    return [texts] if isinstance(texts, str) or is_conversation(texts) else texts


def _is_path(given: Any) -> bool:
    """A text is one if it ends as a file's name does, or names something that exists."""
    if not isinstance(given, str):
        return isinstance(given, os.PathLike)
    is_named = re.search(r"\w\.(txt|[ct]sv|jsonl?|parquet|xlsx|gz)$", given, re.IGNORECASE)
    return bool(is_named) or os.path.exists(os.path.expanduser(given))  # noqa: PTH110, PTH111


def identity(texts: Iterable[Any]) -> tuple[int, str]:
    """How many texts there are, and their digest. It reads them all."""
    digest, count = hashlib.sha256(), 0
    for text in texts:
        digest.update(repr(text.tolist() if hasattr(text, "tolist") else text).encode())
        count += 1
    return count, digest.hexdigest()[:16]
