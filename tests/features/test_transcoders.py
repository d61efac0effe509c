import dataclasses
import gzip
import json
import shutil
import zlib
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import circuitjax
from circuitjax.cli.main import main
from circuitjax.errors import InputError
from circuitjax.methods.neuron_graphs import edges, meeting
from circuitjax.methods.neuron_graphs.replacement import Replacement
from circuitjax.models.loading import hub
from circuitjax.results import influence
from circuitjax.results.influence import Thresholds
from tests import tiny
from tests.features.plain import Sae

pytestmark = pytest.mark.filterwarnings("ignore::circuitjax.errors.InputWarning")

DATA = Path(__file__).parents[1] / "data" / "transcoders"
CASES = sorted(folder.name for folder in DATA.glob("*/"))
RANDOM = {"accept": "poor_dictionary"}
QUIET = RANDOM | {"progress": False}
TOKENS = [256, 200, 31, 7, 99, 140]


class Case:
    """A model, a set, and circuit-tracer's results."""

    def __init__(self, name):
        self.folder, self.expected = DATA / name, dict(np.load(DATA / name / "expected.npz"))
        self.model, self.set = (
            circuitjax.load_model(DATA / name / "model"),
            DATA / name / "transcoders",
        )
        self.tokens = self.expected["tokens"].tolist()
        self.text = self.model.tokenizer.decode(self.tokens[1:])
        places = range(len(self.tokens))
        self.names = [
            *feature_names(self.expected["active_features"]),
            *(f"m{i}.error@{at}" for i in range(self.model.config.n_layers) for at in places),
            *(f"input@{at}" for at in places),
            *(f"logit.{token}" for token in self.expected["logit_ids"]),
        ]

    def explain(self, texts=None, **options):
        options = {"dictionary": self.set} | QUIET | options
        return circuitjax.explain(self.model, texts or self.text, **options)


def feature_names(rows):
    return [f"m{layer}.f{index}@{at}" for layer, at, index in rows]


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


def order_of(graph, names):
    assert sorted(graph.names) == sorted(names)
    return np.array([graph.names.tolist().index(name) for name in names])


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return Case(request.param)


@pytest.fixture(scope="module")
def llama():
    return Case("llama_cross_layer")


def test_the_graph_and_its_pruning_are_circuit_tracers(case):
    (graph,), expected = case.explain(), case.expected
    order = order_of(graph, case.names)
    assert graph.token_ids.tolist() == case.tokens
    close(graph.matrix()[np.ix_(order, order)], expected["adjacency"])
    close(graph.constant[order], expected["constant"])
    close(graph.activation[graph.neuron >= 0], expected["activations"])
    close(graph.logit_probabilities, expected["logit_probabilities"])
    for score in "replacement_score", "completeness_score":
        close(getattr(graph, score), expected[score])
    for prefix, thresholds in ("", Thresholds()), ("tight_", Thresholds(0.97, 0.8)):
        pruned, kept = influence.prune(graph, thresholds), np.zeros((len(order),) * 2, bool)
        kept[pruned.target, pruned.source] = True
        nodes = expected[f"{prefix}node_mask"]
        assert np.isin(order, pruned.nodes).tolist() == nodes.tolist()
        wanted = expected[f"{prefix}edge_mask"] & nodes & nodes[:, None]
        assert (kept[np.ix_(order, order)] == wanted).all()


def test_interventions_are_circuit_tracers(case):
    expected, options = case.expected, {"dictionary": case.set, "cache": "logits", **RANDOM}
    edit = dict(zip(feature_names(expected["edit_features"]), expected["edit_values"], strict=True))
    for is_frozen, key in (False, "edit_free_logits"), (True, "edit_frozen_attention_logits"):
        if key in expected:
            seen = circuitjax.forward(
                case.model, case.tokens, edit=edit, freeze_attention=is_frozen, **options
            )
            close(seen["logits"][0], expected[key])


def test_constrained_interventions_are_circuit_tracers(case):
    expected, options = case.expected, {"dictionary": case.set, **RANDOM}
    rows, n_layers = expected["edit_features"], len(expected["errors"])
    options["edit"] = dict(zip(feature_names(rows), expected["edit_values"], strict=True))
    features = [f"m{layer}.f*" for layer in range(n_layers)]
    for count, key in (2, "edit_first_two_layers_logits"), (n_layers, "edit_direct_logits"):
        options["constrained_layers"] = range(count)
        seen = circuitjax.forward(case.model, case.tokens, cache=["logits", *features], **options)
        close(seen["logits"][0], expected[key])
    found_LTX = np.array([seen[name][0] for name in features])
    found_LTX[:, 0] = found_LTX[*rows.T] = 0
    close(found_LTX[found_LTX != 0], expected["edit_direct_preactivations"][found_LTX != 0])
    assert np.count_nonzero(found_LTX) > 50


