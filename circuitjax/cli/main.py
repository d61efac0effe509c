"""The `circuitjax` program. Each command is a module with `define(flags)` and `run(flags)`."""

import atexit
import functools
import gc
import importlib
import importlib.metadata
import sys
from collections.abc import Callable
from typing import Any

from circuitjax.cli import binary
from circuitjax.errors import suggestion

COMMANDS = {
    "attribute": "Score heads, MLPs, experts, edges, neurons or features on a task.",
    "evaluate": "Select a circuit from scores, test it on held-out pairs and draw it.",
    "explain": "Find the graph of neurons behind a text's next token.",
    "survey": "Stream a corpus through a model, for its loss, means and top examples.",
    "reuse": "Ask whether a task's circuits recur, matter, and are its own.",
    "prune": "Find the memory-circuit graph that keeps a text's next token.",
    "skills": "Find the paths of memory circuits that belong to language skills.",
    "check": "Test circuitjax's implementation of a model.",
    "report": "Redraw a run's report.html, or compare two runs.",
}


def main(argv: list[str] | None = None) -> None:
    """Runs one command, and exits non-zero with a short message on a user's mistake."""
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    listing = "\n".join(f"  {command:<11}{summary}" for command, summary in COMMANDS.items())
    usage = f"Usage: circuitjax COMMAND [flags]\n\n{listing}\n\nEach command has its own --help."
    if name == "help" and arguments:
        name, arguments = arguments[0], ["--help"]
    if name in ("-h", "--help", "help"):
        print(usage)
    elif name == "--version":
        print(importlib.metadata.version("circuitjax"))
    elif name not in COMMANDS:
        sys.exit(f"There is no command {name!r}.{suggestion(name, COMMANDS)}\n\n{usage}")
    else:
        if argv is None:  # Imports and tracing make many objects, and few of them are garbage.
            gc.set_threshold(100_000)
            atexit.register(gc.freeze)
        command = importlib.import_module(f"circuitjax.cli.{name}")
        is_torchless = argv is None and name not in ("check", "report")
        run = _without_torch(command.run) if is_torchless else command.run
        binary.run(command.__doc__ or "", command.define, run, arguments)


def _without_torch(run: Callable[..., None]) -> Callable[..., None]:
    """Has transformers find no torch, which it would take two seconds to import."""

    @functools.wraps(run)
    def call(*arguments: Any) -> None:
        if "torch" not in sys.modules:
            sys.modules["torch"] = None  # type: ignore[assignment]
            importlib.import_module("transformers")
            del sys.modules["torch"]
        run(*arguments)

    return call
