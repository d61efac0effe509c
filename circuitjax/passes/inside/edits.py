"""A user's edits, checked and traced for one batch so that padding cannot change their result."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.doubts import doubt
from circuitjax.errors import InputError
from circuitjax.parts.config import Config
from circuitjax.parts.dictionaries import Records
from circuitjax.parts.sites import BY_KEY, Site, expanded, parse_site
from circuitjax.passes.inside.selection import STATIC, Selection, width_for
from circuitjax.passes.inside.traced import Traced
from circuitjax.tasks.batches import Padded
from circuitjax.tasks.tokens import Array

Edits = Mapping[str, Any]

_STATEFUL = (
    "changes from one call to the next, but it is called only to be compiled. In place of a flag "
    "or a counter, choose positions in its name, such as @prompt or @5:10. Draw any random numbers "
    "outside it."
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Group:
    """The function for the texts whose activations have one shape.

    It is given the whole batch cut to that shape. `rows` has each such text in its own place, and
    a copy of one of them in every other place, so the function never meets padding. Where it
    `may_combine` texts, it is run again with the copies changed, and gives NaN if that matters.
    """

    rows: Array
    function: Traced
    shape: tuple[int, ...] = dataclasses.field(metadata=STATIC)
    may_combine: bool = dataclasses.field(default=False, metadata=STATIC)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Write:
    """One edit: a function of the whole batch, or one for each group of texts."""

    where: Selection
    function: Traced | tuple[_Group, ...]

    def __call__(self, tensor_BT: jax.Array, offset_B: jax.Array) -> jax.Array:
        def edited(function: Traced, x_BT: jax.Array) -> jax.Array:
            return self.where.unshown(function(self.where.shown(x_BT)))

        x_BT = self.where.take(tensor_BT, offset_B)
        if isinstance(self.function, Traced):
            return self.where.put(tensor_BT, offset_B, edited(self.function, x_BT))
        for group in self.function:
            cut, places_B = tuple(map(slice, group.shape)), jnp.arange(len(x_BT))
            is_own_B, given_BT = group.rows == places_B, x_BT[group.rows, *cut]
            if group.may_combine:  # One loop, so that both round alike.
                changed_BT = jnp.where(is_own_B, given_BT.T, 2 * given_BT.T + 1).T
                both = jnp.stack([given_BT, changed_BT])
                new_BT, other_BT = jax.lax.map(functools.partial(edited, group.function), both)
                new_BT = jnp.where(new_BT == other_BT, new_BT, jnp.nan)
            else:
                new_BT = edited(group.function, given_BT)
            own_B = jnp.where(is_own_B, places_B, len(x_BT))
            x_BT = x_BT.at[own_B, *cut].set(new_BT, mode="drop")
        return self.where.put(tensor_BT, offset_B, x_BT)


def check_texts_apart(writes: Sequence[Write], results: Any) -> None:
    """Refuses a pass whose NaN shows that an edit combined texts of different lengths."""
    groups = [
        group for write in writes if isinstance(write.function, tuple) for group in write.function
    ]
    known = [x for x in jax.tree.leaves(results) if not isinstance(x, jax.core.Tracer)]
    if any(group.may_combine for group in groups) and any(np.isnan(x).any() for x in known):
        raise InputError(
            "An edit gives NaN, or it combines texts, as x.mean() and x.mean(0) do, and they "
            "differ in length. Keep the first axis apart, choose one position with @, or give "
            "texts of one length."
        )


def generation_edits(
    config: Config, edit: Edits | None, lengths: Sequence[int], more: int, records: Records
) -> tuple[list[Write], list[Write], list[str]]:
    """What `prompt_edits` and `step_edits` give, if no edit changed between the two."""
    first = prompt_edits(config, edit, lengths, more, records)
    later, unproven = step_edits(config, edit, lengths, more, records)
    both = first, prompt_edits(config, edit, lengths, more, records)
    before, after = (jax.tree.leaves(x, lambda x: isinstance(x, Traced)) for x in both)
    pairs = zip(before, after, strict=False)
    if not all(a.is_like(b) for a, b in pairs if isinstance(a, Traced)):
        raise InputError(f"An edit {_STATEFUL}")
    return first, later, unproven


def prompt_edits(
    config: Config,
    edit: Edits | None,
    lengths: Sequence[int],
    more: int = 0,
    records: Records = (),
    finished: Sequence[int] | None = None,
) -> list[Write]:
    """The edits of one pass over the prompts, after which `more` generated tokens will be read.

    With `finished`, the pass is over the texts when generation has brought them to those lengths.
    """
    writes, read = [], finished or lengths
    for name, site, function in parsed_edits(config, edit, records):
        bounds_2B = np.minimum(site.bounds(name, lengths, more), read).astype(np.int32)
        counts = (bounds_2B[1] - bounds_2B[0]).tolist()
        if any(counts):
            where = Selection.of(config, site, bounds_2B, width_for(max(counts)))
            shapes = [(c, *site.token_shape(config, n)) for c, n in zip(counts, read, strict=True)]
            writes.append(_write(UserFunction(name, function, where, len(read)), shapes))
    return writes


def padded_edits(
    config: Config, edit: Edits | None, prompts: Padded, records: Records
) -> list[Write]:
    """The edits of one pass over prompts whose lengths may be traced."""
    writes, (count, length) = [], prompts.tokens.shape
    for name, site, given in parsed_edits(config, edit, records, [*prompts.spans]):
        site, bounds_2B, (fewest, most) = prompts.located(name, site)
        where = Selection.of(config, site, bounds_2B, most)
        shape = most, *site.token_shape(config, length)
        traced = UserFunction(name, given, where, count).trace(shape, checks_indices=True)
        if not (
            traced.is_local(None) if site.kind in BY_KEY else fewest == most or traced.is_local(2)
        ):
            raise InputError(
                f"The edit of {name} may combine positions, and a task's batch is padded. Choose "
                "one position with @, or give the prompts as a list."
            )
        writes.append(Write(where, traced))
    return writes


def step_edits(
    config: Config, edit: Edits | None, lengths: Sequence[int], more: int, records: Records = ()
) -> tuple[list[Write], list[str]]:
    """The edits of the generated tokens, which come one at a time.

    Returns:
      Those edits, and the names of the ones that may not treat each token alone.
    """
    writes, unproven = [], []
    for name, site, given in parsed_edits(config, edit, records):
        start_B, stop_B = bounds_2B = site.bounds(name, lengths, more)
        if not (stop_B > lengths).any():
            continue
        function = UserFunction(name, given, Selection.of(config, site, bounds_2B, 1), len(lengths))
        token = site.token_shape(config, max(lengths) + more)
        counts = {*(np.minimum(stop_B, lengths) - start_B).tolist(), 1}
        try:
            step = function.trace((1, *token), checks_indices=True)
        except InputError as error:
            raise InputError(
                f"{error} That is for a generated token, which @prompt would leave alone."
            ) from error
        shorter = (function.trace((count, *token)) for count in counts if count > 0)
        if not function.for_each_token((int((stop_B - start_B).max()), *token), shorter):
            unproven.append(name)
        for _ in range(more if callable(given) else 0):  # A hook would be called for each token.
            function.check_repeats(step, (1, *token))
        # The cache has room for more keys.
        cut = _Group(np.arange(len(lengths)), step, (1, *token))
        writes.append(Write(function.where, (cut,) if site.kind in BY_KEY else step))
    return writes, unproven


def parsed_edits(
    config: Config, edit: Edits | None, records: Records, spans: Sequence[str] = ()
) -> list[tuple[str, Site, Any]]:
    """Each edit's name, site, and function or replacement."""
    if edit is not None and not isinstance(edit, Mapping):
        raise InputError(f"edit is {edit!r:.60}; give a dict such as {{'m0': lambda x: 2 * x}}.")
    edits = []
    entries = (edit or {}).items()
    for name, given in ((x, f) for key, f in entries for x in expanded(config, key, records)):
        site = parse_site(config, name, records, spans)
        layers, axes = site.layers(config), 2 - site.is_single + len(site.token_shape(config, 1))
        if site.layer is None and getattr(given, "shape", ())[:-axes] == (len(layers),):
            edits += [(name, site._replace(layer=layer), given[layer]) for layer in layers]
        else:
            edits.append((name, site, given))
    return edits


