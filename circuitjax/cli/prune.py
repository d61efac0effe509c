"""Find, for each text, a small graph of memory circuits that keeps the model's next token.

circuitjax prune --model=distilbert/distilgpt2 --text="New York" --out=runs/new_york
"""

import sys

from absl import flags

import circuitjax
from circuitjax.cli import options
from circuitjax.cli.declare import definer
from circuitjax.requests.calls import PruneRequest

FLAGS = options.MODEL | options.TEXTS | options.command_flags(PruneRequest)
define = definer(FLAGS)


def run(values: flags.FlagValues) -> None:
    """Checks every text, searches what the folder lacks, and prints a line for each text."""
    options.check_texts(values)

    from circuitjax.api.prune import Prune
    from circuitjax.cli import loading

    source = loading.find_model(values, dtype="float32")
    texts, request = loading.load_texts(values, source), options.request_of(values, PruneRequest)
    if (graphs := loading.run_or_plan(values, source, Prune.of(source, texts, request))) is None:
        return
    _print(graphs)
    loading.report(values, "The graphs")
    if values.criterion == "top" and not graphs.keeps_token.all():
        sys.exit("Error: a graph does not keep the model's token.")


def _print(graphs: "circuitjax.Graphs") -> None:
    from circuitjax.figures.display import ending
    from circuitjax.memory.edges import MemoryEdges
    from circuitjax.reports.memory.prune_findings import findings

    count = MemoryEdges(graphs.n_layers, graphs.n_heads).count
    columns = graphs.text.tolist(), graphs.predicted_text.tolist(), graphs.edges_kept
    for text, token, kept in zip(*columns, strict=True):
        print(f"{ending(text, 60)!r} -> {token!r}: {kept:,} of {count:,} edges kept")
    print()
    options.print_findings(findings(graphs))
    keeping = graphs.keeps_token.sum()
    percent = 100 * keeping // len(graphs)  # Rounded down, so that 100% means all.
    print(
        f"\n{keeping:,} of {len(graphs):,} graphs ({percent}%) keep the model's "
        "token in the full masked forward pass."
    )
