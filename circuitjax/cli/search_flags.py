"""The flags of the greedy search."""

from typing import Any

from absl import flags

from circuitjax.cli import options

_NAMES = (
    *("preset", "senders", "mlp_norms", "order", "criterion", "top_n", "loss_bound"),
    *("repeat", "seed", "batch_size"),
)


def define(values: flags.FlagValues) -> None:
    """A flag for each of `prune`'s settings."""
    about = "The paper's text or its authors' code. Sets --senders and --mlp_norms."
    flags.DEFINE_enum("preset", "paper", ["paper", "authors"], about, values)
    about = "What a deleted edge subtracts: its sender (live), or that circuit of layer 0 (layer0)."
    flags.DEFINE_enum("senders", None, ["live", "layer0"], about, values)
    options.define_count(values, "mlp_norms", None, "2 norms the MLP circuit's input twice.")
    about = (
        "Of the candidates. breadth1: receivers upward. breadth2: each layer's in reverse. "
        "breadth3: downward. breadth4: at random. depth: by sender. The first two are fastest."
    )
    orders = ["breadth1", "breadth2", "breadth3", "breadth4", "depth"]
    flags.DEFINE_enum("order", "breadth1", orders, about, values)
    about = "What a graph keeps: top (the top tokens), loss_increase or loss_ratio (a loss bound)."
    flags.DEFINE_enum("criterion", "top", ["top", "loss_increase", "loss_ratio"], about, values)
    options.define_count(values, "top_n", 1, "How many top tokens keep their order.")
    about = "By default 5 nats for loss_increase, and 1 for loss_ratio."
    flags.DEFINE_float("loss_bound", None, about, flag_values=values)
    flags.DEFINE_bool("repeat", False, "Go over the kept edges again until none can go.", values)
    options.define_count(values, "seed", 0, "Of random choices.", least=0)
    options.define_count(values, "batch_size", None, "The most texts that advance together.")


def arguments(values: flags.FlagValues) -> dict[str, Any]:
    """The flags as `prune`'s arguments."""
    return options.named(values, _NAMES)
