"""Pairs of unequal length: the rules, what a task records of them, and who reads them."""

import dataclasses
import itertools

import numpy as np
import pytest

from circuitjax.api.audit import Auditor
from circuitjax.choices import ALIGNMENTS
from circuitjax.errors import InputError
from circuitjax.memory import forward, texts
from circuitjax.memory.edges import Convention, MemoryEdges
from circuitjax.studies.reuse.data import load_tasks
from circuitjax.studies.reuse.settings import ReuseSettings
from circuitjax.tasks import alignment
from circuitjax.tasks.load import load_task, task_settings
from circuitjax.tasks.metrics import built_in
from circuitjax.tasks.sources import GENERATED
from tests import tiny
from tests.tasks.test_mib import ioi_row
from tests.tasks.test_spans import ANSWERS, template_row

pytestmark = pytest.mark.filterwarnings("error::circuitjax.errors.InputWarning")


def pair(clean, corrupted, **more):
    return {"clean": clean, "corrupted": corrupted, **ANSWERS, **more}


def test_end_equals_matching_tokens_off_one_by_one():
    prompts = [each for n in range(1, 5) for each in itertools.product("ab", repeat=n)]
    for clean, corrupted in itertools.product(prompts, repeat=2):
        own, others, expected = list(range(len(clean))), list(range(len(corrupted))), {}
        while len(own) > 1 and len(others) > 1 and clean[own[0]] == corrupted[others[0]]:
            expected[own.pop(0)] = others.pop(0)
        while own:
            expected[own.pop()] = others.pop() if len(others) > 1 else others[0]
        assert dict(enumerate(alignment.by_end(clean, corrupted))) == expected


@pytest.mark.parametrize(
    ("clean", "corrupted", "expected"),
    [
        ("pxxxe", "pxxe", [0, 1, 1, 2, 3]),
        ("pxe", "pxxxe", [0, 3, 4]),
        ("xxmye", "yymxe", [3, 3, 2, 1, 4]),
        ("pxxyze", "pzze", [0, 1, 1, 1, 2, 3]),
        ("pe", "pxe", [0, 2]),
    ],
)
def test_spans_are_matched_by_name_from_their_last_token(clean, corrupted, expected):
    assert list(alignment.by_spans(clean, corrupted)) == expected


def test_the_default_refuses_and_names_the_flag(bytes_source):
    with pytest.raises(InputError, match="--align=end or --align=spans"):
        load_task(bytes_source, [pair("a bc d", "a e d")])


def test_only_partners_that_differ_are_kept_and_recorded(bytes_source):
    row = template_row("{x}-{y}.", x="ab", y="c", corrupted_x="d", corrupted_y="ef")
    plain, end, spans = (load_task(bytes_source, [row], align=a) for a in ALIGNMENTS)
    assert plain.examples == end.examples and end.examples[0].partners == ()
    assert spans.examples[0].partners == (0, 0, 1, 3, 4)
    assert task_settings(end) == task_settings(plain) | {"align": "end"}
    assert task_settings(spans)["tokens_digest"] != task_settings(plain)["tokens_digest"]


def test_a_start_token_is_its_own_partner(bos_source):
    for align in "end", "spans":
        row = pair("abc.", "d.", template="{x}.")
        assert load_task(bos_source, [row], align=align).examples[0].partners == (0, 1, 1, 1, 2)


def test_token_ids_are_aligned_from_the_end(bytes_source):
    row = {"clean_idx": [1, 2], "corrupted_idx": [1, 2, 3], "correct_idx": 4, "incorrect_idx": 5}
    assert load_task(bytes_source, [row], align="end").examples[0].partners == (0, 2)


@pytest.mark.parametrize("name", GENERATED)
def test_generated_pairs_do_not_depend_on_the_alignment(gpt2_source, name):
    options = {"num_examples": 12, "digits": 3}
    plain, end, spans = (
        load_task(gpt2_source, name, align=a, **options).examples for a in ALIGNMENTS
    )
    assert plain == end == tuple(dataclasses.replace(e, partners=()) for e in spans)


def test_mibs_names_of_any_length_are_matched_by_span(bytes_source):
    (e,) = load_task(bytes_source, [ioi_row("Maria", "Al")], align="spans").examples
    patched = bytes_source.tokenizer.decode([e.corrupted[u] for u in e.partners])
    assert patched == "As Al and Maria left,ria gave a pen to"


@pytest.mark.parametrize(
    ("row", "align", "message"),
    [
        (pair("a bc d", "a e d"), "spans", "needs named spans"),
        (pair("a bc d", "a e d"), "start", "align is 'start'"),
        (
            pair("a b c", "a b", template="a b{x}"),
            "spans",
            "ends in the span x and corrupted in END",
        ),
        (pair("a b", "a" * 253), "end", "past the model's context"),
        (pair("a" * 253, "a b"), "end", "past the model's context"),
    ],
)
def test_refusals(bytes_source, row, align, message):
    with pytest.raises(InputError, match=message):
        load_task(bytes_source, [row], align=align)


def test_the_reuse_study_aligns_its_tasks(bytes_source):
    settings = ReuseSettings(align="end").resolved()
    tasks = load_tasks(bytes_source, [[pair("abc.", "ad.")]], settings)
    assert tasks["pairs"].examples[0].partners == (0, 1, 1, 2)


def test_the_audit_shows_the_partners_and_runs_each_prompt_at_its_own_length():
    model = tiny.model("gpt2")
    rows = [pair(*each, template="a{x}.") for each in [("ab.", "ac."), ("abc.", "ad.")]]
    task = load_task(model, rows, align="end")
    audit = Auditor(model, task, "logprob", None).audit()
    assert "Spans: prefix='a', x='b', END='.'" in str(audit)
    shown = "0 'a' <- 0 'a'", "1 'b' <- 1 'd'", "2 'c' <- 1 'd'", "3 '.' <- 2 '.'"
    assert "\n  ".join(["Row 2 (clean <- corrupted):", *shown]) in str(audit)

    swapped = load_task(model, [pair("ac.", "ax."), pair("ad.", "ax.")])
    expected = Auditor(model, swapped, "logprob", None).audit().clean
    assert audit.corrupted == pytest.approx(expected, abs=1e-4)


def test_a_deleted_memory_edge_carries_its_sender_at_the_partner():
    model = tiny.model("gpt2")
    net, rows = model.transformer, [pair("ab.", "acde."), pair("abc.", "ad.")]
    examples = load_task(model, [row | {"correct": "!?"} for row in rows], align="end").examples
    masked, _ = texts.prepare(net, examples, built_in("logprob"), paired=True)
    full = MemoryEdges.of(net.config).valid()[None]
    for index, (e, partners) in enumerate(
        zip(examples, ([0, 3, 4, 5], [0, 1, 1, 2, 3]), strict=True)
    ):
        sent = forward.trace(net, np.array([e.corrupted + e.correct[:1]]), full, Convention()).sent
        found = np.asarray(masked.replacement)[index, :, : len(partners)]
        np.testing.assert_allclose(found, np.asarray(sent)[0][:, partners], atol=1e-4)
