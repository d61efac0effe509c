"""Find, for each text, the graph of neurons or features that gives the next token its logit.

circuitjax explain --model=openai-community/gpt2 --text="Rome is the capital of" --out=runs/rome
"""

from absl import flags

from circuitjax.cli import options
from circuitjax.cli.declare import definer
from circuitjax.errors import InputError
from circuitjax.requests.calls import ExplainRequest

_MOST_PRINTED = 10

FLAGS = options.MODEL | options.TEXTS | options.command_flags(ExplainRequest)
define = definer(FLAGS)


def run(values: flags.FlagValues) -> None:
    """Checks every text, makes the graphs that the folder lacks, and prints the findings."""
    options.check_texts(values)

    from circuitjax import storage
    from circuitjax.api.activity import RecordingExplain
    from circuitjax.cli import loading
    from circuitjax.figures.display import ending
    from circuitjax.reports.prompt_graphs.explain import findings

    source = loading.find_model(values)
    texts = loading.load_texts(values, source)
    if texts.targets and values.target is not None:
        raise InputError(f"{values.data} has a column of targets. Leave out --target.")
    request = options.request_of(values, ExplainRequest)
    job = RecordingExplain.of(source, texts, request)
    if (result := loading.run_or_plan(values, source, job)) is None:
        return
    # Only the first process is sure to see the folder.
    for index in range(min(len(result), _MOST_PRINTED)) if storage.is_first_process() else ():
        graph = result[index]
        print(f"{ending(graph.text, 60)!r} -> {graph.target_text!r}: {' '.join(graph.top(5))}")
    print(f"... and {len(result) - _MOST_PRINTED:,} more\n" if len(result) > _MOST_PRINTED else "")
    options.print_findings(findings(result.summary, result.neurons, result.reuse))
    loading.report(values, "The graphs, Neuronpedia's files")
