"""What the key receivers attend to, and how alike their outputs are, in the unmodified model."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from circuitjax.choices import KEY_EDGES
from circuitjax.intervals import Row
from circuitjax.memory.decomposition import decompose
from circuitjax.memory.masking import padded_text
from circuitjax.models.model import Model
from circuitjax.studies.skills import validation
from circuitjax.studies.skills.settings import SkillSettings
from circuitjax.studies.skills.skill import Skill

_MOST_CIRCUITS = 16
_MOST_PATTERNS = 4


def circuit_tables(
    model: Model, skills: Sequence[Skill], settings: SkillSettings
) -> dict[str, pd.DataFrame]:
    """`attention`, `patterns` and `similarity`, for the skills that have key receivers."""
    rows: dict[str, list[Row]] = {}
    for skill in skills:
        for name, row in _rows(model, skill, validation.evaluated(skill, settings)):
            rows.setdefault(name, []).append({"skill": skill.name} | row)
    tables = {name: pd.DataFrame(each) for name, each in rows.items()}
    for name, keys in (("attention", ["circuit"]), ("similarity", ["circuit", "other"])):
        if name in tables:
            tables[name] = tables[name].groupby(["skill", *keys], sort=False).mean().reset_index()
    edges = skills[0].samples.edges
    indices = (f"[{at // edges.width}, {at % edges.width + 1}]" for at in range(edges.size))
    names = dict(zip(indices, edges.names.tolist(), strict=True))
    for table in tables.values():
        table.insert(1, "name", table["circuit"].map(names))
    return tables


def _rows(model: Model, skill: Skill, samples: Sequence[int]) -> Iterator[tuple[str, Row]]:
    records, received = skill.samples.records, skill.received()
    ranked = sorted(map(tuple, np.argwhere(received > KEY_EDGES)), key=lambda at: -received[at])
    keys = {f"[{i}, {j + 1}]": (i, j + 1) for i, j in sorted(ranked[:_MOST_CIRCUITS])}
    heads = {name: at for name, at in keys.items() if at[1] != records.edges.n_heads + 1}
    drawn = sorted(heads, key=lambda name: -received[heads[name][0], heads[name][1] - 1])
    if not keys:
        return
    for sample in samples:
        tokens, how = records.tokens(sample), dataclasses.asdict(records.convention)
        circuits = decompose(model, padded_text(model, tokens), **how)
        patterns = circuits.patterns[..., : len(tokens), : len(tokens)]
        for name, at in heads.items() if len(tokens) > 1 else ():
            pattern_TU = patterns[at]
            places = {"first": pattern_TU[1:, 0], "previous": pattern_TU.diagonal(-1)}
            places["own"] = pattern_TU.diagonal()[1:]
            yield "attention", {"circuit": name} | {k: x.mean() for k, x in places.items()}
        for name in drawn[:_MOST_PATTERNS] if sample == samples[0] else ():
            for query, key in zip(*np.tril_indices(len(tokens)), strict=True):
                weight = patterns[heads[name]][query, key]
                yield "patterns", {"circuit": name, "query": query, "key": key, "weight": weight}
        outputs = {name: circuits.outputs[at][len(tokens) - 1] for name, at in keys.items()}
        for (name, a_D), (other, b_D) in itertools.product(outputs.items(), repeat=2):
            cosine = a_D @ b_D / (np.linalg.norm(a_D) * np.linalg.norm(b_D) or np.nan)
            yield "similarity", {"circuit": name, "other": other, "cosine": cosine}
