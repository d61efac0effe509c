"""What each entry of `--skills` stands for, and its candidates."""

import dataclasses
import os
import random
from collections.abc import Iterable, Mapping, Sequence

from circuitjax.doubts import DoubtError, doubt
from circuitjax.errors import InputError, warn
from circuitjax.memory.edges import PRESETS
from circuitjax.models.chat import OPEN_THINKING, chat_bos, is_thinking
from circuitjax.models.model import Model
from circuitjax.studies.skills import builders, defaults, samples
from circuitjax.studies.skills.records import ROLES
from circuitjax.studies.skills.samples import Candidate, Sample, Selection
from circuitjax.studies.skills.settings import SkillSettings
from circuitjax.tasks.chat_pairs import Chat
from circuitjax.tasks.sources import name_and_file
from circuitjax.tasks.tables import reading, texts

_MANY_WEAK = 0.25
_BUILT_EXAMPLES = 100  # A corpus gives far more samples than can be searched.

# Each column's other names.
_ALIASES = {"text": ("prompt", "sentence"), "question": (), "answer": ("label",)}


def read_candidates(
    model: Model, entries: Sequence[str | os.PathLike[str]], settings: SkillSettings
) -> dict[str, list[Candidate]]:
    """Each skill's distinct candidates, in the order in which to try them. Needs no weights."""
    found, chat = {}, Chat.of(model, settings.chat, settings.prefill)
    # A template that ends in a space leaves that space to the answer's first token.
    starts_line = chat is not None and chat.starts_line and not chat.text("a").endswith(" ")
    if chat and is_thinking(chat.text("a")):
        doubt("open_thinking", f"An answer {OPEN_THINKING}.")
    for entry in entries:
        name, path = os.fspath(entry), None
        if name not in defaults.ROWS:
            name, path = name_and_file(name, list(defaults.ROWS), "skill")
        if name in found:
            raise InputError(f"The skill {name} is given twice. Name one as NAME=FILE.")
        if chat and name in ("previous_token", "induction"):
            raise InputError(
                f"The skill {name} is about the token that follows a text, where a chat template "
                "puts tokens of its own. Use chat with the icl skills, or with a file of triples."
            )
        try:
            distinct = {c.sample: c for c in _candidates(model, name, path, settings, starts_line)}
        except DoubtError:
            raise
        except InputError as error:
            if not (_is_built(name) and path == os.fspath(entry)):
                raise
            hint = f"Its name makes it text for {name}. If it holds triples, give it as NAME=FILE."
            raise InputError(f"{error}\n{hint}") from error
        found[name] = [
            _in_chat(chat, each, settings.bos) if chat else _with_bos(model, each, settings.bos)
            for each in distinct.values()
        ]
        if not distinct:
            raise InputError(f"{path or 'The built-in text'} has no sample of {name}.")
        longest = max((text for each in found[name] for text in each.sample), key=len)
        if len(longest) > model.config.max_positions:
            raise InputError(
                f"{path or name} has a sample of {len(longest):,} tokens, and the model takes "
                f"at most {model.config.max_positions:,}. "
                f"It starts {model.tokenizer.decode(longest[:12])!r}."
            )
        if _is_built(name):
            random.Random(settings.seed).shuffle(found[name])
    if not found:
        raise InputError("There are no skills.")
    return found


def choose(
    model: Model, name: str, found: Sequence[Candidate], settings: SkillSettings
) -> Selection:
    """A skill's samples, complete with the backgrounds that need the model."""
    wanted = num_wanted(name, found, settings)
    convention = PRESETS[settings.preset]
    chosen = samples.select(
        model, found, wanted, settings.num_errors, convention, settings.drop_weak
    )
    if chosen.weak and not chosen.right:
        raise InputError(
            f"All {chosen.weak:,} right samples of {name} keep their token with every edge "
            f"deleted, so --drop_weak leaves none. Give other samples as {name}=FILE."
        )
    if not chosen.right:
        raise InputError(
            f"The model gets none of the {chosen.tried:,} samples of {name} right. Leave that "
            f"skill out, or give easier samples as {name}=FILE."
        )
    if len(chosen.right) < wanted:
        left = " and the empty graph does not" if settings.drop_weak else ""
        warn(f"{name} has only {len(chosen.right):,} samples that the model gets right{left}.")
    if not settings.drop_weak and chosen.weak > _MANY_WEAK * len(chosen.right):
        warn(
            f"{chosen.weak:,} of the {len(chosen.right):,} samples of {name} keep their token with "
            "every edge deleted, so their graphs say little. --drop_weak draws others instead."
        )
    if name != "induction":
        return chosen
    originals = [sample.original for sample in chosen.right]
    others = builders.induction_backgrounds(model, originals, settings.background)
    right = [s._replace(background=text) for s, text in zip(chosen.right, others, strict=True)]
    return dataclasses.replace(chosen, right=right)


