"""The compiled search against the plain one, on tiny models."""

import functools
import re
import types
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest
import tqdm

import circuitjax
from circuitjax.api.prune import Prune
from circuitjax.hardware import devices, tuning
from circuitjax.memory.edges import Convention, MemoryEdges
from circuitjax.memory.search import plan, rivals, search, streamed
from circuitjax.memory.search.batch import Batch
from circuitjax.memory.search.criteria import Criterion
from circuitjax.models import layers
from circuitjax.models.model import hardware_of
from circuitjax.models.transformer import Transformer
from circuitjax.runs.workspace import Workspace
from tests import numpy_model, tiny
from tests.memory import plain_search as plain

TEXTS = [(5, 77, 130), (200, 3, 41)]


def assert_plain(model, texts, convention=None, **how):
    graphs = circuitjax.prune(model, texts, progress=False, **convention or {}, **how)
    for index, text in enumerate(texts):
        logits = functools.partial(circuitjax.masked_logits, model, text, **convention or {})
        keep = plain.search(model, logits, graphs.mask(index), **how)
        np.testing.assert_array_equal(graphs.mask(index), keep)
    assert 0 < graphs.edges_kept.max() < MemoryEdges.of(model.config).count
    return graphs


# Between them: parallel blocks, grouped queries, both kinds of q/k norm, output norms, soft-caps.
@pytest.mark.parametrize(
    ("family", "record"),
    [(family, tiny.RECORDS[family]) for family in tiny.CORE],
    ids=tiny.name_of,
)
@pytest.mark.oracle
def test_the_default_search_is_the_plain_one(family, record):
    graphs = assert_plain(tiny.retuned(tiny.model(family, layers=4), record), TEXTS)
    assert graphs.keeps_token.all() and (graphs.slack >= search.SAFE_SLACK).all()


def test_the_search_is_the_plain_one_on_the_numpy_model():
    """`masked_logits`, the quicker oracle of the other tests, shares a layer with the search."""
    model = tiny.retuned(tiny.model("gemma2", layers=4), tiny.RECORDS["gemma2"])
    found, circuits = (
        circuitjax.prune(model, TEXTS).mask(0),
        numpy_model.Model(model).memory_circuits,
    )
    expected = plain.search(model, lambda keep: circuits(TEXTS[0], keep)[1], found)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    "how",
    [
        {"order": "breadth2"},
        {"order": "breadth3"},
        {"order": "breadth4"},
        {"order": "depth"},
        {"repeat": True},
        {"top_n": 3},
        {"criterion": "loss_increase", "loss_bound": 0.05},
        {"criterion": "loss_ratio", "loss_bound": 1.02},
        {"convention": {"senders": "layer0", "mlp_norms": 2}},
    ],
    ids=str,
)
def test_each_variant_is_the_plain_one(how):
    assert_plain(tiny.model("gpt2", layers=4), TEXTS, **how)


@pytest.mark.parametrize("how", [{"top_n": 3}, {"criterion": "loss_ratio", "loss_bound": 1.02}])
def test_other_criteria_need_no_bound_on_the_logits(how):
    assert_plain(tiny.retuned(tiny.model("gpt2", layers=4), tuning.ACCELERATOR), TEXTS, **how)


def test_a_small_model_is_searched_on_copies_of_its_layers():
    with mock.patch.object(streamed, "copy", wraps=streamed.copy) as copy:
        assert_plain(tiny.model("gpt_neox", layers=3), TEXTS)
    assert copy.called or jax.default_backend() != "cpu"


def test_a_model_too_large_to_copy_is_searched_on_views_of_its_layers(monkeypatch):
    monkeypatch.setattr(streamed, "copied_bytes", lambda *_: 0)
    monkeypatch.delattr(streamed, "copy")
    assert_plain(tiny.model("gpt2", layers=4), TEXTS)


@pytest.mark.parametrize("spare", [0, 1, 10])
def test_mixed_lengths_repeats_and_too_few_trials_to_fill_the_windows(monkeypatch, spare):
    monkeypatch.setattr(plan, "trials", lambda tuning, texts, length: texts + spare)
    monkeypatch.setattr(rivals, "_FEW_TEXTS", 1)  # So that a step needs several full products.
    monkeypatch.setattr(rivals, "RIVALS", 4)  # So that the bound on the others decides.
    texts = [(9,), TEXTS[0], (9,), (1, 2, 3, 4, 5, 6, 7, 8, 9)]
    graphs = assert_plain(tiny.model("gpt2", layers=3), texts)
    assert graphs.token_ids[0].tolist() == [9] + [-1] * 8


