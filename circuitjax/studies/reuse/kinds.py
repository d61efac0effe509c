"""The kinds of circuit that a study compares, and the parts that each is made of."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from circuitjax.models.dictionaries import load
from circuitjax.models.model import Model
from circuitjax.parts.features import dictionary_settings
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import UNITS, Nodes, Parts
from circuitjax.runs.folder import digest
from circuitjax.studies.reuse.settings import ReuseSettings
from circuitjax.tasks import metrics
from circuitjax.tasks.places import names_by, span_settings
from circuitjax.tasks.task import Task


@dataclasses.dataclass(frozen=True)
class Kind:
    """One value of the tables' column `circuits`.

    Attributes:
      name: `plain`, `contrastive`, `neuron`, `expert`, `feature`, `span` or `unrelated`.
      level: The name that its scores and masks are stored under. Kinds may share one.
      dictionaries: Those of its parts, if they are features.
    """

    name: str
    level: str
    parts: Parts
    dictionaries: Sequence[load.Dictionary] = ()

    @property
    def is_sparse(self) -> bool:
        """Whether many of its parts score 0 on an example, so that K is a share of the others."""
        return self.name in ("feature", "span")

    @property
    def crosses_tasks(self) -> bool:
        """Whether one task's set is ablated on another. A span's name belongs to its own task."""
        return self.name not in ("span", "unrelated")

    @functools.cached_property
    def is_mlp(self) -> np.ndarray:
        """Which components are MLPs, neurons, experts or features, and not heads, [E]."""
        return ~self.parts.is_head

    @functools.cached_property
    def is_error(self) -> np.ndarray:
        """Which entries are dictionaries' errors, [E]. They are in no circuit, and always kept."""
        return np.isin(np.arange(self.parts.size), self.parts.errors)

    @functools.cached_property
    def pools(self) -> np.ndarray:
        """A number for each component [E]. A control matches a set's count in each pool."""
        return self.parts.pools


def kinds_of(model: Model, tasks: Mapping[str, Task], settings: ReuseSettings) -> list[Kind]:
    """The kinds that the settings ask for, with the plain one first."""
    graph = graph_of(model.config)
    kinds = [Kind("plain", "node", Nodes(graph))]
    if settings.contrastive:
        kinds.append(Kind("contrastive", "node", Nodes(graph)))
    if settings.level in UNITS:
        kinds.append(Kind(settings.level, settings.level, UNITS[settings.level](graph)))
    if settings.dictionary is not None:
        dictionaries = load.open_dictionaries(model, settings.dictionary)
        parts = load.features_of(model, dictionaries)
        level = f"feature_{digest(dictionary_settings(parts))}"
        kinds.append(Kind("feature", level, parts, dictionaries))
    if settings.by:
        own = (names_by("span", t, metrics.resolve(settings.metric, t)) for t in tasks.values())
        places = tuple(sorted({name for names in own for name in names}))
        level = f"span_{digest({name: span_settings(task) for name, task in tasks.items()})}"
        kinds.append(Kind("span", level, Nodes(graph, places)))
    if settings.unrelated_control:
        kinds.append(Kind("unrelated", "unrelated", Nodes(graph)))
    return kinds
