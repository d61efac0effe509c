"""Greater-than: "The war lasted from the year 1732 to the year 17" must go on above 32."""

import dataclasses
import random

from circuitjax.errors import InputError
from circuitjax.models.tokenizer import Tokenizer
from circuitjax.tasks.pairs import InvalidPairError, Pair, continuation
from circuitjax.tasks.problems import Problems, shuffled_product
from circuitjax.tasks.spans import PREFIX, Marked, Span, slot

_NOUNS = """
    alliance argument ban blockade boom campaign collaboration conflict conquest construction
    contract crisis crusade custom debate decline dispute drought dynasty embargo empire epidemic
    exile expansion expedition experiment famine feud friendship government inquiry invasion
    journey kingdom lawsuit lease marriage migration mission monopoly movement occupation pact
    partnership peace plague project rebellion reform regime reign republic restoration revolt
    rivalry rule siege strike struggle study survey tradition treaty trial truce union voyage war
"""
_CENTURIES = range(11, 19)


@dataclasses.dataclass(frozen=True)
class Endings:
    """The tokens that can continue a year: 100 for its last two digits, or 10 for its decade."""

    tokens: tuple[int, ...]

    @classmethod
    def after_century(cls, tokenizer: Tokenizer) -> "Endings":
        """What follows "17": "00" to "99" if each is one token, and else "0" to "9"."""
        endings = _endings(tokenizer, [f"{year:02}" for year in range(100)])
        endings = endings or _endings(tokenizer, list("0123456789"))
        if endings is None:
            raise InputError("Greater-than needs a tokenizer that has a token for each digit.")
        return endings

    def pair(self, clean: str, corrupted: str, year: int) -> Pair:
        """Endings above `year` (0 to 99) are right. A decade with years on both sides is unused."""
        width = 100 // len(self.tokens)  # How many years a token stands for.
        above, below = self.tokens[year // width + 1 :], self.tokens[: (year + 1) // width]
        if not above or not below:
            raise InvalidPairError(
                f"no single token is sure to end a year {'up to' if above else 'after'} {year:02}"
            )
        return Pair(clean, corrupted, above[:1], below[-1:], (), above, below)


def problems(tokenizer: Tokenizer, rng: random.Random) -> Problems:
    """Spans of years. In the corrupted prompt the start year ends in 01.

    Where the next token cannot hold a year's last two digits, start years end in 9, so that the
    decade alone decides.
    """
    nouns, starts = _NOUNS.split(), _starts(tokenizer)

    def pair(noun: str, start: tuple[int, int, str, Endings]) -> Pair:
        century, year, stem, endings = start
        before = Span(PREFIX, "The "), slot("noun", noun), Span("from", " lasted from the year ")
        after = Span("to", " to the year "), slot("XX2", stem)
        clean, corrupted = (
            Marked((*before, slot("XX1", century), slot("YY", f"{ending:02}"), *after))
            for ending in (year, 1)
        )
        return endings.pair(clean.text, corrupted.text, year).marked(clean, corrupted)

    pairs = ([pair(*parts)] for parts in shuffled_product(rng, nouns, starts))
    return Problems(len(nouns) * len(starts), enumerate(pairs, 1), "prob_diff")


def _starts(tokenizer: Tokenizer) -> list[tuple[int, int, str, Endings]]:
    """Each usable start year: century, year, the prompt's last digits and the next tokens."""

    def splits_after(century: int, year: int) -> bool:
        parts = continuation(tokenizer, f" {century}") + continuation(tokenizer, f"{year:02}")
        return continuation(tokenizer, f" {century}{year:02}") == parts

    endings = Endings.after_century(tokenizer)
    decades = range(19, 90, 10)
    years = range(2, 99) if len(endings.tokens) == 100 else decades
    starts = [
        (century, year, str(century), endings)
        for century in _CENTURIES
        for year in years
        if splits_after(century, year) and splits_after(century, 1)
    ]
    if not starts:  # Llama 3 and OLMo 2 write " 1739" as " ", "173", "9".
        for century in _CENTURIES:
            if triples := _endings(tokenizer, [f"{century}{decade}" for decade in range(10)]):
                starts += [(century, year, "", triples) for year in decades]
    return starts


def _endings(tokenizer: Tokenizer, texts: list[str]) -> Endings | None:
    tokens = [continuation(tokenizer, text) for text in texts]
    return Endings(sum(tokens, ())) if all(len(each) == 1 for each in tokens) else None
