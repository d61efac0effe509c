"""Ask whether each task's circuits recur, whether they matter, and whether they are its own.

circuitjax reuse --model=openai-community/gpt2 --tasks=ioi,greater_than --out=runs/reuse \\
    --num_examples=100 --num_eval=50 --ablation_top_k=10 --ablation_thresholds=95

Run it again with another --top_k, --thresholds or --parts: saved scores and ablations are reused.
"""

import dataclasses
import warnings
from typing import TYPE_CHECKING

from absl import flags

from circuitjax.cli import options
from circuitjax.cli.declare import Flag, definer, flags_of
from circuitjax.errors import Caution
from circuitjax.studies.reuse.settings import CHOICES, ReuseSettings

if TYPE_CHECKING:
    from circuitjax.models.model import LazyModel
    from circuitjax.studies.reuse.study import ReuseStudy

_METHOD = options.method_flag(CHOICES["method"])
_SETTINGS = flags_of(ReuseSettings) | {
    "method": _METHOD._replace(
        default=str, help=f"{_METHOD.help} By default secant, or eap under a preset."
    ),
    "ig_steps": options.METHOD_OPTIONS["ig_steps"],
    "ig_over": options.METHOD_OPTIONS["ig_over"],
    "dictionary": options.DICTIONARY._replace(
        help="Adds circuits of a sparse autoencoder's features. It is given as for `attribute`."
    ),
}
# All the flags but the model's. The experiments that run this study have them too.
STUDY_FLAGS = {
    "tasks": Flag(list, "Built-in tasks, hub data sets, pair files or NAME=FILE.", required=True),
    **options.OUT,
    **options.MESSAGES,
    **_SETTINGS,
}
define = definer(options.MODEL | STUDY_FLAGS)


def run(values: flags.FlagValues) -> None:
    """Does what the folder lacks, and prints the findings."""
    settings = settings_of(values)

    from circuitjax.cli import loading
    from circuitjax.reports.reuse import reuse_answer, reuse_findings

    source = loading.find_model(values)
    warnings.simplefilter("ignore", Caution)
    if tables := loading.run_or_plan(values, source, job_of(values, source, settings)):
        said = [*reuse_answer.answer(tables), *reuse_findings.findings(tables)]
        options.print_findings(said, reuse_findings.cautions(tables))
        loading.report(values, "The tables")


def settings_of(values: flags.FlagValues) -> ReuseSettings:
    """The settings that the flags give."""
    return ReuseSettings(**options.named(values, _SETTINGS))


def job_of(values: flags.FlagValues, source: "LazyModel", settings: ReuseSettings) -> "ReuseStudy":
    """The study that the flags give. With --prompt_tokens, each task's pairs are placeholders."""
    from circuitjax.cli import loading
    from circuitjax.studies.reuse.study import ReuseStudy

    tasks = values.tasks
    if values.prompt_tokens:
        held_out = 200 if values.num_eval is None else values.num_eval
        task = loading.placeholder_task(values, source, values.num_examples or 1000, held_out)
        tasks = [dataclasses.replace(task, name=f"task{number}") for number in range(len(tasks))]
    return ReuseStudy.of(source, tasks, settings)
