"""Circuit discovery for language models, in JAX.

Names are imported when first used, so that the command line starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from circuitjax.attribution.attribute import attribute as attribute
    from circuitjax.circuit import Scores as Scores
    from circuitjax.errors import InputError as InputError
    from circuitjax.errors import InputWarning as InputWarning
    from circuitjax.models.model import Model as Model
    from circuitjax.models.model import load_model as load_model
    from circuitjax.patching.sweep import Outcomes as Outcomes
    from circuitjax.patching.sweep import ablate as ablate
    from circuitjax.tasks.load import load_task as load_task
    from circuitjax.tasks.task import Task as Task

_HOMES = {
    "InputError": "errors",
    "InputWarning": "errors",
    "Model": "models.model",
    "Outcomes": "patching.sweep",
    "Scores": "circuit",
    "Task": "tasks.task",
    "ablate": "patching.sweep",
    "attribute": "attribution.attribute",
    "load_model": "models.model",
    "load_task": "tasks.load",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'circuitjax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"circuitjax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
