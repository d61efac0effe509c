"""What every binary does around its work: flags, help, the compilation cache and errors."""

import io
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from absl import flags

from circuitjax.errors import InputError, InputWarning


def run(
    usage: str,
    define: Callable[[flags.FlagValues], None],
    work: Callable[..., None],
    arguments: Sequence[str] | None = None,
) -> None:
    """Parses the flags that `define` adds, then calls `work(flags, *positional_arguments)`."""
    arguments = sys.argv[1:] if arguments is None else arguments
    values = flags.FlagValues()
    values.set_gnu_getopt()
    define(values)
    if {"-h", "--help"} & set(arguments):
        print(f"{usage.strip()}\n\n{_flag_help(values)}")
        return
    try:
        positional = values(["circuitjax", *arguments])[1:]
        expected = work.__code__.co_argcount - 1
        if len(positional) != expected:
            raise InputError(
                f"Expected {expected} argument(s) besides the flags, and got {positional}. "
                "Write flags as --name=value; --help lists them."
            )
        _prepare_process()
        work(values, *positional)
    except flags.Error as error:
        lacking = re.findall(r"(--\w+) must have a value other than None", str(error))
        sys.exit(f"Error: Give {' and '.join(lacking)}." if lacking else f"Error: {error}")
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("Interrupted. The same command carries on from what was saved.", file=sys.stderr)
        sys.exit(130)


def _flag_help(values: flags.FlagValues) -> str:
    lines = []
    for name in values:
        flag = values[name]
        default = "" if flag.default in (None, False, []) else f" [{flag.default_as_str}]"
        text = f"--{name}: {flag.help}{default}"
        lines.append(flags.text_wrap(text, 100, indent="      ", firstline_indent="  "))
    return "\n".join(lines)


def _prepare_process() -> None:
    """Settings that a program may make and a library may not."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # On Windows, a pipe lacks most characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    warnings.simplefilter("always", InputWarning)

    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(cache / "circuitjax" / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
