"""Measure how faithful the circuits are that scores select, and export one.

circuitjax evaluate --model=openai-community/gpt2 --task=ioi --scores=runs/ioi --out=runs/ioi-eval

With --num_eval, the held-out pairs are evaluated: give `attribute` the same.
"""

import hashlib
import textwrap
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from circuitjax.cli import options, task_flags
from circuitjax.errors import InputError, InputWarning
from circuitjax.method import ABLATIONS, Method

if TYPE_CHECKING:
    from circuitjax.circuit import Circuit
    from circuitjax.runs.folder import Run
    from circuitjax.studies.faithfulness import Evaluation

_SELECTION = "top_n", "threshold", "greedy", "ranking"
_RESULTS = "faithfulness.csv", "summary.json", "circuit.json", "circuit.dot"
_CONVENTIONS = {
    "faithfulness": "(circuit - empty) / (model - empty), of the mean metric",
    "cpr": "ranked by helpfulness",
    "cmd": "ranked by absolute score",
    "circuit.json": "a helpful part is positive",
    "matmul_precision": "highest",
}


def define(values: flags.FlagValues) -> None:
    """The command's flags."""
    options.define_model(values)
    task_flags.define(values)
    flags.DEFINE_string("scores", None, "The folder of a run of `attribute`.", values)
    flags.DEFINE_string("circuit", None, "A graph JSON of EAP-IG, instead of --scores.", values)
    about = "The sign of helpful parts in that file. With auto, both are tried."
    flags.DEFINE_enum("helpful", "auto", ["auto", "positive", "negative"], about, values)
    options.define_out(values)
    options.define_count(values, "top_n", None, "Select the circuit of this many parts.", least=0)
    about = "Select the parts whose score is at least this large in size."
    flags.DEFINE_float("threshold", None, about, flag_values=values)
    flags.DEFINE_bool("greedy", False, "With --top_n, grow the circuit from the logits.", values)
    about = "What the selection puts first: the largest scores, or the most helpful."
    flags.DEFINE_enum("ranking", "absolute", ["absolute", "helpful"], about, values)
    flags.DEFINE_enum(
        "ablation", Method.ablation, ABLATIONS, "What a removed part carries.", values
    )
    flags.DEFINE_list("sizes", [], "More sizes for the curve, beside MIB's ten.", values)
    options.define_count(values, "num_random", 3, "Random rankings in the baseline.", least=0)


def run(values: flags.FlagValues) -> None:
    """Evaluates unless the folder holds the result, and prints the findings."""
    task_flags.check(values)
    if bool(values.scores) == bool(values.circuit):
        raise InputError("Give either --scores=DIR or --circuit=FILE.")
    if (values.scores or "").lower().endswith((".json", ".gz")):
        raise InputError(f"Give a graph such as {values.scores} as --circuit.")
    if not all(size.strip().isdecimal() for size in values.sizes):
        raise InputError("Write --sizes as whole numbers, such as 100,250.")

    from circuitjax.circuit import Circuit
    from circuitjax.patching.pairs import Pairs
    from circuitjax.reports import draw, evaluate
    from circuitjax.runs import folder, progress
    from circuitjax.scores import Scores
    from circuitjax.studies import faithfulness

    clock, selection = progress.Clock(), options.named(values, _SELECTION)
    how = selection | options.named(values, ("ablation", "num_random", "seed"))
    how["sizes"] = sorted({int(size) for size in values.sizes})
    with clock.loading():
        given = (
            Scores.load(values.scores)
            if values.scores
            else Circuit.load(values.circuit, helpful=values.helpful)
        )
        circuit = Circuit.of(given) if isinstance(given, Scores) else given
        source = options.find_model(values)
        faithfulness.check(source.config, circuit, how["sizes"], values.num_random, **selection)
        task = task_flags.load_task(values, source)
    metric = task_flags.load_metric(values)
    resolved = Pairs.of(source.config, task, metric).metric
    settings = options.model_settings(source) | task_flags.settings(values, task, resolved)
    settings |= how | {"scores": _digest(circuit), "oriented": circuit.oriented}
    with folder.open_run(values.out, "evaluate", settings) as current:
        if not (current.finished and all((current.folder / name).exists() for name in _RESULTS)):
            doubts = _doubts(values.scores, settings)
            for doubt in doubts:
                warnings.warn(doubt, InputWarning, stacklevel=1)
            with clock.loading():
                model = source.load()
            with clock.computing():
                found = faithfulness.evaluate(
                    model, task, given, metric=metric, batch_size=values.batch_size, **how
                )
            _write(current, found)
            current.record(
                conventions=_CONVENTIONS,
                model_commit=source.commit,
                task=task.name,
                method=given.method if isinstance(given, Scores) else Path(values.circuit).name,
                num_examples=found.summary["num_examples"],
                left_out=dict(task.left_out),
                warnings=[*task.warnings, *doubts],
                timing=clock.timing,
                finished=True,
            )
        for finding in evaluate.findings(evaluate.read_summary(current.folder)):
            print(textwrap.fill(finding, 100, initial_indent="- ", subsequent_indent="  "))
        draw.ensure_report(current.folder)
    print(f"\nThe curve, the circuit and report.html are in {values.out}")


def _write(current: "Run", found: "Evaluation") -> None:
    from circuitjax.runs import files

    curve, summary, graph, drawing = (current.folder / name for name in _RESULTS)
    files.write_table(curve, found.curve)
    files.write_json(summary, found.summary)
    found.circuit.save(graph)
    found.circuit.save(drawing)


def _digest(circuit: "Circuit") -> str:
    return hashlib.sha256(circuit.scores.tobytes() + circuit.kept.tobytes()).hexdigest()[:16]


def _doubts(scores: str | None, settings: dict[str, Any]) -> list[str]:
    """What the scores' own run says against this evaluation of them."""
    from circuitjax.runs.folder import MANIFEST, read_manifest
    from circuitjax.tasks.sources import GENERATED

    if not scores or not (Path(scores).expanduser() / MANIFEST).exists():
        return []
    before = read_manifest(scores).get("settings", {})
    doubts = []
    if before.get("model_commit") != settings["model_commit"]:
        doubts.append(f"The scores were made with other weights, of {before.get('model')}.")
    old, new = before.get("task", {}), settings["task"]
    for name, then, now in (
        ("ablation", before.get("ablation", Method.ablation), settings["ablation"]),
        ("bos", old.get("bos"), new["bos"]),
    ):
        if then != now:
            doubts.append(f"The scores were made with --{name}={then}, and this run has {now}.")
    redrawn = new["source"] in GENERATED and old.get("seed") != new["seed"]
    alike = old.get("source") == new["source"] and not redrawn
    if alike and not 0 < new["num_eval"] <= old.get("num_eval", 0):
        doubts.append(
            "Some of these pairs were used to make the scores, which flatters them. To evaluate "
            "on others, give both commands the same --num_eval."
        )
    return doubts
