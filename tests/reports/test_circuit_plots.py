"""Drawings of circuits by place that were made by hand, or that are cut to size."""

import pytest

import circuitjax
from circuitjax import Circuit, InputError
from tests import span_task, tiny
from tests.reports import drawn

pytestmark = pytest.mark.filterwarnings("ignore::circuitjax.errors.InputWarning")

MODEL, TASK = tiny.model("gpt2"), span_task.task()


def boxes(figure):
    return set(drawn.drawn(figure)[0])


def legend(figure):
    """Its entries, none of which is cut off."""
    figure.draw_without_rendering()
    (found,) = figure.legends
    assert figure.bbox.count_contains(found.get_window_extent().corners()) == 4
    return [text.get_text() for text in found.get_texts()]


def test_a_cut_keeps_the_parts_with_a_named_place_and_says_so():
    figure = Circuit.from_names(MODEL, ["m*", "a1.h2@B"], TASK).plot(top_n=3)
    assert {"a1.h2@B", "m0@END", "m1@END", "logits@END"} <= boxes(figure)
    assert "3 of 9 kept parts are drawn" in legend(figure)


def test_positions_have_their_order_without_a_task_and_spans_do_not():
    figure = Circuit.from_names(MODEL, ["a1.h0@-1", "m0@-5"]).plot()
    assert boxes(figure) == {"input@-5", "input@-1", "m0@-5", "a1.h0@-1", "logits@-1"}
    unknown = "The order of the places is not known"
    assert unknown not in legend(figure)
    assert unknown in legend(Circuit.from_names(MODEL, ["a1.h0@END", "m0@B"]).plot())


def test_a_head_attends_only_to_earlier_positions():
    def circuit(key, query):
        names = f"input->a0.h1<v>@{key}", f"a0.h1->m1@{query}", f"m1->logits@{query}"
        return Circuit.from_names(MODEL, names)

    drawn.assert_joined(circuit(-3, -1).plot())
    with pytest.raises(InputError, match="No edge is on a path"):
        circuit(-1, -3).plot()


def test_the_logits_are_read_only_at_the_last_span():
    figure = Circuit.from_names(MODEL, ["input->a0.h1<v>@A", "a0.h1->logits"], TASK).plot()
    assert [name for name in boxes(figure) if "logits" in name] == ["logits@END"]


def test_scores_by_span_are_drawn_at_any_size():
    scores = circuitjax.attribute(MODEL, TASK, level="edge", by="span")
    drawn.assert_clear(figure := scores.plot("circuit_by_place"))
    assert all("@" in name for name in boxes(figure))
    assert "kept parts are drawn" in legend(Circuit.of(scores).select(top_n=99).plot(top_n=1))[-1]


def test_a_heads_queries_are_all_drawn_where_there_is_room():
    names = ["input->a0.h1<q>@END", "a0.h1->logits@END", "a0.h1<q>@A->END", "a0.h1<q>@B->END"]
    figure = Circuit.from_names(MODEL, names, TASK).plot(top_n=4)
    assert set(drawn.ends(figure)) == set(names)
