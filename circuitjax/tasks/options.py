"""The options that say how a source's pairs are made: the counterfactual, and MIB's protocol."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping

from circuitjax.doubts import doubt
from circuitjax.errors import InputError, suggestion
from circuitjax.models.tokenizer import Tokenizer, Tokens
from circuitjax.tasks import choices
from circuitjax.tasks.pairs import InvalidPairError, Pair, spelled

# The counterfactuals of MIB's data sets: multiple choice, CopyColors, IOI and arithmetic.
_COUNTERFACTUALS = (
    *choices.COUNTERFACTUALS,
    *("noun", "color", "noun_color", "answerPosition_color"),
    *("s2_io_flip", "s1_io_flip", "s1_ioi_flip_s2_ioi_flip", "abc", "random_names"),
    *("random_names_s1_ioi_flip", "random_names_s2_ioi_flip"),
    "random_names_s1_ioi_flip_s2_ioi_flip",
    "random",
)


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `load_task` that a source needs, with `columns` parsed."""

    seed: int = 0
    counterfactual: str | None = None
    digits: int = 2
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    encoding: str | None = None
    preset: str | None = None

    def counterfactual_among(self, offered: Collection[str], title: str) -> str | None:
        """The counterfactual to use, as the source spells it, or None for the source's default."""
        wanted = str(self.counterfactual or "").lower().removesuffix("_counterfactual")
        names = {name.lower(): name for name in offered}
        if wanted in names:
            return names[wanted]
        others = f" Choose one of {', '.join(offered)}." if len(offered) > 1 else ""
        if wanted in map(str.lower, _COUNTERFACTUALS):
            message = f"{title} lacks the counterfactual {wanted}, so its default is used.{others}"
            doubt("missing_counterfactual", message)
        elif self.counterfactual:
            raise InputError(
                f"There is no counterfactual {self.counterfactual!r}."
                f"{suggestion(wanted, [*offered, *_COUNTERFACTUALS])}"
                f"{others or ' This task has only one kind, so give none.'}"
            )
        return names.get("symbol") if self.preset == "mib" else None

    def by_protocol(
        self, pairs: Iterable[Pair], tokenizer: Tokenizer, *, are_names: bool = False
    ) -> Iterator[Pair]:
        """The pairs with the preset's answers, if there is one.

        MIB reads the first token of a name after a space, and the only token of a label with none.
        """

        def token(answer: object) -> Tokens:
            text = str(answer) if are_names else str(answer).strip()
            tokens = spelled(tokenizer, text)
            if len(tokens) != 1 and not are_names:
                raise InvalidPairError(f"MIB takes only labels of one token, and {text!r} is not")
            return tokens[:1]

        for pair in pairs:
            if self.preset == "mib":
                answers = token(pair.correct), token(pair.incorrect), tuple(map(token, pair.labels))
                spans = pair.clean_spans, pair.corrupted_spans
                yield Pair(pair.clean, pair.corrupted, *answers).marked(*spans)
            else:
                yield pair
