"""How much the graphs depend on the search strategy and on induction's background text."""

import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from circuitjax.memory.search.criteria import Criterion
from circuitjax.models.tokenizer import Tokens
from circuitjax.studies.skills import builders
from circuitjax.studies.skills.effects import Samples, population
from circuitjax.studies.skills.records import Records
from circuitjax.studies.skills.searching import Searcher
from circuitjax.studies.skills.settings import BACKGROUNDS, SkillSettings
from circuitjax.studies.skills.skill import Skill

LONGEST = 30  # The tokens of a text in the paper's Table 7.
# The columns of the paper's Table 7.
STRATEGIES: dict[str, dict] = {
    **{order: {"order": order} for order in ("breadth1", "breadth2", "breadth3", "breadth4")},
    "depth": {"order": "depth"},
    **{f"top{n}": {"criterion": Criterion(top_n=n)} for n in (2, 5, 10)},
    **{kind: {"criterion": Criterion(kind)} for kind in ("loss_increase", "loss_ratio")},
}


def strategy_texts(records: Records, settings: SkillSettings) -> list[Tokens]:
    """Distinct original texts of at most `LONGEST` tokens, from each skill in turn."""
    texts = pd.Series([*map(records.tokens, range(len(records.skill)))], records.skill)
    texts = texts[texts.map(len) <= LONGEST].drop_duplicates()
    turns = texts.groupby(level=0).cumcount().to_numpy()
    return texts.iloc[np.argsort(turns, kind="stable")[: settings.num_strategy_texts]].tolist()


def strategy_table(searcher: Searcher, texts: Sequence[Tokens]) -> pd.DataFrame:
    """For each strategy and text, the share deleted and the Hamming distance from the default."""
    found = {name: searcher.search(texts, **changes) for name, changes in STRATEGIES.items()}
    return pd.concat(
        pd.DataFrame(
            {
                "strategy": name,
                "original": graphs.text,
                "deleted": 1 - graphs.edges_kept / searcher.edges.count,
                "hamming": population(graphs.deleted ^ found["breadth1"].deleted),
                "keeps_token": graphs.keeps_token,
            }
        )
        for name, graphs in found.items()
    )


def background_table(searcher: Searcher, skill: Skill) -> pd.DataFrame:
    """HP = Hamming distance / (edges of one + edges of the other), between the four forms."""
    records, drawn = skill.samples.records, skill.samples.drawn(searcher.settings)
    originals = [records.tokens(row) for row in drawn]
    backgrounds, skill_graphs = {}, {}
    for form in BACKGROUNDS:
        texts = builders.induction_backgrounds(searcher.model, originals, form)
        deleted_B3 = records.deleted[drawn]
        if texts != [records.tokens(row, 1) for row in drawn]:
            deleted_B3[:, 1] = searcher.search(texts).deleted
        changed = Records(records.edges, records.convention, deleted_B3, records.skill[drawn])
        samples = Samples(changed, np.arange(len(drawn)), skill.samples.preset)
        backgrounds[form] = records.edges.kept(deleted_B3[:, 1])
        skill_graphs[form] = samples.graph(skill.delta)[None]
    rows = []
    for name, graphs in (("background graphs", backgrounds), ("skill graph", skill_graphs)):
        for form, other in itertools.product(graphs, repeat=2):
            total_B = np.maximum(graphs[form].sum(1) + graphs[other].sum(1), 1)
            hp = ((graphs[form] != graphs[other]).sum(1) / total_B).mean()
            rows.append({"graph": name, "form": form, "other": other, "hp": hp})
    return pd.DataFrame(rows).assign(num_samples=len(drawn))
