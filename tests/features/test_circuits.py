import dataclasses
import gc
import json
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
import torch

import circuitjax
from circuitjax import Circuit, InputError, Method
from circuitjax.cli.main import main
from circuitjax.results import evidence
from circuitjax.studies.reuse import sets
from tests import span_task, tiny
from tests.features import plain
from tests.features.plain import Sae

pytestmark = [
    pytest.mark.filterwarnings("ignore::circuitjax.InputWarning"),
    pytest.mark.accept("poor_dictionary", "scored_pairs"),
]
TASK, CLOSE = span_task.task(), {"rtol": 1e-4, "atol": 5e-5}
SPANS = [*span_task.SPANS, "ANSWER"]


def replacements(setup, ablation):
    """For each example, what each site's features and error are replaced by."""
    is_corrupted = ablation in ("counterfactual", "corrupted_span_mean")
    each = [plain.splits(setup.reference, x, setup.saes, is_corrupted) for x in TASK.examples]
    if ablation == "counterfactual":
        return each
    spans = [
        [*x.spans, "ANSWER"][: len(y["m0"][0])] for x, y in zip(TASK.examples, each, strict=True)
    ]
    flat = np.concatenate(spans)

    def replaced(own, site, part):
        rows = torch.cat([splits[site][part] for splits in each])
        is_first = np.concatenate([np.arange(len(x)) == 0 for x in spans])
        groups = [is_first, *(~is_first & (flat == span) for span in own[1:])]
        if ablation == "mean":
            groups = [is_first, *[~is_first & (flat != "ANSWER")] * (len(own) - 1)]
        return torch.stack([rows[group].mean(0) for group in groups]) * (ablation != "zero")

    return [
        {x.site: [replaced(own, x.site, i) for i in (0, 1)] for x in setup.saes} for own in spans
    ]


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("family", "ablation", "by"),
    [
        ("gpt2", "zero", None),
        ("gemma2", "counterfactual", "span"),
        ("gpt_neox", "mean", None),
        ("olmo2", "span_mean", None),
        ("gpt2", "corrupted_span_mean", "span"),
    ],
)
def test_ablation_equals_hooks_on_hugging_face(setup_of, family, ablation, by):
    setup = setup_of(family)
    size = sum(len(sae.names) for sae in setup.saes)
    keep = np.random.default_rng(0).random((4, len(SPANS) if by else 1, size)) < 0.6
    keep[1], keep[2, :, : size // 2] = True, keep[3, :, : size // 2]  # These share lower layers.
    others = replacements(setup, ablation)

    def by_hooks(mask, example, other):
        spans = [*example.spans, "ANSWER"][: len(other["m0"][0])]
        rows = [SPANS.index(span) if by else 0 for span in spans]
        return plain.ablated(setup.reference, example, setup.saes, mask[rows], other)

    expected = [
        [by_hooks(m, *pair) for pair in zip(TASK.examples, others, strict=True)] for m in keep
    ]
    how = {"ablation": ablation, "by": by, "dictionary": setup.folder}
    given = setup.model, TASK, keep if by else keep[:, 0]
    np.testing.assert_allclose(
        circuitjax.ablate(*given, batch_size=3, **how).metric, expected, **CLOSE
    )
    np.testing.assert_allclose(circuitjax.patch(*given, **how), expected, **CLOSE)
    assert np.ptp(expected, axis=0).min() > 0.01


@pytest.mark.oracle
def test_a_mask_s_gradient_is_the_score_and_exact_patching_is_ablation(setup_of):
    setup = setup_of("gemma2")
    model, how = setup.model, {"dictionary": [setup.folder / "m0", setup.folder / "resid.2"]}
    scores = circuitjax.attribute(model, TASK, level="feature", method="eap", spot_check=2, **how)
    full = np.ones(len(scores.names), np.float32)
    gradient = jax.jit(jax.grad(lambda x: circuitjax.patch(model, TASK, x, **how).mean()))(full)
    np.testing.assert_allclose(-gradient, scores.mean, **CLOSE)
    exact = circuitjax.attribute(
        model, TASK, level="feature", method=Method("exact", top_n=3), **how
    )
    without = [Circuit.from_names(model, [name], **how).complement() for name in exact.names]
    found = circuitjax.ablate(model, TASK, without, ablation="counterfactual").metric
    np.testing.assert_allclose(exact.per_example.T, found - scores.clean, **CLOSE)
    assert exact[scores.checked[0]] == pytest.approx(scores.checked_exact[0], abs=1e-5)


@pytest.mark.oracle
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_forward_reads_and_edits_features_as_hooks_do(setup_of, family):
    setup, texts = setup_of(family), [(7, 8, 9, 4), (5, 6, 7)]
    sites = [sae.site for sae in setup.saes]
    cache = [f"{site}.{kind}" for site in sites for kind in ("f*", "error")]
    seen = circuitjax.forward(setup.model, texts, cache=cache, dictionary=setup.folder)
    edit = {f"{site}.f2@-1": lambda x: 3 * x + 1 for site in sites} | {"m0.error": 0}
    edited = circuitjax.forward(setup.model, texts, edit=edit, dictionary=setup.folder)

    def change(sae, x):
        features, error, decode = sae.split(x)
        features = features.clone()
        features[-1, 2] = 3 * features[-1, 2] + 1
        return decode(features) + error * (sae.site != "m0")

    for index, text in enumerate(texts):
        logits, own = plain.run(setup.reference, text, setup.saes)
        np.testing.assert_allclose(seen.logits[index], logits[-1].detach(), **CLOSE)
        for sae in setup.saes:
            features, error, _ = sae.split(own[sae.site].detach())
            np.testing.assert_allclose(
                seen[f"{sae.site}.f*"][index, : len(text)], features, **CLOSE
            )
            np.testing.assert_allclose(seen[f"{sae.site}.error@-1"][index], error[-1], **CLOSE)
            assert seen[f"{sae.site}.f5@0"][index] == pytest.approx(float(features[0, 5]), abs=1e-4)
        logits, _ = plain.run(setup.reference, text, setup.saes, change)
        np.testing.assert_allclose(edited.logits[index], logits[-1].detach(), **CLOSE)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_reading_features_leaves_the_logits_alone(setup_of, family):
    """With XLA's optimizations the two kernels fuse differently, and round up to 2e-6 apart."""
    setup, texts = setup_of(family), [(7, 8, 9, 4), (5, 6, 7)]
    cache = [f"{sae.site}.{kind}" for sae in setup.saes for kind in ("f*", "error")]
    seen = circuitjax.forward(setup.model, texts, cache=cache, dictionary=setup.folder)
    expected = circuitjax.forward(setup.model, texts)
    np.testing.assert_allclose(seen.logits, expected.logits, atol=1e-6)


def test_generation_steers_a_feature_at_every_token(setup_of):
    setup, text = setup_of("gpt2"), [7, 8, 9]
    how = {"edit": {"m0.f1": 30}, "dictionary": setup.folder / "m0"}
    (new,) = circuitjax.generate(setup.model, [text], 3, return_ids=True, **how)
    assert [new] != circuitjax.generate(setup.model, [text], 3, return_ids=True)
    assert circuitjax.forward(setup.model, text + new[:2], **how).logits.argmax() == new[2]
    with pytest.raises(InputError, match=r"needs a dictionary of m1\. Those given are of m0"):
        circuitjax.forward(setup.model, text, cache="m1.f0", **how)


def test_a_circuit_s_file_finds_its_dictionaries_or_asks_for_them(setup_of, tmp_path):
    model, sae = setup_of("gpt2").model, Sae.random("m0", 16)
    names = ["m0.f3@END", "m0.error", "m0.f1*@A"]
    circuit = Circuit.from_names(model, names, TASK, dictionary=sae.save(tmp_path / "sae"))
    kept = {"m0.f3@END", "m0.f1@A", "m0.f10@A", "m0.f11@A"}
    assert {name for name in circuit.names[circuit.kept] if "error" not in name} == kept
    circuit.save(tmp_path / "circuit.json")
    again, expected = (
        Circuit.load(tmp_path / "circuit.json"),
        circuitjax.patch(model, TASK, circuit),
    )
    np.testing.assert_array_equal(again.kept, circuit.kept)
    shutil.move(tmp_path / "sae", tmp_path / "moved")
    gc.collect()
    with pytest.raises(InputError, match="give them again with --dictionary"):
        circuitjax.patch(model, TASK, again)
    found = circuitjax.patch(model, TASK, again, dictionary=tmp_path / "moved")
    np.testing.assert_array_equal(found, expected)
    with pytest.raises(InputError, match="no dictionary here has the same files"):
        circuitjax.ablate(
            model, TASK, again, dictionary=Sae.random("m0", 16, seed=1).save(tmp_path / "sae")
        )
    with pytest.raises(InputError, match="is a part of a dictionary"):
        Circuit.from_names(model, names)


def test_the_commands_score_report_and_evaluate_features(setup_of, tmp_path, capsys):
    setup = setup_of("gpt2")
    (tmp_path / "pairs.csv").write_text(
        "clean,corrupted,correct,incorrect\n<b>a,<i>a, a, b\nRed,Rod, c, d\n"
    )
    common = [f"--model={setup.model.folder}", f"--data={tmp_path}/pairs.csv"]
    own = [f"--dictionary={setup.folder}/m0", f"--dictionary={setup.folder}/resid.1,centre=true"]
    flags = ["--level=feature", "--by=position", "--show=resid.1.f3@-1", f"--out={tmp_path}/run"]
    main(["attribute", *common, *own, *flags])
    printed, page = "".join(capsys.readouterr()), (tmp_path / "run/report.html").read_text()
    scores = circuitjax.Scores.load(tmp_path / "run")
    assert "The dictionary of resid.1 explains" in printed and " fires on '" in printed
    assert f"resid.1.f3@-1  {scores['resid.1.f3@-1']:+.4f}" in printed
    assert scores.described[0] in page and "Features by position" in page
    assert [record.centred for record in scores.dictionaries] == [False, True]
    main(["evaluate", *common, f"--scores={tmp_path}/run", "--top_n=9", f"--out={tmp_path}/test"])
    circuit = Circuit.load(tmp_path / "test/circuit.json")
    task = circuitjax.load_task(setup.model, tmp_path / "pairs.csv")
    summary = json.loads((tmp_path / "test/summary.json").read_text())
    expected = circuitjax.ablate(
        setup.model, task, circuit, ablation="counterfactual"
    ).metric.mean()
    assert circuit.size == 9 and summary["circuit"]["metric"] == pytest.approx(expected, abs=1e-5)
    assert evidence.follows_scores(circuit)
    sizes = pd.read_csv(tmp_path / "test/faithfulness.csv").groupby("fraction")["requested"].max()
    assert sizes[0.5] == summary["scored_parts"] // 2 < summary["parts"] // 2 == sizes[1] // 2
    main(["report", f"{tmp_path}/run", f"{tmp_path}/test", f"--out={tmp_path}/both"])
    (agreement,) = pd.read_csv(tmp_path / "both/agreement.csv").itertuples()
    assert agreement.parts == summary["scored_parts"] and agreement.pearson == pytest.approx(1)
    main(["attribute", *common, own[0], "--level=feature", f"--out={tmp_path}/other"])
    with pytest.raises(SystemExit, match="has the dictionaries"):
        main(["report", f"{tmp_path}/run", f"{tmp_path}/other", f"--out={tmp_path}/unlike"])


def test_the_reuse_study_s_features_are_those_found_by_hand(setup_of, tmp_path):
    setup, held_out = setup_of("gpt2"), tiny.task(5, seed=9).examples
    model, how = setup.model, {"dictionary": [setup.folder / "m0", setup.folder / "m1"]}
    tasks = [
        dataclasses.replace(tiny.task(6, seed), name=name, held_out=held_out)
        for seed, name in enumerate("ab")
    ]
    settings = circuitjax.ReuseSettings(top_k=[40], thresholds=[50], num_controls=2, **how)
    tables = circuitjax.study_reuse(model, tasks, settings, out=tmp_path, progress=False)
    scores = circuitjax.attribute(model, tasks[0], level="feature", **how)
    sizes = np.abs(scores.per_example.toarray()) * ~np.strings.endswith(scores.names, "error")
    k = int(0.4 * round(np.count_nonzero(sizes) / 6))
    counts = sum((row >= np.sort(row)[-k]) & (row > 0) for row in sizes)
    members = tables["members"].query("circuits == 'feature' and task == 'a'")["component"]
    assert members.tolist() == scores.names[counts >= 3].tolist() and len(members)
    held, shared = (
        dataclasses.replace(tasks[0], examples=held_out),
        Circuit.from_names(model, members, **how),
    )
    alone = Circuit.from_names(model, [*members, "*.error"], **how)
    expected = circuitjax.ablate(model, held, [shared.complement(), alone]).metric.mean(1)
    rows = tables["ablations"].query("circuits == 'feature' and task == 'a' and on == 'a'")
    found = rows.set_index("group").loc[["shared", "shared_kept"], "metric"]
    np.testing.assert_allclose(found, expected, **CLOSE)
    assert tables["dictionaries"]["site"].tolist() == ["m0", "m1"] * 2
    other = dataclasses.replace(settings, dictionary=setup.folder / "a1")
    again = circuitjax.study_reuse(model, tasks, other, out=tmp_path, progress=False)
    assert again["members"].query("circuits == 'feature'")["component"].str.startswith("a1.").all()


def test_a_control_for_features_is_as_often_active_and_of_the_same_dictionary():
    members, pools = np.isin(np.arange(40), [0, 1, 20]), np.arange(40) // 20
    activity = np.where(np.arange(40) % 20 < 8, 50, np.arange(40) % 2)
    drawn = np.array([sets.draw_control(members, pools, 0, i, activity) for i in range(60)])
    np.testing.assert_array_equal(drawn.any(0), (activity == 50) & ~members)
    assert (drawn[:, :20].sum(1) == 2).all() and (drawn[:, 20:].sum(1) == 1).all()
