"""The table of known layouts, and the choice among them by a file's columns and `--columns`."""

import dataclasses
import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from circuitjax.errors import InputError, suggestion
from circuitjax.tasks.tables import headers
from circuitjax.tasks.tables.reading import is_blank

# Each part of a problem, and the roles in which a column can give it. In a row the first one wins.
PARTS = {
    "template": ("template",),
    "clean": ("clean", "clean_idx"),
    "corrupted": ("corrupted", "corrupted_idx"),
    "correct": ("correct", "correct_idx", "correct_set", "correct_set_idx"),
    "incorrect": ("incorrect", "incorrect_idx", "incorrect_set", "incorrect_set_idx"),
    "year": ("year",),
    "question": ("question",),
    "choices": ("choices",),
    "answer": ("answer_index", "answerkey", "answer_number", "answer"),
}
_PART_OF = {role: part for part, roles in PARTS.items() for role in roles}


@dataclasses.dataclass(frozen=True)
class Layout:
    """One way to lay out a task as a table.

    Attributes:
      name: What a run calls it.
      kind: Which reader in `schemas.py` takes its rows.
      columns: The column for each role. A table needs one for each part that these roles give.
      metric: The metric that suits it.
      adds_space: Whether its answers are words that are stored without the space before them.
      is_published: Whether other people wrote its files, so that a faulty row is left out.
      declared: The roles that the user chose.
    """

    name: str
    kind: str
    columns: Mapping[str, str]
    metric: str = "logit_diff"
    adds_space: bool = False
    is_published: bool = True
    declared: Collection[str] = ()

    @property
    def flag(self) -> str:
        """The flag that chooses this reading."""
        return "--columns=" + ",".join(f"{role}:{name}" for role, name in self.columns.items())

    def has(self, part: str) -> bool:
        """Whether one of its columns gives that part."""
        return any(role in self.columns for role in PARTS[part])

    def column(self, values: Mapping[str, Any], part: str) -> tuple[str, str]:
        """The role and the column that give a part in a row. Text wins, as it suits any model."""
        given = [(role, self.columns[role]) for role in PARTS[part] if role in self.columns]
        filled = [each for each in given if not is_blank(values.get(each[1]))]
        return (filled or [each for each in given if each[1] in values] or given)[0]

    def __str__(self) -> str:
        columns = (n if n == role else f"{n} as {role}" for role, n in self.columns.items())
        return f"{self.name} ({', '.join(columns)})"


def _own(name: str, kind: str, *parts: str) -> Layout:
    """A layout of circuitjax's own, in which each column is named for its role."""
    columns = {role: role for part in parts for role in PARTS[part]}
    return Layout(name, kind, columns, is_published=False)


_PROMPTS = {"clean": "clean", "corrupted": "corrupted"}
_QUESTIONS = {"question": "question", "choices": "choices"}

