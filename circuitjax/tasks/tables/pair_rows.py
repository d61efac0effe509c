"""A row of prompts and answers as a pair. Each is text or token ids, and answers may be sets."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from circuitjax.errors import InputError
from circuitjax.tasks.pairs import Answer, AnswerSet, InvalidPairError, Pair, Warnings
from circuitjax.tasks.tables import cells
from circuitjax.tasks.tables.layouts import Layout
from circuitjax.tasks.tables.reading import Row, is_blank

Values = Mapping[str, Any]

_NUMBERS = re.compile(r"\s*\[\s*-?\d+\s*(,\s*-?\d+\s*)*\]\s*")
_TEXTS = re.compile(r"""\s*\[\s*['"].*['"]\s*,?\s*\]\s*""", re.DOTALL)


def pair(values: Values, layout: Layout, has_text: bool) -> Pair:
    """The row's pair, with a warning about each cell that has a second reading."""
    doubts: Warnings = {}
    clean, corrupted = (
        _prompt(values, layout, p, has_text, doubts) for p in ("clean", "corrupted")
    )
    return Pair(clean, corrupted, *answers(values, layout, clean, doubts), doubts=doubts)


def answers(
    values: Values, layout: Layout, clean: Answer, doubts: Warnings
) -> tuple[Answer | AnswerSet | None, Answer | AnswerSet | None]:
    """The row's right answer to `clean`, and its wrong one if the layout has any."""
    ends_with_space = isinstance(clean, str) and clean[-1:].isspace()
    space = " " if layout.adds_space and not ends_with_space else ""
    correct, incorrect = (
        _answer(values, layout, part, space, doubts) if layout.has(part) else None
        for part in ("correct", "incorrect")
    )
    return correct, incorrect


def check_ids(rows: Sequence[Row], layout: Layout, has_text: bool, vocab_size: int) -> bool:
    """Whether any answer is given as ids. One id out of range shows that none can be trusted."""
    has_ids = False
    for row in rows:
        for part in ("clean", "corrupted", "correct", "incorrect"):
            if not layout.has(part):
                continue
            role, name = layout.column(row.values, part)
            if part.endswith("correct"):
                has_ids |= (is_ids := role.endswith("_idx"))
            else:
                is_ids = _is_prompt_of_ids(row.values, layout, part, has_text)
            try:
                ids = cells.token_ids(row.values.get(name), name) if is_ids else ()
            except InvalidPairError:
                continue  # The row is refused when it is used.
            if outside := [token for token in ids if not 0 <= token < vocab_size]:
                raise InputError(
                    f"row {row.number}: the token id {outside[0]} is outside this model's "
                    f"vocabulary (0 to {vocab_size - 1}). So the ids are probably another "
                    "tokenizer's, and no row can be trusted, even with --skip_invalid. Give text, "
                    "or this model's ids."
                )
    return has_ids


def _is_prompt_of_ids(values: Values, layout: Layout, part: str, has_text: bool) -> bool:
    role, name = layout.column(values, part)
    cell = values.get(name)
    if role.endswith("_idx") or _is_list(cell):
        return True
    if not isinstance(cell, str) or not _NUMBERS.fullmatch(cell):
        return False
    has_id_answer = layout.has("correct") and layout.column(values, "correct")[0].endswith("_idx")
    return not has_text or (has_id_answer and role not in layout.declared)


def _prompt(values: Values, layout: Layout, part: str, has_text: bool, doubts: Warnings) -> Answer:
    role, name = layout.column(values, part)
    if conversation := cells.messages(values.get(name)):
        return conversation
    cell, is_ids = values.get(name), _is_prompt_of_ids(values, layout, part, has_text)
    # To give a column the role of its own name can only mean that it is text.
    is_settled = not has_text or role != part or (role in layout.declared and name == role)
    if isinstance(cell, str) and _NUMBERS.fullmatch(cell) and not is_settled:
        as_ids, as_text = (_flag(values, layout, ("clean", "corrupted"), f) for f in ("_idx", ""))
        doubts.setdefault(
            "prompt list",
            f"the prompt {cell:.40} is a list, and is read as {'token ids' if is_ids else 'text'}. "
            f"{as_ids} means token ids, and {as_text} means text",
        )
    return cells.token_ids(cell, name) if is_ids else cells.text(cell, name)


def _answer(
    values: Values, layout: Layout, part: str, space: str, doubts: Warnings
) -> Answer | AnswerSet:
    role, name = layout.column(values, part)
    cell, answers = values.get(name), ("correct", "incorrect")
    cell = sorted(cell, key=str) if isinstance(cell, set | frozenset) else cell
    for other in (f"{part}_set", f"{part}_set_idx"):
        unused = layout.columns.get(other, "")
        if "_set" not in role and unused and not is_blank(values.get(unused)):
            advice = f"To read the set, give --columns={other}:{unused}"
            doubts.setdefault(other, f"{name} is read, and {unused} is not. {advice}")

    def spaced(text: str) -> str:
        return space + text if text[:1].strip() else text

    if role.endswith("_idx"):
        ids = cells.token_ids(cell, name)
        if "_set" in role:
            return AnswerSet(tuple((token,) for token in ids))
        if len(ids) > 1 and not cells.is_batch(cell) and role not in layout.declared:
            doubts.setdefault(
                "id list",
                f"the list in {name} is read as one answer of {len(ids)} tokens. If it is a set of "
                f"answers, give {_flag(values, layout, answers, '_set_idx')}. If it is one answer, "
                f"{_flag(values, layout, answers, '_idx')} says so",
            )
        return ids
    if _is_list(cell) or ("_set" in role and str(cell).lstrip().startswith("[")):
        if _has_numbers(cell):
            raise InvalidPairError(
                f"{name} is {cell!r:.60}, which is not text. Write text in quotes. For token ids, "
                f"give --columns={part}_set_idx:{name} if they are a set of answers, or "
                f"--columns={part}_idx:{name} if they are one"
            )
        return AnswerSet(tuple(map(spaced, cells.texts(cell, name))))
    text = spaced(cells.text(cell, name))
    if "_set" in role:
        return AnswerSet((text,))
    if _TEXTS.fullmatch(text) or _NUMBERS.fullmatch(text):
        form = "_set" if _TEXTS.fullmatch(text) else "_set_idx"
        doubts.setdefault(
            "text list",
            f"the answer {text:.40} looks like a list, but is read as text, with its brackets. If "
            f"it is a set of answers, give {_flag(values, layout, answers, form)}",
        )
    return text


def _flag(values: Values, layout: Layout, parts: Sequence[str], form: str) -> str:
    """The flag that reads the columns of these parts in another form."""
    roles = (f"{p}{form}:{layout.column(values, p)[1]}" for p in parts if layout.has(p))
    return f"--columns={','.join(roles)}"


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0


def _has_numbers(cell: Any) -> bool:
    if isinstance(cell, str):
        return _NUMBERS.fullmatch(cell) is not None
    return not all(isinstance(each, str) for each in cell)
