"""The whole skill study: samples, graphs, paths and tables, saved and resumed if asked."""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pandas as pd

from circuitjax.api.prune import Prune, check_searchable
from circuitjax.doubts import Accept, accepts
from circuitjax.errors import Caution, InputError, noting, warn
from circuitjax.hardware.devices import MemoryEstimate
from circuitjax.memory.edges import PRESETS, MemoryEdges
from circuitjax.memory.graphs import GRAPHS
from circuitjax.memory.search import plan
from circuitjax.models.model import Model, ModelSource, as_model, model_settings
from circuitjax.runs import saved
from circuitjax.runs.folder import Run, digest
from circuitjax.runs.protocol import run_job
from circuitjax.runs.tables import Tables, TablesJob
from circuitjax.studies.skills import (
    findings,
    full_graph,
    key_circuits,
    sensitivity,
    sources,
    validation,
)
from circuitjax.studies.skills.cautions import cautions
from circuitjax.studies.skills.records import Records
from circuitjax.studies.skills.samples import Candidate
from circuitjax.studies.skills.searching import Searcher
from circuitjax.studies.skills.settings import MODEL_PARTS, SEARCHING_PARTS, SkillSettings
from circuitjax.studies.skills.skill import Skill, write_paths

PATHS = "skill_paths.json"

# The settings that searched graphs depend on. The others may change within a folder.
_FIXED_IN_FOLDER = ("preset", "num_examples", "sizes", "num_errors", "background", "bos", "seed")


@accepts
def study_skills(
    model: ModelSource | None = None,
    skills: Sequence[str | os.PathLike[str]] = (),
    settings: SkillSettings | None = None,
    *,
    graphs: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    accept: Accept = (),
) -> dict[str, pd.DataFrame]:
    """Finds the paths of memory circuits that belong to language skills (Chen et al., 2024).

    Each sample has an original, a background and a self text, and `prune` gives each a graph.

        Eff_skill(path) = the share of samples whose original graph alone holds the whole path

    A skill's paths are those above `delta`. Its graph is the edges whose own effect has its whole
    95% interval above `delta`.

    Args:
      model: From `load_model`, or what it takes. With `graphs` it is optional: without it, the
        analyses that need one are left out.
      skills: Built-in names, `NAME=FILE` to build one from your own text, or files of triples.
      settings: By default a small study.
      graphs: A `graphs.npz` to start from, instead of `skills`.
      out: A folder to save in and resume from; it also gets every path, in `skill_paths.json`.
        With other settings of the analysis, the same folder gives new tables from its graphs.
      progress: Whether to say how long each search will take, and show bars.
      accept: The kinds of doubtful input that are meant, by the names that their errors give.

    Returns:
      Tidy frames by name: `skills` has a row for each, and `edges` their graphs.
    """
    return run_job(SkillStudy.of(model, skills, settings or SkillSettings(), graphs), out, progress)


