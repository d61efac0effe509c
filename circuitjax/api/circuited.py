"""`circuit=` and `ablation=`, for the functions that take plain texts."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from circuitjax.api.dictionaries import tested
from circuitjax.api.masks import circuit_parts_on, warn_of_gaps
from circuitjax.errors import InputError
from circuitjax.models.dictionaries.load import Dictionary, reopened
from circuitjax.models.model import Model
from circuitjax.models.transformer import Transformer
from circuitjax.parts.kinds import Edges
from circuitjax.passes.ablated import Ablation
from circuitjax.passes.inside.edits import Edits
from circuitjax.passes.inside.run import Batch, weights_of
from circuitjax.passes.steering import Steering
from circuitjax.results.circuit import Circuit
from circuitjax.tasks.places import Places
from circuitjax.tasks.task import Task
from circuitjax.tasks.tokens import padded


@dataclasses.dataclass(frozen=True)
class Circuited:
    """A model under a circuit, with any edit built in, and the prompts that it runs."""

    model: Model
    prompts: Task
    steering: Steering
    ablation: Ablation

    @classmethod
    def of(
        cls,
        model: Model,
        prompts: Task,
        circuit: Any,
        ablation: Any,
        edit: Edits | None,
        dictionaries: Sequence[Dictionary],
    ) -> "Circuited | None":
        """None if there is no circuit."""
        if circuit is None:
            if ablation is not None:
                raise InputError(
                    "ablation replaces what is outside a circuit, so give circuit too."
                )
            return None
        if not isinstance(circuit, Circuit):
            raise InputError(
                f"circuit is {circuit!r:.60}; give a Circuit, as from Circuit.from_names."
            )
        parts, examples = circuit_parts_on(circuit, model, prompts), prompts.examples
        steering = Steering.of(model, edit, prompts.spans, dictionaries)
        warn_of_gaps(places := Places.of(parts.places, examples) if parts.places else None)
        ids, records = [each.clean for each in examples], circuit.dictionaries
        own = tested(model, reopened(model, records, dictionaries or None), ids) if records else []
        masking = Ablation.of(model, parts, circuit.kept, ablation or "zero", places, own, steering)
        return cls(model, prompts, steering, masking)

    @property
    def net(self) -> Transformer:
        return weights_of(self.model).changed(None, self.steering.layers)

    @property
    def has_edges(self) -> bool:
        """Whether each query head reads keys and values of its own."""
        return self.ablation.parts.level == Edges.level

    def batch(self, more: int = 0) -> tuple[Batch, np.ndarray, np.ndarray]:
        """The prompts, and the marks and the cells [B, more] of the tokens that follow them."""
        examples, places = self.prompts.examples, self.ablation.places
        self.steering.check_places([(len(each.clean), each.spans) for each in examples], more)
        tokens = [
            self.steering.marked(e.clean + (0,) * more, len(e.clean), e.spans) for e in examples
        ]
        cells = [
            places.cells_of(e, len(x)) if places else (0,) * len(x)
            for e, x in zip(examples, tokens, strict=True)
        ]
        batch = Batch.of([x[: len(x) - more] for x in tokens], self.model.config, packs=False)
        cells_BT = padded([x[: len(x) - more] for x in cells], batch.tokens.shape)
        marks_BT, later_BT = (
            np.array([x[len(x) - more :] for x in each], np.int32) for each in (tokens, cells)
        )
        return batch._replace(places=cells_BT), marks_BT, later_BT
