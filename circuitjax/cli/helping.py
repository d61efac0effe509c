"""A command's `--help`."""

from absl import flags

from circuitjax.cli import device_flags

# Flags that few runs need, and that only `--helpfull` lists.
_RARE = (
    *device_flags.NAMES,
    *("revision", "counterfactual", "digits", "shared_kv", "seed", "batch_size"),
    *("ig_steps", "ig_over", "against", "objective", "sparsity", "train_steps"),
    *("score", "reuse_formula", "accuracy", "split", "senders", "mlp_norms", "loss_bound"),
    *("background", "skill_graph", "num_strategy_texts", "num_errors", "num_random"),
)


def text(usage: str, values: flags.FlagValues, *, full: bool) -> str:
    """The usage, then the command's own flags. Only the `full` text has them all."""
    hidden = [] if full else [name for name in _RARE if name in values]
    lines = [usage.strip(), ""]
    for flag in (values[name] for name in values if name not in hidden):
        default = (
            "" if flag.default in (None, False, []) else f" [{str(flag.default_as_str)[1:-1]}]"
        )
        line = f"--{flag.name}: {flag.help}{default}"
        lines.append(flags.text_wrap(line, 100, indent="      ", firstline_indent="  "))
    if hidden:
        lines += ["", f"--helpfull adds {len(hidden)} rarer flags, such as --dry_run."]
    return "\n".join(lines).strip()