def test_repeating_leaves_no_edge_that_can_go():
    model = tiny.model("gpt2", layers=4)
    once, again = (circuitjax.prune(model, TEXTS, repeat=r, progress=False) for r in (False, True))
    assert again.edges_kept.sum() < once.edges_kept.sum()
    for text, keep, token in zip(TEXTS, again.mask(), again.predicted, strict=True):
        for edge in np.argwhere(keep):
            less = keep.copy()
            less[tuple(edge)] = False
            assert circuitjax.masked_logits(model, text, less).argmax() != token


def test_a_graph_that_ends_on_a_near_tie_takes_back_its_last_deletions(monkeypatch):
    model = tiny.model("gpt2", layers=4)
    first = circuitjax.prune(model, TEXTS, progress=False)
    monkeypatch.setattr(search, "SAFE_SLACK", float(first.slack.min()) * 1.01)
    safe, text = circuitjax.prune(model, TEXTS, progress=False), first.slack.argmin()
    assert (safe.slack >= search.SAFE_SLACK).all()
    np.testing.assert_array_equal(safe.deleted[1 - text], first.deleted[1 - text])
    before, after = (np.flatnonzero(np.unpackbits(g.deleted[text])) for g in (first, safe))
    assert len(after) < len(before) and (before[: len(after)] == after).all()


def test_larger_logits_need_a_larger_slack(monkeypatch):
    model = tiny.model("gpt2", layers=4)
    first = circuitjax.prune(model, TEXTS, progress=False)

    def shares(graphs):
        pairs = zip(TEXTS, graphs.mask(), strict=True)
        return graphs.slack / np.abs([circuitjax.masked_logits(model, *p).max() for p in pairs])

    monkeypatch.setattr(search, "SAFE_SHARE", float(shares(first).min()) * 1.01)
    assert (shares(circuitjax.prune(model, TEXTS, progress=False)) >= search.SAFE_SHARE).all()


def test_a_tiny_loss_bound_asks_for_a_slack_that_is_possible():
    batch = types.SimpleNamespace(
        strategy=plan.Strategy(criterion=Criterion("loss_ratio")),
        top_logit=np.array([10.0, 10.0, -1000.0]),
        loss_limit=np.array([1e-5, 3.0, 3.0]),
    )
    np.testing.assert_allclose(search._safe_slack(batch), [1e-9, 1e-4, 2e-3])


def test_a_parallel_block_never_takes_back_an_edge_that_carries_nothing(monkeypatch):
    monkeypatch.setattr(search, "SAFE_SLACK", np.inf)
    keep = circuitjax.prune(tiny.model("gpt_neox", layers=4), TEXTS, progress=False).mask(0)
    real = np.arange(36) % 9 < 5
    np.testing.assert_array_equal(keep, MemoryEdges(4, 4).valid() & real & real[:, None])


def test_a_search_resumed_with_other_batches_keeps_those_it_finished(tmp_path):
    model, texts = tiny.model("gpt2", layers=4), [*TEXTS, (1, 2, 3), (4, 5, 6)]
    whole = Prune(model, texts, plan.Strategy(), batch_size=2).graphs(Workspace(tmp_path))
    min(tmp_path.glob("*.npz")).unlink()
    resumed = Prune(model, texts, plan.Strategy(), batch_size=1).graphs(Workspace(tmp_path))
    np.testing.assert_array_equal(resumed.deleted, whole.deleted)
    assert len(list(tmp_path.glob("*.npz"))) == 3


def test_later_passes_show_their_progress(monkeypatch, capsys):
    eager = functools.partial(tqdm.tqdm, mininterval=0)
    monkeypatch.setattr(
        "circuitjax.api.prune.progress_bar", lambda total, *_, **__: eager(total=total)
    )
    circuitjax.prune(tiny.model("gpt2", layers=4), TEXTS, repeat=True, progress=False)
    assert re.search(r"search \(pass 2 at \d\d%\): 100%", capsys.readouterr().err)


