"""Works out what a task's source is: a generator, a data set on the hub, a file or rows."""

import dataclasses
import os
import random
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from circuitjax.doubts import DoubtError
from circuitjax.errors import InputError, suggestion, warn
from circuitjax.models.tokenizer import Tokenizer
from circuitjax.tasks import choices
from circuitjax.tasks.builtin import (
    addition,
    boolean,
    copycolors,
    greater_than,
    induction,
    ioi,
    mib,
)
from circuitjax.tasks.options import Options
from circuitjax.tasks.pairs import check_has_text
from circuitjax.tasks.problems import Problems
from circuitjax.tasks.tables import layouts, schemas
from circuitjax.tasks.tables.headers import NoColumnError
from circuitjax.tasks.tables.reading import Row, doubt_padded_answer, make_rows, read_rows

GENERATED = ("ioi", "greater_than", "induction", "addition", "boolean", "copycolors")
ON_HUB = ("arc_easy", "arc_challenge")
BUILT_IN = GENERATED + ON_HUB
DEFAULT_EXAMPLES = 256

TaskSource = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

_IN_MEMORY = "The rows given"
_DEVICE_NAMES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(?=\.|$)", re.IGNORECASE)
_RESULT_SUFFIXES = re.compile(r"\.(json|csv|npz|html|png|pdf|lock|partial)$", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Opened:
    """A task's source, found and read but not yet tokenized.

    Attributes:
      name: The task's name, which is safe as a folder's name.
      title: What messages call the source.
      problems: The source's pairs, as text.
      settings: What identifies the source among a run's settings.
      default_examples: How many examples to take unless told; None for all.
      layout: How a table was read. None for a generator.
    """

    name: str
    title: str
    problems: Problems
    settings: Mapping[str, Any]
    default_examples: int | None = None
    layout: layouts.Layout | None = None

    @property
    def generated(self) -> bool:
        """Whether it is a generator, whose unusable problems are skipped without a record."""
        return self.layout is None


def open_source(
    source: TaskSource, tokenizer: Tokenizer, vocab_size: int, options: Options
) -> Opened:
    """Finds and reads a source. A built-in name wins over a file of that name."""
    text = source if isinstance(source, str) else ""
    if text in GENERATED:
        _warn_if_given(text, columns=options.columns, encoding=options.encoding)
        return _generated(text, tokenizer, options)
    if on_hub := text in ON_HUB or (text.startswith(mib.PREFIX) and not _exists(text)):
        name = text.removeprefix(mib.PREFIX)
        title = mib.PREFIX + name
        _warn_if_given(title, columns=options.columns, encoding=options.encoding)
        options = dataclasses.replace(options, columns={})
        rows, commit = _rows_on_hub(title)
        settings = {"source": title, "data_commit": commit}
    elif isinstance(source, str | os.PathLike):
        name, title = name_and_file(os.fsdecode(source), BUILT_IN, "task")
        rows, settings = _own_rows(title, options), {"source": Path(title).name}
    else:
        name, title = "pairs", _IN_MEMORY
        rows, settings = _own_rows(source, options), {"source": "rows"}
    try:
        problems, layout = schemas.read_table(rows, title, tokenizer, vocab_size, options)
    except DoubtError:
        raise
    except InputError as error:
        raise InputError(f"{title}: {error}") from error
    count = DEFAULT_EXAMPLES if on_hub else None
    return Opened(safe_name(name), title, problems, settings, count, layout)


def safe_name(name: str) -> str:
    """A name for a folder among a run's files, on any system.

    >>> safe_name("my pairs.v2"), safe_name("../a:b"), safe_name("run.json")
    ('my pairs.v2', '_a_b', 'run_json')
    """
    name = "".join(c if c.isprintable() and c not in '<>:"/\\|?*' else "_" for c in name)
    name = _RESULT_SUFFIXES.sub(r"_\1", name.encode()[:200].decode(errors="ignore").strip(". "))
    return f"_{name}" if _DEVICE_NAMES.match(name) else (name or "pairs")


def _warn_if_given(title: str, **options: Any) -> None:
    for name in (name for name, value in options.items() if value):
        warn(f"{title}: --{name} is for files, and does nothing here.")


def _generated(name: str, tokenizer: Tokenizer, options: Options) -> Opened:
    check_has_text(tokenizer)
    offered = {"copycolors": choices.COUNTERFACTUALS, "ioi": ioi.COUNTERFACTUALS}.get(name, ())
    counterfactual, digits = options.counterfactual_among(offered, name), options.digits
    rng = random.Random(f"{name} {options.seed}")  # Unlike hash(), it is the same in every process.
    generators: dict[str, Callable[[], Problems]] = {
        "ioi": lambda: ioi.problems(tokenizer, rng, counterfactual, options.seed),
        "greater_than": lambda: greater_than.problems(tokenizer, rng),
        "induction": lambda: induction.problems(tokenizer, rng),
        "addition": lambda: addition.problems(rng, digits),
        "boolean": lambda: boolean.problems(tokenizer, rng),
        "copycolors": lambda: copycolors.problems(rng, counterfactual),
    }
    settings = {"source": name} | ({"digits": digits} if name == "addition" else {})
    title = f"addition (digits={digits})" if name == "addition" else name
    problems = generators[name]()
    if name == "copycolors":
        numbered = ((n, options.by_protocol(pairs, tokenizer)) for n, pairs in problems.numbered)
        problems = dataclasses.replace(problems, numbered=numbered)
    return Opened(name, title, problems, settings, DEFAULT_EXAMPLES)


def _own_rows(source: TaskSource, options: Options) -> list[Row]:
    """The rows of a user's file, list or DataFrame."""
    expected = tuple(dict.fromkeys((*options.columns.values(), *layouts.COLUMNS)))
    try:
        if isinstance(source, str | os.PathLike):
            return read_rows(source, expected, encoding=options.encoding)
        _warn_if_given(_IN_MEMORY, encoding=options.encoding)
        return _rows_in_memory(source, expected)
    except NoColumnError as error:
        advice = "Name other columns with --columns, as in --columns=clean:sentence,correct:answer."
        raise InputError(f"{error}\n{advice}") from error


def _rows_in_memory(source: Any, expected: Sequence[str]) -> list[Row]:
    if hasattr(source, "columns") and hasattr(source, "notna"):
        source = source.astype(object).where(source.notna(), None).to_dict("records")
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise InputError("Give a task's name, a file, a list of dicts or a DataFrame.")
    try:
        rows = make_rows(enumerate(source, 1), expected)
    except InputError as error:
        error.args = (f"{_IN_MEMORY}: {error}",)
        raise
    doubt_padded_answer(rows, set(expected), _IN_MEMORY)
    return rows


def _rows_on_hub(dataset: str) -> tuple[list[Row], str]:
    files, commit = mib.download(dataset)
    rows = (row for file in files for row in read_rows(file, layouts.COLUMNS))
    return [Row(number, row.values) for number, row in enumerate(rows, 1)], commit


def name_and_file(text: str, built_in: Sequence[str], kind: str) -> tuple[str, str]:
    """The two parts of NAME=FILE, or a file's stem and the file."""
    name, equals, path = text.partition("=")
    if equals and name and path and "/" not in name and not _exists(text):
        return name, path
    if not _exists(text) and not re.search(r"[./\\]", text):
        raise InputError(
            f"{text!r} is neither a {kind} nor a file.{suggestion(text, built_in)}"
            f" The built-in {kind}s are {', '.join(built_in)}."
        )
    return Path(re.sub(r"(?i)\.gz$", "", text)).stem, text


def _exists(path: str) -> bool:
    # Unlike pathlib, os.path raises nothing for a name that is too long or an unknown user's home.
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111