def test_constrained_layers_in_a_batch_under_jit_and_their_refusals(llama):
    def logits(value, texts, **more):
        options = {"dictionary": llama.set, "constrained_layers": range(3), **RANDOM} | more
        return circuitjax.forward(llama.model, texts, edit={"m1.f3": value}, **options).logits

    texts = [llama.tokens[:3], llama.tokens]
    close(jax.jit(lambda x: logits(x, texts))(5.0), [logits(5.0, text)[0] for text in texts])
    for wrong, message in (range(1), "write to no layer"), (range(9), "within range"), (2, "is 2"):
        with pytest.raises(InputError, match=message):
            logits(5.0, texts, constrained_layers=wrong)
    options = {"dictionary": llama.set, "cache": "a2.h1.logits", **RANDOM}
    plain, held = (
        circuitjax.forward(llama.model, texts, constrained_layers=each, **options)
        for each in (None, range(3))
    )
    close(held[options["cache"]], plain[options["cache"]])
    with pytest.raises(InputError, match="only transcoders' features"):
        circuitjax.forward(
            llama.model, texts, edit={"m0.n1": 0}, constrained_layers=range(3), **options
        )
    with pytest.raises(InputError, match="needs a set of transcoders"):
        circuitjax.forward(llama.model, texts, constrained_layers=range(1))


def test_patterns_freeze_in_texts_of_unequal_length(llama):
    texts, edit = [llama.tokens[:3], llama.tokens], {"m0.f3": 5.0}
    options = {"dictionary": llama.set, "freeze_attention": True, **RANDOM}
    alone = [circuitjax.forward(llama.model, x, edit=edit, **options).logits[0] for x in texts]
    close(circuitjax.forward(llama.model, texts, edit=edit, **options).logits, alone)


def test_the_export_is_circuit_tracers(llama, tmp_path):
    llama.explain(out=tmp_path / "run")
    files = tmp_path / "run/neuronpedia/0.json", llama.folder / "graph.json"

    def read(path):
        """Errors' ids differ, since circuit-tracer's can equal those of features."""
        value, keys = json.loads(path.read_text()), ("jsNodeId", "feature", "layer", "ctx_idx")
        place = {x["node_id"]: (x["feature_type"], *map(x.get, keys)) for x in value["nodes"]}
        assert len(place) == len(value["nodes"])
        found = {(place[x["source"]], place[x["target"]]): x["weight"] for x in value["links"]}
        for node in value["nodes"]:
            found[place[node["node_id"]]] = node["influence"] or node["token_prob"]
        return found

    assert read(files[0]) == pytest.approx(read(files[1]), abs=1e-4)


def test_features_beyond_the_cap_go_into_a_remainder(llama):
    (whole,), (capped,) = llama.explain(), llama.explain(top_n=24)
    names = [name for name in capped.names if name != "rest"]
    ours, theirs = (np.flatnonzero(np.isin(each.names, names)) for each in (capped, whole))
    left = np.setdiff1d(range(len(whole.names)), theirs)
    assert (capped.neuron >= 0).sum() == 24 == (whole.neuron >= 0).sum() - len(left)
    close(capped.matrix()[np.ix_(ours, ours)], whole.matrix()[np.ix_(theirs, theirs)])
    close(capped.matrix()[ours, len(llama.tokens)], whole.matrix()[np.ix_(theirs, left)].sum(1))
    close(capped.constant[ours], whole.constant[theirs])
    (whole,), (capped,) = (llama.explain(target=11, top_n=n) for n in (999, 24))
    sizes = [np.sort(abs(x.attribution[x.neuron >= 0]))[-24:] for x in (whole, capped)]
    close(*sizes)
    assert whole.names[-1] == "logit.11" and len(whole.logit_ids) == 1


