import json
import shutil

import numpy as np
import pandas as pd
import pytest

import circuitjax
from circuitjax.api.explain import explain
from circuitjax.cli.main import main
from circuitjax.methods.neuron_graphs import tracing
from circuitjax.models.loading import weights
from circuitjax.reports.prompt_graphs.explain import findings
from circuitjax.studies.reuse import sets
from circuitjax.tasks.tables.texts import read_texts
from tests import tiny
from tests.conftest import GPT2

pytestmark = pytest.mark.filterwarnings("ignore::circuitjax.errors.InputWarning")

TEXTS = ["=Red", "a fox", "sky", "at sea", "Q", "hill", "a box"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pytest.importorskip("torch")
    return tiny.save(tiny.hugging_face("llama"), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def command(folder):
    pd.DataFrame({"Prompt": TEXTS, "next": ["x", *[""] * 6]}).to_csv(folder.parent / "texts.csv")
    data = f"--data={folder.parent}/texts.csv", "--columns=text:prompt,target:next"
    return ["explain", f"--model={folder}", *data, "--top_n=30", "--batch_size=3"]


@pytest.fixture(scope="module")
def run(command, tmp_path_factory):
    out = tmp_path_factory.mktemp("explain") / "run"
    main([*command, f"--out={out}"])
    return out


def results(out):
    paths = [*out.glob("*.csv"), *out.glob("graphs/*"), *out.glob("neuronpedia/*")]
    return {path.relative_to(out): path.read_bytes() for path in paths}


def test_the_files_hold_what_python_returns_for_each_text_alone(run, folder):
    assert len(results(run)) == 3 + 2 * len(TEXTS) and (run / "report.html").exists()
    summary = pd.read_csv(run / "summary.csv")
    assert summary.text[0] == "'=Red" and summary.target[0] == "x"
    np.testing.assert_allclose(summary.filter(regex="share_(graph|bias|rest)").sum(axis=1), 1, 1e-4)
    for index, target in (0, "x"), (4, None):
        (graph,) = explain(folder, TEXTS[index], target=target, top_n=30, progress=False)
        saved = np.load(run / f"graphs/{index}.npz")
        assert saved["names"].tolist() == graph.names.tolist() and (graph.neuron >= 0).sum() == 30
        for name in "target_value", "activation", "attribution", "source", "target", "weight":
            np.testing.assert_allclose(saved[name], getattr(graph, name), rtol=0, atol=1e-4)
        assert saved["random"].tolist() == graph.random.tolist()
        assert summary.ablated_probability[index] == pytest.approx(graph.ablated_probability, 1e-4)
    assert graph.top(1)[0].endswith("@0")  # A prompt of one token has no sink to set apart.


def test_reuse_is_the_papers_second_equation(run):
    circuits = []
    for index, text in enumerate(TEXTS):
        places = [name.split("@") for name in np.load(run / f"graphs/{index}.npz")["names"]]
        neurons = [each for each in places if each[0].startswith("m")]
        circuits.append({name for name, at in neurons if at != "0" or len(text) == 1})
    counts = {name: sum(name in each for each in circuits) for name in set.union(*circuits)}
    listed = pd.read_csv(run / "neurons.csv")
    assert dict(zip(listed.name, listed.graphs, strict=True)) == counts
    assert listed.graphs.is_monotonic_decreasing and len(json.loads(listed.promotes[0])) == 5
    reuse = pd.read_csv(run / "reuse.csv")
    for percent, size, found in reuse.to_numpy():
        needed = sets.circuits_needed(len(TEXTS), percent)
        shared = {name for name, count in counts.items() if count >= needed}
        assert size == len(shared)
        assert found == pytest.approx(
            np.mean([len(shared & each) / len(each) for each in circuits])
        )
    assert reuse.reuse.iloc[0] > reuse.reuse.iloc[-1]


def test_a_stopped_run_carries_on_to_the_same_bytes(run, command, tmp_path, monkeypatch):
    batches, trace = [], tracing.Tracer._trace

    def stopping(self, bucket, given):
        batches.extend(given)
        if given == [[5, 6]] and batches.count([5, 6]) == 1:
            raise KeyboardInterrupt
        return trace(self, bucket, given)

    monkeypatch.setattr(tracing.Tracer, "_trace", stopping)
    with pytest.raises(SystemExit):
        main([*command, f"--out={tmp_path}"])
    assert len(results(tmp_path)) == 2 * 5
    (tmp_path / "graphs/3.npz").write_bytes(b"cut short")
    main([*command, f"--out={tmp_path}"])
    (tmp_path / "graphs/3.npz.damaged").unlink()
    assert sorted(batches[3:]) == [[3, 4], [5, 6]] and results(tmp_path) == results(run)


def test_a_finished_run_reads_no_weights_and_can_be_pruned_again(
    run, command, tmp_path, monkeypatch
):
    out = shutil.copytree(run, tmp_path / "run")
    monkeypatch.setattr(tracing.Tracer, "_trace", None)
    with monkeypatch.context() as unread:
        unread.setattr(weights, "read_transformer", None)
        main([*command, f"--out={out}"])
        main(["report", str(out)])
    with pytest.raises(SystemExit, match="top_n was 30 and is now 31"):
        main([*command, f"--out={out}", "--top_n=31"])
    with pytest.raises(SystemExit, match="bos was 'auto' and is now 'always'"):
        main([*command, f"--out={out}", "--bos=always"])
    main([*command, f"--out={out}", "--node_threshold=0.99"])
    before, after = (pd.read_csv(each / "summary.csv").neurons_drawn for each in (run, out))
    assert (after > before).all()
    assert (
        json.loads((out / "neuronpedia/0.json").read_text())["metadata"]["node_threshold"] == 0.99
    )


def test_a_dry_run_plans_a_long_prompt_within_four_gigabytes(capsys):
    main(["explain", f"--model={GPT2}", "--dry_run", "--prompt_tokens=1000"])
    printed = capsys.readouterr().out
    assert "prompts of 1,000 tokens and 300 neurons" in printed
    assert 1 < float(printed.split("It fits: about ")[1].split()[0]) <= 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "either --text=TEXT or --data=FILE"),
        (["--text=Rome", "--text="], "Text 2: The text is empty"),
        (["--text=" + " a" * 1025], "1,025 tokens, past the model's context of 1,024"),
        (["--text=a", "--target= New York"], r"is 2: \[' New', ' York'\]"),
        (["--text=a", "--target=Lisbon"], "You probably mean ' Lisbon'"),
        (["--text=a", "--target="], "The target is empty"),
        (["--text=a", "--node_threshold=80"], "node_threshold is 80.0; use a share"),
        (["--text=a", "--prefill=The"], "chat"),
        (["--text=a", "--lines"], "need --data"),
        (["--text=" + " a" * 99, "--top_n=3000000"], "Use a smaller top_n"),
        (["--data=texts.csv"], "texts.csv: row 3: The target must be one token, and ' New York'"),
        (["--data=texts.csv", "--target=a"], "has a column of targets"),
        (["--data=texts.csv", "--columns=clean:text"], "roles text, target"),
        (["--data=texts.csv", "--columns=target:answer"], "has no column answer"),
    ],
)
def test_bad_input_is_refused_by_its_cause(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts.csv").write_text("text,target\nIn, Rome\nIn, New York\n")
    with pytest.raises(SystemExit, match=f"^Error: .*{message}"):
        main(["explain", f"--model={GPT2}", "--out=run", *flags])
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": [3, 4]}, "has 2 tokens for 1 text"),
        ({"target": 260}, "the limit is 259"),
        ({"target": 1.5}, "give a token's text or its id"),
        ({"top_n": 0}, "top_n is 0"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(circuitjax.InputError, match=message):
        explain(tiny.model("gpt2"), "Red", **arguments)


def rows_of(path, content):
    path.write_text(content)
    found = read_texts(path, reads_targets=True, needs_targets=True)
    return list(zip(found.prompts, found.targets or [None] * len(found.prompts), strict=True))


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.json", '[\n "a, b",\n "c\\nd"\n]', ["a, b", "c\nd"]),
        ("a.jsonl", '"a, b"\n\n"c\\nd"\n', ["a, b", "c\nd"]),
        ("a.jsonl", '{"text": "a"}\n{"text": 7}\n', ["a", "7"]),
        ("a.csv", '"text"\n"a"\n', ["a"]),
    ],
)
def test_json_strings_are_texts(name, content, texts, tmp_path):
    assert rows_of(tmp_path / name, content) == [(text, None) for text in texts]