@dataclasses.dataclass(frozen=True)
class UserFunction:
    """A user's function, or the replacement itself, for a batch of `n_texts` texts.

    Each `shape` is one text's: its positions, and then the site's shape at one of them.
    """

    name: str
    given: Any
    where: Selection
    n_texts: int

    def error(self, fault: str) -> InputError:
        return InputError(f"The edit of {self.name} {fault}")

    def trace(self, shape: tuple[int, ...], *, checks_indices: bool = False) -> Traced:
        shown = self.where.shown_shape((self.n_texts, *shape))
        traced = Traced.of(self._checked, jax.ShapeDtypeStruct(shown, jnp.float32))
        if checks_indices and (outside := traced.index_out_of_range()):
            raise self.error(f"has {outside}. It was given an array of shape {shown}.")
        return traced

    def for_each_token(self, shape: tuple[int, ...], shorter: Iterable[Traced]) -> Traced | None:
        """Its trace for `shape`, if that surely treats each token alone, as `shorter` do."""
        with contextlib.suppress(InputError):
            if self.where.kind not in BY_KEY and (wide := self.trace(shape)).is_local(1):
                return wide if all(map(wide.extends, shorter)) else None
        return None

    def for_one_token(self, token: tuple[int, ...]) -> Traced | None:
        """Its trace for one token of one text, if it surely does the same to every token."""
        several = dataclasses.replace(self, n_texts=2)
        count = 1 if self.where.is_single else 3
        wide = several.trace((count, *token), checks_indices=True)
        one = dataclasses.replace(self, n_texts=1).trace((1, *token))
        self.check_repeats(one, (1, *token))
        is_local = wide.is_local(1 if self.where.is_single else 2) and not wide.picks_texts()
        return one if is_local and wide.is_like(one) else None

    def check_repeats(self, first: Traced, shape: tuple[int, ...]) -> None:
        if not first.is_like(self.trace(shape)):
            raise self.error(_STATEFUL)

    def _checked(self, x: jax.Array) -> jax.Array:
        try:
            result = self.given(x) if callable(self.given) else self.given
        except jax.errors.JAXTypeError as error:
            raise self.error(
                "needs the activation's values in Python, but it is compiled. Use jax.numpy for "
                "NumPy, jnp.where for `if`, and cache to see an activation."
            ) from error
        except (TypeError, ValueError, IndexError, AttributeError) as error:
            raise self.error(
                f"failed on an array of shape {x.shape}: {str(error).rstrip('.')}. It is a JAX "
                "array, so write the edit with jax.numpy."
            ) from error
        try:
            new = jnp.asarray(result).astype(x.dtype)
        except (TypeError, ValueError) as error:
            raise self.error(f"gave {result!r:.60}, and not the new activation.") from error
        sizes = zip(reversed(new.shape), reversed(x.shape), strict=False)
        if new.ndim > x.ndim or any(size not in (1, wanted) for size, wanted in sizes):
            raise self.error(f"gave shape {new.shape}, and the site has shape {x.shape}.")
        return jnp.broadcast_to(new, x.shape)


