"""A user's function as a program and its numbers, so that a new number needs no new kernel.

Each call traces the function afresh. Its constants and literals become arguments of the kernel, and
the program that is left is compared step by step, so no kernel outlives a value that it has read.
"""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

# The parameters of primitives that name the axes which they sum, sort, join or reverse.
_AXES = ("axes", "axis", "dimension", "dimensions")
_MOVERS = ("conv_", "reduce_window", "fft", "scan", "while", "cond", "pure_callback")
_INDEXERS = ("gather", "scatter", "dynamic_slice")
# The primitives that shift or scale each number, with the operands that they do it to.
_SHIFTS = {
    "add": {0, 1},
    **{name: {0} for name in ("sub", "scatter-add", "scatter-sub", "copy", "convert_element_type")},
}
_SCALES = {
    "mul": {0, 1},
    "sub": {0, 1},
    "select_n": {1, 2},
    **{name: {0} for name in ("div", "neg", "scatter", "scatter-mul")},
}


@dataclasses.dataclass(frozen=True)
class _Program:
    """A jaxpr with no constants. Two are equal if they take the same steps."""

    jaxpr: core.Jaxpr = dataclasses.field(compare=False)
    steps: Hashable


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Traced:
    """A function of one array, for one shape. It is a pytree, whose leaves are its numbers."""

    numbers: tuple[Any, ...]
    program: _Program = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, function: Callable[[jax.Array], jax.Array], like: jax.ShapeDtypeStruct) -> "Traced":
        # JAX remembers a function's trace, and its globals may have changed since.
        closed = jax.make_jaxpr(lambda x: function(x))(like)
        jaxpr, numbers, inputs = closed.jaxpr, list(closed.consts), list(closed.jaxpr.constvars)

        def hoisted(atom: Any) -> core.Var:
            if not isinstance(atom, core.Literal):
                return atom
            numbers.append(np.asarray(atom.val, atom.aval.dtype))  # type: ignore[attr-defined]
            inputs.append(core.Var(atom.aval))
            return inputs[-1]

        steps = [step.replace(invars=list(map(hoisted, step.invars))) for step in jaxpr.eqns]
        outputs = list(map(hoisted, jaxpr.outvars))
        info = jaxpr.debug_info._replace(arg_names=None)
        jaxpr = core.Jaxpr([], inputs + jaxpr.invars, outputs, steps, jaxpr.effects, info)
        return cls(tuple(numbers), _Program(jaxpr, _steps(jaxpr)))

    def __call__(self, x: jax.Array | np.ndarray) -> jax.Array:
        return jax.core.eval_jaxpr(self.program.jaxpr, (), *self.numbers, x)[0]

    def is_like(self, other: "Traced") -> bool:
        """Whether nothing shows that two traces for one shape are of different functions."""
        ours, theirs = ([step.primitive for step in x.program.jaxpr.eqns] for x in (self, other))
        pairs = itertools.zip_longest(self.numbers, other.numbers)
        return ours == theirs and all(_is_same(a, b) or not _is_readable(a) for a, b in pairs)

    def arrays(self) -> list[Any]:
        """The arrays that it holds, and whose values are known."""
        return [x for x in self.numbers if _is_readable(x) and x.ndim]

    def is_local(self, axes: int | None) -> bool:
        """Whether it surely treats each index of the first `axes` axes, or of all, by itself."""
        jaxpr = self.program.jaxpr
        counts_places = axes != 1 and any(step.primitive.name == "iota" for step in jaxpr.eqns)
        return not counts_places and _is_local(jaxpr, jaxpr.invars[-1:], self.shape[:axes])

    def extends(self, shorter: "Traced") -> bool:
        """Whether it surely does at each position what the trace for fewer positions does."""
        return (
            len(self.numbers) == len(shorter.numbers)
            and all(map(_is_same, self.numbers, shorter.numbers))
            and _extends(self.program.jaxpr, shorter.program.jaxpr, self.shape[:2])
        )

    def form(self) -> str:
        """`shift` if it surely only adds, `scale` if it also scales each number, or else `any`."""
        steps = list(_reached(self.program.jaxpr, self.program.jaxpr.invars[-1:]))
        if not all(_is_step_of(_SHIFTS | _SCALES, *each) for each in steps):
            return "any"
        is_shift = all(_is_step_of(_SHIFTS, *each) for each in steps)
        return "shift" if is_shift and dce_jaxpr(self.program.jaxpr, [True])[1][-1] else "scale"

    def factor(self) -> float | None:
        """The one number that it multiplies by, if that is all it does."""
        if self.form() == "any" or not all(map(_is_readable, self.numbers)):
            return None
        with jax.core.eval_context():
            offsets, factors = (
                np.asarray(self(np.full(self.shape, x, np.float32))) for x in (0, 1)
            )
        return None if offsets.any() or np.ptp(factors) else float(factors.flat[0])

    def picks_texts(self) -> bool:
        """Whether it sets some indices of the first axis apart."""
        steps = _reached(self.program.jaxpr, self.program.jaxpr.invars[-1:])
        scatters = (step for step, _ in steps if step.primitive.name.startswith("scatter"))
        return any(
            0 in s.params["dimension_numbers"].scatter_dims_to_operand_dims for s in scatters
        )

    def index_out_of_range(self) -> str:
        """Words for a constant index past its axis, which JAX would drop or clip. Else empty."""
        return _index_out_of_range(self.program.jaxpr, _indices(self.numbers))

    @property
    def shape(self) -> tuple[int, ...]:
        """That of its input."""
        return _shape(self.program.jaxpr.invars[-1])


