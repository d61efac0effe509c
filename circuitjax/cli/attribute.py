"""Score every node, edge, neuron or feature of a model on a task. A part that helps is negative.

circuitjax attribute --model=openai-community/gpt2 --task=ioi --level=edge --out=runs/ioi
"""

from typing import TYPE_CHECKING

from absl import flags

from circuitjax.cli import options
from circuitjax.cli.declare import Flag, definer
from circuitjax.requests.calls import AttributeRequest
from circuitjax.requests.method import METHODS, Method, is_signed

if TYPE_CHECKING:
    from circuitjax.api.attribute import Attribute
    from circuitjax.models.model import LazyModel
    from circuitjax.results.scores import Scores

_SEARCHED_EXAMPLES = 8
_SEARCHES = " and ".join(name for name, row in METHODS.items() if row.is_search)
_PAIRS_HELP = (
    f"{options.PAIRS['num_examples'].help} For {_SEARCHES} on a built-in task, the default is "
    f"{_SEARCHED_EXAMPLES}."
)

FLAGS = {
    **options.MODEL,
    **options.TASK,
    **options.command_flags(AttributeRequest),
    "num_examples": options.PAIRS["num_examples"]._replace(help=_PAIRS_HELP),
    "top": Flag(10, "How many of the largest scores to print.", least=0),
    "show": Flag([], "The names of more parts whose scores to print, such as a9.h9,m0."),
    "method": options.method_flag(METHODS),
    **options.METHOD_OPTIONS,
    "seed": options.PAIRS["seed"],  # The task and the method share it.
}
define = definer(FLAGS)


def run(values: flags.FlagValues) -> None:
    """Checks the input, scores it unless the folder holds the result, and prints the top scores."""
    name, method = options.task_name(values), method_of(values)

    from circuitjax.cli import loading
    from circuitjax.parts.kinds import Edges, Nodes, Stream
    from circuitjax.reports.attribution.attribute import method_findings
    from circuitjax.results.scores import by_node, is_stream

    source = loading.find_model(values)
    job = job_of(values, method, source, name)
    parts = job.scorer.parts
    # Only under a gradient method is a node's score the sum of its edges'.
    has_sums = values.level == Edges.level and not method.uses_masks
    nodes = [name for name in values.show if has_sums and not {"@", ">"} & set(name)]
    node_indices = Nodes(parts.graph).find(nodes)  # An unknown name is refused before the work.
    for each in (name for name in values.show if name not in nodes):
        kind = parts if "@" in each else parts.whole
        (Stream(parts.graph, parts.places) if is_stream(each) else kind).find([each])
    if scores := loading.run_or_plan(values, source, job):
        sums = dict(zip(nodes, by_node(scores).ravel()[node_indices], strict=True)) if nodes else {}
        _print(scores, values.top, values.show, sums)
        if findings := method_findings(scores, is_aligned=job.scorer.pairs.is_aligned):
            print("", *findings, sep="\n")
        del job, source  # This frees the weights before the report is drawn.
        loading.report(values, "The scores")


def method_of(values: flags.FlagValues) -> Method:
    """The method that the flags give."""
    given = options.named(values, options.METHOD_OPTIONS)
    if "seed" not in METHODS[values.method].options:  # Then --seed is only the task's.
        del given["seed"]
    return Method(values.method, **given)


def job_of(
    values: flags.FlagValues, method: Method, source: "LazyModel", name: str | None
) -> "Attribute":
    """The job that the flags give, on the task of that name or file."""
    from circuitjax.api.activity import RecordingAttribute
    from circuitjax.cli import loading
    from circuitjax.tasks.sources import BUILT_IN

    few = _SEARCHED_EXAMPLES if method.is_search and name in (*BUILT_IN, None) else None
    task = loading.load_task(values, source, name, num_examples=values.num_examples or few)
    given = {"metric": loading.load_metric(values), "per_example": values.per_example or None}
    return RecordingAttribute(
        source, task, options.request_of(values, AttributeRequest, method=method, **given)
    )


def _print(scores: "Scores", count: int, named: list[str], sums: dict[str, float]) -> None:
    _print_top(scores, count, "")
    if scores.spans is not None:
        _print_top(scores.by_place(), count, " by place")
    for name in named:
        if name in sums:
            print(f"  {name}  {sums[name]:+.4f} (the node's score: the sum of its outgoing edges)")
        else:
            print(f"  {name}  {scores[name]:+.4f}" if name in scores else f"  {name}  not scored")


def _print_top(scores: "Scores", count: int, where: str) -> None:
    top = scores.top(count) if scores.mean.any() else {}
    sense = " (negative helps)" if is_signed(scores.method) else ""
    if top:
        print(f"\nThe largest of {len(scores.names):,} {scores.level} scores{where}{sense}:")
    described = [] if scores.described is None else scores.described.tolist()
    for name, score in top.items():
        tokens = _tokens(scores, described.index(name)) if name in described else ""
        print(f"  {name:<{max(map(len, top))}}  {score:+.4f}{tokens}", flush=True)


def _tokens(scores: "Scores", index: int) -> str:
    fires_on, promotes = (
        ", ".join(repr(token) for token in tokens[index, :3].tolist() if token)
        for tokens in (scores.fires_on, scores.promotes)
    )
    return f"  fires on {fires_on or 'no sampled token'}; promotes {promotes}"
