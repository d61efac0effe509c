"""The top features of some scores, each with its tokens."""

import json
from typing import TYPE_CHECKING

import numpy as np

from circuitjax.results.scores import Scores

if TYPE_CHECKING:
    import pandas as pd


def feature_table(scores: Scores) -> "pd.DataFrame":
    """`name`, `score`, `fires_on` and `promotes`. Each token is quoted, so that its spaces show."""
    import pandas as pd

    def quoted(token: str) -> str:
        return json.dumps(token, ensure_ascii=False)

    def firing(tokens_X: np.ndarray, activations_X: np.ndarray) -> str:
        pairs = zip(tokens_X, activations_X, strict=True)
        return ", ".join(f"{quoted(token)} ({size:.3g})" for token, size in pairs if size > 0)

    columns = {
        "name": scores.described,
        "score": [scores[name] for name in scores.described],
        "fires_on": list(map(firing, scores.fires_on, scores.fires_on_activation)),
        "promotes": [", ".join(map(quoted, tokens_X)) for tokens_X in scores.promotes],
    }
    return pd.DataFrame(columns)
