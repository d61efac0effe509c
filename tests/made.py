"""Results made by hand."""

import numpy as np

from circuitjax.results.scores import scores_of


def scores(level, names, mean, per_example=None, **entries):
    """The scores of a file with these entries."""
    entries |= {"level": level, "names": names, "mean": mean, "per_example": per_example}
    return scores_of({name: np.asarray(x) for name, x in entries.items() if x is not None})
