"""The runs that are stored for each release. Their paths are relative to the release's folder."""

import importlib

from circuitjax.cli import binary
from circuitjax.cli.main import COMMANDS, main

_PAIRS = "--model=model --data=pairs.csv"
_REUSE = "--tasks=pairs.csv --num_eval=2 --batch_size=3 --top_k=30 --thresholds=50"

# Each folder under finished/, and the command that wrote it.
FINISHED = {
    "nodes": f"attribute {_PAIRS}",
    "edges": f"attribute {_PAIRS} --level=edge --per_example --batch_size=2",
    "mean_edges": f"attribute {_PAIRS} --level=edge --shared_kv --batch_size=2",
    "neurons": f"attribute {_PAIRS} --level=neuron --method=eap_ig --metric=logprob",
    "exact": f"attribute {_PAIRS} --method=exact --top_n=4",
    "acdc": f"attribute {_PAIRS} --level=edge --method=acdc --threshold=0.001",
    "learned": f"attribute {_PAIRS} --level=edge --method=learned --train_steps=8",
    "evaluate": f"evaluate {_PAIRS} --scores=finished/edges --num_random=1",
    "reuse": f"reuse --model=model {_REUSE}",
    "prune": "prune --model=model --text=Red --text=fox --batch_size=1",
    "skills": "skills --model=model --skills=triples.csv --nocluster --parts=paths",
    "comparison": "report finished/edges finished/learned",
    "attribution_grid": "attribution_grid --models=model --tasks=pairs.csv",
    "circuit_reuse": f"circuit_reuse --models=model {_REUSE}",
}

# The folders under killed/. Each is the same command, killed halfway through its writing.
KILLED = "edges", "mean_edges", "exact", "acdc", "learned", "evaluate", "reuse", "prune", "skills"


def upgrade_steps(name):
    """The flags that CHANGELOG.md gives for repeating one of these commands."""
    if "reuse" in name:
        return ["--preset=paper", "--nounrelated_control"]
    if name == "evaluate":
        return ["--accept=scored_pairs"]
    if name in ("nodes", "edges", "mean_edges", "attribution_grid"):
        return ["--method=eap"]
    return {"exact": ["--against=eap"], "learned": ["--against=eap_ig"]}.get(name, [])


def run(name, out, *flags):
    program, *arguments = [*FINISHED[name].split(), *flags, f"--out={out}"]
    if program in COMMANDS:
        main([program, *arguments])
    else:
        script = importlib.import_module(f"experiments.{program}")
        binary.run("", script.define, script.run, arguments)
