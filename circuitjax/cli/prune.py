"""Find, for each text, a small graph of memory circuits that keeps the model's next token.

circuitjax prune --model=distilbert/distilgpt2 --text="New York" --out=runs/new_york
"""

import sys

from absl import flags

import circuitjax
from circuitjax.choices import CRITERIA, ORDERS, PRESETS, SENDERS
from circuitjax.cli import options
from circuitjax.cli.declare import Flag, definer
from circuitjax.errors import InputError, noting

# The arguments of `prune` that define the search.
_SEARCH = {
    "preset": Flag(
        "paper",
        "Follow the text of Chen et al.'s paper, or its authors' code. "
        "It sets --senders and --mlp_norms.",
        PRESETS,
    ),
    "senders": Flag(
        str,
        "What a deleted edge subtracts: its sender (live), or that circuit of layer 0 (layer0).",
        SENDERS,
    ),
    "mlp_norms": Flag(int, "How often the MLP circuit's input is normalized: 1 or 2.", least=1),
    "order": Flag(
        "breadth1",
        "The order in which edges are tried. breadth1 goes up through the receivers, breadth2 "
        "reverses them within each layer, breadth3 goes down, breadth4 is random, and depth goes "
        "by sender. The first two are fastest.",
        ORDERS,
    ),
    "criterion": Flag(
        "top", "What a graph keeps: the top tokens, or a loss within --loss_bound.", CRITERIA
    ),
    "top_n": Flag(1, "How many top tokens must keep their order.", least=1),
    "loss_bound": Flag(float, "The bound of loss_increase (by default 5 nats) or loss_ratio (1)."),
    "repeat": Flag(False, "Try the kept edges again until no more can be deleted."),
    "bos": options.BOS,
    **options.CHAT,
    "seed": Flag(0, "The seed of the random order, breadth4.", least=0),
    "batch_size": Flag(int, "The most texts that are searched together.", least=1),
}
FLAGS = {
    **options.MODEL,
    "text": Flag(str, "A text to search. Give the flag again for more texts.", repeated=True),
    "data": Flag(str, "A file with a text column, instead of --text."),
    "lines": Flag(False, "Every line of --data is a text, even one that looks like a header."),
    "encoding": Flag(str, "The encoding of --data, such as cp1250, if it is not Unicode."),
    "num_examples": Flag(int, "How many texts to use, from the first. By default all.", least=1),
    **options.OUT,
    **_SEARCH,
}
define = definer(FLAGS)


def run(values: flags.FlagValues) -> None:
    """Checks every text, searches what the folder lacks, and prints a line for each text."""
    if bool(values.text) == bool(values.data) and not values.prompt_tokens:
        raise InputError("Give either --text=TEXT or --data=FILE.")

    from circuitjax.api.prune import Prune, encode_texts
    from circuitjax.cli import loading
    from circuitjax.memory.edges import convention_of
    from circuitjax.memory.search import plan
    from circuitjax.memory.search.criteria import Criterion
    from circuitjax.runs.protocol import run_job
    from circuitjax.tasks.tables import texts

    rows = list(enumerate(values.text or (), 1))
    with noting() as warnings:
        if values.data:
            rows = texts.read_texts(values.data, encoding=values.encoding, lines=values.lines)

    class PruneWithWarnings(Prune):
        def input_warnings(self) -> list[str]:
            return warnings

    source = loading.find_model(values, dtype="float32")
    noun = f"{values.data}: row" if values.data else "Text"
    how = values.bos, values.chat, values.prefill
    tokens = encode_texts(source, rows[: values.num_examples], *how, noun)
    if values.prompt_tokens:
        pairs = loading.placeholder_task(values, source, values.num_examples or len(tokens) or 1, 0)
        tokens = [example.clean for example in pairs.examples]
    strategy = plan.Strategy(
        convention_of(values.preset, values.senders, values.mlp_norms),
        Criterion(values.criterion, values.top_n, values.loss_bound),
        values.order,
        values.repeat,
        values.seed,
    )
    job = PruneWithWarnings(source, tokens, strategy, values.batch_size, *how)
    if values.dry_run:
        loading.run_or_plan(values, source, job)
        return
    graphs = run_job(job, values.out)
    _print(graphs)
    loading.report(values, "The graphs")
    if values.criterion == "top" and not graphs.keeps_token.all():
        sys.exit("Error: a graph does not keep the model's token.")


def _print(graphs: "circuitjax.Graphs") -> None:
    from circuitjax.memory.edges import MemoryEdges
    from circuitjax.reports.memory.prune_findings import findings, shortened

    count = MemoryEdges(graphs.n_layers, graphs.n_heads).count
    columns = graphs.text.tolist(), graphs.predicted_text.tolist(), graphs.edges_kept
    for text, token, kept in zip(*columns, strict=True):
        print(f"{shortened(text)!r} -> {token!r}: {kept:,} of {count:,} edges kept")
    print()
    options.print_findings(findings(graphs))
    keeping = graphs.keeps_token.sum()
    percent = 100 * keeping // len(graphs)  # Rounded down, so that 100% means all.
    print(
        f"\n{keeping:,} of {len(graphs):,} graphs ({percent}%) keep the model's "
        "token in the full masked forward pass."
    )
