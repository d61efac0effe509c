"""Effects and paths on packed bits, against sets of edges and the published results."""

import dataclasses
import json
import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import circuitjax
from circuitjax.memory.edges import Convention, MemoryEdges
from circuitjax.reports.memory import skill_findings
from circuitjax.studies.skills import clustering, paths
from circuitjax.studies.skills.effects import Samples
from circuitjax.studies.skills.records import Records
from circuitjax.studies.skills.settings import SkillSettings
from circuitjax.studies.skills.skill import Skill, write_paths

EDGES = MemoryEdges(n_layers=5, n_heads=1)


def random_records(count, seed=0):
    rng = np.random.default_rng(seed)
    chances = rng.choice([0.05, 0.5, 0.97], (3, EDGES.count), p=[0.4, 0.1, 0.5])
    kept = rng.random((count, 3, EDGES.count)) < chances
    return records_of(kept), kept


def records_of(kept):
    names = np.array(["mine"] * len(kept))
    return Records(EDGES, Convention(), np.packbits(~kept, axis=-1), names)


def everyone(records, preset="paper"):
    return Samples(records, np.arange(len(records.skill)), preset)


def plain_effects(kept, preset):
    """Of every path of the complete graph."""
    receivers, senders = np.nonzero(EDGES.valid())
    usable = range(EDGES.count)
    if preset == "authors":
        means = kept.mean(0, dtype=np.float32)
        usable = [e for e in usable if means[0, e] - means[2, e] > 0.5 and receivers[e] % 3 != 1]
    effects, level = {}, [(edge,) for edge in usable]
    while level:
        for path in level:
            original, background, own = kept[:, :, path].all(-1).T
            if preset == "paper":
                effects[path] = (original & ~background & ~own).mean()
            else:
                others = (original[:, None] & kept[:, 1:, path[-1]]).sum()
                effects[path] = (original.sum() - others) / len(kept)
        level = [(*p, e) for p in level for e in usable if senders[e] == receivers[p[-1]]]
    return effects


def as_dict(found):
    return {tuple(e): x for p in found for e, x in zip(p.edges.tolist(), p.effects, strict=True)}


@pytest.mark.parametrize("preset", ["paper", "authors"])
@pytest.mark.parametrize("count", [10, 700])
def test_paths_are_those_of_plain_enumeration(count, preset, monkeypatch):
    monkeypatch.setattr(paths, "_WORDS_AT_ONCE", 40)
    records, kept = random_records(count)
    samples = everyone(records, preset)
    expected = {p: x for p, x in plain_effects(kept, preset).items() if x > 0.7}
    found = paths.find_paths(samples, 0.7)
    assert as_dict(found) == pytest.approx(expected)
    assert max(map(len, expected)) >= 2
    lows = {
        p: stats.binomtest(round(x * count), count).proportion_ci().low
        for p, x in expected.items()
        if len(p) == 1
    }
    supported = [p[0] for p, low in lows.items() if low > 0.7 or preset == "authors"]
    assert np.flatnonzero(samples.graph(0.7)).tolist() == supported
    for each in found:
        np.testing.assert_array_equal(paths.effects_on(samples, each), each.effects)


def test_too_low_a_threshold_is_refused_with_one_that_fits(monkeypatch):
    samples = everyone(random_records(200)[0])
    monkeypatch.setattr(paths, "MAX_PATHS", 40)
    with pytest.raises(circuitjax.InputError, match="would fit") as refusal:
        paths.find_paths(samples, 0.1)
    delta = float(re.search(r"--delta=([\d.]+) ", str(refusal.value))[1])
    assert 0 < len(as_dict(paths.find_paths(samples, delta))) <= 40