def _reached(
    jaxpr: core.Jaxpr, inputs: Iterable[core.Var]
) -> Iterator[tuple[core.JaxprEqn, set[int]]]:
    """Each step that depends on the inputs, with the places of the operands that do."""
    reached = set(inputs)
    for step in jaxpr.eqns:
        places = {i for i, x in enumerate(step.invars) if isinstance(x, core.Var) and x in reached}
        reached.update(step.outvars if places else ())
        if places and step.primitive.name == "jit":
            inner = step.params["jaxpr"].jaxpr
            yield from _reached(inner, [inner.invars[place] for place in places])
        elif places:
            yield step, places


def _is_step_of(table: Mapping[str, set[int]], step: core.JaxprEqn, places: set[int]) -> bool:
    return len(places) == 1 and places <= table.get(step.primitive.name, set())


def _indices(numbers: Iterable[Any]) -> list[Any]:
    """Those that are known and could be indices, with None for the others."""
    return [x if _is_readable(x) and x.dtype.kind in "iub" else None for x in numbers]


def _index_out_of_range(jaxpr: core.Jaxpr, inputs: list[Any]) -> str:
    """`inputs` has the values of the first inputs, with None for those that are not known."""
    if not any(step.primitive.name.startswith((*_INDEXERS, "jit")) for step in jaxpr.eqns):
        return ""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=False))
    for step in jaxpr.eqns:
        name = step.primitive.name
        given = [x.val if isinstance(x, core.Literal) else known.get(x) for x in step.invars]
        if all(each is not None for each in given):
            with jax.core.eval_context():
                found = step.primitive.bind(*given, **step.primitive.get_bind_params(step.params))
            known.update(zip(step.outvars, jax.tree.leaves(found), strict=True))
        elif name == "jit":
            inner = step.params["jaxpr"]
            if words := _index_out_of_range(inner.jaxpr, [*_indices(inner.consts), *given]):
                return words
        elif name.startswith(_INDEXERS):
            if name == "dynamic_slice":
                indices = dict(enumerate(given[1:]))
            else:  # The third field of either kind lists the axes that are indexed.
                columns = () if given[1] is None else np.moveaxis(np.asarray(given[1]), -1, 0)
                indices = dict(zip(step.params["dimension_numbers"][2], columns, strict=False))
            for axis, index in indices.items():
                size = _shape(step.invars[0])[axis]
                if index is not None and not np.isin(index, np.arange(size)).all():
                    return f"an index that is out of range for axis {axis}, of size {size}"
    return ""


