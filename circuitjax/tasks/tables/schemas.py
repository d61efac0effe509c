"""Turns a table's rows into problems, by the reader that its layout names."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence

from circuitjax.doubts import doubt
from circuitjax.errors import InputError
from circuitjax.models.tokenizer import Tokenizer
from circuitjax.tasks import choices
from circuitjax.tasks.builtin import greater_than, mib
from circuitjax.tasks.options import Options
from circuitjax.tasks.pairs import InvalidPairError, Pair, check_has_text
from circuitjax.tasks.problems import Problems
from circuitjax.tasks.tables import cells, layouts, pair_rows, question_rows, template_rows
from circuitjax.tasks.tables.layouts import Layout
from circuitjax.tasks.tables.pair_rows import Values
from circuitjax.tasks.tables.reading import Row, is_blank


def read_table(
    rows: Sequence[Row], title: str, tokenizer: Tokenizer, vocab_size: int, options: Options
) -> tuple[Problems, Layout]:
    """Chooses the rows' layout, and reads them by it. `title` starts each warning."""
    columns = list(dict.fromkeys(name for row in rows for name in row.values))
    layout, others = layouts.choose(columns, options.columns)
    layout = _years_or_ids(rows, layout)
    for other in others:
        doubt("two_layouts", f"{title} has two layouts: {layouts.two_readings(layout, other)}")

    has_prompts = layout.kind in ("pairs", "years")
    marks = template_rows.marks_of_prompts(rows, layout, title) if has_prompts else {}
    pairs_of, counterfactual = _reader(rows, columns, layout, title, tokenizer, options)

    def lazily(row: Row) -> Iterator[Pair]:  # A row's fault is raised when the row is used.
        for pair in pairs_of(row.values):
            pair = dataclasses.replace(pair, prefills=_prefills(row.values))
            yield pair.marked(*marks[row.number]) if marks else pair

    numbered = ((row.number, lazily(row)) for row in rows)
    has_spans = bool(marks) or layout.kind not in ("pairs", "years", "arithmetic")
    takes_ids = layout.kind in ("pairs", "templates")
    has_ids = takes_ids and pair_rows.check_ids(rows, layout, tokenizer.has_text, vocab_size)
    return Problems(len(rows), numbered, layout.metric, counterfactual, has_spans, has_ids), layout


def _reader(
    rows: Sequence[Row],
    columns: Sequence[str],
    layout: Layout,
    title: str,
    tokenizer: Tokenizer,
    options: Options,
) -> tuple[Callable[[Values], Iterable[Pair]], str | None]:
    """What gives a row's candidate pairs, and their counterfactual where there is a choice."""
    if layout.kind in ("pairs", "years", "templates"):
        options.counterfactual_among((), title)
    if layout.kind == "pairs":
        return lambda values: [pair_rows.pair(values, layout, tokenizer.has_text)], None
    check_has_text(tokenizer)
    if layout.kind == "templates":
        return lambda values: [template_rows.pair(values, layout)], None
    if layout.kind == "years":
        endings = greater_than.Endings.after_century(tokenizer)
        return lambda values: [_years(values, layout, endings)], None
    if layout.kind in ("questions", "lettered"):
        question_rows.check_counting(rows, layout, title)
        kind = options.counterfactual_among(choices.COUNTERFACTUALS, title) or choices.DEFAULT

        def question(values: Values) -> Iterator[Pair]:
            pairs = question_rows.candidates(values, layout, kind, options.seed)
            return options.by_protocol(pairs, tokenizer)

        return question, kind

    is_sum = layout.kind == "arithmetic"
    kind = mib.counterfactual(columns, options, title, is_sum=is_sum)
    own = next(each for each in layouts.LAYOUTS if each.kind == layout.kind).columns

    def mib_row(values: Values) -> Iterator[Pair]:
        renamed = {name: values.get(layout.columns.get(role, name)) for role, name in own.items()}
        return mib.pairs({**values, **renamed}, kind, tokenizer, options, is_sum=is_sum)

    return mib_row, kind


def _prefills(values: Values) -> tuple[str, ...]:
    """A row's `prefill` for its clean and its corrupted prompt, or none."""
    if is_blank(clean := values.get("prefill")):
        return ()
    corrupted = clean if is_blank(values.get("corrupted_prefill")) else values["corrupted_prefill"]
    return cells.text(clean, "prefill"), cells.text(corrupted, "corrupted_prefill")


def _years_or_ids(rows: Sequence[Row], layout: Layout) -> Layout:
    """EAP-IG's greater-than files keep the year in `correct_idx`, with no wrong answer beside it.

    Each row shows by itself which it holds. A table with rows of both kinds is refused.
    """
    columns = {"clean": "clean", "corrupted": "corrupted", "correct_idx": "correct_idx"}
    if layout.columns != columns or "correct_idx" in layout.declared:
        return layout
    years = next(each for each in layouts.LAYOUTS if each.kind == "years")
    years = dataclasses.replace(years, columns={**years.columns, "year": "correct_idx"})
    first_rows: dict[bool, int] = {}
    for row in rows:
        clean = str(row.values.get("clean")).rstrip()
        try:
            start = f"{clean[-2:]}{cells.integer(row.values.get('correct_idx'), ''):02}"
        except InvalidPairError:
            continue  # It is a list of ids, or is faulty under either reading.
        first_rows.setdefault(len(start) == 4 and start.isdigit() and start in clean, row.number)
    if len(first_rows) > 1:
        raise InputError(
            f"correct_idx ends the prompt's start year in row {first_rows[True]}, but not in row "
            f"{first_rows[False]}. So {layouts.two_readings(years, layout)}"
        )
    return years if True in first_rows else layout


def _years(values: Values, layout: Layout, endings: greater_than.Endings) -> Pair:
    clean, corrupted = (
        cells.text(values.get(layout.columns.get(role, role)), role)
        for role in ("clean", "corrupted")
    )
    name = layout.columns["year"]
    year = cells.integer(values.get(name), name)
    if not (0 <= year <= 99 and f"{year:02}" in clean and clean.rstrip()[-2:].isdigit()):
        raise InvalidPairError(
            f"a {name} column is for greater-than, where it is the start year's last two digits "
            "and clean ends with the century. For other tasks, give correct and incorrect "
            f"columns, or name them, as in --columns=correct:{name}"
        )
    return endings.pair(clean.rstrip(), corrupted.rstrip(), year)