@dataclasses.dataclass
class SkillStudy(TablesJob):
    """A call of `study_skills`. It has either `given` graphs, or `candidates` to search."""

    command = "skills"

    model: Model | None
    given: Records | None
    candidates: Mapping[str, list[Candidate]]
    options: SkillSettings
    batch_size: int | None
    warnings: list[str]
    _found: Sequence[Skill] = ()

    @classmethod
    def of(
        cls,
        model: ModelSource | None,
        skills: Sequence[str | os.PathLike[str]],
        options: SkillSettings,
        graphs: str | os.PathLike[str] | None,
    ) -> "SkillStudy":
        """Reads and checks the input."""
        if not isinstance(options, SkillSettings):
            raise InputError(f"settings is a {type(options).__name__}; give a SkillSettings.")
        skills = [skills] if isinstance(skills, str | os.PathLike) else skills or ()
        if not isinstance(skills, Collection):
            raise InputError(f"skills is {skills!r:.60}; give a list of names or files.")
        if bool(skills) == (graphs is not None) or (skills and model is None):
            raise InputError("Give either skills and a model, or graphs.")
        if graphs is not None and (options.chat or options.prefill or options.drop_weak):
            raise InputError(
                "chat, prefill and drop_weak are for skills. The texts of graphs are already made."
            )
        model = None if model is None else as_model(model, dtype="float32")
        with noting() as warnings:
            given = None if graphs is None else Records.load(graphs)
            candidates = sources.read_candidates(model, skills, options) if model and skills else {}
        if model:
            _check_model(model, given, options)
        elif set(options.parts) & set(SEARCHING_PARTS):
            raise InputError(f"The parts {' and '.join(SEARCHING_PARTS)} need a model.")
        names = given.skills if given else list(candidates)
        if unknown := [name for name in options.sizes if name not in names]:
            raise InputError(f"sizes names {unknown[0]}, and the skills are {', '.join(names)}.")
        if given:
            given = given.first({name: options.size_of(name) for name in names})
        return cls(model, given, candidates, options, options.batch_size, warnings)

    @functools.cached_property
    def _planned_search(self) -> Prune | None:
        """That of the first candidates. The model may pass over some for others."""
        if not (self.model and self.candidates):
            return None
        texts = [
            text
            for name, each in self.candidates.items()
            for candidate in each[: sources.num_wanted(name, each, self.options)]
            for text in candidate.sample
        ]
        return Prune(self.model, texts, plan.Strategy(), self.batch_size)

    def memory(self) -> list[MemoryEstimate]:
        return self._planned_search.memory() if self._planned_search else []

    def arithmetic(self) -> dict[str, float]:
        return self._planned_search.arithmetic() if self._planned_search else {}

    def settings(self) -> dict[str, Any]:
        fixed = model_settings(self.model) if self.model else {"model": None, "model_commit": None}
        if self.given:
            content = hashlib.sha256(self.given.deleted.ravel().data).hexdigest()
            graphs = digest([content, self.given.skill.tolist()])
            return fixed | self.given.conventions | {"graphs": graphs}
        texts = {
            name: digest([(c.sample, c.answer) for c in each])
            for name, each in self.candidates.items()
        }
        given = [name for name in ("chat", "prefill", "drop_weak") if getattr(self.options, name)]
        fixed |= {name: getattr(self.options, name) for name in (*_FIXED_IN_FOLDER, *given)}
        return fixed | {"skills": texts}

    def analysis(self) -> dict[str, Any]:
        return {"analysis": self.options.analysis()}

    def input_warnings(self) -> list[str]:
        return self.warnings

    def compute(self, run: Run) -> Tables:
        options, searcher = dataclasses.replace(self.options, batch_size=self.batch_size), None
        if self.model:
            convention = self.given.convention if self.given else PRESETS[options.preset]
            searcher = Searcher(self.model, convention, options, run)
        with noting() as warnings:
            arrays = run.read(GRAPHS)
            records = self.given or (Records.of(arrays) if arrays else None)
            if records is None:
                assert searcher is not None
                records = _searched(searcher, self.candidates, run)
        if run.folder and not arrays:
            records.save(run.folder / GRAPHS)
        # Warnings about the samples are not given again once their graphs are saved.
        self.warnings = [
            *dict.fromkeys(run.manifest.get("sample_warnings", []) + self.warnings + warnings)
        ]
        run.record(sample_warnings=self.warnings, conventions=records.conventions)
        self._found = [Skill.find(records, name, options) for name in records.skills]
        tables = findings.finding_tables(records, self._found)
        if weak := run.manifest.get("samples_weak"):
            column = "num_dropped" if options.drop_weak else "num_weak"
            tables["skills"].insert(2, column, tables["skills"]["skill"].map(weak))
        if searcher:
            tables |= _model_tables(searcher, records, self._found)
        for caution in cautions(tables):
            warn(caution, Caution)
        return tables

    def save(self, run: Run, result: Tables) -> Tables:
        run.result(GRAPHS)  # It was saved before any analysis.
        if "paths" in self.options.parts:
            write_paths(run.result(PATHS), self._found)
        elif self.earlier_tables(run) and (run.path / PATHS).exists():
            run.result(PATHS)
        else:
            saved.remove(run.path / PATHS)
        run.record(
            num_examples={skill.name: len(skill.everyone) for skill in self._found},
            left_out={},
        )
        return super().save(run, result)


def _searched(searcher: Searcher, candidates: Mapping[str, list[Candidate]], run: Run) -> Records:
    """Chooses each skill's samples, and searches their graphs."""
    selections = {}
    for name, each in candidates.items():
        chosen = selections[name] = sources.choose(searcher.model, name, each, searcher.settings)
        counts = f"{len(chosen.right):,} right of {chosen.tried:,} tried"
        if searcher.settings.drop_weak:
            counts += f", after {chosen.weak:,} weak ones were dropped"
        run.announce(f"{name}: {counts}; {len(chosen.wrong)} wrong ones kept.")
    run.record(samples_tried={name: each.tried for name, each in selections.items()})
    run.record(samples_weak={name: each.weak for name, each in selections.items()})
    return searcher.records(selections)


def _check_model(model: Model, records: Records | None, settings: SkillSettings) -> None:
    check_searchable(model)
    if records is None:
        return
    if records.edges != MemoryEdges.of(model.config):
        raise InputError(
            f"The graphs are of a model with {records.edges.n_layers} layers of "
            f"{records.edges.n_heads} heads, and {model.name} has {model.config.n_layers} of "
            f"{model.config.n_heads}."
        )
    if not set(settings.parts) & set(MODEL_PARTS):
        return
    if records.token_ids is None:
        raise InputError("The graphs have no token_ids to run the model on. Leave the model out.")
    if records.token_ids.max() >= model.config.vocab_size or (records.token_ids[..., 0] < 0).any():
        raise InputError(f"The graphs' token_ids are not texts in the vocabulary of {model.name}.")


def _model_tables(
    searcher: Searcher, records: Records, skills: Sequence[Skill]
) -> dict[str, pd.DataFrame]:
    model, settings, progress = searcher.model, searcher.settings, searcher.workspace.progress
    tables: dict[str, pd.DataFrame] = {}
    named = {skill.name: skill for skill in skills}
    if {"removal", "faithfulness"} & set(settings.parts):
        tables |= validation.validation_tables(model, skills, settings, progress)
    if "removal" in settings.parts:
        tables |= full_graph.full_graph_tables(model, skills, settings, progress)
    if "circuits" in settings.parts:
        tables |= key_circuits.circuit_tables(model, skills, settings)
    if "backgrounds" in settings.parts and "induction" in named:
        tables["backgrounds"] = sensitivity.background_table(searcher, named["induction"])
    elif "backgrounds" in settings.parts:
        warn("The part backgrounds needs the skill induction.")
    if "strategies" in settings.parts and (texts := sensitivity.strategy_texts(records, settings)):
        tables["strategies"] = sensitivity.strategy_table(searcher, texts)
    elif "strategies" in settings.parts:
        warn(f"The part strategies needs a text of at most {sensitivity.LONGEST} tokens.")
    return tables