@pytest.mark.parametrize("criterion", [Criterion(), Criterion("loss_increase")], ids=str)
@pytest.mark.parametrize("cap", [3.0, None])
def test_the_bounds_enclose_the_true_slack(criterion, cap, monkeypatch):
    monkeypatch.setattr(rivals, "RIVALS", 8)  # So that the groups decide.
    net = tiny.model("gemma2", final_logit_softcapping=cap).transformer
    rng = np.random.default_rng(0)
    anchor_BD = rng.standard_normal((3, 16), np.float32)
    near_BWD = anchor_BD[:, None] + np.float32(
        np.geomspace(1e-3, 3, 40)[:, None] * rng.standard_normal((3, 40, 16))
    )

    @jax.jit
    def slacks(net, vocabulary):
        goal = criterion.goal(anchor_BD @ net.unembedding.T)
        anchor, _ = rivals.anchor_at(net, vocabulary, criterion, goal, anchor_BD)
        raw = layers.einsum("bwd,vd->bwv", near_BWD, net.unembedding)
        exact = criterion.exact_slack(goal, cap * jax.numpy.tanh(raw / cap) if cap else raw)
        return exact, *rivals.slack_range(net, vocabulary, criterion, goal, anchor, near_BWD)

    exact, low, high = slacks(net, rivals.prepare(net))
    assert (low <= exact + 1e-5).all() and (exact <= high + 1e-5).all()
    assert (low[:, 0] > exact[:, 0] - 0.01).all()


def test_two_threads_give_the_graphs_of_one_loop(monkeypatch):
    model, texts = tiny.model("llama", layers=3), [f"{number:03} is" for number in range(11)]
    assert plan.threads(hardware_of(model), 11 * 6, 11) == 2 or jax.default_backend() != "cpu"
    found = circuitjax.prune(model, texts, progress=False)
    monkeypatch.setattr(plan, "threads", lambda *_: 1)
    monkeypatch.setattr(Transformer, "views", lambda _: [])
    expected = circuitjax.prune(model, texts, progress=False)
    np.testing.assert_array_equal(found.deleted, expected.deleted)
    assert len(np.unique(found.deleted, axis=0)) > 5


def test_decisions_are_those_of_the_published_graph(gpt2, reference_data):
    """Each sampled receiver is searched from the published state before it."""
    with np.load(reference_data / "skills/published_graphs.npz") as published:
        text = tuple(published["token_ids"][199, 0, :2].tolist())
        expected = MemoryEdges(12, 12).unpack(published["deleted"][199, 0])
    how = {"senders": "layer0", "mlp_norms": 2}
    strategy = plan.Strategy(Convention(**how))
    batch = Batch(gpt2.transformer, rivals.prepare(gpt2.transformer), strategy, [text])
    whole, agreed, kept = batch.keep[0].copy(), 0, 0
    before = circuitjax.masked_logits(gpt2, text, whole, **how)
    for receiver in (27, 37, 45, 62, 87, 112, 130, 162, 190, 212, 240, 262, 280, 287, 299):
        batch.keep = np.concatenate([expected[:receiver], whole[receiver:]])[None]
        batch.prune_receiver(receiver)
        differing = np.flatnonzero(batch.keep[0, receiver] != expected[receiver])
        same = differing[0] if len(differing) else whole[receiver].sum()
        agreed, kept = agreed + same, kept + expected[receiver, :same].sum()
        if len(differing):  # Only a tie may differ, and later decisions follow from it.
            trial = batch.keep[0].copy()
            trial[receiver, same:] = whole[receiver, same:]
            trial[receiver, same] = False
            after = circuitjax.masked_logits(gpt2, text, trial, **how)
            assert abs(plain.slack(before, after)) < 1e-4
    assert agreed > 1500 and kept > 30


@pytest.mark.parametrize(
    ("texts", "how", "cause"),
    [
        (["a", ""], {}, "Text 2 of 2: The text is empty"),
        ([], {}, "no texts"),
        ([b"ab"], {}, "not a text, token ids"),
        ({"text": ["a"]}, {}, "texts is a dict"),
        (pd.DataFrame({"text": ["a"]}), {}, "texts is a DataFrame"),
        ("a", {"order": "widest"}, "breadth1"),
        ("a", {"top_n": 260}, "vocabulary"),
        ("a", {"criterion": "loss_ratio", "top_n": 2}, "top_n needs"),
        ("a", {"preset": "mine"}, "one of paper, authors"),
    ],
)
def test_bad_input_is_named(texts, how, cause):
    with pytest.raises(circuitjax.InputError, match=cause):
        circuitjax.prune(tiny.model("gpt2"), texts, **how)


def test_what_cannot_be_searched_is_refused(monkeypatch):
    with pytest.raises(circuitjax.InputError, match="float32"):
        circuitjax.prune(tiny.model("gpt2", dtype="bfloat16"), "a")
    monkeypatch.setattr(devices, "total_memory", lambda: 1_000_000)
    monkeypatch.setattr(devices, "_PROCESS_BYTES", 0)
    with pytest.raises(circuitjax.InputError, match="texts of 256 tokens needs"):
        circuitjax.prune(tiny.model("gpt2"), ["a", "a" * 250])
