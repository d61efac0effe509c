"""The data sets of the Mechanistic Interpretability Benchmark (Mueller et al., 2025)."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from circuitjax.errors import InputError
from circuitjax.tasks import choices, templates
from circuitjax.tasks.builtin import ioi
from circuitjax.tasks.pairs import InvalidPairError, Pair
from circuitjax.tasks.spans import Marked
from circuitjax.tasks.tables import cells

PREFIX = "mib-bench/"
SUFFIX = "_counterfactual"

_SPLITS = ("train", "validation", "test")
_SPLIT_ALIASES = {"dev": "validation"}
_SUFFIXES = (".parquet", ".jsonl", ".json")  # Of a split that is stored twice, the first is read.
_DEFAULT_COUNTERFACTUALS = ("s2_io_flip", "answerposition")
_DEFAULT_CONFIG = "4_answer_choices"


def download(source: str) -> tuple[list[Path], str]:
    """The data files of "mib-bench/NAME[:CONFIG][:SPLIT]" in split order, and the commit."""
    from circuitjax.models.loading import hub  # It imports JAX, which other sources do not need.

    repository, *parts = source.split(":")
    advice = (
        f"Download one of its files from https://huggingface.co/datasets/{repository} "
        f"and give it as --data=FILE, or as {repository.removeprefix(PREFIX)}=FILE in a list of "
        "tasks."
    )
    try:
        folder = hub.download(repository, [f"*{suffix}" for suffix in _SUFFIXES], kind="dataset")
    except InputError as error:
        raise InputError(f"{error}\n{advice}") from error

    files = {
        path: _words(re.split(r"[/.-]", path.relative_to(folder).as_posix()))
        for path in sorted(folder.rglob("*"))
        if path.suffix in _SUFFIXES
    }
    wanted = _words(parts)
    if wanted <= set(_SPLITS) and any(_DEFAULT_CONFIG in words for words in files.values()):
        wanted.add(_DEFAULT_CONFIG)
    chosen = []
    for split in _SPLITS:
        paths = [path for path in files if {split, *wanted} <= files[path]]
        suffix = min((path.suffix for path in paths), key=_SUFFIXES.index, default=None)
        chosen += [path for path in paths if path.suffix == suffix]
    if not chosen:
        found = ", ".join(path.relative_to(folder).as_posix() for path in files) or "none"
        raise InputError(f"No file matches {source}. Its data files: {found:.400}.\n{advice}")
    return chosen, folder.name


def _words(names: Collection[str]) -> set[str]:
    return {_SPLIT_ALIASES.get(name, name) for name in names}


def counterfactual_named(name: str | None, columns: Collection[str]) -> str:
    """The lower-cased name of the counterfactual to use, which the columns must have."""
    offered = [column.removesuffix(SUFFIX) for column in columns if column.endswith(SUFFIX)]
    for wanted in [name.lower().removesuffix(SUFFIX)] if name else _DEFAULT_COUNTERFACTUALS:
        if wanted in offered:
            return wanted
    missing = f"the counterfactual {name!r}" if name else "a default counterfactual"
    raise InputError(f"it lacks {missing}. Choose one of {', '.join(offered)}.")


def pair(values: Mapping[str, Any], counterfactual: str) -> Pair:
    """A row's pair. The wrong answer is the counterfactual's, or else the next choice."""
    column = counterfactual + SUFFIX
    changed = cells.fields(values.get(column))
    if changed is None:
        raise InvalidPairError(f"{column} is not an object with a prompt")
    labels, correct = _answers(values)
    incorrect = labels[(labels.index(correct) + 1) % len(labels)]
    # IOI always compares the clean prompt's two names, even if the counterfactual has others.
    if cells.fields(values["choices"]) is not None and (other := _answers(changed)[1]) != correct:
        incorrect = other
    clean = cells.text(values.get("prompt"), "prompt")
    corrupted = cells.text(changed.get("prompt"), f"the prompt of {column}")
    found = Pair(clean.removesuffix(" "), corrupted.removesuffix(" "), correct, incorrect, labels)
    if cells.fields(values["choices"]) is None:
        marked = _ioi_spans(clean, correct.strip(), incorrect.strip())
        return found.marked(marked, templates.match(marked, corrupted) if marked else None)
    answer = labels.index(correct)
    return found.marked(
        _question_spans(clean, labels, answer),
        _question_spans(corrupted, _answers(changed)[0], answer),
    )


def _ioi_spans(prompt: str, io: str, subject: str) -> Marked | None:
    """None unless the prompt names both people, and then the subject again."""
    parts = re.split(rf"\b({re.escape(io)}|{re.escape(subject)})\b", prompt)
    if parts[1::2] not in ([io, subject, subject], [subject, io, subject]):
        return None
    return ioi.marked(parts[::2], parts[1::2], is_io_first=parts[1] == io)


def _question_spans(prompt: str, labels: Sequence[str], answer: int) -> Marked | None:
    """None unless the prompt ends with a line for each label, and one that asks for the answer."""
    lines, symbols = prompt.splitlines(keepends=True), [label.strip() for label in labels]
    if len(lines) < len(symbols) + 2:
        return None
    question, options = "".join(lines[: -len(symbols) - 1]), lines[-len(symbols) - 1 : -1]
    if not all(map(str.startswith, options, symbols)):
        return None
    prefix = "Question:" if question.startswith("Question:") else ""
    cut = [(symbol, line[len(symbol) :]) for symbol, line in zip(symbols, options, strict=True)]
    return choices.marked(prefix, question[len(prefix) :], cut, lines[-1], answer)


def _answers(values: Mapping[str, Any]) -> tuple[tuple[str, ...], str]:
    """The candidate answers, each after a space, and the right one."""
    lettered = cells.fields(values.get("choices"))
    options = lettered.get("label") if lettered else values.get("choices")
    labels = tuple(f" {label.strip()}" for label in cells.texts(options, "choices"))
    key = cells.integer(values.get("answerkey"), "answerKey")
    if not 0 <= key < len(labels):
        raise InvalidPairError(f"answerKey is {key}, but there are {len(labels)} choices")
    return labels, labels[key]
