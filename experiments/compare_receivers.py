"""Compares a run of `circuitjax skills` on GPT-2 with the key receivers of Chen et al.'s Table 4.

python experiments/compare_receivers.py --run=runs/skills --out=runs/receivers

It writes `receivers.csv`, and `attention.csv` and `similarity.csv` for the paper's own receivers
(its Section 6 and Appendix H), whether or not the run found them.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from absl import flags
from scipy import stats

from circuitjax.cli import binary, options
from circuitjax.cli.declare import Flag, definer
from circuitjax.errors import InputError
from circuitjax.memory.edges import MemoryEdges
from circuitjax.models.model import load_model
from circuitjax.studies.skills import key_circuits
from circuitjax.studies.skills.effects import Samples
from circuitjax.studies.skills.records import Records
from circuitjax.studies.skills.settings import SkillSettings

FLAGS = {
    "run": Flag(str, "The folder of the run.", required=True),
    "num_eval": Flag(32, "How many samples of each skill to run the model on.", least=1),
    **options.REQUIRED_OUT,
}
define = definer(FLAGS)

EDGES = MemoryEdges(n_layers=12, n_heads=12)
# Each receiver is written as its layer, a comma and its circuit.
TABLE_4 = {
    "previous_token": "1,8 1,18 1,19 1,20 1,21 2,1 2,7 2,14 2,18 2,20 2,22 2,24 11,1 11,14",
    "induction": "2,14 2,18 2,20 3,14 3,17 4,5 4,12 5,11 6,5 11,1 11,14",
    "icl_sst2": "2,14 2,20 2,22 2,24 3,3 3,4 3,5 3,11 3,14 3,17 4,3 4,5 5,11 8,5 10,10 11,8 11,9 "
    "11,10 11,11",
    "icl_object_counting": "1,19 2,14 2,20 2,24 3,5 3,11 3,14 4,5 4,7 4,9 5,10 6,5 10,9 10,10 "
    "10,11 11,1 11,5",
    "icl_qa": "1,8 1,18 1,19 1,20 1,21 2,14 2,20 2,24 3,1 3,14 4,3 4,5 5,1 5,10 5,11 8,1 8,9 10,5 "
    "10,10 10,12 11,1 11,8",
    "icl_colored_objects": "1,16 1,20 2,20 4,3 4,5 5,3 6,4 6,5 8,9 9,4 9,5 10,2 10,10 10,12 11,2 "
    "11,3 11,4 11,6 11,15",
}


def listed(skill: str) -> list[int]:
    """The paper's receivers, as rows of a mask."""
    places = (map(int, each.split(",")) for each in TABLE_4[skill].split())
    return [layer * EDGES.width + circuit - 1 for layer, circuit in places]


def compare(receivers: pd.DataFrame, skills: list[str]) -> pd.DataFrame:
    """The receivers in both lists, and the chance of so many among as many random ones."""
    rows, possible = [], EDGES.size - EDGES.width  # Layer 0 receives nothing.
    for skill in skills:
        ours = set(receivers["name"][receivers["key"] & (receivers["skill"] == skill)])
        theirs = EDGES.names[listed(skill)].tolist()
        both = [name for name in theirs if name in ours]
        p_value = stats.hypergeom.sf(len(both) - 1, possible, len(theirs), len(ours))
        counts = {"paper": len(theirs), "run": len(ours), "both": len(both), "p_value": p_value}
        rows.append({"skill": skill, **counts, "names": " ".join(both)})
    return pd.DataFrame(rows)


def run(values: flags.FlagValues) -> None:
    """Writes the three tables, and prints the first."""
    folder, out = Path(values.run).expanduser(), Path(values.out).expanduser()
    records = Records.load(folder)
    skills = [skill for skill in TABLE_4 if skill in records.skill]
    if records.edges != EDGES or not skills or records.token_ids is None:
        raise InputError(f"{folder} needs GPT-2's graphs and texts of one of {', '.join(TABLE_4)}.")
    if out.resolve() == folder.resolve():
        raise InputError("Give an --out other than the run, which has tables of the same names.")
    table = compare(pd.read_csv(folder / "receivers.csv"), skills)
    chosen = {
        skill: (Samples(records, np.flatnonzero(records.skill == skill), "paper"), listed(skill))
        for skill in skills
    }
    model, settings = load_model("openai-community/gpt2"), SkillSettings(num_eval=values.num_eval)
    tables = {"receivers": table} | key_circuits.tables_of(model, chosen, settings)
    out.mkdir(parents=True, exist_ok=True)
    for name in "receivers", "attention", "similarity":
        tables[name].to_csv(out / f"{name}.csv", index=False)
    print(table.to_string(index=False, float_format="{:.2g}".format))


if __name__ == "__main__":
    binary.run(__doc__, define, run)