@pytest.mark.filterwarnings("ignore:.*comments are skipped")
def test_a_table_with_other_columns_gets_advice(tmp_path):
    with pytest.raises(circuitjax.InputError, match=r"answer of .* --columns=target:answer"):
        rows_of(tmp_path / "a", "text,answer\na,b\n")
    assert rows_of(tmp_path / "a", '["a",\n"b"]') == [("a", None), ("b", None)]
    with pytest.raises(circuitjax.InputError, match=r"not valid JSON.*line 2"):
        rows_of(tmp_path / "a", '[\n// Mine\n"a"]')
    for content in "prompt,answer\na,b\n", "id\tprompt\n1\tb\n", '{"prompt": "a", "answer": "b"}':
        with pytest.raises(circuitjax.InputError, match=r"--columns=text:prompt\.$") as caught:
            rows_of(tmp_path / "a", content)
        assert "--lines" not in str(caught.value)
    with pytest.raises(circuitjax.InputError, match="holds numbers"):
        rows_of(tmp_path / "a", '{"text": [1, 2, 3]}')


def test_a_target_with_no_space_is_doubted():
    with pytest.raises(SystemExit, match="You probably mean ' Paris'"):
        main(["explain", f"--model={GPT2}", "--text=It is", "--target=Paris", "--dry_run"])


def test_findings_of_one_neuron_and_of_no_shared_one(run):
    summary, neurons, reuse = (
        pd.read_csv(run / f"{name}.csv") for name in ("summary", "neurons", "reuse")
    )
    summary = summary.assign(neurons=1, neurons_drawn=1, edges_drawn=1, ablated=1)
    said = " ".join(findings(summary, neurons, reuse.assign(shared_neurons=0, reuse=0)))
    assert "keeps 1 neuron and 1 edge." in said and "the most helpful neuron in" in said
    assert "1 neurons" not in said and "No neuron is in at least 95% of the 7 graphs" in said


def test_likely_mistakes_get_a_warning(folder):
    with pytest.warns(circuitjax.InputWarning) as caught:
        explain(folder, ["at ", "at "], top_n=30, progress=False)
    messages = " ".join(str(each.message) for each in caught)
    assert "1 of 2 texts repeat" in messages and "2 of 2 texts end in a space" in messages
