"""Score every node, edge or neuron of a model on a task. A part that helps is negative.

circuitjax attribute --model=openai-community/gpt2 --task=ioi --level=edge --out=runs/ioi
"""

import dataclasses
import shutil
import warnings
from typing import TYPE_CHECKING

from absl import flags

from circuitjax.cli import options, task_flags
from circuitjax.errors import InputWarning
from circuitjax.method import CHOICES, OPTIONS, Method

if TYPE_CHECKING:
    from circuitjax.models.model import Source
    from circuitjax.runs.folder import Run
    from circuitjax.runs.progress import Clock
    from circuitjax.scores import Scores
    from circuitjax.studies.attribute import Job
    from circuitjax.tasks.task import Task

_SEARCHED_EXAMPLES = 8
_STATE = "state"
_SCORES = {
    "eap": "(corrupted - clean) . gradient on the clean run",
    "eap_ig": "(corrupted - clean) . mean gradient on runs between the two",
    "exact": "the change in the metric when the part alone is replaced",
    "acdc": "minus the rise in the distance from the model when the part was tried",
    "learned": "minus the reciprocal of the learned rank",
    "greedy": "minus the lead that a top token lost when a kept part was tried",
}


def define(values: flags.FlagValues) -> None:
    """The command's flags."""

    def choice(name: str, about: str) -> None:
        flags.DEFINE_enum(name, getattr(Method, name), CHOICES[name], about, values)

    options.define_model(values)
    task_flags.define(values)
    values["num_examples"].help += f" acdc and greedy generate {_SEARCHED_EXAMPLES}."
    options.define_out(values)
    flags.DEFINE_enum("level", "node", ["node", "edge", "neuron"], "What to score.", values)
    about = "Keep each example's scores. At node level they are kept if the method has them."
    flags.DEFINE_bool("per_example", False, about, values)
    about = "At edge level, one k and v reader for each kv head, not for each query head."
    flags.DEFINE_bool("shared_kv", False, about, values)
    options.define_count(values, "top", 10, "How many scores to print.", least=0)

    flags.DEFINE_enum("method", "eap", CHOICES["name"], "How to score.", values)
    options.define_integration(values)
    options.define_count(values, "top_n", None, "exact: by default all nodes, or 100 edges.")
    choice("against", "exact: the approximation that picks the parts and is compared.")
    about = "acdc: a part goes if that adds less than this to the distance from the model."
    flags.DEFINE_float("threshold", Method.threshold, about, flag_values=values)
    choice("objective", "learned: match the model's metric, or maximize it.")
    about = "learned: the share of parts to remove. By default one ranking serves all sizes."
    flags.DEFINE_float("sparsity", None, about, flag_values=values)
    options.define_count(values, "train_steps", Method.train_steps, "learned: batches to train on.")
    choice("ablation", "exact, acdc, learned and greedy: what a removed part carries.")


def run(values: flags.FlagValues) -> None:
    """Checks the input, scores it unless the folder holds the result, and prints the top scores."""
    task_flags.check(values)
    names = {name for each in OPTIONS.values() for name in each} - {"seed"}
    method = Method(values.method, **options.named(values, names | {*OPTIONS[values.method]}))

    from circuitjax.runs import folder, progress
    from circuitjax.scores import Scores
    from circuitjax.studies.attribute import Job
    from circuitjax.tasks.sources import GENERATED, ON_HUB

    clock = progress.Clock()
    few = _SEARCHED_EXAMPLES if method.is_search and values.task in GENERATED + ON_HUB else None
    with clock.loading():
        source = options.find_model(values)
        task = task_flags.load_task(values, source, num_examples=values.num_examples or few)
    how = values.per_example or None, values.shared_kv, values.batch_size
    job = Job.of(source, task, values.level, method, task_flags.load_metric(values), *how)
    settings = options.model_settings(source) | task_flags.settings(values, task, job.pairs.metric)
    settings |= method.settings()
    settings |= {"level": job.level, "per_example": job.per_example, "shared_kv": job.shared_kv}
    if method.name == "learned":  # Other methods' results do not depend on their batches.
        settings["batch_size"] = job.batch_size
    with folder.open_run(values.out, "attribute", settings) as current:
        if current.finished and (current.folder / "scores.npz").exists():
            print("This run is already finished.")
            _print(Scores.load(current.folder), values.top)
        else:
            _attribute(current, source, task, job, clock, values.top)
    print(f"\nThe scores and report.html are in {values.out}")


def _attribute(
    current: "Run", source: "Source", task: "Task", job: "Job", clock: "Clock", top: int
) -> None:
    from circuitjax.runs import files
    from circuitjax.studies.audit import audit

    metric = job.pairs.metric
    with clock.loading():
        model = source.load()
    with clock.computing():
        is_own = metric.name == "kl" or job.method.name == "greedy"
        found = audit(model, task, None if is_own else metric.function or metric.name)
        print(f"{model.name} on {task.name}: {found}", flush=True)
        for concern in found.concerns():
            warnings.warn(concern, InputWarning, stacklevel=1)
        scores = job.run(model, current.folder / _STATE, progress=True)
    scores.save(current.folder / "scores.npz")
    _print(scores, top)
    files.write_table(current.folder / "scores.csv", scores.to_frame())
    agreement = {} if scores.estimate is None else {"agreement": scores.agreement()}
    current.record(
        conventions={
            "score": f"{_SCORES[job.method.name]}; a helpful part is negative",
            "ranking": "absolute",
            "matmul_precision": "highest",
        },
        model_commit=model.commit,
        task=task.name,
        architecture=dataclasses.asdict(model.config),
        batch_size=job.batch_size,
        num_examples=len(task.examples),
        left_out=dict(task.left_out),
        warnings=[*task.warnings, *found.concerns()],
        audit=dataclasses.asdict(found),
        timing=clock.timing,
        **agreement,
    )

    from circuitjax.reports import draw

    draw.write_report(current.folder)
    current.record(finished=True)
    shutil.rmtree(current.folder / _STATE, ignore_errors=True)


def _print(scores: "Scores", count: int) -> None:
    top = scores.top(count)
    if top:
        print(f"\nThe largest of {len(scores.names):,} {scores.level} scores (negative helps):")
    for name, score in top.items():
        print(f"  {name:<{max(map(len, top))}}  {score:+.4f}", flush=True)
    if scores.kept is not None or scores.estimate is not None:
        from circuitjax.reports.attribute import method_findings

        print("", *method_findings(scores), sep="\n")
