"""The tables that run the model on a skill's samples under other masks."""

import importlib.util
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from scipy import special

from circuitjax.errors import warn
from circuitjax.hardware.sharding import fetch
from circuitjax.intervals import Row, binomial_interval
from circuitjax.memory.masking import last_logits
from circuitjax.models.model import Model
from circuitjax.runs.progress import progress_bar
from circuitjax.studies.skills.findings import DELTAS
from circuitjax.studies.skills.records import Records
from circuitjax.studies.skills.settings import SkillSettings
from circuitjax.studies.skills.skill import Skill

RANDOM_COUNTS = (50, 100, 200, 500, 1000)

_TOP = 5

# What was taken from a sample's graph: its kind, the skill whose edges it is, and a count.
Removal = tuple[str, str, int]


def validation_tables(
    model: Model, skills: Sequence[Skill], settings: SkillSettings, progress: bool
) -> dict[str, pd.DataFrame]:
    """`removal` and `outputs` for the part removal, and `faithfulness` for that part."""
    chosen = [(skill, row) for skill in skills for row in skill.samples.drawn(settings)]
    rows: dict[str, list[Row]] = {"removal": [], "outputs": [], "faithfulness": []}
    with progress_bar(len(chosen), "validation", " samples", show=progress) as bar:
        for skill, row in chosen:
            for name, cells in _sample_rows(model, skill, row, skills, settings):
                rows[name].append({"skill": skill.name, "sample": row} | cells)
            bar.update()
    tables = {}
    if rows["removal"]:
        tables["removal"] = _shares(rows["removal"], ["skill", "removed", "of_skill", "count"])
        if importlib.util.find_spec("sklearn"):
            tables["outputs"] = _embedded(pd.DataFrame(rows["outputs"]), settings.seed)
        else:
            warn("The t-SNE of the outputs is left out. For it, run `pip install scikit-learn`.")
    if rows["faithfulness"]:
        tables["faithfulness"] = _shares(rows["faithfulness"], ["skill", "delta"])
    return tables


def _sample_rows(
    model: Model, skill: Skill, row: int, skills: Sequence[Skill], settings: SkillSettings
) -> Iterator[tuple[str, Row]]:
    """One sample's rows, each with the name of its table."""
    records = skill.samples.records
    own_E = records.edges.kept(records.deleted[row, 0])
    model_V, own_V = _logits(model, records, row, 0, [np.ones_like(own_E), own_E])
    if "removal" in settings.parts:
        graphs = _removals(own_E, skill, skills, np.random.default_rng([settings.seed, row]))
        logits_MV = _logits(model, records, row, 0, list(graphs.values()))
        logits = {("nothing", "", 0): own_V} | dict(zip(graphs, logits_MV, strict=True))
        for removal, logits_V in logits.items():
            cells: Row = dict(zip(("removed", "of_skill", "count"), removal, strict=True))
            cells["edges_removed"] = own_E.sum() - graphs.get(removal, own_E).sum()
            chances = [special.softmax(x)[model_V.argmax()] for x in (logits_V, own_V)]
            cells["probability_change"] = chances[0] - chances[1]
            yield "removal", cells | {"kept": logits_V.argmax() == model_V.argmax()}
        for cells in _outputs(model, records, row, own_V, logits["skill graph", skill.name, 0]):
            yield "outputs", cells
    if "faithfulness" in settings.parts:
        parts = [own_E & skill.samples.graph(delta) for delta in DELTAS]
        for delta, logits_V in zip(DELTAS, _logits(model, records, row, 0, parts), strict=True):
            cells = {"delta": delta, "kl_from_graph": _divergence(own_V, logits_V)}
            cells["kl_from_model"] = _divergence(model_V, logits_V)
            yield "faithfulness", cells | {"kept": logits_V.argmax() == model_V.argmax()}


def _removals(
    own_E: np.ndarray, skill: Skill, skills: Sequence[Skill], rng: np.random.Generator
) -> dict[Removal, np.ndarray]:
    def without_random(count: int) -> np.ndarray:
        graph_E = own_E.copy()
        graph_E[rng.permutation(np.flatnonzero(own_E))[:count]] = False
        return graph_E

    graphs = {("random", "", count): without_random(count) for count in RANDOM_COUNTS}
    graphs["everything", "", 0] = np.zeros_like(own_E)
    for other in skills:
        graphs["skill graph", other.name, 0] = own_E & ~other.graph
        graphs["as many at random", other.name, 0] = without_random((own_E & other.graph).sum())
        if other is not skill:
            graphs["its part outside the own", other.name, 0] = own_E & (skill.graph | ~other.graph)
    return graphs


def _divergence(first_V: np.ndarray, second_V: np.ndarray) -> float:
    """KL(first || second), from logits."""
    first_V, second_V = (special.log_softmax(x.astype(float)) for x in (first_V, second_V))
    return np.exp(first_V) @ (first_V - second_V)


def _outputs(
    model: Model, records: Records, row: int, own_V: np.ndarray, without_V: np.ndarray
) -> Iterator[Row]:
    """Each output's top tokens, and the mean of their unembeddings, weighted by probability."""
    outputs = {"original": own_V, "without the skill": without_V}
    for role, name in ((1, "background"), (2, "self")):
        graph_E = records.edges.kept(records.deleted[row, role])
        outputs[name] = _logits(model, records, row, role, [graph_E])[0]
    for name, logits_V in outputs.items():
        top = np.argsort(-logits_V)[:_TOP]
        vector_D = special.softmax(logits_V[top]) @ fetch(model.transformer.unembedding[top])
        yield {"output": name, "top": repr(model.tokenizer.pieces(top.tolist())), "at": vector_D}


def _embedded(outputs: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Replaces the vectors by their t-SNE coordinates, skill by skill."""
    from sklearn.manifold import TSNE

    for _, part in outputs.groupby("skill"):
        how = {"perplexity": min(30, (len(part) - 1) / 3), "init": "random", "random_state": seed}
        outputs.loc[part.index, ["x", "y"]] = TSNE(**how).fit_transform(np.stack(part["at"]))
    return outputs.drop(columns="at")


def _shares(rows: Sequence[Row], keys: list[str]) -> pd.DataFrame:
    """Means over the samples, with an exact interval on the share of outputs kept."""
    groups = pd.DataFrame(rows).drop(columns="sample").groupby(keys, sort=False)
    table = groups.mean().assign(num_eval=groups.size())
    counts = zip(groups["kept"].sum(), table["num_eval"], strict=True)
    table[["kept_low", "kept_high"]] = [binomial_interval(*each) for each in counts]
    return table.reset_index()


def _logits(
    model: Model, records: Records, row: int, role: int, graphs: Sequence[np.ndarray]
) -> np.ndarray:
    return last_logits(model, records.tokens(row, role), graphs, records.convention)
