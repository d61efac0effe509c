"""Edits of transcoders' features in some layers, while the rest keeps its unedited values.

An unedited stream runs beside the edited one, and gives those values.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, struct

from circuitjax.errors import InputError
from circuitjax.models import layers
from circuitjax.models.block import Block, Function, Sites
from circuitjax.models.dictionaries.transcoder import input_of
from circuitjax.models.dictionaries.transcoder_files import StoredTranscoder
from circuitjax.tasks.tokens import Array

Held = dict[str, jax.Array]


class Constraint(struct.PyTreeNode):
    """Holds attention patterns, and the outputs of some layers' MLPs but for their skip terms.

    Attributes:
      inside: [L], whether each layer is one of those.
      skips: [L, D, D], if the set has skip terms.
      is_whole: Whether it covers every layer. It then holds the norms' divisors too.
    """

    inside: Array
    skips: Array | None
    reads: str = struct.field(pytree_node=False)
    is_whole: bool = struct.field(pytree_node=False)

    @classmethod
    def of(
        cls, chosen: range, files: Sequence[StoredTranscoder], edited: Sequence[str]
    ) -> "Constraint":
        """`edited` has the kind of each edit."""
        if not files:
            raise InputError("constrained_layers needs a set of transcoders as the dictionary.")
        if not (isinstance(chosen, range) and chosen and {*chosen} <= {*range(len(files))}):
            raise InputError(
                f"constrained_layers is {chosen!r:.60}; give a range within range({len(files)})."
            )
        if not all(kind.endswith(".features") for kind in edited):
            raise InputError("With constrained_layers, only transcoders' features can be edited.")
        inside_L = np.isin(range(len(files)), chosen)
        for layer, each in enumerate(files):
            is_written = inside_L[layer : layer + each.w_dec.shape[1]].any()
            if f"{each.site}.features" in edited and not is_written:
                raise InputError(
                    f"The features of {each.site} write to no layer in {chosen}, so their edit "
                    "would do nothing."
                )
        skips_LDD = None
        if any(each.w_skip is not None for each in files):
            none_DD = np.zeros(2 * files[0].b_dec.shape)
            skips_LDD = np.array([none_DD if x.w_skip is None else x.w_skip for x in files], "f4")
        return cls(inside_L, skips_LDD, files[0].reads, bool(inside_L.all()))

    def unedited(self, module: nnx.Module, work: Callable[[Any], Any]) -> tuple[Any, Held]:
        """The result of `work(module)`, and the results of its steps that are to be held."""
        held = {}

        def note(name: str, function: Callable[..., jax.Array], *inputs: jax.Array) -> jax.Array:
            result = function(*inputs)
            if name == "attention.softmax" or (self.is_whole and name.endswith(".divisor")):
                held[name] = result
            return result

        return work(layers.with_steps(module, note)), held

    def mlp_edits(self, block: Block, unedited: Sites) -> dict[str, Function]:
        """The edits that hold a layer's MLP at its `unedited` sites, if the layer is inside."""
        layer, held_D = block.index[...], unedited["mlp"]

        def skip(x_D: jax.Array) -> jax.Array:
            nonlocal held_D
            if self.skips is not None:
                now, before = (
                    input_of(block.mlp_in_norm, self.reads, x) for x in (x_D, unedited["mlp_in"])
                )
                held_D += layers.einsum("...i,io->...o", now - before, self.skips[layer])
            return x_D

        return {"mlp_in": skip, "mlp": lambda x_D: jnp.where(self.inside[layer], held_D, x_D)}
