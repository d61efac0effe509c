"""A metric on any site."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.errors import InputError
from circuitjax.models.rules import Steps
from circuitjax.models.tokenizer import Tokens
from circuitjax.models.transformer import Top
from circuitjax.parts import names
from circuitjax.parts.config import Config
from circuitjax.parts.sites import BY_KEY, Site, parse_site, token_shape
from circuitjax.tasks.metrics import Logits, Metric, Targets, program_of
from circuitjax.tasks.places import single_spans
from circuitjax.tasks.task import Example, Task
from circuitjax.tasks.tokens import padded


@dataclasses.dataclass(frozen=True, init=False)
class Readout(Metric):
    """A metric on an activation. Pairs need no answers for it, and later layers are not run.

    Among edges, the reader `logits` stands for this site. A higher value counts as better.

    Args:
      site: A site of one layer, as `forward` takes it, such as `resid.8@-1` or `m9.n3026@subject`.
      function: A JAX function from one example's site, in the shape that `forward` caches it, to
        one number. By default the site must be one number itself.

    >>> Readout("resid.8@-1", lambda x: x[0]).name
    'readout resid.8@-1'
    """

    site: str = ""
    function: Callable[..., Any] = jnp.squeeze
    parsed: Site | None = None
    # Each size that the site has in some example: its positions, and the keys of each.
    sizes: tuple[tuple[int, int], ...] = ()
    shape: tuple[int, ...] = ()  # Of its whole tensor at one position and one key.
    is_single: bool = True

    reads_answer = False

    def __init__(self, site: str, function: Callable[[jax.Array], Any] = jnp.squeeze) -> None:
        site = str(names.parse(site))
        if not callable(function):
            raise InputError(f"The function of a Readout is {function!r:.60}; give a function.")
        vars(self).update(name=f"readout {site}", site=site, function=function)

    def __repr__(self) -> str:
        return f"Readout({self.site!r}, {self.function!r})"

    def fitted(self, config: Config, task: Task) -> Self:
        if names.parse(self.site).is_feature:
            raise InputError(
                f"A Readout takes no dictionary, and so cannot read {self.site}. Read the "
                "dictionary's site, with a function such as `lambda x: sae.encode(x, feature=120)`."
            )
        site = parse_site(config, self.site, spans=task.spans)
        if site.layer is None:
            raise InputError(f"A Readout reads one layer, and {self.site} is in all of them.")
        examples = (*task.held_out, *task.examples)
        if site.kind in BY_KEY and any(example.partners for example in examples):
            raise InputError(
                f"{self.site} has a value for each key, so pairs must be equally long."
            )
        found = Readout(self.site, self.function)
        vars(found).update(
            parsed=site,
            reads=None if site.kind == "logits" else Top(*site.in_layer(config)),
            shape=token_shape(config, site.kind),
            is_single=site.is_single or site.place in single_spans(examples),
        )
        vars(found)["sizes"] = sizes = tuple(sorted({*map(found._size, examples)}))
        for count, keys in {sizes[0], sizes[-1]}:
            whole = jax.ShapeDtypeStruct((count, *token_shape(config, site.kind, keys)), np.float32)
            shown = jax.eval_shape(found._shown, whole)
            takes = f"an array of shape {shown.shape}"
            digest = program_of(self.name, self.function, [shown], takes)
            vars(found)["program"] = found.program + digest
        return found  # type: ignore[return-value]

    @property
    def counts_keys(self) -> bool:
        return self._site.kind in BY_KEY

    def terms(self, logits: Logits, targets: Targets, step: Steps) -> jax.Array:
        x_BAX = logits(None)
        shape = (*self.shape[:-1], -1) if self.counts_keys else self.shape
        x_BA = x_BAX.reshape(*x_BAX.shape[:2], *shape)
        if self.counts_keys:
            missing = max(0, max(keys for _, keys in self.sizes) - x_BA.shape[-1])
            x_BA = jnp.pad(x_BA, [(0, 0)] * 3 + [(0, missing)])

        def one(x_X: jax.Array, size: jax.Array) -> jax.Array:
            """The function sees no padding: it is run at each size, and the example's is taken."""
            x_A = x_X.reshape(x_BA.shape[1:])
            cuts = (
                x_A[:count, ..., : keys or None] for count, keys in self.sizes if count <= len(x_A)
            )
            branches = [functools.partial(self.of_site, x) for x in cuts]
            return jax.lax.switch(size, branches)

        def each(x_BX: jax.Array) -> jax.Array:
            return jax.vmap(one)(x_BX, targets.correct[:, 0])

        values_B = step("metric.function", each, x_BA.reshape(-1, math.prod(x_BA.shape[1:])))
        return jnp.zeros(x_BA.shape[:2], values_B.dtype).at[:, 0].set(values_B)

    def of_site(self, x_A: jax.Array) -> jax.Array:
        """The metric of one example, from the site's whole tensor at its positions."""
        return self.function(self._shown(x_A))

    def continuation(self, example: Example) -> Tokens:
        return ()

    def positions(self, example: Example) -> list[int]:
        found = names.covered(self._site.place, len(example.clean), spans=example.spans)
        if not found:
            raise InputError(f"{self.site} names no token of the prompt in row {example.row}.")
        return list(found)

    def widths(self, examples: Sequence[Example]) -> tuple[int, int]:
        return max(len(self.positions(example)) for example in examples), 0

    def targets(self, examples: Sequence[Example], size: int, widths: tuple[int, int]) -> Targets:
        """`correct` holds each example's index in `sizes`."""
        valid_BA = padded([[1] * len(self.positions(e)) for e in examples], (size, widths[0])) > 0
        sizes_B1 = padded([[self.sizes.index(self._size(e))] for e in examples], (size, 1))
        return Targets(valid_BA, sizes_B1, None, None, None)

    @property
    def _site(self) -> Site:
        assert self.parsed is not None
        return self.parsed

    def _size(self, example: Example) -> tuple[int, int]:
        return len(self.positions(example)), len(example.clean) * self.counts_keys

    def _shown(self, x_A: jax.Array) -> jax.Array:
        x_A = x_A if self._site.unit is None else x_A[:, self._site.unit]
        if self.is_single:
            return x_A[0]
        return x_A.swapaxes(0, 1) if self.counts_keys and self._site.unit is None else x_A
