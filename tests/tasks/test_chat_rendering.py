"""Chat prompts and answers are those that the template itself writes."""

import shutil

import pytest
import transformers

import circuitjax
from circuitjax.models.model import find_model
from circuitjax.tasks.prompts import encode_prompts
from tests import tiny

ROW = {"clean": "Capital of France?", "corrupted": "Capital of Italy?"}
ROW |= {"correct": " Paris", "incorrect": " Rome"}


@pytest.fixture
def templated(smollm_source, tmp_path):
    def make(user, answer, opening=""):
        theirs = transformers.AutoTokenizer.from_pretrained(smollm_source.folder)
        theirs.add_tokens(["<|Bot|>", "<think>", "</think>"])
        theirs.chat_template = (
            "{% for m in messages %}{% if m.role == 'user' %}{{ '"
            + user.replace("@", "' + m.content + '")
            + "' }}{% else %}{{ '"
            + answer
            + "' + m.content + eos_token }}{% endif %}{% endfor %}"
            + "{% if add_generation_prompt %}{{ '"
            + opening
            + "' }}{% endif %}"
        )
        shutil.rmtree(tmp_path)
        tiny.hugging_face("llama", vocab_size=len(theirs)).save_pretrained(tmp_path)
        theirs.save_pretrained(tmp_path)
        return theirs, find_model(tmp_path)

    return make


def rendered(theirs, answer):
    turns = [{"role": "user", "content": ROW["clean"]}, {"role": "assistant", "content": answer}]
    return tuple(theirs.apply_chat_template(turns, return_dict=False)[:-1])


@pytest.mark.parametrize(
    "template", [("[INST] @ [/INST]", " "), ("Q: @", "<|Bot|>", "<|Bot|><think>\\n")]
)
def test_prefills_and_answers_are_the_templates_own(templated, template):
    theirs, model = templated(*template)
    assert encode_prompts(model, ROW["clean"], chat=True, prefill="It is") == [
        rendered(theirs, "It is")
    ]
    for prefill, whole in ("", "Paris"), ("It is", "It is Paris"):
        for answer in "Paris", " Paris":
            if answer == " Paris" or not prefill:
                row = ROW | {"correct": answer}
                (e,) = circuitjax.load_task(model, [row], chat=True, prefill=prefill).examples
                assert e.clean + e.correct == rendered(theirs, whole)


def test_an_answer_inside_an_open_thinking_block_is_doubted(templated):
    _, model = templated("Q: @", "<|Bot|><think>\\n", "<|Bot|><think>\\n")
    with pytest.raises(circuitjax.InputError, match=r"(?s)</think>.*--accept=open_thinking"):
        circuitjax.load_task(model, [ROW], chat=True)
    task = circuitjax.load_task(model, [ROW], chat=True, prefill="</think>It is")
    assert model.tokenizer.decode(task.examples[0].clean).endswith("</think>It is")


@pytest.mark.parametrize("in_row", [False, True])
def test_a_prefill_has_its_rows_slots(smollm_source, in_row):
    row = {"template": "Where is {city}?", "city": "Paris", "corrupted_city": "Rome"}
    row |= {"correct": " France", "incorrect": " Italy"}
    prefill = {"prefill": "So {city} {not a slot} is in"}
    task = circuitjax.load_task(
        smollm_source, [row | prefill if in_row else row], chat=True, **{} if in_row else prefill
    )
    (e,), decode = task.examples, smollm_source.tokenizer.decode
    assert decode(e.clean).endswith("\nSo Paris {not a slot} is in")
    assert decode(e.corrupted).endswith("\nSo Rome {not a slot} is in")


def test_sets_are_compared_after_the_tokens_that_they_share(smollm_source):
    row = {"clean": "Pick a plum:", "corrupted": "Pick a rope:", "correct": " (A)"}
    task = circuitjax.load_task(smollm_source, [row | {"incorrect": [" (B)", " (C)"]}])
    (e,), tokenizer = task.examples, smollm_source.tokenizer
    assert tokenizer.pieces(e.correct_set + e.incorrect_set) == ["A", "B", "C"]
    assert tokenizer.decode(e.clean + e.correct).startswith("Pick a plum: (A")


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_tokenizers_padded_ids_are_doubted(smollm_source, side):
    theirs = transformers.AutoTokenizer.from_pretrained(smollm_source.folder)
    batch = theirs(["Seven geese flew over", "One"], padding=True, padding_side=side)
    with pytest.raises(circuitjax.InputError, match="--accept=padding"):
        encode_prompts(smollm_source, batch.input_ids)
    with pytest.raises(circuitjax.InputError, match="Give the texts themselves"):
        encode_prompts(smollm_source, batch)


@pytest.mark.parametrize("template", [("[INST] @ [/INST]", " "), ("Q: @", "<|Bot|>", "<|Bot|>")])
def test_a_target_that_starts_an_answer_has_the_templates_space(templated, template):
    theirs, model = templated(*template)
    for target in "Paris", " Paris":
        lens = circuitjax.logit_lens(model, ROW["clean"], target, position=-1, chat=True)
        assert lens.to_frame()["target"][0] == theirs.decode(rendered(theirs, "Paris")[-1])