def _shape(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def _is_readable(number: Any) -> bool:
    """False for a random key, and for a value that a transformation around the call is tracing."""
    return not (
        number is None
        or isinstance(number, jax.core.Tracer)
        or jnp.issubdtype(number.dtype, jax.dtypes.prng_key)
    )


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (
        _is_readable(first) and _is_readable(second) and np.array_equal(first, second, True)
    )


def _extends(long: core.Jaxpr, short: core.Jaxpr, leading: tuple[int, ...]) -> bool:
    """Whether two jaxprs differ only in the length of arrays whose positions they keep apart."""
    twins = dict(zip(long.invars, short.invars, strict=False))

    def match(ours: Iterable[Any], theirs: Iterable[Any]) -> bool:
        return all(
            isinstance(b, core.Literal) and np.array_equal(a.val, b.val)
            if isinstance(a, core.Literal)
            else twins.get(a, a) is b
            for a, b in itertools.zip_longest(ours, theirs)
        )

    if len(long.eqns) != len(short.eqns):
        return False
    for a, b in zip(long.eqns, short.eqns, strict=True):
        if a.primitive != b.primitive or not match(a.invars, b.invars):
            return False
        twins.update(zip(a.outvars, b.outvars, strict=False))
        if a.primitive.name in ("jit", "custom_jvp_call"):
            ours, theirs = (s.params.get("jaxpr") or s.params["call_jaxpr"] for s in (a, b))
            if ours.consts or theirs.consts or not _extends(ours.jaxpr, theirs.jaxpr, leading):
                return False
            continue
        is_broadcast = a.primitive.name == "broadcast_in_dim"
        free = {"shape": None} if is_broadcast else {}
        if _settings(a.replace(params=a.params | free)) != _settings(
            b.replace(params=b.params | free)
        ):
            return False
        grows = [_shape(x) != _shape(y) for x, y in zip(a.invars, b.invars, strict=True)]
        outs = [(_shape(x), _shape(y)) for x, y in zip(a.outvars, b.outvars, strict=True)]
        if any(grows) or any(x != y for x, y in outs):
            keeps_axes = all(x[:2] == leading and x[2:] == y[2:] and x != y for x, y in outs)
            if not keeps_axes or (_moves(a, grows, 2) if any(grows) else not is_broadcast):
                return False
    return match(long.outvars, short.outvars)


def _steps(jaxpr: core.Jaxpr) -> Hashable:
    """All that a jaxpr does. Functions inside it are compared by identity."""
    places: dict[core.Var, int] = {}

    def named(atoms: Iterable[Any]) -> Hashable:
        return tuple(
            (
                np.asarray(atom.val).tobytes()
                if isinstance(atom, core.Literal)
                else places.setdefault(atom, len(places)),
                atom.aval.str_short(),
            )
            for atom in atoms
        )

    inputs = named(jaxpr.invars)
    steps = [(s.primitive, _settings(s), named(s.invars), named(s.outvars)) for s in jaxpr.eqns]
    return inputs, tuple(steps), named(jaxpr.outvars)


def _settings(step: core.JaxprEqn) -> Hashable:
    if step.primitive.name == "custom_jvp_call":
        # Its parameters are new in each trace. For JAX's own, such as relu, the source fixes them.
        inner = step.params["call_jaxpr"]
        source = inner.jaxpr.debug_info.func_src_info
        if jax.__path__[0] in source and not inner.consts:
            return source, _steps(inner.jaxpr)
    settings = tuple(sorted(step.params.items()))
    try:
        hash(settings)
    except TypeError:
        return object()  # It equals nothing else, so its kernel is never used again.
    return settings


def _is_local(jaxpr: core.Jaxpr, inputs: Iterable[core.Var], leading: tuple[int, ...]) -> bool:
    reached = set(inputs)
    for step in jaxpr.eqns:
        reads = [isinstance(atom, core.Var) and atom in reached for atom in step.invars]
        if not any(reads):
            continue
        reached.update(step.outvars)
        if any(_shape(out)[: len(leading)] != leading for out in step.outvars):
            return False
        if step.primitive.name in ("jit", "custom_jvp_call", "custom_vjp_call"):
            inner = (step.params.get("jaxpr") or step.params["call_jaxpr"]).jaxpr
            given = [var for var, is_read in zip(inner.invars, reads, strict=True) if is_read]
            if not _is_local(inner, given, leading):
                return False
        elif _moves(step, reads, len(leading)):
            return False
    return True


def _moves(step: core.JaxprEqn, reads: list[bool], axes: int) -> bool:
    """Whether a step may carry a value along the first `axes` axes of the inputs in `reads`."""
    name, settings, kept = step.primitive.name, step.params, tuple(range(axes))
    if name == "dot_general":
        (summed, _), batch = settings["dimension_numbers"]
        is_batched = batch[0][:axes] == batch[1][:axes] == kept
        return not is_batched and (reads[1] or bool(batch[0]) or min(summed, default=axes) < axes)
    if name == "gather":
        return any(reads[1:]) or min(settings["dimension_numbers"].start_index_map) < axes
    if name.startswith("scatter"):  # Setting a whole text to constants moves nothing.
        least = min(settings["dimension_numbers"].scatter_dims_to_operand_dims)
        return reads[1] or (least < axes and (reads[2] or axes > 1))
    if name == "pad":
        return any(map(any, settings["padding_config"][:axes]))
    if name.startswith("dynamic_"):  # A slice of an axis's whole length can only start at 0.
        part = step.outvars[0] if name == "dynamic_slice" else step.invars[1]
        return _shape(part)[:axes] != _shape(step.invars[0])[:axes]
    order = settings.get("permutation", settings.get("broadcast_dimensions", kept))
    named = [np.ravel(settings[key]) for key in _AXES if settings.get(key) is not None]
    is_along = any((each < axes).any() for each in named)
    return is_along or tuple(order[:axes]) != kept or name.startswith(_MOVERS)
