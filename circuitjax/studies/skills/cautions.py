"""What limits a skill study's findings, in sentences made from its tables."""

from circuitjax.runs.tables import Tables
from circuitjax.studies.skills.clustering import MOST_RESAMPLED

_FEW_SAMPLES = 30
_LOW_JACCARD = 0.25


def cautions(tables: Tables) -> list[str]:
    """Empty or unstable graphs, few samples, and removals that show little."""
    skills, found = tables["skills"], []
    if empty := skills["skill"][skills["graph_edges"] == 0].tolist():
        found.append(
            f"No edge of {', '.join(empty)} is shown to be above delta. More samples may show "
            "some, and thresholds.csv has the counts at other values."
        )
    skills = skills[skills["graph_edges"] > 0]
    if few := skills["skill"][skills["num_kept"] < _FEW_SAMPLES].tolist():
        found.append(
            f"{', '.join(few)} {'rests' if len(few) == 1 else 'rest'} on under {_FEW_SAMPLES} "
            "samples, so other samples may give other edges."
        )
    if unstable := skills["skill"][skills["split_half_jaccard"] < _LOW_JACCARD].tolist():
        found.append(
            f"Two halves of the samples of {', '.join(unstable)} give mostly different edges, so "
            "other samples would give another graph."
        )
    clustered = skills["num_samples"] - skills["num_held_out"]
    if (clustered[skills["num_reclustered"] > 0] > MOST_RESAMPLED).any():
        found.append(
            f"Each resample clusters only {MOST_RESAMPLED:,} samples, so the intervals of a skill "
            "with more are wider than 95% intervals. With --nocluster they use every sample."
        )
    if "removal" in tables:
        intact = tables["removal"].query("removed == 'nothing' and kept < 1")
        if len(intact):
            found.append(
                f"Some graphs of {', '.join(intact['skill'])} lose the model's token with nothing "
                "removed. Were they searched on this model?"
            )
        for row in tables["removal"].query("removed == 'everything' and kept > 0.25").itertuples():
            found.append(
                f"{row.kept:.0%} of {row.skill} outputs survive with every edge removed, so those "
                "samples say little about any edge. A new search with --drop_weak draws others."
            )
    return found
