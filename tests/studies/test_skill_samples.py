import json

import numpy as np
import pytest
import tokenizers

import circuitjax
from circuitjax.memory.edges import MemoryEdges
from circuitjax.models.model import find_model
from circuitjax.models.tokenizer import Tokenizer
from circuitjax.studies.skills import builders, defaults, samples, sources
from circuitjax.studies.skills.settings import SkillSettings
from tests import tiny
from tests.conftest import GPT2


@pytest.fixture(scope="module")
def source():
    return find_model(GPT2)


def texts(source, entry, **settings):
    (found,) = sources.read_candidates(source, [entry], SkillSettings(**settings)).values()
    decode = source.tokenizer.decode
    return {(*map(decode, c.sample), c.answer and decode([c.answer])) for c in found}


def test_previous_token_pairs_are_one_whole_word_or_two(source, tmp_path):
    (tmp_path / "corpus.txt").write_bytes("We saw, in Ajinomoto, a hammock.\r\n".encode("utf-16"))
    assert texts(source, f"previous_token={tmp_path}/corpus.txt") == {
        ("We saw", "We", " saw", None),
        (" hammock", " hamm", "ock", None),
    }


def test_a_corpus_label_is_not_taken_for_the_next_token(source, tmp_path):
    (tmp_path / "a.csv").write_text("text,label\nfine day,good\n")
    assert texts(source, f"previous_token={tmp_path}/a.csv") == {("fine day", "fine", " day", None)}


@pytest.fixture
def no_model(monkeypatch):
    """Every text's token is 0, and the empty graph's is 1."""
    monkeypatch.setattr(samples, "best_two", lambda _, texts: np.zeros((len(texts), 2), int))
    monkeypatch.setattr(samples, "empty_graph_token", lambda *_: 1)


def test_weak_samples_are_counted_and_dropped_only_when_asked():
    model = tiny.model("gpt2", layers=3)
    found = [samples.Candidate(samples.Sample((i, i + 9), (i,), (9,))) for i in range(40)]
    full = MemoryEdges(3, 4).valid()
    masks = np.stack([full, np.zeros_like(full)])
    both = [circuitjax.masked_logits(model, c.sample.original, masks) for c in found]
    is_weak = np.array([full_V.argmax() == empty_V.argmax() for full_V, empty_V in both])
    found = [
        found[index] for index in (*np.flatnonzero(is_weak)[:2], *np.flatnonzero(~is_weak)[:4])
    ]
    with pytest.warns(circuitjax.InputWarning, match="2 of the 6 samples of a keep"):
        assert len(sources.choose(model, "a", found, SkillSettings()).right) == 6
    chosen = sources.choose(model, "a", found, SkillSettings(drop_weak=True, num_examples=4))
    assert chosen.right == [each.sample for each in found[2:]] and chosen.weak == 2


def test_half_of_the_default_pairs_are_one_word(source, no_model):
    (found,) = sources.read_candidates(source, ["previous_token"], SkillSettings()).values()
    chosen = samples.select(None, found, 100, 0).right
    assert sum(source.tokenizer.decode(s.self_).startswith(" ") for s in chosen) == 50
    assert len(set(chosen)) == 100


def test_induction_and_its_four_backgrounds(gpt2, tmp_path):
    (tmp_path / "a.csv").write_text('text\n"Ask Nora Bell, and Nora will come"\nNo repeat here\n')
    ((text, _, own, answer),) = texts(gpt2, f"induction={tmp_path}/a.csv")
    assert (text, own, answer) == ("Ask Nora Bell, and Nora", " Nora", " Bell")
    tokens = gpt2.tokenizer.encode(text)

    def background(form):
        return builders.induction_backgrounds(gpt2, [tokens], form)[0]

    assert gpt2.tokenizer.decode(background("drop_last")) == "Ask Nora Bell, and"
    assert gpt2.tokenizer.decode(background("drop_first")) == "Ask Bell, and Nora"
    logits = gpt2.transformer(np.array(tokens))
    for form, at in (("replace_last", 5), ("replace_answer", 2)):
        other = int(logits[at - 1].at[tokens[at]].set(-1e9).argmax())
        assert background(form) == (*tokens[:at], other, *tokens[at + 1 :])


def test_icl_from_labelled_examples(source, tmp_path):
    (tmp_path / "a.tsv").write_text("Sentence\tLabel\nfine\tgood\nugh\tbad\nnice\tgood\n")
    found = texts(source, f"icl_sentiment={tmp_path}/a.tsv")
    assert {each[1:] for each in found} == {
        ("fine Sentiment:", " Sentiment:", " good"),
        ("nice Sentiment:", " Sentiment:", " good"),
    }  # The third has no other example of its own label to show.
    for original, question, _, _ in found:
        *shown, last = original.split("\n")
        assert last == question and sorted(line.split()[-1] for line in shown) == ["bad", "good"]
    assert {x[2] for x in texts(source, f"icl_x={tmp_path}/a.tsv", preset="authors")} == {":"}


