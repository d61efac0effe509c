"""A skill study's findings, in a few sentences."""

import pandas as pd

from circuitjax.intervals import Row, describe
from circuitjax.runs.tables import Tables
from circuitjax.studies.skills.cautions import cautions
from circuitjax.studies.skills.full_graph import LEAST_TESTED

__all__ = ["answer", "cautions", "findings"]

_NAMED = 3
_FLOOR = 0.05  # Random edges that leave this share of the probability cannot be outdone.
_EFFECT = (
    "Each percentage is the edge's effect: the share of samples whose original graph has it, and "
    "whose background and self graphs do not."
)


def answer(tables: Tables) -> list[str]:
    """Each skill's commonest edges by name, and what the full graph does without its edges."""
    edges = tables.get("edges", pd.DataFrame(columns=["skill", "name"]))
    removal = tables.get("full_removal", pd.DataFrame(columns=["skill", "of_skill"]))
    found = []
    for skill in tables["skills"]["skill"]:
        if (own := edges[edges["skill"] == skill]).empty:
            found.append(f"{skill} has no edge of its own that recurs in enough of its samples.")
            continue
        top = own.nlargest(_NAMED, "effect")
        named = ", ".join(f"{row.name} ({row.effect:.0%})" for row in top.itertuples())
        count = "one edge:" if len(own) == 1 else f"{len(own):,} edges, led by"
        said = f"The graph of {skill} has {count} {named}."
        if skill == edges["skill"].iloc[0]:
            said += f" {_EFFECT}"
        rows = removal[removal["of_skill"] == skill].to_dict("records")
        said += "".join(_own_removal(row) for row in rows if row["skill"] == skill)
        if others := [row for row in rows if row["skill"] != skill]:
            each = (f"{row['skill']} {describe(row, 'beyond_random', '+.3f')}" for row in others)
            said += f" On other skills' samples, that difference is: {', '.join(each)}."
        found.append(said)
    return found


def _own_removal(row: Row) -> str:
    samples = f"{row['num_eval']} held-out samples"
    if not row["held_out"]:
        samples = f"{row['num_eval']} of the samples that chose these edges"
    verdict = "That does not show that the skill's edges matter more"
    if not row["held_out"]:
        verdict = f"Only {LEAST_TESTED} or more held-out samples can decide which matter more"
    elif row["num_eval"] < LEAST_TESTED:
        verdict = f"It takes {LEAST_TESTED} samples or more to decide which matter more"
    elif row["probability"] + row["random_change"] <= _FLOOR * row["probability"]:
        verdict = "They remove the token too, so this cannot show which edges matter more"
    elif row["p_value"] < 0.05 and row["beyond_random_high"] < 0:
        verdict = "So the skill's edges matter more"
    return (
        f" Without them in the full graph, the mean probability of the model's token goes from "
        f"{row['probability']:.3f} to {row['probability'] + row['change']:.3f} on {samples}, and "
        f"{row['kept']:.0%} keep the token. Random edges between the same layers give "
        f"{row['probability'] + row['random_change']:.3f} and {row['random_kept']:.0%}. {verdict}: "
        f"the difference in probability is {describe(row, 'beyond_random', '+.3f')}."
    )


def findings(tables: Tables) -> list[str]:
    """A sentence for each skill, then the paper's three claims where the skills allow."""
    found = []
    skills = tables["skills"]
    for row in skills.itertuples():
        text = f"{row.skill}: {row.graph_edges:,} skill edges"
        if pd.notna(row.paths):
            text += f" and {row.paths:,.0f} skill paths"
        text += f" above {row.delta:g}, on {row.num_kept:,} of {row.num_samples:,} samples."
        if dropped := getattr(row, "num_dropped", 0):
            text += f" {dropped:,} more were dropped first, as the empty graph keeps their token."
        if row.num_kept == 1:
            text += " One sample gives no interval, and its edges are no evidence of a skill."
        if pd.notna(row.held_out_effect):
            text += (
                f" Their mean effect is {row.effect:.2f}; on held-out samples it is "
                f"{row.held_out_effect:.2f} within the cluster and {row.all_held_out_effect:.2f} "
                "over all."
            )
        if pd.notna(row.split_half_jaccard):
            text += f" Two halves' graphs have a Jaccard overlap of {row.split_half_jaccard:.2f}."
        found.append(text)
    for name, layers in (("depth", "without the last"), ("depth_with_last", "with the last")):
        rows = skills.reindex(columns=["skill", name, f"{name}_low", f"{name}_high"]).dropna()
        depths = [f"{row['skill']} {describe(row, name, '.1f')}" for _, row in rows.iterrows()]
        if len(depths) > 1:
            found.append(f"The mean layer of receivers, {layers}: {', '.join(depths)}.")
    if "overlap" in tables:
        rank = {name: index for index, name in enumerate(skills["skill"])}
        contained = tables["overlap"].set_index(["skill", "other"])["contained"]
        for row in tables["overlap"].dropna(subset="contained").itertuples():
            if row.other in ("previous_token", "induction") and rank[row.other] < rank[row.skill]:
                found.append(
                    f"{row.skill} contains {describe(row._asdict(), 'contained', '.0%')} of the "
                    f"edges of {row.other}; chance is {row.chance:.0%} given their layers, and "
                    f"{row.chance_by_receiver:.0%} given their receivers."
                )
                if pd.notna(share := contained[row.other, row.skill]):
                    found[-1] += f" Of its own edges, {share:.0%} lie in the graph of {row.other}."
    if "removal" in tables:
        own = tables["removal"].query("skill == of_skill and edges_removed > 0")
        for skill, part in own.groupby("skill", sort=False):
            kept = dict(zip(part["removed"], part["kept"], strict=True))
            found.append(
                f"Without its skill graph, {kept['skill graph']:.0%} of {part['num_eval'].iloc[0]} "
                f"pruned graphs of {skill} keep their token; without as many random edges, "
                f"{kept['as many at random']:.0%}."
            )
    return found
