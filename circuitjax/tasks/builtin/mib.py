"""The data sets of the Mechanistic Interpretability Benchmark (Mueller et al., 2025)."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from circuitjax.errors import InputError
from circuitjax.models.tokenizer import Tokenizer
from circuitjax.tasks import choices, templates
from circuitjax.tasks.builtin import ioi
from circuitjax.tasks.options import Options
from circuitjax.tasks.pairs import InvalidPairError, Pair
from circuitjax.tasks.spans import Marked
from circuitjax.tasks.tables import cells

PREFIX = "mib-bench/"
SUFFIX = "_counterfactual"

_SPLITS = ("train", "validation", "test")
_SPLIT_ALIASES = {"dev": "validation"}
_SUFFIXES = (".parquet", ".jsonl", ".json")  # Of a split that is stored twice, the first is read.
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


def counterfactual(columns: Collection[str], options: Options, title: str, *, is_sum: bool) -> str:
    """The lower-cased name of the counterfactual to use, which the columns must have."""
    offered = [column.removesuffix(SUFFIX) for column in columns if column.endswith(SUFFIX)]
    defaults = ["random"] if is_sum else ["s2_io_flip", "answerposition"]
    for name in options.counterfactual_among(offered, title), *defaults:
        if name and name in offered:
            return name
    raise InputError(f"it lacks a default counterfactual. Choose one of {', '.join(offered)}.")


def pairs(
    values: Mapping[str, Any], kind: str, tokenizer: Tokenizer, options: Options, *, is_sum: bool
) -> Iterator[Pair]:
    """A row's pair under that kind of counterfactual.

    The wrong answer is the counterfactual's, or else the next choice.
    """
    if (changed := cells.fields(values.get(kind + SUFFIX))) is None:
        raise InvalidPairError(f"{kind}{SUFFIX} is not an object with a prompt")
    clean = cells.text(values.get("prompt"), "prompt")
    corrupted = cells.text(changed.get("prompt"), f"the prompt of {kind}{SUFFIX}")
    space = "" if options.preset == "mib" else " "  # Under that preset, answers have no space.
    prompts = clean.removesuffix(space), corrupted.removesuffix(space)
    if is_sum:
        right, wrong = (cells.text(x.get("label"), "label").strip() for x in (values, changed))
        if not right or not wrong:
            raise InvalidPairError("label is empty")
        return options.by_protocol([Pair(*prompts, f" {right}", f" {wrong}")], tokenizer)
    labels, correct = _answers(values)
    answer = labels.index(correct)
    incorrect = labels[(answer + 1) % len(labels)]
    # IOI always compares the clean prompt's two names, even if the counterfactual has others.
    if are_names := cells.fields(values["choices"]) is None:
        marked = _ioi_spans(clean, correct.strip(), incorrect.strip())
        other = templates.match(marked, corrupted) if marked else None
    else:
        other_labels, other_correct = _answers(changed)
        incorrect = incorrect if other_correct == correct else other_correct
        marked = _question_spans(clean, labels, answer)
        other = _question_spans(corrupted, other_labels, answer)
    pair = Pair(*prompts, correct, incorrect, labels).marked(marked, other)
    return options.by_protocol([pair], tokenizer, are_names=are_names)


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
