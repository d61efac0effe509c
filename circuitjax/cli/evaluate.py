"""Select a circuit from scores, measure how much of the model's behaviour it recovers, and draw it.

circuitjax evaluate runs/ioi --top_n=200 --out=runs/ioi-eval

The folder is a run of `attribute`. The model, the task and the held-out pairs are taken from it,
and any flag overrides them. If it held no pairs out, new ones are drawn from a built-in task.
Without a folder, give --model, the pairs, and one of --scores, --circuit and --keep.
"""

from pathlib import Path

from absl import flags

from circuitjax.choices import HELPFUL_SIGNS
from circuitjax.cli import options
from circuitjax.cli.declare import Flag, definer
from circuitjax.doubts import accepting
from circuitjax.errors import InputError
from circuitjax.requests.calls import EvaluateRequest

FLAGS = {
    **options.MODEL,
    **options.command_flags(EvaluateRequest),
    **options.TASK,
    "model": options.MODEL["model"]._replace(required=False),
    "num_examples": options.PAIRS["num_examples"]._replace(
        help="How many pairs to evaluate on where none are held out. By default 64 new ones after "
        "a run's, and otherwise 256, or all of a file."
    ),
    "num_eval": options.PAIRS["num_eval"]._replace(
        help="Evaluate on the pairs that `attribute` set aside with the same --num_eval."
    ),
    "scores": Flag(str, "A run of `attribute`, of which only the scores are taken."),
    "circuit": Flag(str, "A graph in EAP-IG's JSON format, instead of --scores."),
    "keep": Flag([], "A circuit by its parts' names, such as m*,a9.h9@END, instead of --scores."),
    "dictionary": options.DICTIONARY._replace(
        help="For features in --keep, or if a run's dictionaries have moved. "
        + options.DICTIONARY.help
    ),
    "helpful": Flag(
        "auto",
        "The sign of the helpful parts' scores in that graph. auto tries both.",
        HELPFUL_SIGNS,
    ),
}
define = definer(FLAGS)


def run(values: flags.FlagValues, folder: str | None = None) -> None:
    """Evaluates unless the folder holds the result, and prints the findings."""
    _check_flags(values, folder)

    from circuitjax.api.activity import RecordingEvaluate
    from circuitjax.cli import loading
    from circuitjax.cli.scored_run import ScoredRun
    from circuitjax.reports.evaluate import findings
    from circuitjax.results.circuit import Circuit
    from circuitjax.results.scores import Scores
    from circuitjax.tasks.leaks import fingerprints

    if scored := ScoredRun.read(folder) if folder else None:
        scored.fill(values)
    name = options.task_name(values)
    # A faulty file is refused before the model is fetched.
    scores = Scores.load(values.scores) if values.scores else None
    circuit = Circuit.load(values.circuit, helpful=values.helpful) if values.circuit else None
    with accepting(scored.manifest["accepted"] if scored else ()):
        source = loading.find_model(values)
        if scored:
            task, has_scored_pairs = scored.task(values, source)
            if has_scored_pairs and scores:  # They may now be tokenized otherwise.
                scores = scores.with_details(fingerprints=fingerprints(task, task.examples))
        else:
            task = loading.load_task(values, source, name)
        metric = loading.load_metric(values)
        if scored:
            scored.check_metric(metric, task, source)
        if values.keep:
            circuit = Circuit.from_names(source, values.keep, task, dictionary=values.dictionary)
        sizes = [int(size) for size in values.sizes]
        request = options.request_of(
            values, EvaluateRequest, scores=scores or circuit, sizes=sizes, metric=metric
        )
        job = RecordingEvaluate(source, task, request, Path(values.circuit or "a circuit").name)
        if found := loading.run_or_plan(values, source, job):
            options.print_findings(findings(found.summary, found.circuit.places))
            loading.report(values, "The curve, the circuit")


def _check_flags(values: flags.FlagValues, folder: str | None) -> None:
    """Refuses flags that do not name one circuit. By default the folder gives the scores."""
    if not (folder or values.model):
        raise InputError("Give the folder of a run of `attribute`, or else --model and the pairs.")
    if folder and values.scores:
        raise InputError(f"{folder} is the folder of the scores. Leave out --scores.")
    if folder and not (values.circuit or values.keep):
        values["scores"].value = folder
    if sum(map(bool, (values.scores, values.circuit, values.keep))) != 1:
        raise InputError("Give either --scores=DIR or --circuit=FILE, or else --keep=NAMES.")
    if (values.scores or "").lower().endswith((".json", ".gz")):
        raise InputError(f"Give a graph such as {values.scores} as --circuit.")
    if not all(size.strip().isdecimal() for size in values.sizes):
        raise InputError("Write --sizes as whole numbers, such as 100,250.")
