"""Find, for each text, the graph of MLP neurons that gives the next token its logit.

circuitjax explain --model=openai-community/gpt2 --text="Rome is the capital of" --out=runs/rome
"""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from absl import flags

from circuitjax.cli import options
from circuitjax.cli.declare import Flag, definer
from circuitjax.doubts import doubt
from circuitjax.errors import InputError, noting

if TYPE_CHECKING:
    from circuitjax.models.model import Model
    from circuitjax.models.tokenizer import Tokens
    from circuitjax.tasks.tables.reading import Row

_ROLES = "text", "target"
_PROMPTING = "bos", "chat", "prefill"
_MOST_PRINTED = 10
# What other tables call those two columns.
_TEXT_NAMES = "prompt", "sentence", "question", "clean"
_TARGET_NAMES = "answer", "correct", "completion", "label"

FLAGS = {
    **options.MODEL,
    "text": Flag(str, "A text to explain. Give the flag again for more texts.", repeated=True),
    "data": Flag(str, "A file with a text column, and perhaps a target column, instead of --text."),
    "lines": Flag(False, "Every line of --data is a text, even one that looks like a header."),
    "columns": Flag(str, "The roles of the file's columns, as in text:prompt,target:answer."),
    "encoding": Flag(str, "The encoding of --data, such as cp1250, if it is not Unicode."),
    "num_examples": Flag(int, "How many texts to use, from the first. By default all.", least=1),
    **options.OUT,
    "target": Flag(str, "The one token to explain, with any space. By default the predicted one."),
    "top_n": Flag(300, "How many neurons a graph holds, by absolute attribution.", least=1),
    "num_ablated": Flag(20, "How many of the most helpful neurons to zero, as a test.", least=1),
    "node_threshold": Flag(0.8, "The share of all influence that the drawn nodes must reach."),
    "edge_threshold": Flag(0.98, "The share that the drawn edges must reach."),
    "bos": options.BOS,
    "chat": Flag(False, "Put each text in the model's chat template, as a user's message."),
    "prefill": Flag("", "With --chat, the start of the model's answer."),
    "seed": Flag(0, "The seed of the random neurons that are zeroed for comparison.", least=0),
    "batch_size": Flag(int, "The texts in a batch. By default chosen to fit in memory.", least=1),
}
define = definer(FLAGS)


def run(values: flags.FlagValues) -> None:
    """Checks every text, makes the graphs that the folder lacks, and prints the findings."""
    if bool(values.text) == bool(values.data) and not values.prompt_tokens:
        raise InputError("Give either --text=TEXT or --data=FILE.")
    if not values.data and (values.columns or values.encoding or values.lines):
        raise InputError("--columns, --encoding and --lines describe a file, and need --data.")

    from circuitjax import storage
    from circuitjax.api.explain import Explain
    from circuitjax.cli import loading
    from circuitjax.methods.neuron_graphs.nodes import TOP_TOKEN
    from circuitjax.reports.prompt_graphs.explain import findings
    from circuitjax.reports.prompt_graphs.neuron_graph import ending
    from circuitjax.results.influence import Thresholds

    thresholds = Thresholds(values.node_threshold, values.edge_threshold)
    with noting() as warnings:
        rows = list(_rows(values))[: values.num_examples]
    source = loading.find_model(values)
    if values.prompt_tokens:
        pairs = loading.placeholder_task(values, source, values.num_examples or len(rows) or 1, 0)
        prompts = [(example.clean, TOP_TOKEN) for example in pairs.examples]
    else:
        with noting() as of_targets:
            prompts = list(_encoded(values, source, rows))
        warnings = [*warnings, *of_targets]
    texts, targets = zip(*prompts, strict=True)
    sizes = values.top_n, values.num_ablated, values.seed
    how = options.named(values, _PROMPTING)
    job = Explain(source, texts, targets, how, *sizes, thresholds, values.batch_size, warnings)
    if (result := loading.run_or_plan(values, source, job)) is None:
        return
    # Only the first process is sure to see the folder.
    for index in range(min(len(result), _MOST_PRINTED)) if storage.is_first_process() else ():
        graph = result[index]
        print(f"{ending(graph.text, 60)!r} -> {graph.target_text!r}: {' '.join(graph.top(5))}")
    print(f"... and {len(result) - _MOST_PRINTED:,} more\n" if len(result) > _MOST_PRINTED else "")
    options.print_findings(findings(result.summary, result.neurons, result.reuse))
    loading.report(values, "The graphs, Neuronpedia's files")