# With correct_idx and incorrect_idx, this is also EAP-IG's layout for IOI and coloured objects.
_PAIRS = _own("pairs", "pairs", "clean", "corrupted", "correct", "incorrect")
# A table that fits two of these is refused, and one that fits `_PAIRS` too is doubted.
_DISTINCT = (
    Layout(
        "EAP-IG gender bias",
        "pairs",
        _PROMPTS | {"correct_idx": "clean_answer_idx", "incorrect_idx": "corrupted_answer_idx"},
    ),
    Layout(
        "EAP-IG fact retrieval",
        "pairs",
        _PROMPTS
        | {"correct": "country", "correct_idx": "country_idx"}
        | {"incorrect": "corrupted_country", "incorrect_idx": "corrupted_country_idx"},
        adds_space=True,
    ),
    Layout(
        "EAP-IG hypernymy",
        "pairs",
        _PROMPTS
        | {"correct_set": "answers", "correct_set_idx": "answers_idx"}
        | {"incorrect_set": "corrupted_answers", "incorrect_set_idx": "corrupted_answers_idx"},
        metric="prob_diff",
        adds_space=True,
    ),
    Layout(
        "auto-circuit",
        "pairs",
        {"clean": "clean", "corrupted": "corrupt"}
        | {"correct_set": "answers", "incorrect_set": "wrong_answers"},
    ),
    Layout(
        "feature-circuits",
        "pairs",
        {"clean": "clean_prefix", "corrupted": "patch_prefix"}
        | {"correct": "clean_answer", "incorrect": "patch_answer"},
    ),
    Layout(
        "BLiMP",
        "pairs",
        {"clean": "two_prefix_prefix_good", "corrupted": "two_prefix_prefix_bad"}
        | {"correct": "two_prefix_word"},
        metric="logprob",
        adds_space=True,
    ),
    # MIB's corrupted prompts are in columns named *_counterfactual, chosen by --counterfactual.
    Layout("MIB", "mib", {"clean": "prompt", "choices": "choices", "answerkey": "answerkey"}),
)
# A table that fits no other layout takes the first of these that it fits.
_FALLBACKS = (
    Layout(
        "multiple choice",
        "questions",
        _QUESTIONS | {role: role for role in ("answer_index", "answerkey", "answer_number")},
    ),
    Layout("MMLU", "questions", _QUESTIONS | {"answer": "answer"}),
    # The choices go on from column A through B, C and any later letters.
    Layout(
        "MMLU with a column for each choice",
        "lettered",
        {"question": "question", "choices": "a", "answer": "answer"},
    ),
    _own("pairs with no wrong answer", "pairs", "clean", "corrupted", "correct"),
    Layout(
        "EAP-IG greater-than",
        "years",
        _PROMPTS | {"year": "label"},
        "prob_diff",
        is_published=False,
    ),
    # MIB's ARC rows have these columns too.
    Layout("MIB arithmetic", "arithmetic", {"clean": "prompt", "correct": "label"}),
    # The prompts are made from the template, and from a column for each of its slots.
    _own("templates", "templates", "template", "correct", "incorrect"),
    _own("templates with no wrong answer", "templates", "template", "correct"),
)
# These serve a `Readout`. They take a table only if none of its columns is named like an answer.
_UNANSWERED = (
    _own("pairs with no answers", "pairs", "clean", "corrupted"),
    _own("templates with no answers", "templates", "template"),
)
_ANSWER_LIKE = re.compile("cor+ect|answer|label|target|plural")
LAYOUTS = (_PAIRS, *_DISTINCT, *_FALLBACKS)

# Published files that hold no pairs with answers, each known by one column.
_UNUSABLE = {
    "plural": "EAP-IG's agreement files have only a flag, plural, for which verbs are right",
    "one_prefix_prefix": "BLiMP's one-prefix files have one prompt for both words, and no pair",
    "sentence_good": "Of BLiMP's files, only those with two_prefix columns hold pairs of prompts",
}

# The names by which the reader finds a header. Other plain words, such as `label`, are any table's.
COLUMNS = (
    *("clean", "corrupted", "correct", "incorrect", "prompt", "question", "choices", "answerkey"),
    *dict.fromkeys(name for each in LAYOUTS for name in each.columns.values() if "_" in name),
    "sentence_good",
    "template",
)


def parse_columns(columns: Any, roles: Collection[str] = tuple(_PART_OF)) -> dict[str, str]:
    """A user's `columns` as the column for each role. A name that ends in _idx holds token ids.

    >>> parse_columns("clean:My Text, correct_set:answers_idx")
    {'clean': 'my_text', 'correct_set_idx': 'answers_idx'}
    """
    if isinstance(columns, Mapping):
        items = list(columns.items())
    else:
        items = [item.partition(":")[::2] for item in str(columns or "").split(",") if item.strip()]
    declared: dict[str, str] = {}
    for item in items:
        role, name = map(headers.column_name, item)
        if role not in roles or not name:
            raise InputError(
                f"columns is {columns!r:.100}.{suggestion(role, roles) if name else ''} Write "
                f"ROLE:COLUMN pairs, with the roles {', '.join(roles)}."
            )
        if name.endswith("_idx") and f"{role}_idx" in roles:
            role = f"{role}_idx"
        if role in declared:
            raise InputError(f"columns gives the role {role} twice. Keep one.")
        declared[role] = name
    return declared


