"""Counts the products, the bytes and the launches in a program that XLA compiled for a GPU.

The input is the compiled HLO as text. In it, each instruction outside a fusion is one launch, which
reads its operands from the card's memory and writes its result there.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator, Mapping

_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")
_INSTRUCTION = re.compile(r"^ +(ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(,.*|)$", re.MULTILINE)
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_FREE = "parameter", "constant", "tuple", "get-tuple-element", "bitcast", "add-dependency"
_PARTIAL_READS = "slice", "dynamic-slice", "gather"
_UPDATES = "dynamic-update-slice", "scatter"


@dataclasses.dataclass(frozen=True)
class Launch:
    """One instruction, which runs `times` times in a call of the program."""

    name: str
    times: int
    bytes: int
    flops: int = 0
    dtype: str = ""  # Of a product's operands.


@dataclasses.dataclass(frozen=True)
class _Instruction:
    name: str
    shape: str
    opcode: str
    operands: list[str]
    attributes: str

    def attribute(self, pattern: str) -> str:
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""


_Computation = Mapping[str, _Instruction]


def launches(hlo: str, default_turns: int) -> list[Launch]:
    """Every launch. A loop whose length is not fixed counts `default_turns` turns, and a
    conditional counts all its branches."""
    computations, entry = {}, ""
    for is_entry, name, body in _COMPUTATION.findall(hlo):
        computations[name] = {
            own: _Instruction(own, shape, opcode, re.findall(r"%([^\s,]+)", inside), rest)
            for _, own, shape, opcode, inside, rest in _INSTRUCTION.findall(body)
        }
        entry = name if is_entry else entry

    def walk(name: str, times: int) -> Iterator[Launch]:
        body = computations[name]
        for each in body.values():
            if each.opcode == "while":
                turns = each.attribute(r'known_trip_count":\{"n":"(\d+)') or default_turns
                yield from walk(each.attribute(r"body=%([^\s,]+)"), times * int(turns))
            elif each.opcode in ("conditional", "call"):
                named = re.findall(r"%([^\s,}]+)", each.attributes)
                for branch in filter(computations.__contains__, named):
                    yield from walk(branch, times)
            elif each.opcode not in _FREE and not each.opcode.endswith("-done"):
                inner = computations.get(each.attribute(r"calls=%([^\s,]+)"), {})
                yield _launch(each, body, inner, times)

    return list(walk(entry, 1))


def flops_by_dtype(found: list[Launch]) -> dict[str, int]:
    """The arithmetic of all products, by the dtype of their operands."""
    total: collections.Counter[str] = collections.Counter()
    for launch in found:
        total[launch.dtype] += launch.times * launch.flops
    return dict(+total)


def _launch(own: _Instruction, body: _Computation, inner: _Computation, times: int) -> Launch:
    moved = _fusion_bytes(inner) if inner else _plain_bytes(own, body)
    name = own.name + " " + own.attribute(r'op_name="(.*?)"')
    for scope, instructions in ((body, [own]), (inner, inner.values())):
        for each in instructions:
            summed = each.attribute(r'lhs_contracting_dim\w*"?[=:][\[{](.*?)[\]}]')
            if summed and "fmha" not in each.attributes:
                dtype, sizes = _arrays(scope[each.operands[0]].shape)[0]
                depth = math.prod(sizes[int(axis)] for axis in re.findall(r"\d+", summed))
                flops = 2 * depth * math.prod(_arrays(each.shape)[0][1])
                return Launch(name, times, moved, flops, dtype)
    return Launch(name, times, moved)


def _plain_bytes(own: _Instruction, body: _Computation) -> int:
    if own.opcode in _PARTIAL_READS:
        return 2 * _size(own.shape)
    if own.opcode == "dynamic-update-slice":
        return 2 * _size(body[own.operands[1]].shape)
    return _size(own.shape) + sum(_size(body[name].shape) for name in own.operands)


def _fusion_bytes(inner: _Computation) -> int:
    """A parameter that is only sliced is read in part, and one that is updated stays in place."""
    users = collections.defaultdict(list)
    for each in inner.values():
        for operand in each.operands:
            users[operand].append(each)

    def read(array: _Instruction) -> int:
        total = 0
        for user in users[array.name]:
            is_first = user.operands[0] == array.name
            if user.opcode == "bitcast":
                total += read(user) if users[user.name] else _size(array.shape)
            elif user.opcode in _PARTIAL_READS and is_first:
                total += _size(user.shape)
            elif not (user.opcode in _UPDATES and is_first):
                total += _size(array.shape)
        return min(total, _size(array.shape))

    def written(array: _Instruction) -> int:
        if array.opcode in ("tuple", "bitcast"):
            return sum(written(inner[name]) for name in array.operands)
        if array.opcode in _UPDATES:
            return _size(inner[array.operands[1 if array.opcode != "scatter" else 2]].shape)
        return _size(array.shape)

    root = list(inner.values())[-1]
    return written(root) + sum(read(each) for each in inner.values() if each.opcode == "parameter")


def _arrays(shape: str) -> list[tuple[str, list[int]]]:
    return [
        (dtype, [*map(int, filter(None, sizes.split(",")))])
        for dtype, sizes in _ARRAY.findall(shape)
    ]


def _size(shape: str) -> int:
    """In bytes. An array of `s8` or `u8` is a library's scratch space, and does not count."""
    return sum(
        math.prod(sizes) * (1 if dtype == "pred" else int(re.sub(r"\D", "", dtype)) // 8)
        for dtype, sizes in _arrays(shape)
        if dtype not in ("s8", "u8")
    )
