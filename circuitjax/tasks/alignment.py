"""Which position of a corrupted prompt is patched into each position of the clean one."""

import itertools
from collections.abc import Hashable, Sequence

from circuitjax.tasks.tokens import common_length


def by_end(clean: Sequence[Hashable], corrupted: Sequence[Hashable]) -> tuple[int, ...]:
    """The common start is matched token by token, and the rest counting back from the last token.

    The common start never includes a last token. Clean tokens that are left over take the first
    corrupted token after it.

    >>> by_end("abXYZcd", "abQcd"), by_end("abQcd", "abXYZcd")
    ((0, 1, 2, 2, 2, 3, 4), (0, 1, 4, 5, 6))
    """
    common, shift = common_length(clean[:-1], corrupted[:-1]), len(corrupted) - len(clean)
    return tuple(t if t < common else max(common, t + shift) for t in range(len(clean)))


def by_spans(clean: Sequence[str], corrupted: Sequence[str]) -> tuple[int, ...]:
    """Spans are matched by name, and their tokens counting back from their last.

    Each argument names the span of each token. Tokens that are left over take the first token of
    the corrupted span. A span that the corrupted prompt lacks takes the first token of the next
    span that it has, or its last token if there is none.

    >>> by_spans("aaabc", "abbbc"), by_spans("axxbc", "abbc")
    ((0, 0, 0, 3, 4), (0, 1, 1, 2, 3))
    """
    lasts = {name: position for position, name in enumerate(corrupted)}
    backward: list[int] = []
    first = len(corrupted) - 1
    for name, tokens in itertools.groupby(reversed(clean)):
        if name in lasts:
            first = corrupted.index(name)
        last = lasts.get(name, first)
        backward += [max(first, last - back) for back, _ in enumerate(tokens)]
    return tuple(reversed(backward))
