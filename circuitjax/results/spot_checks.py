"""What a spot check says of a method's estimates."""

from typing import TYPE_CHECKING

import numpy as np

from circuitjax.results.scores import Scores

if TYPE_CHECKING:
    import pandas as pd

# An estimate disagrees if it is off by this share of the larger of itself and the truth. That is a
# factor of 2, or the wrong sign. An error under `_SMALL` of the largest true effect does not count.
_FAR = 0.5
_SMALL = 0.1
# A share of the whole change differs in size from a part's own effect, so it disagrees only if
# their ranks, with or without signs, are this share of the checked parts apart.
_FAR_RANKS = 0.5
_NAMED = 3


def table(scores: Scores, *, by_rank: bool) -> "pd.DataFrame":
    """Each checked part's `name`, `estimate`, `exact` effect, `is_top` and `disagrees`."""
    import pandas as pd

    flat = scores if scores.spans is None else scores.by_place()
    estimate_E = pd.Series(flat.mean, flat.names)[scores.checked].to_numpy()
    exact_E = scores.checked_exact
    error_E, size_E = np.abs(estimate_E - exact_E), np.maximum(abs(estimate_E), abs(exact_E))
    is_far_E = error_E > _FAR * size_E
    if by_rank:
        ranks = [pd.DataFrame([x, abs(x)]).rank(axis=1, pct=True) for x in (estimate_E, exact_E)]
        is_far_E = (ranks[0] - ranks[1]).abs().max().to_numpy() >= _FAR_RANKS
    disagrees_E = is_far_E & (error_E > _SMALL * np.abs(exact_E).max())
    columns = {"name": scores.checked, "estimate": estimate_E, "exact": exact_E}
    return pd.DataFrame(columns | {"is_top": scores.checked_is_top, "disagrees": disagrees_E})


def rule(*, by_rank: bool) -> str:
    """What it means that a score disagrees, as the end of a sentence."""
    if by_rank:
        return "ranks at least half of the checked parts away from its exact effect"
    return "has the wrong sign or is off by more than a factor of 2"


def finding(scores: Scores, *, by_rank: bool) -> str:
    found = table(scores, by_rank=by_rank)
    n_top, both = found["is_top"].sum(), found[["estimate", "exact"]]
    text = f"The {n_top:,} top parts and {len(found) - n_top:,} random ones were patched exactly."
    if not by_rank:
        error = (found["estimate"] - found["exact"]).abs().mean()
        text += f" The scores of {scores.method} are off by {error:.3g} on average."
    if both.nunique().min() > 2:
        correlation = both.corr("spearman" if by_rank else "pearson").iloc[0, 1]
        kind = "rank correlation" if by_rank else "correlation"
        text += f" The {kind} of {scores.method}'s scores with those effects is {correlation:.2f}."
    return text


def concern(scores: Scores, *, by_rank: bool) -> str | None:
    """A warning that names the worst estimates, if any disagrees with exact patching."""
    found = table(scores, by_rank=by_rank)
    wrong = found[found["disagrees"]]
    if wrong.empty:
        return None
    worst = wrong.loc[(wrong["estimate"] - wrong["exact"]).abs().nlargest(_NAMED).index]
    listed = ", ".join(
        f"{row.name} ({row.estimate:+.3g} against {row.exact:+.3g})" for row in worst.itertuples()
    )
    return (
        f"For {len(wrong):,} of {len(found):,} checked parts, the score by {scores.method} "
        f"{rule(by_rank=by_rank)}. The worst: {listed}. The method exact gives each part's effect."
    )
