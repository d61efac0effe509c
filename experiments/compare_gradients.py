"""Compares the gradient methods' edge circuits, node scores and time, on several models and tasks.

python experiments/compare_gradients.py --out=runs/gradients

The same command carries on from what it has saved. Keep the machine quiet for the part `time`.
"""

import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from absl import flags

import circuitjax
from circuitjax import intervals, storage
from circuitjax.api.evaluation import areas
from circuitjax.cli import binary, options
from circuitjax.cli.declare import Flag, definer
from circuitjax.requests.method import GRADIENT_METHODS

if TYPE_CHECKING:
    from circuitjax import Model, Task
    from circuitjax.passes.loop import State

_TRIALS = [
    *(f"openai-community/gpt2:{task}" for task in ("ioi", "greater_than", "induction")),
    *(f"EleutherAI/pythia-70m:{task}" for task in ("ioi", "greater_than", "induction")),
    "EleutherAI/pythia-160m:ioi",
    "HuggingFaceTB/SmolLM2-135M-Instruct:ioi",
]
_METHODS = ["eap", "relp", "gim", "eap_ig", "secant"]
_PARTS = ["circuits", "time"]
_SMALL_SIZES = 4  # MIB's first sizes: 0.1%, 0.2%, 0.5% and 1% of the edges.

FLAGS = {
    **options.REQUIRED_OUT,
    "trials": Flag(_TRIALS, "The models and tasks, each as MODEL:TASK."),
    "method": Flag(_METHODS, "A method to compare.", GRADIENT_METHODS, repeated=True),
    "part": Flag(_PARTS, "What to measure.", tuple(_PARTS), repeated=True),
    "num_examples": Flag(128, "How many pairs to score.", least=2),
    "num_eval": Flag(64, "How many other pairs to test the circuits on.", least=2),
    "align": options.TASK["align"],
}
define = definer(FLAGS)


def run(values: flags.FlagValues) -> None:
    """Writes trials.csv with a row for each trial and method, and prints their means."""
    import pandas as pd

    from circuitjax.runs.workspace import Workspace

    out, rows = Path(values.out).expanduser(), []
    for trial in values.trials:
        name, _, source = trial.rpartition(":")
        model = circuitjax.load_model(name)
        sizes = options.named(values, ("num_examples", "num_eval", "align"))
        task = circuitjax.load_task(model, source, **sizes)
        label = "-".join(map(str, [Path(name).name, task.name, *sizes.values()]))
        saved = Workspace(out / label)
        for method in values.method:
            row = {"model": name, "task": task.name, "method": method}
            if "circuits" in values.part:
                exact = saved.once("exact", functools.partial(_exact, model, task))
                found = saved.once(method, functools.partial(_circuits, model, task, method))
                row |= _statistics(found, exact)
            if "time" in values.part:
                timed = saved.once(f"{method}-time", functools.partial(_time, model, task, method))
                row["seconds"] = float(timed["seconds"])
            rows.append(row)
    table = pd.DataFrame(rows)
    storage.write_table(out / "trials.csv", table)
    shown = table.loc[:, ~table.columns.str.endswith(("_low", "_high"))]
    print(shown.round(3).to_string(index=False), end="\n\n")
    print(shown.groupby("method", sort=False).mean(numeric_only=True).round(3).to_string())


def _exact(model: "Model", task: "Task") -> "State":
    scores = circuitjax.attribute(model, task, method="exact")
    return {"names": scores.names, "nodes": scores.per_example}


def _circuits(model: "Model", task: "Task", method: str) -> "State":
    """Each example's node scores, and its metric in each circuit of the two curves."""
    from circuitjax.results.scores import scored_parts

    scores = circuitjax.attribute(model, task, level="edge", method=method, per_example=True)
    edges, circuit = scored_parts(scores), circuitjax.Circuit.of(scores)
    masks = [
        circuit.select(top_n=int(size), ranking=ranking).connected().kept
        for ranking in ("helpful", "absolute")
        for size in areas.THOUSANDTHS[:-1] * edges.size // 1000
    ]
    masks += [np.zeros(edges.size, bool), np.ones(edges.size, bool)]
    held_out = dataclasses.replace(task, examples=task.held_out)
    metric_MB = circuitjax.patch(model, held_out, np.stack(masks), level="edge")
    nodes = [np.bincount(edges.graph.edges[0], row)[1:] for row in scores.per_example]
    return {"nodes": np.array(nodes), "metric": np.asarray(metric_MB)}


def _time(model: "Model", task: "Task", method: str) -> "State":
    """The seconds of mean edge scores, less those of compiling."""
    from circuitjax.runs.progress import Clock

    with Clock() as clock:
        circuitjax.attribute(model, task, level="edge", method=method, progress=False)
    return {"seconds": clock.timing["compute_s"]}


def _statistics(found: "State", exact: "State") -> dict[str, float]:
    """Each figure, with its 95% interval over the pairs."""
    values_MB = found["metric"].astype(float)
    curves_IM = areas.faithfulness(values_MB, values_MB[-2], values_MB[-1], seed=0)
    helpful_IX, absolute_IX = (
        np.hstack([each_IX, curves_IM[:, -1:]]) for each_IX in np.split(curves_IM[:, :-2], 2, 1)
    )
    count, is_head_E = len(exact["nodes"]), np.strings.startswith(exact["names"], "a")
    weights_IB = np.vstack([np.ones(count), intervals.draw_resamples(count, areas.RESAMPLES, 0)])

    def correlation(chosen_E: np.ndarray) -> np.ndarray:
        ours_IE, exact_IE = (weights_IB @ each["nodes"][:, chosen_E] for each in (found, exact))
        return np.array([np.corrcoef(*pair)[0, 1] for pair in zip(ours_IE, exact_IE, strict=True)])

    figures = {
        "faithfulness": absolute_IX[:, :_SMALL_SIZES].mean(1),
        "cpr": areas.cpr(helpful_IX),
        "cmd": areas.cmd(absolute_IX),
        "heads": correlation(is_head_E),
        "mlps": correlation(~is_head_E),
    }
    return {k: v for each in figures.items() for k, v in areas.with_interval(*each).items()}


if __name__ == "__main__":
    binary.run(__doc__, define, run)