def test_clustering_finds_the_samples_with_the_skill_and_no_skill_in_noise():
    rng = np.random.default_rng(0)
    noise = rng.random((200, 3, EDGES.count)) < np.array([0.3, 0.05, 0.05])[:, None]
    planted = noise.copy()
    planted[:80, 0, :9], planted[:80, 1:, :9], planted[80:, 0, :9] = True, False, False
    found = clustering.find_clusters(everyone(records_of(planted)), True, 0)
    assert set(found.kept.rows) | set(found.held_out_alike.rows) == set(range(80))
    assert len(found.held_out) == 50 and not set(found.held_out.rows) & set(found.kept.rows)
    assert (found.held_out_alike.effects[:9] == 1).all()

    # Selection lifts noise, which the samples held out from it show.
    found = clustering.find_clusters(everyone(records_of(noise)), True, 0)
    top = np.argsort(-found.kept.effects)[:3]
    assert found.held_out.effects[top].mean() < found.kept.effects[top].mean() - 0.03
    assert len(found.kept) == 150


def test_findings_on_planted_graphs(tmp_path):
    """The second skill has the first one's 12 edges into one receiver, and 9 in a lower layer."""
    kept = np.zeros((24, 3, EDGES.count), bool)
    receivers = np.nonzero(EDGES.valid())[0]
    kept[:, 0, receivers == 12], kept[12:, 0, receivers == 9] = True, True
    kept[:12, 1, receivers == 9] = True
    wrong = kept[:2, 0] & (np.cumsum(receivers == 12) > 3)
    records = dataclasses.replace(
        records_of(kept),
        skill=np.repeat(["induction", "icl"], 12),
        error_deleted=np.packbits(~wrong, axis=-1),
        error_skill=np.array(["induction"] * 2),
        error_kind=np.array(["wrong token"] * 2),
    )
    records.save(tmp_path / "graphs.npz")
    tables = circuitjax.study_skills(graphs=tmp_path)
    assert tables["skills"]["graph_edges"].tolist() == [12, 21]
    assert tables["skills"]["depth"].tolist()[1] == 3
    assert tables["skills"]["depth_with_last"].tolist() == pytest.approx([4, (48 + 27) / 21])
    assert "with the last: induction 4.0" in " ".join(skill_findings.findings(tables))
    keys = tables["receivers"].query("key")[["skill", "layer", "circuit"]]
    assert keys.to_numpy().tolist() == [["induction", 4, 1], ["icl", 4, 1]]
    overlap = tables["overlap"].set_index("skill")
    assert overlap["contained"].to_dict() == pytest.approx({"induction": 12 / 21, "icl": 1})
    assert overlap["chance"]["icl"] == pytest.approx(1 / 3)
    assert overlap["chance_by_receiver"]["icl"] == 1
    assert overlap["longer_paths_with_other"]["icl"] == 9
    inclusive = tables["inclusive_paths"].query("skill == 'icl'")
    middle, last = EDGES.names[[9, 12]]
    assert set(inclusive["path"]) == {f"{first}->{middle}->{last}" for first in EDGES.names[:9]}
    assert set(inclusive["shared"]) == {f"{middle}->{last}"}
    assert tables["absence"]["absence"].tolist() == [3 / 12]
    confounding = tables["confounding"].query("skill == 'induction' and role == 'background'")
    assert confounding["share"].tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"roles": None}, "lacks roles"),
        ({"n_layers": None}, "n_layers 12"),
        ({"roles": np.array(["a", "b", "c"])}, "expected original"),
        ({"senders": "stale"}, "one of live, layer0"),
        ({"token_ids": np.zeros((2, 3, 4), int)}, "token_ids has the shape"),
        ({"token_ids": np.zeros((3, 3), int)}, "whole numbers of the shape"),
        ({"error_deleted": np.zeros((1, 2), np.uint8)}, "each wrong sample needs"),
    ],
)
def test_a_faulty_file_of_graphs_is_refused(tmp_path, change, cause):
    random_records(3)[0].save(tmp_path / "a.npz")
    arrays = dict(np.load(tmp_path / "a.npz")) | change
    np.savez(tmp_path / "b.npz", **{name: x for name, x in arrays.items() if x is not None})
    with pytest.raises(circuitjax.InputError, match=cause):
        Records.load(tmp_path / "b.npz")