@pytest.mark.parametrize(
    "name", ["sst2", "object_counting", "qa_wikidata", "reasoning_about_colored_objects"]
)
def test_the_papers_icl_files(source, reference_data, name):
    path = reference_data / f"skills/datasets/icl_{name}.jsonl"
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    found = texts(source, str(path))
    assert {each[:2] for each in found} == {(row["text"], row["question"]) for row in rows}
    assert {each[2].strip() for each in found} == {"Sentiment:" if name == "sst2" else "A:"}


def test_labels_that_share_their_first_token_are_doubted(source, tmp_path):
    (tmp_path / "a.csv").write_text("text,label\na,very good\nb,very bad\nc,very good\n")
    with pytest.raises(circuitjax.InputError, match="--accept=same_first_token"):
        texts(source, f"icl={tmp_path}/a.csv")


def test_every_distinct_triple_is_used_by_default(source, tmp_path, no_model):
    rows = "".join(f"a b,{index},b\n" for index in [*range(125), 0])
    (tmp_path / "a.csv").write_text(f"original,background,self\n{rows}")
    (found,) = sources.read_candidates(source, [tmp_path / "a.csv"], SkillSettings()).values()
    assert len(sources.choose(None, "a", found, SkillSettings()).right) == 125
    assert len(sources.choose(None, "previous_token", found, SkillSettings()).right) == 100


def test_right_samples_are_kept_and_wrong_ones_sorted_by_kind(gpt2):
    encode = gpt2.tokenizer.encode

    def candidate(answer, *labels):
        sample = samples.Sample(encode("one, two, three,"), encode(answer), (1,))
        return samples.Candidate(
            sample, *encode(answer), frozenset(encode("".join(labels))) or None
        )

    found = [candidate(" six"), candidate(" six", " four"), candidate(" six", " ten")]
    chosen = samples.select(gpt2, [*found, candidate(" four")], 5, 1)
    assert [sample.background for sample in chosen.right] == [encode(" four")]
    assert [kind for kind, _ in chosen.wrong] == ["not a label", "wrong label", "wrong token"]


def test_a_triples_answer_with_no_space_is_pointed_out(source, tmp_path):
    (tmp_path / "a.csv").write_text("original,background,self,answer\nGo to,Go, to,Paris\n")
    with pytest.raises(circuitjax.InputError, match="' Paris'"):
        texts(source, f"{tmp_path}/a.csv")


def test_every_default_skill_has_samples_with_one_bos(smollm_source):
    found = sources.read_candidates(smollm_source, list(defaults.ROWS), SkillSettings(bos="always"))
    bos = smollm_source.tokenizer.bos_id
    for each in found.values():
        assert len(each) >= 90
        assert all(text[0] == bos != text[1] for c in each for text in c.sample)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("mine", "original,background,self\na,b,c\na,,c\n", "row 3 has no background"),
        ("mine", f"original,background,self\n{'a ' * 2000},b,c\n", "takes at most 1,024"),
        ("icl", "text,answer\na,x\nb,x\n", "two different answers"),
        ("icl", "text\na\n", "no column answer"),
        ("icl", 'text,answer\na,x\nb,"x "\n', "trailing space"),
        ("icl", 'text,answer\na,x\nb," "\n', "blank|has no answer"),
        ("induction", "text\nno repeats\n", "no sample of induction"),
    ],
)
def test_bad_files_are_named(source, tmp_path, name, content, cause):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(circuitjax.InputError, match=cause):
        texts(source, f"{name}={tmp_path}/a.csv")


def test_an_answers_token_is_the_continuations_and_not_the_bare_space():
    """As Llama 2's tokenizer does, this one puts a space before every text."""
    words = ["_", "\n", "_yes", "_no", "_a", "_b", "_c", "_d", "_A", ":", "<unk>"]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(word, -1.0) for word in words], 10))
    steps = tokenizers.normalizers
    backend.normalizer = steps.Sequence([steps.Prepend("_"), steps.Replace(" ", "_")])
    backend.decoder = tokenizers.decoders.Replace("_", " ")
    tokenizer = Tokenizer(backend, None)
    assert tokenizer.encode(" yes") == (0, 2)
    rows = [{"text": x, "answer": "yes" if x in "ab" else "no"} for x in "abcd"]
    found = list(builders.icl(rows, tokenizer, " A:", True, 0))
    assert {each.answer for each in found} == {2, 3} == found[0].labels
    [pair] = builders.previous_token([{"text": "a b", "answer": " no"}], tokenizer)
    assert pair.answer == 3