def num_wanted(name: str, found: Sequence[Candidate], settings: SkillSettings) -> int:
    """How many of a skill's candidates should become samples."""
    return settings.size_of(name) or (_BUILT_EXAMPLES if _is_built(name) else len(found))


def _is_built(name: str) -> bool:
    """Whether a builder makes the skill's samples. Any other name stands for a file of triples."""
    return name in ("previous_token", "induction") or name.startswith("icl")


def _candidates(
    model: Model, name: str, path: str | None, settings: SkillSettings, starts_line: bool
) -> Iterable[Candidate]:
    tokenizer = model.tokenizer
    if path and not _is_built(name):
        return _triples(model, path, settings, starts_line)
    if name.startswith("icl"):
        needed = [["text", "question"], ["answer"]]
        rows = _read(model, path, settings, _ALIASES, needed) if path else defaults.ROWS[name]()
        cue = " Sentiment:" if "sentiment" in name or "sst" in name else " A:"
        whole_cue = settings.preset == "paper"
        try:
            return list(builders.icl(rows, tokenizer, cue, whole_cue, settings.seed, starts_line))
        except InputError as error:
            raise type(error)(f"{path}: {error}") from error
    if path is None:
        rows = defaults.ROWS[name]()
    else:  # A corpus's `label` is not its next token.
        rows = _read(model, path, settings, _ALIASES | {"answer": ()}, [["text"]], lines_as="text")
    return (builders.induction if name == "induction" else builders.previous_token)(rows, tokenizer)


def _triples(
    model: Model, path: str, settings: SkillSettings, starts_line: bool
) -> list[Candidate]:
    encode = model.tokenizer.encode
    columns = dict.fromkeys((*ROLES, "answer"), ())
    rows = _read(model, path, settings, columns, [[role] for role in ROLES])
    joined = [row for row in rows if (row["original"][-1] + row.get("answer", " ")[0]).isalpha()]
    if joined and not starts_line:
        answer = joined[0]["answer"]
        doubt("spacing", f"{path}: the answer {answer!r} has no space. Write {' ' + answer!r}.")
    return [
        Candidate(
            Sample(*(encode(row[role]) for role in ROLES)),
            builders.first_token(model.tokenizer, row["answer"], starts_line)
            if "answer" in row
            else None,
        )
        for row in rows
    ]


def _read(
    model: Model,
    path: str,
    settings: SkillSettings,
    columns: Mapping[str, Sequence[str]],
    needed: Sequence[Sequence[str]],
    lines_as: str | None = None,
) -> list[dict[str, str]]:
    """The rows' non-empty cells. Each must have one column of every list in `needed`."""
    names = {alias: name for name, aliases in columns.items() for alias in (*aliases, name)}
    table = reading.read_rows(
        path, names, encoding=settings.encoding, lines_as=lines_as, lines=settings.lines
    )
    found = [*dict.fromkeys(names.get(name, name) for row in table for name in row.values)]
    if missing := [options for options in needed if not set(options) & set(found)]:
        raise InputError(
            f"{path}: there is no column {' or '.join(missing[0])}; the columns are "
            f"{', '.join(found):.200}."
        )
    rows = []
    for row in table:
        cells = {alias: texts.text_cell(path, row, alias) for alias in names}
        rows.append({names[alias]: cell for alias, cell in cells.items() if cell})
        try:
            for cell in rows[-1].values():
                model.tokenizer.check_known(cell)
        except InputError as error:
            raise InputError(f"{path}: row {row.number}: {error}") from error
        for options in needed:
            if not rows[-1].keys() & options:
                raise InputError(f"{path}: row {row.number} has no {' or '.join(options)}.")
    return rows


def _in_chat(chat: Chat, candidate: Candidate, bos: str) -> Candidate:
    """Each of the sample's three texts as a user's message."""
    tokenizer = chat.model.tokenizer
    texts = (chat.text(tokenizer.decode(tokens)).removesuffix(" ") for tokens in candidate.sample)
    each = (tokenizer.encode_prompt(text, chat_bos(bos)) for text in texts)
    return dataclasses.replace(candidate, sample=Sample(*each))


def _with_bos(model: Model, candidate: Candidate, bos: str) -> Candidate:
    start = model.tokenizer.encode_prompt("", bos)
    each = (text if text[: len(start)] == start else start + text for text in candidate.sample)
    return dataclasses.replace(candidate, sample=Sample(*each))
