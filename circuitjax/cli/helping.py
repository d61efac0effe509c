"""A command's `--help`."""

from absl import flags

from circuitjax.cli import device_flags


def text(usage: str, values: flags.FlagValues, *, full: bool) -> str:
    """The usage, then the command's own flags. `full` adds those for devices and clusters."""
    hidden = [] if full else [name for name in device_flags.NAMES if name in values]
    lines = [usage.strip(), ""]
    for flag in (values[name] for name in values if name not in hidden):
        default = "" if flag.default in (None, False, []) else f" [{flag.default_as_str[1:-1]}]"
        line = f"--{flag.name}: {flag.help}{default}"
        lines.append(flags.text_wrap(line, 100, indent="      ", firstline_indent="  "))
    if hidden:
        lines += ["", "--helpfull adds --dry_run and the flags for devices and clusters."]
    return "\n".join(lines).strip()