@pytest.mark.parametrize("target", [None, [11, 12, 13, 14, 15]])
def test_a_prompts_graph_is_the_same_in_a_batch(llama, target, monkeypatch):
    texts = [llama.tokens[:1] + llama.tokens[end:0:-1] for end in (5, 2, 4, 3, 6)]
    sizes, run = [], Replacement.run
    monkeypatch.setattr(Replacement, "run", lambda *x: sizes.append(len(x[2])) or run(*x))
    found = [llama.explain(texts, target=target, batch_size=size, top_n=30) for size in (1, 3)]
    assert sizes == [1] * 5 + [3] * 2  # The second batch is padded.
    for alone, together in zip(*found, strict=True):
        for name in "names", "ablated", "random", "predicted_text":
            np.testing.assert_array_equal(getattr(together, name), getattr(alone, name))
        for name in "attribution", "constant", "ablated_probability", "random_probability":
            close(getattr(together, name), getattr(alone, name))
        close(together.matrix(), alone.matrix())


@pytest.mark.parametrize("name", ["llama_cross_layer", "qwen3_per_layer_topk"])
def test_the_test_by_ablation_is_an_edit_of_the_real_model(name):
    case = Case(name)
    (graph,) = case.explain(num_ablated=4)
    assert graph.ablated.tolist() == graph.top(4) and set(graph.random) <= set(graph.names)
    assert set(graph.random) != set(graph.ablated)
    for names, found in (
        (graph.ablated, graph.ablated_probability),
        (graph.random, graph.random_probability),
    ):
        edit = dict.fromkeys(names.tolist(), 0)
        seen = circuitjax.forward(case.model, case.tokens, edit=edit, dictionary=case.set, **RANDOM)
        chances = np.exp(np.asarray(seen.logits[0]))
        close(found, chances[graph.target_id] / chances.sum())


def random_pair(family, folder, *, cross, skip):
    pytest.importorskip("torch")
    from tests.features.plain_transcoders import Set

    reference = tiny.hugging_face(family, layers=3)
    model = circuitjax.load_model(tiny.save(reference, folder))
    plain = Set.random(3, model.config.d_model, cross=cross, skip=skip)
    return reference, model, plain, plain.save(folder / "set", cross=cross)


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("family", "cross", "skip", "is_long"),
    [
        ("gpt2", True, True, False),
        ("gpt_neox", True, True, False),
        ("olmo3", False, False, True),
        ("olmoe", False, False, False),
    ],
)
def test_a_graph_equals_plain_hooks(family, cross, skip, is_long, tmp_path, monkeypatch):
    reference, model, plain, folder = random_pair(family, tmp_path, cross=cross, skip=skip)
    monkeypatch.setattr(meeting, "_WIDTHS", 2)  # A node's rows are rounded up to 3 or 6.
    if is_long:  # As in a long prompt, all targets go the whole way down and pick their rows.
        monkeypatch.setattr(meeting, "MOST_HELD_BYTES", 0)
        monkeypatch.setattr(edges, "_ROWS_A_SPAN", 0)
    (graph,) = circuitjax.explain(model, TOKENS, dictionary=folder, **QUIET)
    cut, replaced = (plain.run(reference, TOKENS, mode) for mode in ("cut", "replaced"))
    attributions = plain.shares(replaced, replaced.logits[graph.target_id])
    sources, matrix = graph.names[: -len(graph.logit_ids)], graph.matrix()
    assert sorted(sources) == sorted(attributions) and (graph.neuron >= 0).sum() > 20
    close(graph.attribution[: len(sources)], [attributions[name] for name in sources])
    values = [
        cut.before[graph.layer[node]][graph.position[node], graph.neuron[node]]
        for node in np.flatnonzero(graph.neuron >= 0)
    ]
    values += [cut.logits[token] for token in graph.logit_ids]
    close(graph.activation[-len(values) :], [value.item() for value in values])
    rows = [[*map(plain.shares(cut, value).get, sources)] for value in values]
    close(matrix[-len(values) :, : len(sources)], rows)


def test_a_graphs_positions_are_those_of_forward_and_generate(tmp_path):
    _, model, _, folder = random_pair("gpt2", tmp_path, cross=False, skip=False)
    (graph,) = circuitjax.explain(model, "hello", dictionary=folder, **QUIET)
    assert len(graph.token_ids) == len(model.tokenizer.encode_prompt("hello")) + 1
    options = {"edit": dict.fromkeys(graph.ablated.tolist(), 0), "dictionary": folder, **RANDOM}
    chances = np.exp(np.asarray(circuitjax.forward(model, "hello", **options).logits[0]))
    close(graph.ablated_probability, chances[graph.target_id] / chances.sum())
    assert circuitjax.generate(model, "hello", 1, return_ids=True, **options) == [chances.argmax()]


