"""Templates such as "The capital of {country} is", which name a prompt's spans."""

import collections
import dataclasses
import re
from collections.abc import Sequence

from circuitjax.choices import ANSWER, BOS, END, OTHER
from circuitjax.tasks.pairs import InvalidPairError, check_characters
from circuitjax.tasks.spans import PREFIX, Marked, Span, slot

_BRACES = re.compile(r"(\{\{|\}\}|\{[^{}]*\}|[{}])")
_OPERATORS = ("@", "->", "*", ",")  # They have a meaning in the names of parts, and in flags.


def parse(template: str) -> tuple[Marked, list[str]]:
    """Fixed text and empty slots in turn, with fixed text first and last, and each slot's name.

    As spans, fixed text is named `prefix` or `after_SLOT`, and a slot's second use `SLOT_2`.

    >>> marked, slots = parse("{{ {x} and {x}")
    >>> [span.name for span in marked.spans], slots
    (['prefix', 'x', 'after_x', 'x_2', 'after_x_2'], ['x', 'x'])
    """
    spans, slots, uses = [Span(PREFIX, "")], [], collections.Counter[str]()
    for part in _BRACES.split(check_characters("template", template)):
        if part in ("{", "}"):
            raise InvalidPairError(
                f"the template has a {part} that is part of no slot. Write a slot as {{name}}, "
                f"and a plain brace as {part * 2}"
            )
        if part.startswith("{") and part.endswith("}"):
            slots.append(name := _checked(part[1:-1].strip()))
            uses[name] += 1
            name = name if uses[name] == 1 else f"{name}_{uses[name]}"
            spans += [slot(name, ""), Span(f"after_{name}", "")]
        else:
            text = part[0] if part in ("{{", "}}") else part
            spans[-1] = Span(spans[-1].name, spans[-1].text + text)
    if not slots:
        raise InvalidPairError("the template has no slot. Write one in braces, as in {country}")
    names = [span.name for span in spans if span.is_slot or span.text.strip(" ")]
    if END in names[:-1]:
        raise InvalidPairError(f"only a slot that ends the template may be named {END}")
    for name, count in collections.Counter(s.name for s in spans if s.is_slot or s.text).items():
        if count > 1:
            raise InvalidPairError(f"the template has two spans named {name}. Rename that slot")
    return Marked(tuple(spans), always_has_end=False), slots


def _checked(name: str) -> str:
    if not name:
        raise InvalidPairError("the template has a slot with no name. Name it, as in {country}")
    if re.fullmatch(r"[+-]?\d+", name):
        cause = "a whole number stands for a position"
    elif name in (BOS, ANSWER, OTHER):
        cause = f"circuitjax uses {BOS}, {ANSWER} and {OTHER} itself"
    elif any(operator in name for operator in _OPERATORS):
        cause = "a name may not hold @, ->, * or a comma"
    elif not name.isprintable():
        cause = "a name may not hold a line break or another control character"
    else:
        return name
    raise InvalidPairError(f"a slot cannot be named {name!r:.60}, as {cause}. Rename it")


def filled(marked: Marked, texts: Sequence[str]) -> Marked:
    """The same prompt, with these texts in its slots."""
    rest = iter(texts)
    spans = (slot(span.name, next(rest)) if span.is_slot else span for span in marked.spans)
    return dataclasses.replace(marked, spans=tuple(spans))


def match(marked: Marked, prompt: str) -> Marked | None:
    """The prompt, cut at the fixed text of `marked`. None unless there is just one way to do so.

    >>> marked, _ = parse("{a} or {b}?")
    >>> [span.text for span in match(marked, "tea or milk?").spans]
    ['', 'tea', ' or ', 'milk', '?']
    >>> match(marked, "tea or milk or both?"), match(marked, "tea?")
    (None, None)
    """
    fixed = [""]
    for span in marked.spans:
        if span.is_slot:
            fixed.append("")
        else:
            fixed[-1] += span.text
    texts = _shortest_slots(fixed, prompt)
    backward = _shortest_slots([text[::-1] for text in reversed(fixed)], prompt[::-1]) or []
    is_only_way = texts == [text[::-1] for text in reversed(backward)]
    return filled(marked, texts) if texts and is_only_way else None


def _shortest_slots(fixed: Sequence[str], prompt: str) -> list[str] | None:
    """The texts between the fixed ones, each as short as it can be, from the left."""
    first, *inner, last = fixed
    if not prompt.startswith(first) or not prompt[len(first) :].endswith(last):
        return None
    rest, texts = prompt[len(first) : len(prompt) - len(last)], []
    for text in inner:
        if (start := rest.find(text)) < 0:
            return None
        texts.append(rest[:start])
        rest = rest[start + len(text) :]
    return [*texts, rest]