def _rows(values: flags.FlagValues) -> Iterator[tuple[str, str, str | None]]:
    """Where each text is from, the text, and its target."""
    from circuitjax.tasks.tables import texts

    if not values.data:
        for number, text in enumerate(values.text or (), 1):
            yield f"Text {number}", text, values.target
        return
    named = _columns(values.columns)
    text, target = (named.get(role, role) for role in _ROLES)
    rows = _read(values, text, is_named=bool(named))
    has_targets = any(target in row.values for row in rows)
    if "target" in named and not has_targets:
        raise InputError(f"{values.data} has no column {target}, which --columns names.")
    if has_targets and values.target is not None:
        raise InputError(f"{values.data} has a column of targets, {target}. Leave out --target.")
    unused = [name for name in _TARGET_NAMES if name != text and name in rows[0].values]
    if unused and not has_targets and values.target is None:
        columns = ",".join(filter(None, [values.columns, f"target:{unused[0]}"]))
        doubt(
            "unused_column",
            f"The column {unused[0]} of {values.data} is not used, so the predicted tokens would "
            f"be explained. To explain that column's tokens, give --columns={columns}.",
        )
    for row in rows:
        own = texts.text_cell(values.data, row, target) or values.target
        yield f"{values.data}: row {row.number}", texts.text_cell(values.data, row, text), own


def _read(values: flags.FlagValues, column: str, is_named: bool) -> list["Row"]:
    """The rows of --data, whose texts are in `column`."""
    from circuitjax.tasks.tables import headers, reading, texts

    path, encoding = values.data, values.encoding
    if not is_named and not values.lines and (strings := texts.json_strings(path, encoding)):
        return [reading.Row(number, {column: text}) for number, text in strings]
    try:
        rows = reading.read_rows(
            path,
            [column],
            encoding=encoding,
            lines_as=None if is_named else column,
            lines=values.lines,
        )
    except InputError as error:
        message = str(error).removesuffix(f" {headers.LINES_HINT}")
        header = re.search(r"(?:found no header .* starts with|the columns are) (.*)", message)
        if is_named or not header:
            raise
        words = re.findall(r"\w+", header[1].replace("\\t", " ").lower())
        name = next((each for each in _TEXT_NAMES if each in words), "COLUMN")
        advice = f"Name the column of texts with --columns=text:{name}."
        raise InputError(f"{error if name == 'COLUMN' else message} {advice}") from error
    if all(isinstance(row.values.get(column), int) for row in rows):
        raise InputError(
            f"{path}: the column {column} holds numbers, and each would be a text of its own. "
            'Write each text as a string, such as "1 2 3".'
        )
    return rows


def _columns(flag: str | None) -> dict[str, str]:
    named = {}
    for entry in flag.split(",") if flag else ():
        role, _, column = (part.strip().lower() for part in entry.partition(":"))
        if role not in _ROLES or role in named or not column:
            raise InputError(
                f"--columns has {entry!r}. Write text:COLUMN, target:COLUMN or both, once each."
            )
        named[role] = column
    return named


def _encoded(
    values: flags.FlagValues, model: "Model", rows: list[tuple[str, str, str | None]]
) -> Iterator[tuple["Tokens", int]]:
    from circuitjax.methods.neuron_graphs.nodes import TOP_TOKEN
    from circuitjax.models.chat import check_chat
    from circuitjax.tasks.prompts import encode_prompt
    from circuitjax.tasks.tables import cells
    from circuitjax.tasks.targets import read_targets

    check_chat(model, values.chat, values.prefill)
    how, has_text = options.named(values, _PROMPTING), model.tokenizer.has_text
    for place, text, target in rows:
        try:  # A model with no tokenizer takes ids.
            prompt = text if has_text or "[" not in text else cells.token_ids(text, "the text")
            token = int(target) if target and target.isdecimal() and not has_text else target
            tokens = encode_prompt(model, prompt, **how)
            is_first = values.chat and not values.prefill
            ids = read_targets(
                model, "The target", token, [tokens], TOP_TOKEN, starts_answer=is_first
            )
            yield tokens, int(ids[0])
        except InputError as error:
            raise InputError(f"{place}: {error}") from error
