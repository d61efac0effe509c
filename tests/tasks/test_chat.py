"""Pairs, and the texts of `prune` and `skills`, in a model's chat template."""

import pandas as pd
import pytest
import transformers

from circuitjax.api.prune import Prune
from circuitjax.errors import InputError, InputWarning
from circuitjax.memory.search.plan import Strategy
from circuitjax.requests.calls import PruneRequest
from circuitjax.studies.reuse.data import load_tasks
from circuitjax.studies.reuse.settings import ReuseSettings
from circuitjax.studies.skills.settings import SkillSettings
from circuitjax.studies.skills.study import SkillStudy
from circuitjax.tasks.load import load_task
from circuitjax.tasks.prompts import encode_prompts
from circuitjax.tasks.sources import GENERATED
from tests.tasks.test_prompts import TEMPLATE, chat_model, template_ids
from tests.tasks.test_spans import template_row, texts

pytestmark = pytest.mark.filterwarnings("error::circuitjax.errors.InputWarning")

CAPITALS = {"template": "What is the capital of {country}?", "country": "New Zealand"}
CAPITALS |= {"corrupted_country": "Peru", "correct": " Wellington", "incorrect": " Lima"}


@pytest.fixture(scope="module")
def theirs(smollm_source):
    return transformers.AutoTokenizer.from_pretrained(smollm_source.folder)


@pytest.fixture(scope="module")
def trimming(tmp_path_factory):
    """Its template trims the message, and writes a BOS that its tokenizer would add too."""
    return chat_model(tmp_path_factory.mktemp("chat"), TEMPLATE)


@pytest.mark.parametrize(("prefill", "answer"), [("", "Wellington"), ("It is", " Wellington")])
def test_ids_answers_and_spans_under_smollm2s_template(smollm_source, theirs, prefill, answer):
    task = load_task(smollm_source, [CAPITALS], chat=True, prefill=prefill, align="spans")
    (e,) = task.examples
    assert e.clean == template_ids(theirs, "What is the capital of New Zealand?", prefill)
    assert e.corrupted == template_ids(theirs, "What is the capital of Peru?", prefill)
    answered = template_ids(theirs, "What is the capital of New Zealand?", prefill + answer)
    assert e.clean + e.correct == answered
    found = texts(smollm_source, e)
    assert [found[name] for name in ("prefix", "country", "after_country")] == [
        *("What is the capital of", " New Zealand", "?")
    ]
    assert (found.get("prefill"), found["END"]) == (("It", " is") if prefill else (None, "\n"))
    patched = smollm_source.tokenizer.decode([e.corrupted[u] for u in e.partners])
    assert patched == smollm_source.tokenizer.decode(e.clean).replace("New Zealand", "Peru Peru")
    assert task.settings["chat"] is True and task.settings["prefill"] == prefill


@pytest.mark.parametrize("name", GENERATED)
def test_built_in_tasks_keep_their_prompts_and_labels(smollm_source, theirs, name):
    (plain,), (e,) = (
        load_task(smollm_source, name, num_examples=1, chat=chat).examples for chat in (False, True)
    )
    decode = smollm_source.tokenizer.decode
    assert e.clean == template_ids(theirs, decode(plain.clean))
    assert decode(e.correct) == decode(plain.correct).strip()
    assert e.correct in e.labels or not plain.labels
    assert set(texts(smollm_source, e)) >= {*plain.spans, "BOS", "chat_start", "chat_end"}


@pytest.mark.parametrize("bos", ["auto", "always"])
def test_spans_follow_a_trimmed_message_and_the_bos_is_not_doubled(trimming, bos):
    (e,) = load_task(trimming, [template_row("  user {x} \n")], chat=True, bos=bos).examples
    assert texts(trimming, e) == {
        **{"BOS": "<s>", "chat_start": "[user]", "prefix": "user", "x": " ab"},
        **{"chat_end": "\n[assistant", "END": "]"},
    }
    assert trimming.tokenizer.decode(e.correct) == "yes"


def test_a_template_that_rewrites_the_message_leaves_no_spans(tmp_path):
    model = chat_model(tmp_path, TEMPLATE.replace("trim", "upper"))
    with pytest.warns(InputWarning, match="chat template changes the text"):
        assert load_task(model, [template_row()], chat=True).spans == ()