@pytest.mark.oracle
def test_scores_on_pairs_equal_plain_hooks(tmp_path):
    reference, model, plain, folder = random_pair("gemma2", tmp_path, cross=True, skip=True)
    reference.config.final_logit_softcapping = None
    (tmp_path / "config.json").write_text(reference.config.to_json_string())
    model, task = circuitjax.load_model(tmp_path), tiny.task(count=3, lengths=(5, 5))
    examples = [
        dataclasses.replace(x, corrupted=x.clean[:1] + x.corrupted[1:]) for x in task.examples
    ]
    task = dataclasses.replace(task, examples=tuple(examples))
    options = {"level": "feature", "method": "eap", "dictionary": folder, **QUIET}
    scores = circuitjax.attribute(model, task, **options)
    for example, row in zip(examples, scores.per_example.toarray(), strict=True):
        clean, corrupted = (
            plain.run(reference, x, "real") for x in (example.clean, example.corrupted)
        )
        changes = (
            [after - before for before, after in zip(*both, strict=True)]
            for both in ((clean.features, corrupted.features), (clean.errors, corrupted.errors))
        )
        value = clean.logits[example.correct[0]] - clean.logits[example.incorrect[0]]
        expected = dict.fromkeys(scores.names.tolist(), 0.0)
        for name, share in plain.shares(clean, value, *changes).items():
            if name.startswith("m"):
                expected[name.partition("@")[0]] += share
        assert np.count_nonzero(row) > 10
        close(row, [*expected.values()])
    by_position = circuitjax.attribute(model, task, by="position", **options)
    close(by_position.by_span.sum(0), scores.mean)
    with pytest.raises(InputError, match="Transcoders cannot be used for patching"):
        circuitjax.attribute(model, task, spot_check=2, **options)


def test_a_survey_finds_a_features_top_examples(llama):
    texts, options = [llama.tokens[:3], llama.tokens], {"dictionary": llama.set, **QUIET}
    found = circuitjax.survey(llama.model, texts, sites=["m2.f*"], **options)
    rows, values = llama.expected["active_features"], llama.expected["activations"]
    for index in np.unique(rows[rows[:, 0] == 2, 2]):
        is_own = (rows[:, 0] == 2) & (rows[:, 2] == index)
        top = found.top(f"m2.f{index}").query("text == 1").iloc[0]
        assert top.position == rows[is_own][values[is_own].argmax(), 1]
        close(top.activation, values[is_own].max())


@pytest.mark.parametrize("is_frozen", [False, True])
def test_generation_follows_an_edited_feature(llama, is_frozen):
    options = {"edit": {"m0.f3@2:": 9.0}, "dictionary": llama.set, **RANDOM}
    new = circuitjax.generate(
        llama.model, llama.tokens, 3, return_ids=True, freeze_attention=is_frozen, **options
    )[0]
    assert new != circuitjax.generate(llama.model, llama.tokens, 3, return_ids=True)[0]
    if is_frozen:  # Only the prompt's rows of the patterns are held.
        held = circuitjax.forward(llama.model, llama.tokens + new, cache="a*.pattern@:7")
        options["edit"]["a*.pattern@:7"] = held["a*.pattern@:7"]
    seen = circuitjax.forward(llama.model, llama.tokens + new, cache="logits", **options)
    assert np.argmax(seen["logits"][0, 6:-1], -1).tolist() == new


