"""Removes each skill's edges from the full graph, beside random edges between the same layers.

A pruned graph is at the point of losing its token, so any edges break it. The full graph is not.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from scipy import special

from circuitjax import intervals
from circuitjax.intervals import Row
from circuitjax.memory.edges import DRAWS
from circuitjax.memory.masking import last_logits
from circuitjax.models.model import Model
from circuitjax.runs.progress import progress_bar
from circuitjax.studies.skills.settings import SkillSettings
from circuitjax.studies.skills.skill import Skill

# With fewer samples, the sign-flip test cannot reach p < 0.05.
LEAST_TESTED = 6


def full_graph_tables(
    model: Model, skills: Sequence[Skill], settings: SkillSettings, progress: bool
) -> dict[str, pd.DataFrame]:
    """`full_removal`: a row for each skill's samples, and each skill graph that has an edge."""
    if not (removed := [skill for skill in skills if skill.graph.any()]):
        return {}
    tested = {skill.name: _tested(skill, settings) for skill in skills}
    total, rows = sum(len(samples) for samples, _ in tested.values()), []
    with progress_bar(total, "removal from the full graph", " samples", show=progress) as bar:
        for skill in skills:
            samples, is_held_out = tested[skill.name]
            outcomes = []
            for sample in samples:
                outcomes.append(_outcomes(model, skill, sample, removed, settings.seed))
                bar.update()
            where = {"skill": skill.name, "num_eval": len(samples), "held_out": is_held_out}
            rows += [where | row for row in _rows(np.array(outcomes), removed, settings.seed)]
    return {"full_removal": pd.DataFrame(rows)}


def _tested(skill: Skill, settings: SkillSettings) -> tuple[list[int], bool]:
    """Samples that did not choose the skill's graph, if there are enough, and whether there are."""
    held_out = skill.clusters.held_out_alike, skill.clusters.held_out
    enough = [samples for samples in held_out if len(samples) >= LEAST_TESTED]
    return (enough or [skill.samples])[0].drawn(settings), bool(enough)


def _outcomes(
    model: Model, skill: Skill, sample: int, removed: Sequence[Skill], seed: int
) -> np.ndarray:
    """[graphs, 2]: whether the model's token is kept, and its probability.

    The full graph is first. Then comes each skill's removal, followed by its `DRAWS` controls.
    """
    records, rng = skill.samples.records, np.random.default_rng([seed, sample])
    graphs = [np.ones(records.edges.count, bool)]
    for other in removed:
        controls = (records.edges.drawn_like(other.graph, rng, avoid=True) for _ in range(DRAWS))
        graphs += [~graph_E for graph_E in (other.graph, *controls)]
    logits_MV = last_logits(model, records.tokens(sample), graphs, records.convention)
    token, chances_MV = logits_MV[0].argmax(), special.softmax(logits_MV.astype(float), axis=1)
    return np.column_stack([logits_MV.argmax(1) == token, chances_MV[:, token]])


def _rows(outcomes_BM2: np.ndarray, removed: Sequence[Skill], seed: int) -> Iterator[Row]:
    full_B, count = outcomes_BM2[:, 0, 1], len(outcomes_BM2)
    each_skill = np.split(outcomes_BM2[:, 1:], len(removed), axis=1)

    def mean(name: str, values_B: np.ndarray) -> Row:
        ends = intervals.percentile_interval(intervals.resampled_means(values_B, seed), digits=6)
        return intervals.columns(name, values_B.mean(), *(ends if count > 1 else [np.nan] * 2))

    for other, own_BX2 in zip(removed, each_skill, strict=True):
        (kept_B, without_B), (random_kept_B, random_B) = own_BX2[:, 0].T, own_BX2[:, 1:].mean(1).T
        kept_ends = intervals.binomial_interval(int(kept_B.sum()), count)
        yield {
            "of_skill": other.name,
            "edges_removed": int(other.graph.sum()),
            **intervals.columns("kept", kept_B.mean(), *kept_ends),
            "random_kept": random_kept_B.mean(),
            "probability": full_B.mean(),
            **mean("change", without_B - full_B),
            **mean("random_change", random_B - full_B),
            **mean("beyond_random", without_B - random_B),
            "p_value": intervals.paired_p_value(without_B - random_B, seed),
        }