def test_answer_ids_with_a_space_at_the_start_of_a_line_are_doubted(smollm_source):
    row = {"clean": "a", "corrupted": "b", "correct_idx": smollm_source.tokenizer.encode(" yes")}
    with pytest.raises(InputError, match="token ids that start with a space"):
        load_task(smollm_source, [row], chat=True)


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        (template_row(), {"prefill": "It"}, "needs chat"),
        (template_row(), {"chat": True, "prefill": "\ud800"}, "half of a Unicode"),
        (template_row(), {"chat": True, "prefill": "a" * 230}, "past the model's context"),
        (template_row("{END}", end="a", corrupted_end="b"), {"chat": True}, "names a span END"),
        ({"clean": " ", "corrupted": "b", "correct": "c"}, {"chat": True}, "clean is empty"),
        ({"clean": [1], "corrupted": [2], "correct": "c"}, {"chat": True}, "prompt is token ids"),
    ],
)
def test_refusals(trimming, row, options, message):
    with pytest.raises(InputError, match=message):
        load_task(trimming, [row], **options)


def test_the_options_are_recorded(trimming):
    def recorded(**options):
        tasks = load_tasks(trimming, [[template_row()]], ReuseSettings(**options).resolved())
        return [
            tasks["pairs"].settings,
            Prune(trimming, [(1, 2)], Strategy(), None, PruneRequest(**options)).settings(),
        ]

    given = {"chat": True, "prefill": "So"}
    for plain, chat in zip(recorded(), recorded(**given), strict=True):
        assert plain != chat == plain | given


def test_prune_and_skills_read_texts_as_messages(smollm_source, theirs, tmp_path):
    found = Prune.of(smollm_source, "Hi", PruneRequest(chat=True, prefill="So")).texts
    assert found == [template_ids(theirs, "Hi", "So")]

    path, settings = tmp_path / "sums.csv", SkillSettings(chat=True)
    path.write_text("original,background,self,answer\nIs 2 even?,Is 2,even?, Yes\n")
    study = SkillStudy.of(smollm_source, [path, "icl_sentiment"], settings, None)
    (candidate,), decode = study.candidates["sums"], smollm_source.tokenizer.decode
    assert [*candidate.sample] == [template_ids(theirs, t) for t in ("Is 2 even?", "Is 2", "even?")]
    assert decode([candidate.answer]) == "Yes" and study.settings()["chat"] is True
    labels = study.candidates["icl_sentiment"][0].labels
    assert {decode([token]) for token in labels} == {"positive", "negative"}
    with pytest.raises(InputError, match="induction is about the token that follows"):
        SkillStudy.of(smollm_source, ["induction"], settings, None)


SYSTEM = [{"role": "system", "content": "Be brief."}]
TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]


def test_a_conversation_has_the_ids_of_transformers(smollm_source, theirs, tmp_path):
    def asked(text):
        return [*SYSTEM, *TURNS, {"role": "user", "content": text}]

    def ids(turns, **how):
        return tuple(theirs.apply_chat_template(turns, **how)["input_ids"])

    sky, sea = (ids(asked(text), add_generation_prompt=True) for text in ("The sky?", "The sea?"))
    assert encode_prompts(smollm_source, asked("The sky?"), chat=True) == [sky]
    assert encode_prompts(smollm_source, ["The sky?", "The sea?"], chat=SYSTEM + TURNS) == [
        sky,
        sea,
    ]
    begun = ids(SYSTEM + TURNS, continue_final_message=True)
    assert encode_prompts(smollm_source, [TURNS], chat=SYSTEM) == [begun]

    row = {"clean": asked("The sky?"), "corrupted": asked("The sea?"), "correct": " Blue"}
    pd.DataFrame([row]).to_csv(tmp_path / "pairs.csv")
    slots = {"template": "The {x}?", "x": "sky", "corrupted_x": "sea", "correct": " Blue"}
    for source, chat in ([row], True), (tmp_path / "pairs.csv", True), ([slots], SYSTEM + TURNS):
        (e,) = load_task(smollm_source, source, chat=chat).examples
        assert (e.clean, e.corrupted, e.correct) == (
            sky,
            sea,
            smollm_source.tokenizer.encode("Blue"),
        )
    assert texts(smollm_source, e)["x"] == " sky"
    with pytest.raises(InputError, match="list of messages, which needs --chat"):
        load_task(smollm_source, [row])
    with pytest.raises(InputError, match="has the role 'human'"):
        encode_prompts(smollm_source, [{"role": "human", "content": "Hi"}], chat=True)
