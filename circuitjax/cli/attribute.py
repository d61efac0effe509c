"""Score every node, edge or neuron of a model on a task. A part that helps is negative.

circuitjax attribute --model=openai-community/gpt2 --task=ioi --level=edge --out=runs/ioi
"""

import dataclasses
import pkgutil
import runpy
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from circuitjax.cli import options
from circuitjax.errors import InputError, InputWarning

if TYPE_CHECKING:
    from circuitjax.circuit import Scores
    from circuitjax.models.model import Source
    from circuitjax.runs.folder import Run
    from circuitjax.runs.progress import Clock
    from circuitjax.tasks.task import Task

_TASK_FLAGS = "num_examples", "num_eval", "seed", "bos", "counterfactual", "digits", "skip_invalid"
_CONVENTIONS = {
    "score": "(corrupted - clean) . gradient on the clean run; a helpful part is negative",
    "ranking": "absolute",
    "matmul_precision": "highest",
}


def define(values: flags.FlagValues) -> None:
    """The command's flags."""
    options.define_model(values)
    flags.DEFINE_string("task", None, "A built-in task, such as ioi or greater_than.", values)
    flags.DEFINE_string("data", None, "A file of prompt pairs, instead of --task.", values)
    options.define_out(values)
    flags.DEFINE_enum("level", "node", ["node", "edge", "neuron"], "What to score.", values)
    flags.DEFINE_enum("method", "eap", ["eap"], "How to score it.", values)
    about = (
        "logit_diff, logprob, prob_diff, or your own as FILE.py:FUNCTION. By default the task's."
    )
    flags.DEFINE_string("metric", None, about, values)
    about = "Keep each example's scores. Always on at node level."
    flags.DEFINE_bool("per_example", False, about, values)
    about = "At edge level, one k and v reader for each kv head, not for each query head."
    flags.DEFINE_bool("shared_kv", False, about, values)
    about = "By default 256 generated pairs, or all rows of a file."
    options.define_count(values, "num_examples", None, about)
    options.define_count(values, "num_eval", 0, "Pairs held out before those.", least=0)
    flags.DEFINE_string("counterfactual", None, "Which one of a MIB data set's to use.", values)
    about = "Leave out, and record, the rows that cannot be used."
    flags.DEFINE_bool("skip_invalid", False, about, values)
    options.define_count(values, "digits", 2, "Of the numbers in the addition task.")
    options.define_bos(values)
    options.define_count(values, "seed", 0, "Of generated pairs.", least=0)
    options.define_count(values, "batch_size", None, "By default chosen from the device's memory.")
    options.define_count(values, "top", 10, "How many scores to print.", least=0)


def run(values: flags.FlagValues) -> None:
    """Checks the input, scores it unless the folder holds the result, and prints the top scores."""
    if (values.task is None) == (values.data is None):
        raise InputError("Give either --task=NAME or --data=FILE.")

    from circuitjax.circuit import Scores
    from circuitjax.runs import folder, progress
    from circuitjax.tasks import load, metrics

    clock = progress.Clock()
    with clock.loading():
        source = options.find_model(values)
        task = load.load_task(
            source, values.task or values.data, **options.named(values, _TASK_FLAGS)
        )
    metric = _metric(values.metric)
    settings = options.model_settings(source) | {
        "task": load.task_settings(task),
        "level": values.level,
        "method": values.method,
        "metric": values.metric if callable(metric) else metrics.resolve(metric, task).name,
        "metric_code": folder.digest(_source_code(values.metric)) if callable(metric) else None,
        "per_example": values.per_example or values.level == "node",
        "shared_kv": values.shared_kv and values.level == "edge",
    }
    with folder.open_run(values.out, "attribute", settings) as current:
        if current.finished and (current.folder / "scores.npz").exists():
            print("This run is already finished.")
            _print_top(Scores.load(current.folder), values.top)
        else:
            _attribute(values, current, source, task, metric, clock)
    print(f"\nThe scores and report.html are in {values.out}")


def _attribute(
    values: flags.FlagValues,
    current: "Run",
    source: "Source",
    task: "Task",
    metric: Any,
    clock: "Clock",
) -> None:
    from circuitjax.attribution.attribute import attribute, check_fits
    from circuitjax.runs import files
    from circuitjax.studies.audit import audit

    settings = current.manifest["settings"]
    how = {"level": values.level, "metric": metric, "batch_size": values.batch_size}
    check_fits(source.config, source.dtype, task, **how)
    with clock.loading():
        model = source.load()
    with clock.computing():
        found = audit(model, task, metric)
        print(f"{model.name} on {task.name}: {found}", flush=True)
        for concern in found.concerns():
            warnings.warn(concern, InputWarning, stacklevel=1)
        scores = attribute(
            model, task, per_example=settings["per_example"], shared_kv=values.shared_kv, **how
        )
    scores.save(current.folder / "scores.npz")
    _print_top(scores, values.top)
    files.write_table(current.folder / "scores.csv", scores.to_frame())
    current.record(
        conventions=_CONVENTIONS,
        model_commit=model.commit,
        task=task.name,
        architecture=dataclasses.asdict(model.config),
        batch_size=values.batch_size,
        num_examples=len(task.examples),
        left_out=dict(task.left_out),
        warnings=[*task.warnings, *found.concerns()],
        audit=dataclasses.asdict(found),
        timing=clock.timing,
    )

    from circuitjax.reports import draw

    draw.write_report(current.folder)
    current.record(finished=True)


def _metric(flag: str | None) -> Any:
    """A metric's name as it is, or the function that FILE.py:NAME or MODULE:NAME stands for."""
    if flag is None or ":" not in flag:
        return flag
    home, _, name = flag.rpartition(":")
    try:
        found = runpy.run_path(home)[name] if home.endswith(".py") else pkgutil.resolve_name(flag)
    except Exception as error:  # The user's file can raise anything.
        raise InputError(f"Cannot load the metric {flag}: {error!r}") from error
    if not callable(found):
        raise InputError(f"The metric {flag} is not a function.")
    return found


def _source_code(flag: str) -> str:
    """The metric's whole file, so that a run is not taken as finished after an edit to a helper."""
    home = flag.rpartition(":")[0]
    path = home if home.endswith(".py") else getattr(sys.modules.get(home), "__file__", None)
    return Path(path).read_text(encoding="utf-8", errors="replace") if path else ""


def _print_top(scores: "Scores", count: int) -> None:
    top = scores.top(count)
    if top:
        print(f"\nThe largest of {len(scores.names):,} {scores.level} scores (negative helps):")
    for name, score in top.items():
        print(f"  {name:<{max(map(len, top))}}  {score:+.4f}", flush=True)
