"""The settings of the skill study."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from circuitjax.choices import BOS_MODES, PRESETS
from circuitjax.errors import InputError, check_integer, one_of
from circuitjax.requests.request import Request

# These search more graphs, and so are done only when asked for.
SEARCHING_PARTS = ("backgrounds", "strategies")
MODEL_PARTS = ("removal", "faithfulness", "circuits", *SEARCHING_PARTS)
PARTS = ("paths", *MODEL_PARTS)
BACKGROUNDS = ("replace_last", "drop_last", "drop_first", "replace_answer")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SkillSettings(Request):
    """How `study_skills` works.

    Attributes:
      preset: Follow the text of Chen et al.'s `paper`, or the code of its `authors`.
      num_examples: The most samples of each skill to use, of those that the model gets right. By
        default all of a file of triples, and 100 of a skill that is built from text.
      sizes: The `num_examples` of single skills, by name. As a flag: induction=50,icl_qa=20.
      num_errors: The most samples of each kind of wrong output.
      background: How the induction skill's background text is made from a sample.
      bos: Whether texts start with a BOS token: `always`, `never` or `auto` (as tokenized).
      chat: Whether to put each text in the model's chat template, as a user's message.
        It suits the icl skills and files of triples.
      prefill: With `chat`, the text that starts the model's answer.
      delta: The effect that a skill path must exceed. By default 0.6 for induction, else 0.7.
      cluster: Whether to keep only the high-effect cluster of the samples.
      skill_graph: A skill's graph holds the `edges` that are skill paths by themselves, or every
        edge of all its skill `paths`.
      parts: The analyses to do, besides those that need only the skill graphs. `backgrounds` and
        `strategies` search more graphs, and so are done only if they are named.
      num_eval: The most samples of each skill in the analyses that run the model.
      num_strategy_texts: How many texts of up to 30 tokens the search strategies are compared on.
      seed: The seed of the choice of samples, the clustering, random edges and the bootstrap.
      batch_size: The most texts that are searched together.
      encoding: The encoding of your text files, such as cp1250. By default Unicode.
      lines: Whether every line of a corpus is a text, even one that looks like a header.
      drop_weak: Whether to draw only samples whose token the empty graph loses. The others need no
        edge at all, so they can show no skill.

    >>> SkillSettings().delta_of("induction"), SkillSettings(delta=0.5).delta_of("icl_qa")
    (0.6, 0.5)
    """

    preset: str = "paper"
    num_examples: int | None = None
    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    num_errors: int = 5
    background: str = "replace_last"
    bos: str = "auto"
    chat: bool | Sequence[Mapping[str, str]] = False
    prefill: str = ""
    delta: float | None = None
    cluster: bool = True
    skill_graph: str = "edges"
    parts: Sequence[str] = tuple(part for part in PARTS if part not in SEARCHING_PARTS)
    num_eval: int = 20
    num_strategy_texts: int = 8
    seed: int = 0
    batch_size: int | None = None
    encoding: str | None = None
    lines: bool = False
    drop_weak: bool = False

    choices: ClassVar = {
        "preset": PRESETS,
        "skill_graph": ("edges", "paths"),
        "background": BACKGROUNDS,
        "bos": BOS_MODES,
    }
    least: ClassVar = {
        **dict.fromkeys(("num_examples", "num_eval", "num_strategy_texts", "batch_size"), 1),
        **dict.fromkeys(("num_errors", "seed"), 0),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        for part in self.parts:
            one_of("parts", part, PARTS)
        for name, size in self.sizes.items():
            check_integer(f"The size of {name}", size, least=1)
        if self.delta is not None and not 0 <= self.delta < 1:
            raise InputError(f"delta is {self.delta}; it is a share, from 0 to below 1.")
        if self.skill_graph == "paths" and "paths" not in self.parts:
            raise InputError("The skill_graph paths needs paths among the parts.")
        object.__setattr__(self, "parts", tuple(part for part in PARTS if part in self.parts))

    def analysis(self) -> dict[str, Any]:
        """What a run's tables depend on. How samples are read and drawn is in its settings."""
        values = dataclasses.asdict(self) | {"batch_size": None}
        reading = "encoding", "lines", "chat", "prefill", "drop_weak"
        return {name: each for name, each in values.items() if name not in reading}

    def size_of(self, skill: str) -> int | None:
        """The most samples asked for of one skill."""
        return self.sizes.get(skill, self.num_examples)

    def delta_of(self, skill: str) -> float:
        """The threshold for one skill."""
        default = 0.6 if skill == "induction" else 0.7
        return default if self.delta is None else self.delta
