"""`forward`, `generate` and the logit lens in a notebook, by circuitjax and by Hugging Face's code.

Each job runs once from cold, in a process that has only loaded the model, and then again.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from . import timing
from .workload import PASSAGE

# Of the last logits, this many are compared, less their mean.
_COMPARED = 256


def texts(count: int, seed: int) -> list[str]:
    """Prompts of 4 to 73 words."""
    rng, words = np.random.default_rng(seed), PASSAGE.split()
    starts, lengths = rng.integers(0, len(words) - 73, count), rng.integers(4, 74, count)
    return [" ".join(words[start : start + n]) for start, n in zip(starts, lengths, strict=True)]


class Ours:
    """Each method gives the last logits [texts, V], or token ids."""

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
        layer = getattr(self.base, "h", None) or self.base.layers
        with layer[halved or 0].mlp.register_forward_hook(
            lambda _, __, x: x if halved is None else x / 2
        ):
            return (
                self.model(**batch, position_ids=positions, logits_to_keep=1).logits[:, 0].numpy()
            )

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


def run(tool: str, model: str, job: str, repeats: int, tokens: int = 48) -> dict[str, Any]:
    """Rates in jobs a second. The warm passes of `loop` have other prompts than the cold one."""
    start = time.perf_counter()
    side = Ours(model) if tool == "ours" else Theirs(model)
    loaded_s, short = time.perf_counter() - start, "When Mary and John went to the store, John gave"
    openings = [" ".join(text.split()[:4]) for text in texts(16, 3)]
    seeds = iter(range(1 + repeats))
    jobs: dict[str, Callable[[], np.ndarray]] = {
        "loop": lambda: np.vstack([side.forward([text]) for text in texts(24, next(seeds))]),
        "batch": functools.partial(side.forward, texts(96, 0)),
        "edits": lambda: np.vstack([side.forward([short], layer) for layer in range(12)]),
        "short": functools.partial(side.forward, [short]),
        "generate": functools.partial(side.generate, [short], tokens),
        "generate_many": functools.partial(side.generate, openings, 8),
        "lens": functools.partial(side.lens, texts(1, 1)[0]),
    }
    rows, cold_s = timing.timed(jobs[job])
    _, rates = timing.measure(jobs[job], lambda: None, 1, repeats)
    if rows.ndim == 2 and rows.dtype.kind == "f":
        rows = rows[:, :_COMPARED] - rows[:, :_COMPARED].mean(1, keepdims=True, dtype=float)
    return rates | {"cold_rate": 1 / cold_s, "start_rate": 1 / (loaded_s + cold_s), "rows": rows}