def _write(function: UserFunction, shapes: list[tuple[int, ...]]) -> Write:
    """Gives each text its row of the edit of the whole batch, cut to its own shape in `shapes`."""
    where, places_B = function.where, np.arange(len(shapes))
    longest = tuple(np.max(shapes, axis=0).tolist())
    whole = function.trace(longest, checks_indices=True)
    _check_padding(function, whole, longest, [shape[0] for shape in shapes])
    try:
        cuts = {shape: function.trace(shape) for shape in sorted(set(shapes)) if shape[0]}
    except InputError as error:  # It holds values for the padded batch, as a cached site does.
        if not whole.is_local(None if where.kind in BY_KEY else 2):
            raise InputError(
                f"{error} The texts differ in length and it may combine positions, so it was given "
                "each length in turn. To use values for the whole batch, choose positions with @."
            ) from error
        return Write(where, (_Group(places_B, whole, longest),))
    padded = function.for_each_token((where.width, *longest[1:]), cuts.values())
    function.check_repeats(whole, longest)
    if padded:
        return Write(where, padded)  # Its kernel serves every length of the same bucket.
    groups = []
    for shape, cut in cuts.items():
        is_own_B = np.array([each == shape for each in shapes])
        rows_B = np.where(is_own_B, places_B, is_own_B.argmax())
        groups.append(_Group(rows_B, cut, shape, not (is_own_B.all() or cut.is_local(1))))
    return Write(where, tuple(groups))


def _check_padding(
    function: UserFunction, traced: Traced, shape: tuple[int, ...], counts: list[int]
) -> None:
    """Doubts an array that was cached from texts of other lengths, as its zeros show."""
    where, leading = function.where, (len(counts), shape[0])
    shown = where.shown_shape((len(counts), *shape))
    # A function may hold a vector for only the first positions, and one neuron may well be 0.
    is_replacement = not callable(function.given) and math.prod(shape[1:]) > 1
    for held in traced.arrays():
        if held.shape == shown or is_replacement:
            held = where.unshown(np.broadcast_to(held, shown))
        elif held.shape[:2] != leading or math.prod(held.shape[2:]) == 1:  # That is a mask.
            continue
        is_token_BT = np.asarray(held).reshape(*leading, -1).any(-1)
        own_B = is_token_BT.sum(1)
        is_padded = 0 < own_B.min() < shape[0] and (is_replacement or own_B.max() == shape[0])
        is_padded &= (is_token_BT == (np.arange(shape[0]) < own_B[:, None])).all()
        if is_padded and own_B.tolist() != counts:
            doubt(
                "padding",
                f"The edit of {function.name} holds an array from texts of {own_B.tolist()!r:.80} "
                f"tokens, and these have {counts!r:.80}, so padding would take the place of real "
                "tokens. Give texts of the same lengths, or choose positions with @.",
            )
