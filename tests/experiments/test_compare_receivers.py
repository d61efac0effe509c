import pandas as pd
import pytest

from experiments import compare_receivers


def test_only_a_skills_own_key_receivers_count():
    """In the paper's Table 4, induction has [4, 12] and [3, 14], and not [4, 11]."""
    receivers = pd.DataFrame(
        [
            ("induction", "a4.h11", True),
            ("induction", "a4.h10", True),
            ("induction", "a3.h0+m3", False),
            ("icl_qa", "a3.h0+m3", True),
        ],
        columns=["skill", "name", "key"],
    )
    table = compare_receivers.compare(receivers, ["induction", "icl_qa"])
    assert table[["paper", "run", "both", "names"]].to_numpy().tolist() == [
        [11, 2, 1, "a4.h11"],
        [22, 1, 1, "a3.h0+m3"],
    ]
    assert table["p_value"].tolist() == pytest.approx([1 - 264 / 275 * 263 / 274, 22 / 275])
