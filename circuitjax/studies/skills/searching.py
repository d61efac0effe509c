"""From samples to graphs. Each search has a folder of its own, so that none is done twice."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from circuitjax.api.prune import Prune
from circuitjax.memory.edges import Convention, MemoryEdges
from circuitjax.memory.graphs import Graphs
from circuitjax.memory.search import plan
from circuitjax.models.model import Model
from circuitjax.models.tokenizer import Tokens
from circuitjax.runs.folder import digest
from circuitjax.runs.workspace import Workspace
from circuitjax.studies.skills.records import ROLES, Records
from circuitjax.studies.skills.samples import Selection
from circuitjax.studies.skills.settings import SkillSettings


@dataclasses.dataclass
class Searcher:
    """Searches texts under one convention."""

    model: Model
    convention: Convention
    settings: SkillSettings
    workspace: Workspace

    @property
    def edges(self) -> MemoryEdges:
        return MemoryEdges.of(self.model.config)

    def search(self, texts: Sequence[Tokens], **changes: Any) -> Graphs:
        """The graphs under the default strategy, or with some of its fields changed."""
        strategy = plan.Strategy(self.convention, seed=self.settings.seed, **changes)
        job = Prune(self.model, texts, strategy, self.settings.batch_size)
        return job.graphs(self.workspace / "searches" / digest([texts, strategy.settings()]))

    def records(self, selections: Mapping[str, Selection]) -> Records:
        """Three graphs for each right sample, and one for each wrong one."""
        right = [(name, sample) for name, each in selections.items() for sample in each.right]
        wrong = [(name, *error) for name, each in selections.items() for error in each.wrong]
        texts = [text for _, sample in right for text in sample]
        graphs = self.search(texts + [original for _, _, original in wrong])

        def by_role(values: np.ndarray) -> np.ndarray:
            return values[: len(texts)].reshape(len(right), len(ROLES), *values.shape[1:])

        return Records(
            self.edges,
            self.convention,
            deleted=by_role(graphs.deleted),
            skill=np.array([name for name, _ in right]),
            token_ids=by_role(graphs.token_ids),
            text=by_role(graphs.text),
            answer=by_role(graphs.predicted)[:, 0],
            error_deleted=graphs.deleted[len(texts) :],
            error_skill=np.array([name for name, _, _ in wrong], str),
            error_kind=np.array([kind for _, kind, _ in wrong], str),
        )
