"""From a task's name, a file or rows to tokenized pairs for one model."""

import collections
import dataclasses
import hashlib
import random
from collections.abc import Sequence
from typing import Any

from circuitjax.doubts import doubt
from circuitjax.errors import InputError, noting, warn
from circuitjax.models.tokenizer import Tokenizer
from circuitjax.requests.calls import TaskRequest
from circuitjax.requests.request import takes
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
    "padding": "padding",
}


@takes(TaskRequest)
def load_task(model: Any, source: TaskSource, request: TaskRequest) -> Task:
    """Makes or reads prompt pairs, and tokenizes them for `model`.

    Args:
      model: From `load_model`, or what that takes. Its weights are not read.
      source: `ioi`, `greater_than`, `induction`, `addition`, `boolean`, `copycolors`, `arc_easy`
        or `arc_challenge`; a MIB data set such as `mib-bench/ioi`; a file, or `NAME=FILE` to name
        its task; or a list of dicts or a DataFrame with a file's columns.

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
    seed, bos, split, preset = request.seed, request.bos, request.split, request.preset
    if split == "held_out" and not request.num_eval:
        raise InputError("No pairs are held out. Give num_eval, with the value of --num_eval.")
    if not isinstance(getattr(model, "tokenizer", None), Tokenizer):
        from circuitjax.models.model import as_model  # It imports JAX.

        model = as_model(model)
    tokenizer, config = model.tokenizer, model.config
    bos = "always" if preset == "mib" and bos == "auto" else bos
    if bos == "always" and tokenizer.bos_id is None:
        raise InputError("This tokenizer has no start or end token; use bos=never.")
    encoder = Encoder(tokenizer, bos, config.max_positions, config.vocab_size, request.align)
    if request.chat or request.prefill not in ("", None):
        encoder = _with_chat(encoder, model, request.chat, request.prefill)
    columns = parse_columns(request.columns)
    options = Options(
        seed, request.counterfactual, request.digits, columns, request.encoding, preset
    )
    with noting() as warnings:
        opened = open_source(source, tokenizer, config.vocab_size, options)
        if request.align == "spans" and not opened.problems.has_spans:
            raise InputError(
                f"{opened.title}: --align=spans needs named spans, and there are none. Name them "
                "in a template column, as in 'The capital of {country} is', or use --align=end."
            )
        if is_shuffled := bool(seed and request.num_eval and not opened.generated):
            numbered = list(opened.problems.numbered)
            random.Random(seed).shuffle(numbered)
            problems = dataclasses.replace(opened.problems, numbered=numbered)
            opened = dataclasses.replace(opened, problems=problems)
        encoder = dataclasses.replace(encoder, needs_one_length=opened.generated)
        task = _tokenized(opened, encoder, request)

    reads_sets = opened.layout is not None and opened.layout.kind in ("pairs", "templates")
    settings = {
        **opened.settings,
        "seed": seed,
        "bos": bos,
        "skip_invalid": bool(request.skip_invalid),
        "counterfactual": opened.problems.counterfactual,
        "preset": preset,
        "answer_sets": reads_sets and any(e.correct_set for e in task.held_out + task.examples),
        "split": split,
        "align": request.align,
        "chat": request.prompting["chat"],
        "prefill": request.prefill or "",
        "shuffled": is_shuffled,
    }
    if split == "held_out":
        task = dataclasses.replace(task, examples=task.held_out, held_out=())
    spans = reading_order(e.spans for e in task.held_out + task.examples)
    return dataclasses.replace(task, warnings=tuple(warnings), settings=settings, spans=spans)


def _with_chat(encoder: Encoder, model: Any, chat: Any, prefill: str) -> Encoder:
    from circuitjax.models.chat import chat_bos  # Both import JAX.
    from circuitjax.tasks.chat_pairs import Chat

    template = Chat.of(model, chat, prefill)
    assert template is not None  # A prefill without chat was refused.
    return dataclasses.replace(encoder, bos=chat_bos(encoder.bos), in_chat=template.pair)


def _tokenized(opened: Opened, encoder: Encoder, request: TaskRequest) -> Task:
    """The task without its settings and warnings."""
    num_examples, num_eval, split = request.num_examples, request.num_eval, request.split
    least = num_eval if split == "held_out" else num_eval + (num_examples or 1)
    available = min(opened.problems.count, MAX_ROWS)
    if least > available:
        raise _too_few(opened, f"has {available:,} pairs", num_examples, num_eval)
    most = num_examples or opened.default_examples or available
    is_users_own = opened.layout is not None and not opened.layout.is_published
    strict = is_users_own and not request.skip_invalid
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
        layout=str(opened.layout or ""),
        answers_are_ids=opened.problems.answers_are_ids,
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
        "num_eval": len(
            task.examples if task.settings.get("split") == "held_out" else task.held_out
        ),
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
