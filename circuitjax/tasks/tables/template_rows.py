"""A row's template: it makes both prompts from its slots' columns, or only names their spans."""

import itertools
import re
from collections.abc import Sequence

from circuitjax.errors import suggestion, warn
from circuitjax.tasks import templates
from circuitjax.tasks.pairs import InvalidPairError, Pair, Warnings
from circuitjax.tasks.spans import Marked
from circuitjax.tasks.tables import cells, pair_rows
from circuitjax.tasks.tables.headers import column_name
from circuitjax.tasks.tables.layouts import Layout
from circuitjax.tasks.tables.pair_rows import Values
from circuitjax.tasks.tables.reading import Row, is_blank

_COLUMN = "template"
_CORRUPTED = "corrupted_"


def pair(values: Values, layout: Layout) -> Pair:
    """The pair of a row with a template. A slot with no corrupted column is the same in both."""
    name = layout.columns["template"]
    if is_blank(values.get(name)):
        raise InvalidPairError(f"{name} is empty. Each row needs its own")
    template, names = templates.parse(cells.text(values[name], name))
    doubts: Warnings = {}
    clean, corrupted = _filled(template, names, values, doubts)
    slots = [column_name(each) for each in dict.fromkeys(names)]
    columns = [_CORRUPTED + slot for slot in slots]
    if not any(column in values for column in columns):
        raise InvalidPairError(
            f"no slot has a corrupted text. Add a column {' or '.join(columns):.200}"
        )
    for column, cell in values.items():
        is_like_slot = any(column.endswith(f"_{slot}") for slot in slots)
        is_read = column in (*columns, *slots, "corrupted_prefill", *layout.columns.values())
        if ("corrupt" in column or is_like_slot) and not is_read and not is_blank(cell):
            doubts.setdefault(
                "unused slot",
                f"{column} is not read, as the slots read only {', '.join(columns):.200}",
            )
    for role, slot in itertools.product(("correct", "incorrect"), names):
        if f"{{{slot}}}" in str(values.get(layout.columns.get(role, role))):
            raise InvalidPairError(
                f"{role} holds {{{slot}}}, but only the template's slots are filled in. Write the "
                "answer out"
            )
    answers = pair_rows.answers(values, layout, clean.text, doubts)
    return Pair(clean.text, corrupted.text, *answers, doubts=doubts).marked(clean, corrupted)


def _filled(template: Marked, slots: list[str], values: Values, doubts: Warnings) -> list[Marked]:
    """The clean and the corrupted prompt, from the columns that the slots name."""
    columns = [column_name(name) for name in slots]
    for name, column in zip(slots, columns, strict=True):
        if column not in values:
            raise InvalidPairError(
                f"the template has the slot {{{name:.60}}}, but there is no column {column:.60}."
                f"{suggestion(column, list(values))} Add it, or write a plain brace twice"
            )
    changed = [_CORRUPTED + each if _CORRUPTED + each in values else each for each in columns]
    before = [span.text for span in template.spans[:-1:2]]

    def text(column: str, fixed: str) -> str:
        if is_blank(values[column]):
            raise InvalidPairError(f"{column} is empty")
        cell = cells.text(values[column], column)
        if cell[-1].isspace() or (cell[0].isspace() and not fixed[-1:].strip()):
            doubts.setdefault(
                "slot space", f"{column} is {cell!r:.60}, and its space becomes part of the prompt"
            )
        return cell

    return [templates.filled(template, [*map(text, x, before)]) for x in (columns, changed)]


def marks_of_prompts(rows: Sequence[Row], layout: Layout, title: str) -> dict[int, list[Marked]]:
    """By row, the spans that a `template` column gives to prompts that are written out.

    The column may have another meaning, so it never makes a row faulty. Unless it fits every row
    there are no spans and, if it has slots, a warning says why.
    """
    typed = (row.values.get(_COLUMN) for row in rows)
    if not any(isinstance(text, str) and re.search(r"\{[^{}]+\}", text) for text in typed):
        return {}
    marks = {}
    for row in rows:
        try:
            marks[row.number] = _matched(row.values, layout)
        except InvalidPairError as fault:
            cause = f"in row {row.number}, {fault}"
            warn(f"{title}: its {_COLUMN} column names no spans, because {cause}.")
            return {}
    return marks


def _matched(values: Values, layout: Layout) -> list[Marked]:
    template, slots = templates.parse(cells.text(values.get(_COLUMN), _COLUMN))
    parts = "clean", "corrupted"
    prompts = [cells.text(values.get(layout.columns.get(part, part)), part) for part in parts]
    try:
        from_columns = _filled(template, slots, values, {})
    except InvalidPairError:
        from_columns = []
    found = []
    for prompt in prompts:
        marked = next((each for each in from_columns if each.text == prompt), None)
        if not (marked := marked or templates.match(template, prompt)):
            raise InvalidPairError(
                f"the template does not fit {prompt!r:.80} in exactly one way. The text outside "
                "its slots must be as in both prompts, and a column for each slot settles the rest"
            )
        found.append(marked)
    return found