def test_cautions_name_unstable_graphs_and_blame_no_chance_for_empty_ones():
    columns = ["skill", "graph_edges", "num_samples", "num_kept", "num_held_out"]
    rows = [["bare", 0, 3, 3, 0], ["shaky", 9, 200, 65, 50], ["firm", 9, 40, 40, 0]]
    skills = pd.DataFrame(rows, columns=columns).assign(
        split_half_jaccard=[0, 0.07, 0.8], num_reclustered=0
    )
    empty, unstable = skill_findings.cautions({"skills": skills})
    assert "of bare is" in empty and "of shaky give" in unstable


def test_roles_in_another_order_are_put_right(tmp_path):
    records = random_records(3)[0]
    roles = ["self", "original", "background"]
    arrays = {"deleted": records.deleted[:, [2, 0, 1]], "skill": records.skill.astype("S")}
    np.savez(tmp_path / "a.npz", **arrays, roles=roles, n_layers=5, n_heads=1)
    loaded = Records.load(tmp_path / "a.npz")
    np.testing.assert_array_equal(loaded.deleted, records.deleted)
    assert loaded.skills == ["mine"] and loaded.convention == Convention("layer0", 2)


@pytest.mark.parametrize(("name", "digits"), [("icl_qa", 1e-6), ("icl_sst2", 0.0051)])
def test_the_authors_preset_gives_their_published_paths(reference_data, tmp_path, name, digits):
    file = reference_data / "skills/published_graphs.npz"
    records, arrays = Records.load(file), np.load(file)
    chosen = arrays["in_folder"][:, arrays["folders"].tolist().index("icl_sst2_cluster1")]
    if name == "icl_qa":
        chosen = (records.skill == name) & (arrays["dataset_row"] < 237)
    records = Records(
        records.edges, records.convention, records.deleted[chosen], records.skill[chosen]
    )
    skill = Skill.find(records, name, SkillSettings(preset="authors", cluster=False))
    write_paths(tmp_path / "paths.json", [skill])
    found, expected = (
        {tuple(path["nodes"]): path["effect"] for path in json.loads(path.read_text())[name]}
        for path in (tmp_path / "paths.json", file.with_name("published_skill_paths.json"))
    )
    assert len(found) == {"icl_qa": 1356, "icl_sst2": 1437}[name]
    assert found == pytest.approx(expected, abs=digits)


def test_the_papers_definition_on_the_published_graphs(reference_data):
    records = Records.load(reference_data / "skills/published_graphs.npz")
    found = Skill.find(records, "icl_qa", SkillSettings(cluster=False)).paths
    assert (len(found[0].edges), len(as_dict(found)), len(found)) == (1198, 83_144, 8)


def test_intervals_repeat_the_clustering():
    """Two groups of samples have edges of their own, and either may be the kept cluster."""
    kept = np.zeros((64, 3, EDGES.count), bool)
    kept[:32, 0, :45], kept[32:, 0, 45:] = True, True
    skill = Skill.find(records_of(kept), "mine", SkillSettings(parts=()))
    assert skill.graph.sum() == 45 and (skill.resampled.sum(1) == 45).all()
    assert 0.1 < (skill.resampled == skill.graph).all(1).mean() < 0.95


def test_few_samples_rarely_give_edges_that_all_the_samples_deny(reference_data):
    everyone = Records.load(reference_data / "skills/published_graphs.npz")
    rows = np.flatnonzero(everyone.skill == "previous_token")
    assert not Samples(everyone, rows, "paper").graph(0.7).any()
    rng = np.random.default_rng(0)
    draws = [Samples(everyone, rng.choice(rows, 15, replace=False), "paper") for _ in range(100)]
    assert np.mean([each.graph(0.7).any() for each in draws]) < 0.1
    assert np.mean([(each.effects > 0.7).any() for each in draws]) > 0.7