def test_the_command_resumes_and_shows_the_sets_own_examples(llama, tmp_path, capsys):
    folder, out = shutil.copytree(llama.set, tmp_path / "set"), tmp_path / "run"
    example = {"tokens": ["the", " owl", " flew"], "tokens_acts_list": [0, 7.25, 1]}
    packed = zlib.compress(json.dumps({"examples_quantiles": [{"examples": [example]}]}).encode())
    record = len(packed).to_bytes(4, "little") + packed
    (folder / "features").mkdir()
    (folder / "features/all.bin").write_bytes(32 * record)
    layer = {"filename": "all.bin", "offsets": [i * len(record) for i in range(33)]}
    index = json.dumps(dict.fromkeys("0123", layer)).encode()
    (folder / "features/index.json.gz").write_bytes(gzip.compress(index))
    command = ["explain", f"--model={llama.folder}/model", f"--dictionary={folder}", f"--out={out}"]
    command += [f"--text={llama.text}", "--text=the city", "--text=<bos>"]
    with pytest.raises(SystemExit, match="--accept=poor_dictionary"):
        main(command)
    main(command := [*command, "--accept=poor_dictionary"])
    assert "replacement score" in capsys.readouterr().out
    page, saved = (out / "report.html").read_text(), dict(np.load(out / "graphs/0.npz"))
    assert '7.25,"the owl"' in page.replace(", ", ",") and ".error@" in page
    close(saved["replacement_score"], llama.expected["replacement_score"])
    before = (out / "summary.csv").read_text()
    (out / "graphs/1.npz").unlink()
    main(command)
    assert (out / "summary.csv").read_text() == before


def test_a_listed_set_loads_from_the_hub(tmp_path, monkeypatch):
    case, asked = Case("gemma2_per_layer"), []
    config = (case.set / "config.yaml").read_text().replace("- layer", "- hf://lab/weights/layer")
    (tmp_path / "small").mkdir()
    (tmp_path / "small/config.yaml").write_text(config.replace(".npz", ".npz?revision=v2"))

    def download(repository, patterns, revision=None):
        asked.append((repository, patterns[0], revision))
        return {"lab/sets": tmp_path, "lab/weights": case.set}[repository]

    monkeypatch.setattr(hub, "download", download)
    (graph,) = case.explain(dictionary="lab/sets/small@v1")
    close(graph.replacement_score, case.expected["replacement_score"])
    assert asked[0] == ("lab/sets", "small/config.yaml", "v1")
    assert asked[1] == ("lab/weights", "layer_0/width_40/average_l0_5/params.npz", "v2")


@pytest.mark.parametrize(
    ("setting", "tensors", "message"),
    [
        ("feature_input_hook: hook_z", {}, "its feature_input_hook is 'hook_z'"),
        ("k: 41", {}, "top-k with 40 features, and its k is 41"),
        ("transcoders: [layer_0.safetensors]", {}, "files for 1 layers, and the model has 3"),
        ("model_kind: cross_layer_transcoder", {}, r"w_dec of layer 0 is \(40, 16\)"),
        ("[", {}, "config.yaml cannot be read"),
        ("activation: jump_relu", {}, "layer 0 has no threshold"),
        ("activation:", {}, "has a k and no activation"),
        ("", {"W_dec": np.full((40, 16), np.nan, "f4")}, "write to m1 are not finite"),
        ("", {"b_dec": np.zeros(9, "f4")}, "writes 9 numbers, and the model's width is 16"),
        ("", {"scale": np.zeros(1, "f4")}, "has the unknown tensor scale"),
        ("", {"W_enc": np.full((40, 16), np.nan, "f4")}, "encoder of m1 holds NaN"),
    ],
)
def test_a_set_that_does_not_fit_is_refused(setting, tensors, message, tmp_path):
    case = Case("qwen3_per_layer_topk")
    folder = shutil.copytree(case.set, tmp_path / "set")
    (folder / "config.yaml").write_text(f"{(case.set / 'config.yaml').read_text()}{setting}\n")
    path = folder / "layer_1.safetensors"
    safetensors.numpy.save_file(safetensors.numpy.load_file(case.set / path.name) | tensors, path)
    with pytest.raises(InputError, match=message):
        case.explain(dictionary=folder)


def test_combinations_with_no_meaning_are_refused(llama, tmp_path):
    Sae.random("resid.1", 16).save(tmp_path / "sae")
    for options, message in [
        ({"dictionary": tmp_path / "sae"}, "this dictionary is an autoencoder"),
        ({"dictionary": [llama.set, tmp_path / "sae"]}, "cannot be used with other dictionaries"),
        ({"dictionary": f"{llama.set},scale=2"}, "takes no scale"),
        ({"edit": {"m0.f1": 0}}, "cannot be used for edits that are built in"),
    ]:
        with pytest.raises(InputError, match=message):
            llama.explain(**options)
    with pytest.raises(InputError, match="is a transcoder's error"):
        circuitjax.forward(llama.model, "the", cache="m0.error", dictionary=llama.set, **RANDOM)
    with pytest.raises(InputError, match="more layers than the model"):
        Case("llama_per_layer").explain(dictionary=llama.set)
