"""A model under one circuit and a user's edits, for the passes over plain texts."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from circuitjax.errors import InputError
from circuitjax.models.dictionaries.load import Dictionary
from circuitjax.models.model import Model
from circuitjax.models.transformer import Transformer
from circuitjax.parts.kinds import Edges, Parts
from circuitjax.passes import means
from circuitjax.passes.nodes import PairPass, Sizes
from circuitjax.passes.pairs import PairBatch
from circuitjax.passes.patcher import pass_of
from circuitjax.passes.planner import Planner
from circuitjax.passes.steering import Steering
from circuitjax.results.survey import Survey
from circuitjax.tasks.places import Places
from circuitjax.tasks.tokens import Array


class Ablation(struct.PyTreeNode):
    """A circuit's mask and what replaces the other parts, as a kernel's argument."""

    keep: Array
    constants: Any
    shared: Any
    parts: Parts = struct.field(pytree_node=False)
    places: Places | None = struct.field(pytree_node=False)
    has_means: bool = struct.field(pytree_node=False)

    @classmethod
    def of(
        cls,
        model: Model,
        parts: Parts,
        keep_E: np.ndarray,
        ablation: Any,
        places: Places | None,
        dictionaries: Sequence[Dictionary],
        steering: Steering,
    ) -> "Ablation":
        ablation = means.opened(ablation, model)
        if ablation != "zero" and not isinstance(ablation, Survey):
            raise InputError(
                f"The ablation {ablation} needs a task's pairs. On plain texts, use zero, or the "
                "means of a survey."
            )
        if parts.has_links:
            raise InputError("Edges between spans need a task's pairs. Use `patch` or `ablate`.")
        if parts.level == Edges.level:
            steering.check_additive("edges")
        with jax.core.eval_context():
            own = pass_of(parts).unchanging(model, None, parts, ablation, dictionaries, 0)
        return cls(keep_E[None], *own, parts, places, ablation != "zero")

    def on(
        self, net: Transformer, tokens_BT: Array, positions_BT: Array, cells_BT: Array = None
    ) -> tuple[PairPass, Any]:
        """The masked pass of these tokens, and its `dense` mask."""
        groups_BT = jnp.minimum(positions_BT, 1) if self.has_means else None
        batch = PairBatch(None, tokens_BT, None, None, None, places=cells_BT, groups=groups_BT)  # type: ignore[arg-type]
        other = means.at_tokens(net, batch, net.embed(tokens_BT, positions_BT), self.constants)
        masked = pass_of(self.parts)(net, batch, None, other, self.parts, self.places, self.shared)
        return masked, masked.dense(self.keep)


def memory(planner: Planner, parts: Parts, length: int) -> float:
    """The bytes that a circuit of these parts adds to a text of that many tokens."""
    own = pass_of(parts).memory(planner, parts, Sizes(0, length, len(parts.places) or 1, False))[0]
    return own + planner.recorded(length, ("z", "attn", "mlp"))