def choose(columns: Sequence[str], declared: Mapping[str, str]) -> tuple[Layout, list[Layout]]:
    """The layout of a table with these columns, and any other readings that it was preferred to."""
    for name in declared.values():
        if name not in columns:
            raise InputError(
                f"--columns names {name}, but the columns are {', '.join(columns):.200}."
                f"{suggestion(name, columns)}"
            )
    has_pairs = "corrupted" in declared or any(name.startswith("corrupted") for name in columns)
    offered = LAYOUTS + _UNANSWERED * (has_pairs and not any(map(_ANSWER_LIKE.search, columns)))
    fitting = [(each, found) for each in offered if (found := _fit(each, columns, declared))]
    if not fitting:
        raise InputError(_why_none_fits(columns, declared))
    # Naming some of a layout's own columns chooses that layout.
    named = [found for each, found in fitting if declared.items() <= each.columns.items()]
    readings: dict[frozenset[tuple[str, str]], Layout] = {}
    for found in named or [found for _, found in fitting]:
        readings.setdefault(frozenset(found.columns.items()), found)
    first, *others = readings.values()
    others = [other for other in others if any(other.name == each.name for each in _DISTINCT)]
    if others and first.name != _PAIRS.name:
        raise InputError(two_readings(first, others[0]))
    return first, others


def two_readings(first: Layout, second: Layout) -> str:
    """The message about a table that can be read in two ways."""
    return (
        f"it can be read as {first.name}, with {first.flag}, or as {second.name}, with "
        f"{second.flag}. Give one of these flags."
    )


def _fit(layout: Layout, columns: Sequence[str], declared: Mapping[str, str]) -> Layout | None:
    """The layout with the declared roles and only the table's columns, if none of it is missing."""
    parts, replaced = _parts(layout.columns), _parts(declared)
    own = {role: name for role, name in layout.columns.items() if name in columns}
    takes_any_names = not layout.is_published or layout.kind in ("questions", "lettered")
    if not replaced <= parts or not (takes_any_names or _parts(own) == parts):
        return None
    if layout.kind in ("mib", "arithmetic") and not any(
        name.endswith("_counterfactual") for name in columns
    ):
        return None
    kept = {r: n for r, n in own.items() if _PART_OF[r] not in replaced}
    found = {r: n for r, n in kept.items() if n not in declared.values()} | dict(declared)
    if _parts(found) != parts:
        return None
    ordered = {role: found[role] for role in _PART_OF if role in found}
    return dataclasses.replace(layout, columns=ordered, declared=tuple(declared))


def _parts(roles: Collection[str]) -> set[str]:
    return {_PART_OF[role] for role in roles}


def _why_none_fits(columns: Sequence[str], declared: Mapping[str, str]) -> str:
    present = _parts([name for name in (*columns, *declared) if name in _PART_OF])
    is_quiz = "clean" not in present and present & {"question", "choices"}
    needs = {
        "clean": "a clean prompt, and a corrupted prompt to pair with it",
        "corrupted": "a corrupted prompt to pair with the clean one",
        "correct": "its answer in a column of its own, and not inside the prompts or their tags",
    }
    has_slots = "template" in present and any(name.startswith("corrupted_") for name in columns)
    if has_slots and "clean" not in present:
        needs = {"correct": needs["correct"]}
    elif is_quiz:
        needs = {"question": "a question", "choices": "its choices", "answer": "its answer"}
    missing = next((part for part in needs if part not in present), None)
    if missing is None:
        return f"--columns mixes the roles of different layouts: {', '.join(declared)}."
    causes = [f" {cause}." for name, cause in _UNUSABLE.items() if name in columns][:1]
    close = difflib.get_close_matches(missing, [n for n in columns if n not in _PART_OF], n=1)
    flag = f"--columns={missing}:{close[0] if close else 'COLUMN'}"
    remedy = f"Rename {close[0]}, or give {flag}." if close else f"Add it, or name it with {flag}."
    return (
        f"there is no column {missing}; the columns are {', '.join(columns):.200}."
        f"{''.join(causes)} Each row needs {needs[missing]}. {remedy}"
    )
