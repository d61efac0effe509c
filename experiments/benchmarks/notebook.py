"""The functions of a notebook, by circuitjax and by Hugging Face's code.

Each call runs once from cold, in a process that has only loaded the model, and then again.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from . import timing
from .workload import PASSAGE, Job

# Of the last logits, this many are compared, less their mean.
_COMPARED = 256
_SURVEYED_LAYER, _TOP_N = 3, 20


def texts(count: int, seed: int) -> list[str]:
    """Prompts of 4 to 73 words."""
    rng, words = np.random.default_rng(seed), PASSAGE.split()
    starts, lengths = rng.integers(0, len(words) - 73, count), rng.integers(4, 74, count)
    return [" ".join(words[start : start + n]) for start, n in zip(starts, lengths, strict=True)]


class Ours:
    """Each method gives what the two tools compare: `forward` the last logits [texts, V]."""

    def __init__(self, name: str) -> None:
        import circuitjax

        self.library, self.model = circuitjax, circuitjax.load_model(name)

    def forward(self, prompts: list[str], halved: int | None = None) -> np.ndarray:
        edit = None if halved is None else {f"m{halved}": lambda x: x / 2}
        return np.asarray(self.library.forward(self.model, prompts, edit=edit).logits)

    def generate(self, prompts: list[str], count: int) -> np.ndarray:
        return np.array(self.library.generate(self.model, prompts, count, return_ids=True))

    def lens(self, prompt: str) -> np.ndarray:
        return self.library.logit_lens(self.model, prompt).to_frame()["top_probability"].to_numpy()

    def survey(self, lines: list[str]) -> np.ndarray:
        site = f"m{_SURVEYED_LAYER}.neurons"
        survey = self.library.survey
        found = survey(self.model, lines, sites=[site], top_n=_TOP_N, bos="never")
        return np.r_[found.loss, np.asarray(found.mean[site])][None]


class Theirs:
    """The same in PyTorch, with fused kernels and logits only where they are needed."""

    def __init__(self, name: str) -> None:
        import torch
        import transformers

        from . import hooks

        torch.set_grad_enabled(False)
        self.model, self.base = (model := hooks.load(name)), model.base_model
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.eos_token

    def forward(self, prompts: list[str], halved: int | None = None) -> np.ndarray:
        batch = self.tokenizer(prompts, return_tensors="pt", padding=True)
        positions = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
        mlp = (getattr(self.base, "h", None) or self.base.layers)[halved or 0].mlp
        with mlp.register_forward_hook(lambda _, __, x: x if halved is None else x / 2):
            found = self.model(**batch, position_ids=positions, logits_to_keep=1)
        return found.logits[:, 0].numpy()

    def generate(self, prompts: list[str], count: int) -> np.ndarray:
        batch = self.tokenizer(prompts, return_tensors="pt", padding=True)
        how = {"do_sample": False, "use_cache": True, "pad_token_id": self.tokenizer.pad_token_id}
        return self.model.generate(**batch, max_new_tokens=count, **how)[:, -count:].numpy()

    def lens(self, prompt: str) -> np.ndarray:
        import torch

        batch = self.tokenizer(prompt, return_tensors="pt")
        *lower, final = self.base(**batch, output_hidden_states=True).hidden_states
        streams = torch.stack([*map(self.base.ln_f, lower), final], 2)
        return self.model.lm_head(streams).softmax(-1).amax(-1).ravel().numpy()

    def survey(self, lines: list[str]) -> np.ndarray:
        from . import survey_hooks

        ids = self.tokenizer(lines, add_special_tokens=False)["input_ids"]
        found = survey_hooks.survey(self.model, ids, _SURVEYED_LAYER, _TOP_N)
        return np.r_[found.loss, found.mean_F][None]


def run(job: Job, tool: str, call: str) -> dict[str, Any]:
    """Rates in calls a second. The warm passes of `loop` have other prompts than the cold one."""
    side, loaded_s = timing.timed(lambda: Ours(job.model) if tool == "ours" else Theirs(job.model))
    short = "When Mary and John went to the store, John gave"
    openings = [" ".join(text.split()[:4]) for text in texts(16, 3)]
    # The prompts are cut from one passage. In a corpus, few lines would start alike.
    rng = np.random.default_rng(0)
    corpus = [" ".join(rng.permutation(text.split())) for text in texts(job.count, 4)]
    seeds = iter(range(1 + job.repeats))
    forwards: dict[str, Callable[[], np.ndarray]] = {
        "loop": lambda: np.vstack([side.forward([text]) for text in texts(24, next(seeds))]),
        "batch": functools.partial(side.forward, texts(96, 0)),
        "edits": lambda: np.vstack([side.forward([short], layer) for layer in range(12)]),
        "short": functools.partial(side.forward, [short]),
    }
    calls = forwards | {
        "generate": functools.partial(side.generate, [short], job.tokens),
        "generate_many": functools.partial(side.generate, openings, 8),
        "lens": functools.partial(side.lens, texts(1, 1)[0]),
        "survey": functools.partial(side.survey, corpus),
    }
    rows, rates = timing.measure(calls[call], 1, job.repeats)
    if call in forwards:
        rows = rows[:, :_COMPARED] - rows[:, :_COMPARED].mean(1, keepdims=True, dtype=float)
    cold_s = rates["first_s"]
    return rates | {"cold_rate": 1 / cold_s, "start_rate": 1 / (loaded_s + cold_s), "rows": rows}
