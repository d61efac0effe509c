"""What the key receivers attend to, and how alike their outputs are, in the unmodified model."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from circuitjax.choices import KEY_EDGES
from circuitjax.intervals import Row
from circuitjax.memory.decomposition import decompose
from circuitjax.memory.masking import padded_text
from circuitjax.models import token_text
from circuitjax.models.model import Model
from circuitjax.models.tokenizer import Tokens
from circuitjax.studies.skills.effects import Samples
from circuitjax.studies.skills.records import Records
from circuitjax.studies.skills.settings import SkillSettings
from circuitjax.studies.skills.skill import Skill

_MOST_CIRCUITS = 16
_MOST_PATTERNS = 4


def circuit_tables(
    model: Model, skills: Sequence[Skill], settings: SkillSettings
) -> dict[str, pd.DataFrame]:
    """`attention`, `patterns` and `similarity`, for the skills that have key receivers."""
    chosen = {}
    for skill in skills:
        received_R = skill.received().ravel()
        ranked = np.argsort(-received_R, kind="stable")[:_MOST_CIRCUITS]
        chosen[skill.name] = skill.samples, ranked[received_R[ranked] > KEY_EDGES].tolist()
    return tables_of(model, chosen, settings)


def tables_of(
    model: Model, chosen: Mapping[str, tuple[Samples, Sequence[int]]], settings: SkillSettings
) -> dict[str, pd.DataFrame]:
    """Those tables for each skill's samples and some circuits, given by their rows in a mask."""
    rows: dict[str, list[Row]] = {}
    for skill, (samples, circuits) in chosen.items():
        for name, row in _rows(model, samples.records, samples.drawn(settings), circuits):
            rows.setdefault(name, []).append({"skill": skill} | row)
    tables = {name: pd.DataFrame(each) for name, each in rows.items()}
    for name, keys in (("attention", ["circuit"]), ("similarity", ["circuit", "other"])):
        if name in tables:
            groups = tables[name].groupby(["skill", "name", *keys], sort=False)
            means = groups.mean(numeric_only=True)
            if "key_text" in tables[name]:
                means["key_text"] = groups["key_text"].agg(lambda x: x.mode().get(0))
            tables[name] = means.reset_index()
    return tables


def _key_token(model: Model, tokens: Tokens, pattern_TU: np.ndarray) -> Row:
    """The token after the first that gets the most attention from two or more positions later."""
    if len(tokens) < 4:
        return {}
    mean_U = np.array([pattern_TU[key + 2 :, key].mean() for key in range(1, len(tokens) - 2)])
    (text,) = token_text.alone(model.tokenizer, [tokens[1 + mean_U.argmax()]])
    return {"key_token": mean_U.max(), "key_text": text}


def _rows(
    model: Model, records: Records, samples: Sequence[int], ranked: Sequence[int]
) -> Iterator[tuple[str, Row]]:
    edges = records.edges
    keys = {at: edges.place(at) for at in sorted(ranked)}
    heads = [at for at in ranked if keys[at][1] != edges.n_heads + 1]
    named = {at: {"name": edges.names[at], "circuit": str([*keys[at]])} for at in keys}
    for sample in samples if keys else ():
        tokens, how = records.tokens(sample), dataclasses.asdict(records.convention)
        circuits = decompose(model, padded_text(model, tokens), **how)
        patterns = circuits.patterns[..., : len(tokens), : len(tokens)]
        for at in sorted(heads) if len(tokens) > 1 else ():
            pattern_TU = patterns[keys[at]]
            places = {"first": pattern_TU[1:, 0], "previous": pattern_TU.diagonal(-1)}
            places["own"] = pattern_TU.diagonal()[1:]
            means = {place: x.mean() for place, x in places.items()}
            yield "attention", named[at] | means | _key_token(model, tokens, pattern_TU)
        for at in heads[:_MOST_PATTERNS] if sample == samples[0] else ():
            for query, key in zip(*np.tril_indices(len(tokens)), strict=True):
                weight = patterns[keys[at]][query, key]
                yield "patterns", named[at] | {"query": query, "key": key, "weight": weight}
        outputs = {at: circuits.outputs[place][len(tokens) - 1] for at, place in keys.items()}
        for (at, a_D), (other, b_D) in itertools.product(outputs.items(), repeat=2):
            cosine = a_D @ b_D / (np.linalg.norm(a_D) * np.linalg.norm(b_D) or np.nan)
            yield "similarity", named[at] | {"other": named[other]["circuit"], "cosine": cosine}
