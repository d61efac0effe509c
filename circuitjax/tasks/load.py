"""From a task's name, a file or rows to tokenized pairs for one model."""

import collections
import dataclasses
import hashlib
import random
from collections.abc import Mapping, Sequence
from typing import Any

from circuitjax.choices import BOS_MODES, TASK_PRESETS
from circuitjax.doubts import Accept, accepts, doubt
from circuitjax.errors import InputError, check_integer, noting, one_of, warn
from circuitjax.models.tokenizer import Tokenizer
from circuitjax.tasks.alignment import ALIGNMENTS
from circuitjax.tasks.encoder import Encoder
from circuitjax.tasks.options import Options
from circuitjax.tasks.pairs import InvalidPairError
from circuitjax.tasks.sources import Opened, TaskSource, open_source
from circuitjax.tasks.spans import reading_order
from circuitjax.tasks.tables.layouts import parse_columns
from circuitjax.tasks.tables.reading import MAX_ROWS
from circuitjax.tasks.task import Example, Task

_FAULTS_SHOWN = 5
_ROWS_LISTED = 10
_MAX_FAULTS = 100  # A file with this many is refused without tokenizing the rest.
_MAX_FAULTS_IN_A_ROW = 100  # A generator that fails this often does not suit the model.

# The kinds of a pair's `Warnings` that stop the work, each with its name for `accept`.
_DOUBTED = {
    **dict.fromkeys(("no space", "spaces", "chat ids", "slot space"), "spacing"),
    **dict.fromkeys(("prompt list", "id list", "text list"), "list"),
    **dict.fromkeys(("unused slot", "unused prefill"), "unused_column"),
    "same start": "same_first_token",
    "open thinking": "open_thinking",
}


