"""The flags that several programs share. Importing this is quick, so that `--help` is too."""

import json
import pkgutil
import runpy
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from absl import flags

from circuitjax.choices import DTYPES, METRICS
from circuitjax.cli.declare import Flag, flags_of
from circuitjax.errors import InputError
from circuitjax.requests.calls import Measuring, TaskRequest
from circuitjax.requests.method import METHODS, Method
from circuitjax.requests.request import Request

_Request = TypeVar("_Request", bound=Request)

DEVICES = {
    "dry_run": Flag(False, "Print the batches and their memory, from the config alone, and stop."),
    "device_gb": Flag(
        float,
        "With --dry_run, plan for a GPU with this many GB, of which JAX takes 75% by default.",
        least=0.001,
    ),
    "num_devices": Flag(1, "With --device_gb, how many such devices to plan for.", least=1),
    "prompt_tokens": Flag(
        int, "With --dry_run, plan for prompts of this many tokens, with no tokenizer.", least=1
    ),
    "tflops": Flag(
        float,
        "With --dry_run, also print the hours of a study or a search at this many TFLOP/s in all.",
        least=1e-6,
    ),
    "matmul_precision": Flag(
        "highest",
        "The precision of float32 products. On a GPU, BF16_BF16_F32_X3 is faster than highest and "
        "has relative errors of 1e-5. high and default are faster still, with errors of 3e-4.",
        ("highest", "BF16_BF16_F32_X3", "high", "default"),
    ),
    "model_shards": Flag(1, "How many devices share one copy of the weights.", least=1),
    "distributed": Flag(False, "Join the other processes of a Slurm job or a TPU pod."),
    "coordinator": Flag(str, "On any other cluster, the HOST:PORT of the first process."),
    "num_processes": Flag(int, "With --coordinator, how many processes there are.", least=1),
    "process_id": Flag(int, "With --coordinator, this process's index, from 0.", least=0),
}
LOADING = DEVICES | {
    "dtype": Flag(str, "The weights' dtype. By default the model card's, or float32.", DTYPES),
    "accept": Flag([], "The kinds of doubtful input that are meant, as their errors name them."),
}
MODEL = {
    "model": Flag(str, "A hub id, a Hugging Face folder or a .toml model card.", required=True),
    "revision": Flag(str, "The model's branch, tag or commit on the hub."),
    **LOADING,
}
# A dry run needs no folder, so `check_dry_run` is what asks for --out.
OUT = {"out": Flag(str, "The folder for the run's files.")}
REQUIRED_OUT = {"out": OUT["out"]._replace(required=True)}
DICTIONARY = Flag(str, flags_of(Measuring)["dictionary"].help, repeated=True)

PAIRS = flags_of(TaskRequest, without=("accept", "split"))
MESSAGES = {
    "messages": Flag(
        str,
        "A JSON file of chat messages, such as a system prompt, that come before "
        "each prompt. It implies --chat.",
    )
}
TASK = {
    **MESSAGES,
    "task": Flag(
        str, "A built-in task, such as ioi (indirect object identification) or greater_than."
    ),
    "data": Flag(str, "A file of prompt pairs, instead of --task."),
    **PAIRS,
}
TEXTS = {
    **MESSAGES,
    "text": Flag(str, "A text. Give the flag again for more texts.", repeated=True),
    "data": Flag(str, "A file with a text column, instead of --text."),
    "lines": Flag(False, "Every line of --data is a text, even one that looks like a header."),
    "columns": Flag(str, "The roles of the file's columns, as in text:prompt,target:answer."),
    "encoding": PAIRS["encoding"],
    "num_examples": Flag(int, "How many texts to use, from the first. By default all.", least=1),
}
METHOD_OPTIONS = flags_of(Method, without=["name"])  # Its flag is --method.

# A flag's text is not the value that Python takes for these.
_AS_TEXT = {
    "metric": Flag(
        str,
        f"One of {', '.join(METRICS)}, or FILE.py:NAME for your own. By default the task's.",
    ),
    "edit": Flag(
        str, "FILE.py:NAME of a dict of edits, as `forward` takes, to build into the model."
    ),
    "dictionary": DICTIONARY,
    "per_example": Flag(False, "Keep each example's scores, as runs of nodes and features do."),
    **OUT,
}

