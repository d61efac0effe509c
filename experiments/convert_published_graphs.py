"""Converts the graphs that Chen et al. published into a file for `circuitjax skills --graphs`.

python experiments/convert_published_graphs.py --repository=Language-Skill-of-LLMs --out=runs/graphs

The repository is a clone of github.com/Zodiark-ch/Language-Skill-of-LLMs. Its files hold no texts,
so each is matched by its name to a row of the data sets. A file that is unfinished, or whose name
fits no text or several, is left out and counted.
"""

import collections
import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from absl import flags

from circuitjax.cli import binary, options
from circuitjax.cli.declare import Flag, definer
from circuitjax.errors import InputError
from circuitjax.memory.edges import PRESETS, MemoryEdges
from circuitjax.memory.graphs import GRAPHS
from circuitjax.models.model import Model, load_model
from circuitjax.studies.skills.records import Records
from circuitjax.studies.skills.samples import Sample, best_two
from circuitjax.tasks.tokens import padded

FLAGS = {"repository": Flag(str, "The authors' repository.", required=True), **options.REQUIRED_OUT}
define = definer(FLAGS)

# The folders hold graphs of the small GPT-2, despite this name.
LOGS = "json_logs/token_by_token/gpt2xl"
EDGES = MemoryEdges(n_layers=12, n_heads=12)
_WORDS = [f"OpenOrca{count}word{kind}" for count in (1, 2) for kind in ("correct", "mixture")]
# Each skill's folder of graphs, and its data sets. The other folders repeat these files by cluster.
SKILLS = {
    "previous_token": ("all_mix", [*_WORDS, "srodataset"]),
    "induction": ("orcainductive", ["OpenOrcainductive"]),
    "icl_sst2": ("icl_sst2", ["icl_sst2"]),
    "icl_qa": ("icl_qawiki", ["icl_qa_wikidata"]),
}


def convert(repository: Path, model: Model) -> Records:
    """The samples of all four skills."""
    found = [(skill, *each) for skill in SKILLS for each in _samples(repository, skill, model)]
    skills, samples, deleted = zip(*found, strict=True)
    texts = [text for sample in samples for text in sample]
    token_ids = padded(texts, (len(texts), max(map(len, texts))), fill=-1)
    return Records(
        EDGES,
        PRESETS["authors"],
        np.array(deleted),
        np.array(skills),
        token_ids.reshape(len(samples), 3, -1),
        np.array([model.tokenizer.decode(text) for text in texts]).reshape(-1, 3),
    )


def _samples(repository: Path, skill: str, model: Model) -> Iterator[tuple[Sample, np.ndarray]]:
    """Each sample's three texts and its three packed masks."""
    folder, data_sets = SKILLS[skill]
    if not (paths := sorted((repository / LOGS / folder).glob("*.json"))):
        raise InputError(f"{repository} has no graphs in {LOGS}/{folder}.")
    rows_named: dict[str, dict] = collections.defaultdict(dict)
    for name in data_sets:
        for row in json.loads((repository / "dataset" / f"{name}.json").read_bytes()):
            text = row.get("prompt") or row["text"]
            rows_named[_as_file_name(str(row.get("id", text)))][text] = row
    count = 0
    for path in paths:
        name = _as_file_name(path.stem)
        rows = rows_named[name] or rows_named[name.removesuffix(" copy")]
        graphs = json.loads(path.read_bytes() or "[]")
        if len(rows) == 1 and len(graphs) >= 3:
            ((text, row),) = rows.items()
            # The background comes first, and the self text last, after any longer prefixes.
            masks = [_packed(graphs[index]) for index in (1, 0, -1)]
            yield _texts(model, skill, text, row.get("question", "")), np.array(masks)
            count += 1
    print(f"{skill}: {count:,} samples from {len(paths):,} files.")


def _as_file_name(text: str) -> str:
    """The files were kept on a system that ignores case and forbids these characters."""
    return re.sub(r'[\\/:*?"<>|\n]', "_", text).casefold()


def _texts(model: Model, skill: str, text: str, question: str) -> Sample:
    encode = model.tokenizer.encode
    tokens = encode(text)
    if skill == "previous_token":
        return Sample(tokens[:2], tokens[:1], tokens[1:2])
    if skill == "induction":
        likeliest = int(best_two(model, [tokens[:-1]])[0, 0])
        return Sample(tokens, (*tokens[:-1], likeliest), tokens[-1:])
    return Sample(tokens, encode(question), encode(":"))


def _packed(graph: list[dict[str, list[float]]]) -> np.ndarray:
    """A graph has a row for each circuit above layer 0, with 1 where a sender's edge is deleted."""
    layers, circuits, memory = EDGES.n_layers, EDGES.width + 4, slice(1, EDGES.width + 1)
    rows = np.array([row for each in graph for row in each.values()], bool)
    dense = np.pad(rows, ((circuits, 0), (0, 0))).reshape(layers, circuits, layers, circuits)
    return np.packbits(dense[:, memory, :, memory].reshape(EDGES.size, -1)[EDGES.valid()])


def run(values: flags.FlagValues) -> None:
    """Writes `graphs.npz` in --out."""
    records = convert(Path(values.repository).expanduser(), load_model("openai-community/gpt2"))
    records.save(Path(values.out).expanduser() / GRAPHS)


if __name__ == "__main__":
    binary.run(__doc__, define, run)