@accepts
def load_task(
    model: Any,
    source: TaskSource,
    *,
    num_examples: int | None = None,
    num_eval: int = 0,
    seed: int = 0,
    bos: str = "auto",
    counterfactual: str | None = None,
    digits: int = 2,
    skip_invalid: bool = False,
    columns: str | Mapping[str, str] | None = None,
    encoding: str | None = None,
    preset: str | None = None,
    split: str = "examples",
    align: str = "refuse",
    chat: bool = False,
    prefill: str = "",
    accept: Accept = (),
) -> Task:
    """Makes or reads prompt pairs, and tokenizes them for `model`.

    Args:
      model: From `load_model`, or what that takes. Its weights are not read.
      source: `ioi`, `greater_than`, `induction`, `addition`, `boolean`, `copycolors`, `arc_easy`
        or `arc_challenge`; a MIB data set such as `mib-bench/ioi`; a file, or `NAME=FILE` to name
        its task; or a list of dicts or a DataFrame with a file's columns.
      num_examples: How many pairs to score. By default 256, or all the rows of a file.
      num_eval: How many pairs to hold out. They come first, so `num_examples` never changes them.
      seed: Decides generated pairs, and the counterfactuals of multiple-choice files. With
        `num_eval`, any seed but 0 also shuffles a file's rows, and so gives another split.
      bos: `"auto"` starts prompts as the tokenizer would; or `"always"`, or `"never"`.
      counterfactual: For IOI, MIB's sets and multiple choice; a task that lacks it is doubted.
        By default `s2_io_flip`, `answerPosition` or `random`.
      digits: Of each number in `addition`.
      skip_invalid: Leave out a pair file's faulty rows, and record them in `Task.left_out`.
      columns: Which column has which role, where a table has no known layout or has two readings:
        `"clean:sentence,correct:answer"`, or the same as a dict. docs/own-task.md lists the roles.
      encoding: A file's encoding, such as `"cp1250"`, where it is not Unicode.
      preset: `"mib"` follows MIB's protocol: a BOS, the `symbol` counterfactual, and answers that
        are the first token of a label with no space before it.
      split: With `"held_out"`, the task's examples are the `num_eval` pairs that are set aside.
      align: How the positions of a pair's prompts are matched. `"refuse"` takes only prompts of
        one length. `"end"` matches their common start, and the rest counting back from the last
        token. `"spans"` matches spans by name, and counts back from the last token of each.
      chat: Whether each prompt is a user's message, to be put in the model's own chat template.
        With no prefill, the template decides whether a space comes before the answer.
      prefill: With `chat`, the start of the model's answer, which may hold the template's slots.
        A row's own `prefill` column comes first. A pair's answers follow it.
      accept: The kinds of doubtful input that are meant, by the names that their errors give.

    Raises:
      InputError: The source cannot be read, has faulty rows, or has too few pairs.

    >>> from circuitjax.models.model import find_model
    >>> model = find_model("openai-community/gpt2")
    >>> row = dict(clean="The sky is", corrupted="The rose is", correct=" blue", incorrect=" red")
    >>> model.tokenizer.pieces(load_task(model, [row]).examples[0].correct)
    [' blue']
    >>> len(load_task(model, "ioi", num_examples=8, num_eval=4).held_out)
    4
    """
    if num_examples is not None:
        num_examples = check_integer("num_examples", num_examples, least=1)
    num_eval = check_integer("num_eval", num_eval, least=0)
    digits = check_integer("digits", digits, least=1)
    seed = check_integer("seed", seed)
    for name, value in ("counterfactual", counterfactual), ("encoding", encoding):
        if not isinstance(value, str | None):
            raise InputError(f"{name} is {value!r:.60}; give its name as text.")
    one_of("skip_invalid", skip_invalid, (False, True, None))
    one_of("bos", bos, BOS_MODES)
    one_of("chat", chat, (False, True, None))
    one_of("align", align, ALIGNMENTS)
    one_of("split", split, ("examples", "held_out"))
    if preset is not None:
        one_of("preset", preset, TASK_PRESETS)
    if split == "held_out" and not num_eval:
        raise InputError("No pairs are held out. Give num_eval, with the value of --num_eval.")
    if not isinstance(getattr(model, "tokenizer", None), Tokenizer):
        from circuitjax.models.model import as_model  # It imports JAX.

        model = as_model(model)
    tokenizer, config = model.tokenizer, model.config
    bos = "always" if preset == "mib" and bos == "auto" else bos
    if bos == "always" and tokenizer.bos_id is None:
        raise InputError("This tokenizer has no start or end token; use bos=never.")
    encoder = Encoder(tokenizer, bos, config.max_positions, config.vocab_size, align)
    if chat or prefill not in ("", None):
        encoder = _with_chat(encoder, model, chat, prefill)
    options = Options(seed, counterfactual, digits, parse_columns(columns), encoding, preset)
    with noting() as warnings:
        opened = open_source(source, tokenizer, config.vocab_size, options)
        if align == "spans" and not opened.problems.has_spans:
            raise InputError(
                f"{opened.title}: --align=spans needs named spans, and there are none. Name them "
                "in a template column, as in 'The capital of {country} is', or use --align=end."
            )
        if is_shuffled := bool(seed and num_eval and not opened.generated):
            numbered = list(opened.problems.numbered)
            random.Random(seed).shuffle(numbered)
            problems = dataclasses.replace(opened.problems, numbered=numbered)
            opened = dataclasses.replace(opened, problems=problems)
        encoder = dataclasses.replace(encoder, needs_one_length=opened.generated)
        task = _tokenized(opened, encoder, num_examples, num_eval, bool(skip_invalid), split)

    settings = {**opened.settings, "seed": seed, "bos": bos, "skip_invalid": bool(skip_invalid)}
    has_sets = any(e.correct_set for e in task.held_out + task.examples)
    # Each of these is recorded only where it applies, so that stored runs keep their settings.
    optional = {
        "counterfactual": opened.problems.counterfactual,
        "preset": preset,
        "answer_sets": has_sets
        and opened.table is not None
        and opened.table.layout.kind in ("pairs", "templates"),
        "split": split if split == "held_out" else None,
        "align": None if align == "refuse" else align,
        "chat": bool(chat),
        "prefill": prefill,
        "shuffled": is_shuffled,
    }
    settings |= {name: value for name, value in optional.items() if value}
    if split == "held_out":
        task = dataclasses.replace(task, examples=task.held_out, held_out=())
    spans = reading_order(e.spans for e in task.held_out + task.examples)
    return dataclasses.replace(task, warnings=tuple(warnings), settings=settings, spans=spans)


def _with_chat(encoder: Encoder, model: Any, chat: bool, prefill: str) -> Encoder:
    from circuitjax.models.chat import chat_bos  # Both import JAX.
    from circuitjax.tasks.chat_pairs import Chat

    template = Chat.of(model, chat, prefill)
    assert template is not None  # A prefill without chat was refused.
    return dataclasses.replace(encoder, bos=chat_bos(encoder.bos), in_chat=template.pair)