# Of the experiments that run a grid, in which each cell is one run.
MODELS = Flag(list, "Hub ids, Hugging Face folders or .toml cards, with commas.", required=True)
GRID = {
    "shard_index": Flag(0, "This job's index in a job array, from 0.", least=0),
    "num_shards": Flag(1, "How many jobs share the grid's cells and its --out.", least=1),
}


def command_flags(request: type[Request]) -> dict[str, Flag]:
    """The flags of a command's request."""
    table = flags_of(request, without=("accept", "progress", "scores"))
    return {name: _AS_TEXT.get(name, flag) for name, flag in table.items()}


def request_of(values: flags.FlagValues, request: type[_Request], **given: Any) -> _Request:
    """The request that the flags make, but for the fields that are `given`."""
    fields = named(values, command_flags(request))
    if fields.get("edit"):
        fields["edit"] = named_object("the edit", fields["edit"])
    if values.prompt_tokens:  # Placeholders are token ids, which have no template and no target.
        fields = {n: x for n, x in fields.items() if n not in ("chat", "prefill", "target")}
    return request(**fields | given)


def named_object(what: str, flag: str) -> Any:
    """What FILE.py:NAME or MODULE:NAME stands for."""
    home, _, name = flag.rpartition(":")
    try:
        return runpy.run_path(home)[name] if home.endswith(".py") else pkgutil.resolve_name(flag)
    except Exception as error:  # The user's file can raise anything.
        raise InputError(f"Cannot load {what} {flag}: {error!r}") from error


def method_flag(names: Iterable[str]) -> Flag:
    """--method, for a choice among these rows of `METHODS`."""
    rows = {name: f"{name} ({METHODS[name].summary})" for name in names}
    return Flag(Method.name, f"How to score: {', '.join(rows.values())}.", tuple(rows))


def named(values: flags.FlagValues, names: Iterable[str]) -> dict[str, Any]:
    """The values of the named flags, as keyword arguments."""
    return {name: values[name].value for name in names}


def check_dry_run(values: flags.FlagValues) -> None:
    """Refuses a real run that has a dry run's flags, or that lacks --out."""
    for name in ("device_gb", "prompt_tokens", "tflops"):
        if values[name].value and not values.dry_run:
            raise InputError(f"--{name} describes a plan, and needs --dry_run.")
    if values.num_devices > 1 and not values.device_gb:
        raise InputError(
            "--num_devices needs --device_gb. A real run uses all the devices it sees."
        )
    if "out" in values and not (values.out or values.dry_run):
        raise InputError("Give --out.")


def read_messages(values: flags.FlagValues) -> None:
    """Makes the messages of any --messages the value of --chat."""
    if "messages" in values and values.messages:
        try:
            messages = json.loads(Path(values.messages).expanduser().read_bytes())
        except ValueError as error:
            raise InputError(f"{values.messages} is not JSON: {error}.") from error
        values["chat"].value, values["chat"].present = messages or True, 1


def task_name(values: flags.FlagValues) -> str | None:
    """The value of --task or --data. Only a plan for --prompt_tokens may have neither."""
    if (values.task is None) == (values.data is None) and not values.prompt_tokens:
        raise InputError("Give either --task=NAME or --data=FILE.")
    return values.task or values.data


def check_texts(values: flags.FlagValues) -> None:
    """Refuses the flags of `TEXTS` unless they name one source."""
    if bool(values.text) == bool(values.data) and not values.prompt_tokens:
        raise InputError("Give either --text=TEXT or --data=FILE.")
    if not values.data and (values.columns or values.encoding or values.lines):
        raise InputError("--columns, --encoding and --lines describe a file, and need --data.")


def print_findings(findings: Iterable[str], cautions: Iterable[str] = ()) -> None:
    """Prints findings and cautions as a list, wrapped for a terminal."""
    for mark, lines in ("- ", findings), ("! ", cautions):
        for line in lines:
            print(textwrap.fill(line, 100, initial_indent=mark, subsequent_indent="  "))
