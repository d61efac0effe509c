"""MIB's data sets, with the file names and the rows' schemas that the hub has."""

import json
from pathlib import Path

import pandas as pd
import pytest
from huggingface_hub import constants

from circuitjax.cli import binary
from circuitjax.cli.reuse import settings_of
from circuitjax.errors import InputError
from circuitjax.studies.reuse.data import load_tasks
from circuitjax.tasks.builtin import mib
from circuitjax.tasks.load import load_task
from experiments import circuit_reuse, pretraining_dynamics
from tests.tasks import mock_hub
from tests.tasks.test_mib import ioi_row

SPLITS = "train", "validation", "test"


def question_row(name, number):
    def version(labels, shift):
        texts, key = ["red", "green", "blue", "black"], (number + shift) % 4
        texts = texts[-shift:] + texts[:-shift]
        question = f"Which colour has {name} {number}?"
        lines = "".join(f"{label}. {text}\n" for label, text in zip(labels, texts, strict=True))
        return {
            "prompt": f"Question: {question}\n{lines}Answer:",
            "choices": {"label": list(labels), "text": texts},
            "answerKey": key,
            "question": question,
            "label": labels[key],
        }

    return version("ABCD", 0) | {
        "arc_id": f"Mercury_{number}",
        "idx": number,
        "answerPosition_counterfactual": version("ABCD", 1),
        "symbol_counterfactual": version([1, 2, 3, 4], 0),
        "randomLetter_counterfactual": version("QWER", 0),
        "answerPosition_randomLetter_counterfactual": version("QWER", 1),
    }


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def questions(counts, folder=""):
    return {
        f"{folder}{split}.jsonl": lines(question_row(folder + split, n) for n in range(count))
        for split, count in zip(SPLITS, counts, strict=True)
    }


@pytest.fixture(scope="module")
def repositories():
    names = {"train": "Mary", "dev": "Anna", "test": "Jane"}
    sum_row = {"prompt": "1+2=", "label": "3", "random_counterfactual": {"prompt": "2+2="}}
    files = {
        "ioi": {f"{split}.json": json.dumps([ioi_row(x)]).encode() for split, x in names.items()},
        "copycolors_mcqa": {
            path: data
            for choices in (2, 4, 10)
            for path, data in questions((1, 1, 1), f"{choices}_answer_choices/").items()
        },
        "arc_easy": questions((1200, 20, 20)),
        "arc_challenge": questions((1000, 90, 90)),
        "arithmetic_addition": {f"{split}.jsonl": lines([sum_row]) for split in SPLITS},
        "twice": {
            "data/train-00000-of-00001.parquet": pd.DataFrame([ioi_row()]).to_parquet(),
            "train.jsonl": lines([ioi_row()]),
            "dev.json": lines([ioi_row("Anna")]),
            "dataset_infos.json": b"{}",
        },
    }
    return {mib.PREFIX + name: each | {"README.md": b"MIB"} for name, each in files.items()}


@pytest.fixture
def hub(repositories, tmp_path):
    with mock_hub.serving(repositories, tmp_path):
        yield


@pytest.mark.parametrize(
    ("source", "files"),
    [
        ("ioi", "train.json dev.json test.json"),
        ("ioi:validation", "dev.json"),
        ("ioi:dev", "dev.json"),
        ("arc_easy:dev", "validation.jsonl"),
        ("arithmetic_addition", "train.jsonl validation.jsonl test.jsonl"),
        ("copycolors_mcqa:test", "4_answer_choices/test.jsonl"),
        ("copycolors_mcqa:10_answer_choices:train", "10_answer_choices/train.jsonl"),
        ("twice", "data/train-00000-of-00001.parquet dev.json"),
    ],
)
def test_each_split_is_fetched_once_and_in_order(hub, source, files):
    paths, commit = mib.download(mib.PREFIX + source)
    assert commit == mock_hub.COMMIT
    assert [path.as_posix().split(f"{commit}/")[1] for path in paths] == files.split()


def test_a_data_set_is_read_and_then_needs_no_network(hub, bytes_source, monkeypatch):
    task = load_task(bytes_source, "mib-bench/ioi")
    answers = [bytes_source.tokenizer.decode(each.correct) for each in task.examples]
    assert answers == [" Mary", " Anna", " Jane"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_task(bytes_source, "mib-bench/ioi").examples == task.examples


@pytest.mark.parametrize(
    ("source", "message"),
    [("absent", "nor a dataset on the hub"), ("ioi:private", "No file matches.*dev.json")],
)
def test_what_the_hub_lacks_is_named(hub, source, message):
    with pytest.raises(InputError, match=message):
        mib.download(mib.PREFIX + source)


@pytest.mark.parametrize("script", [circuit_reuse, pretraining_dynamics])
def test_the_papers_flag_files_get_their_tasks(gpt2_source, hub, script):
    tasks, name = {}, script.__name__.rpartition(".")[2]

    def load(values):
        tasks.update(load_tasks(gpt2_source, values.tasks, settings_of(values).resolved()))

    flags = Path(script.__file__).parent / "flags" / f"{name}_paper.flags"
    binary.run("", script.define, load, [f"--flagfile={flags}"])
    assert [(len(each.examples), len(each.held_out)) for each in tasks.values()] == [
        (1000, 100)
    ] * 6
    assert tasks["arc_challenge"].settings["data_commit"] == mock_hub.COMMIT