def _tokenized(
    opened: Opened,
    encoder: Encoder,
    num_examples: int | None,
    num_eval: int,
    skip_invalid: bool,
    split: str,
) -> Task:
    """The task without its settings and warnings."""
    least = num_eval if split == "held_out" else num_eval + (num_examples or 1)
    available = min(opened.problems.count, MAX_ROWS)
    if least > available:
        raise _too_few(opened, f"has {available:,} pairs", num_examples, num_eval)
    most = num_examples or opened.default_examples or available
    strict = opened.strict and not skip_invalid
    pairs, faults, remarks = _encode_pairs(opened, encoder, num_eval + most, strict)
    if faults and strict:
        more = " (checking stopped there)" if len(faults) == _MAX_FAULTS else ""
        raise InputError(
            f"{opened.title}: cannot use {_list_rows(list(faults))}{more}.{_list_faults(faults)}\n"
            "Fix such rows, or leave them out with --skip_invalid (in Python, skip_invalid=True)."
        )
    if len(pairs) < least:
        found = f"gives {len(pairs):,} usable pairs for this model"
        raise _too_few(opened, found, num_examples, num_eval, _list_faults(faults))

    notes = []
    for kind, remark in remarks.items():
        if kind in _DOUBTED:
            doubt(_DOUBTED[kind], f"{opened.title}: {remark}")
        else:
            notes.append(remark)
    unnamed = [pair.row for pair in pairs if not pair.spans]
    if 0 < len(unnamed) < len(pairs):
        notes.append(f"the spans of {_list_rows(unnamed)} were not found, so no pair has spans.")
        pairs = [dataclasses.replace(pair, spans=()) for pair in pairs]
    held_out, examples = tuple(pairs[:num_eval]), tuple(pairs[num_eval:])
    left_out = {} if opened.generated else faults
    if left_out:
        row, fault = next(iter(left_out.items()))
        notes.append(f"left out {_list_rows(list(left_out))}. In row {row}, {fault}.")
    held_out_prompts = {example.clean for example in held_out}
    if rows := [example.row for example in examples if example.clean in held_out_prompts]:
        notes.append(
            f"a held-out prompt recurs in {_list_rows(rows)}, so evaluate and reuse leave it out."
        )
    spans = dict.fromkeys(name for example in pairs for name in example.spans)
    first_spelling: dict[str, str] = {}
    for other in spans:
        if (one := first_spelling.setdefault(other.lower(), other)) != other:
            notes.append(f"the spans {one} and {other} differ only in case, and are scored apart.")
    for note in notes:
        warn(f"{opened.title}: {note}")
    return Task(
        opened.name,
        examples,
        held_out,
        opened.problems.metric,
        left_out,
        tokenizer=encoder.tokenizer,
        layout=str(opened.table.layout) if opened.table else "",
        answers_are_ids=opened.table is not None and opened.table.has_ids,
    )


def task_settings(task: Task) -> dict[str, Any]:
    """What identifies a task among a run's settings, as JSON values."""
    digest = hashlib.sha256()
    for e in (*task.held_out, *task.examples):
        answers = (e.correct, e.incorrect, e.labels, e.correct_set, e.incorrect_set)
        digest.update(repr((e.clean, e.corrupted, *answers)).encode())
        if e.partners:
            digest.update(repr(e.partners).encode())
    return {
        "task": task.name,
        **task.settings,
        "num_examples": len(task.examples),
        "num_eval": len(task.examples if "split" in task.settings else task.held_out),
        "tokens_digest": digest.hexdigest()[:16],
    }


def _encode_pairs(
    opened: Opened, encoder: Encoder, count: int, strict: bool
) -> tuple[list[Example], dict[int, str], dict[str, str]]:
    """Up to `count` pairs, why each skipped row is unusable, and one remark of each kind."""
    pairs: list[Example] = []
    faults: dict[int, str] = {}
    warnings_by_kind: dict[str, list[tuple[int, str]]] = collections.defaultdict(list)
    faults_in_a_row = 0
    for row, candidates in opened.problems.numbered:
        try:
            example, warnings = encoder.first_valid(candidates, row)
        except InvalidPairError as fault:
            faults[row] = str(fault)
            faults_in_a_row += 1
        else:
            pairs.append(example)
            faults_in_a_row = 0
            for kind, message in warnings.items():
                warnings_by_kind[kind].append((row, message))
        # In a strict source, a later row never takes the place of a faulty one.
        has_enough = len(pairs) + (len(faults) if strict else 0) == count
        file_is_hopeless = strict and len(faults) == _MAX_FAULTS
        generator_is_stuck = opened.generated and faults_in_a_row == _MAX_FAULTS_IN_A_ROW
        if has_enough or file_is_hopeless or generator_is_stuck:
            break
    remarks = {}
    for kind, ((row, message), *others) in warnings_by_kind.items():
        likewise = f" Likewise in {_list_rows([other for other, _ in others])}." if others else ""
        remarks[kind] = f"in row {row}, {message}.{likewise}"
    return pairs, faults, remarks


def _too_few(
    opened: Opened, found: str, num_examples: int | None, num_eval: int, faults: str = ""
) -> InputError:
    asked = f"num_examples={num_examples}" if num_examples else "one example"
    held = f" after num_eval={num_eval}" if num_eval else ""
    return InputError(f"{opened.title} {found}: too few for {asked}{held}.{faults}")


def _list_faults(faults: dict[int, str]) -> str:
    return "".join(f"\n  row {row}: {faults[row]}." for row in list(faults)[:_FAULTS_SHOWN])


def _list_rows(rows: Sequence[int]) -> str:
    more = f" and {len(rows) - _ROWS_LISTED:,} more" if len(rows) > _ROWS_LISTED else ""
    noun = "rows" if len(rows) > 1 else "row"
    return f"{noun} {', '.join(map(str, rows[:_ROWS_LISTED]))}{more}"
