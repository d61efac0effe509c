"""The greedy search, through its command."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from circuitjax.memory.graphs import Graphs
from circuitjax.models.model import find_model
from circuitjax.runs.folder import read_manifest

from . import counts, timing, workload


def many_texts(count: int) -> dict[str, Any]:
    """The whole command on two-token texts, from the start of its process to its report."""
    source = find_model(workload.SMALL_MODEL)
    tokens = source.tokenizer.encode(workload.PASSAGE)
    pairs = dict.fromkeys(source.tokenizer.decode(tokens[i : i + 2]) for i in range(0, 100, 2))
    texts = [text for text in pairs if len(source.tokenizer.encode(text)) == 2][:count]
    with tempfile.TemporaryDirectory() as out:
        flags = [f"--model={workload.SMALL_MODEL}", f"--out={out}", *(f"--text={t}" for t in texts)]
        seconds, _ = timing.command(["prune", *flags])
        graphs, manifest = Graphs.load(out), read_manifest(Path(out))
    if not graphs.keeps_token.all():
        raise RuntimeError("A graph does not keep its text's token.")
    least, median, most = np.quantile(graphs.edges_kept, [0, 0.5, 1]).tolist()
    return {
        "texts": len(texts),
        "seconds_per_graph": seconds / len(texts),
        **manifest["timing"],
        **counts.search(source, len(texts), 2).values(len(texts), seconds),
        "edges_kept": {"least": least, "median": median, "most": most},
        "peak_gb": manifest["memory"]["peak_gb"],
    }
