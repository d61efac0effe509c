"""`generate`: text from a model, under the same edits as `forward`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.api.circuited import Circuited
from circuitjax.api.dictionaries import opened, started, tested
from circuitjax.api.forward import located, read_sites, with_patterns
from circuitjax.doubts import Accept, accepts
from circuitjax.errors import InputError, check_integer, check_number
from circuitjax.hardware import tuning
from circuitjax.models.chat import Chat
from circuitjax.models.dictionaries import load
from circuitjax.models.model import Model, ModelSource, as_model, end_tokens
from circuitjax.models.tokenizer import Tokenizer, Tokens, is_conversation
from circuitjax.parts.sites import parse_site
from circuitjax.passes.inside.edits import (
    Edits,
    Write,
    check_texts_apart,
    generation_edits,
    prompt_edits,
)
from circuitjax.passes.inside.run import (
    Batch,
    check_memory,
    empty_cache,
    run,
    used_weights,
    weights_of,
)
from circuitjax.passes.inside.selection import width_for
from circuitjax.passes.planner import Planner
from circuitjax.results.circuit import Circuit
from circuitjax.tasks.prompts import Prompts, encode_prompts
from circuitjax.tasks.task import Task

# How far rounding alone may move a logit, by the bytes of a weight.
_ROUNDING = {2: 0.5, 4: 0.01}


@accepts
def generate(
    model: ModelSource,
    texts: Prompts,
    max_new_tokens: int = 20,
    *,
    edit: Edits | None = None,
    circuit: Circuit | None = None,
    ablation: Any = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    return_ids: bool = False,
    bos: str = "auto",
    chat: Chat = False,
    prefill: str = "",
    dictionary: load.Sources | None = None,
    freeze_attention: bool = False,
    accept: Accept = (),
) -> Any:
    """Continues each text until the model's end token, or for `max_new_tokens` tokens.

    It takes the likeliest token at each step, unless `temperature`, `top_k` or `top_p` is given.

    Args:
      model: What `load_model` takes or returns.
      texts: A text, a list of token ids, or a sequence of either. They may differ in length.
      max_new_tokens: The most tokens to add to each text.
      edit: As in `forward`. A site with no `@` is edited at every token, old and new. `@4` is the
        fifth token and `@-1` the prompt's last, throughout. `@-1:` is that and every new token.
        An edit is refused if one `forward` over the finished texts would give other logits.
      circuit, ablation: As in `forward`. At a new token, a circuit by place keeps what it does at
        the prompt's last.
      temperature: Divides the logits before sampling. 0 takes the likeliest token.
      top_k: Samples among only this many of the likeliest tokens.
      top_p: Then, among the fewest whose probability adds up to this.
      seed: The same seed and texts give the same samples.
      return_ids: Whether to give lists of token ids, with any end token, in place of text.
      bos, chat, prefill, dictionary: As in `forward`.
      freeze_attention: As in `forward`, for the prompt. New tokens attend freely.
      accept: The kinds of doubtful input that are meant, by the names that their errors give.

    Returns:
      For each text, the new text alone, without the end token. One string gives one string.

    >>> generate("openai-community/gpt2", "One, two, three,", max_new_tokens=3)
    ' four, five'
    """
    model = as_model(model)
    config, ids = model.config, encode_prompts(model, texts, bos=bos, chat=chat, prefill=prefill)
    count = check_integer("max_new_tokens", max_new_tokens, least=1)
    sampling = _sampling(temperature, top_k, top_p, config.vocab_size)
    seed = check_integer("seed", seed, least=0, most=2**32 - 1)
    dictionaries = tested(model, opened(model, dictionary), ids)
    ids = started(model, ids, dictionaries, bos)
    lengths, more = list(map(len, ids)), count - 1  # The last new token is never read.
    if max(lengths) + more > config.max_positions:
        raise InputError(
            f"A prompt of {max(lengths):,} tokens and {count:,} new ones are past the model's "
            f"context of {config.max_positions:,}. Use max_new_tokens="
            f"{config.max_positions - max(lengths) + 1} or fewer."
        )
    records = load.features_of(model, dictionaries).dictionaries
    circuited = Circuited.of(model, Task.of_prompts(ids), circuit, ablation, edit, dictionaries)
    edit = with_patterns(model, ids, edit, circuit) if freeze_attention else edit
    first, later, unproven = generation_edits(
        config, None if circuited else edit, lengths, more, records
    )
    kinds = [write.where.kind for write in first + later]
    # An edit of one query head's keys or values needs a copy of them for each head.
    has_copies = any(kind.startswith("head_") for kind in kinds)
    net, batch, masking = weights_of(model), Batch.of(ids, config), None
    marks_BT = cells_BT = np.zeros((len(ids), more), np.int32)
    if circuited:
        net, masking = circuited.net, circuited.ablation
        batch, marks_BT, cells_BT = circuited.batch(more)
        has_copies = circuited.has_edges or circuited.steering.has_copies
    heads = config.n_heads if has_copies else config.n_kv_heads
    room = width_for(max(lengths) + more)
    slots = 2, config.n_layers, len(ids), heads, room, config.d_head
    check_memory(
        Planner(model, records), len(ids), max(lengths), kinds[: len(first)], [slots], masking
    )
    used = used_weights(model, dictionaries, kinds, first + later)

    ends, lengths_B = end_tokens(model), np.array(lengths, np.int32)
    cache = empty_cache(net, len(ids), heads, room)
    advance = functools.partial(run, net, dictionaries=used, ablation=masking)
    logits_BV, _, cache = advance(batch, first, cache=cache)
    check_texts_apart(first, logits_BV)
    new: list[list[int]] = [[] for _ in ids]
    going, logits_SBV = list(range(len(ids))), []
    for step in range(count):
        tokens_B = np.asarray(_choose(logits_BV, np.uint32(seed), step, *sampling))
        if (tokens_B[going] < 0).any():
            raise InputError(
                f"The logits of new token {step + 1} are NaN or infinite. Check any edit."
            )
        if unproven:
            logits_SBV.append(np.asarray(logits_BV))
        for text in going:
            new[text].append(int(tokens_B[text]))
        going = [text for text in going if new[text][-1] not in ends]
        if not going or step == more:
            break
        marked_B1, cells_B1 = tokens_B[:, None] | marks_BT[:, [step]], cells_BT[:, [step]]
        newest = Batch(marked_B1, lengths_B + step + 1, lengths_B + step, places=cells_B1)
        logits_BV, _, cache = advance(newest, later, cache=cache)
    if unproven:
        finished = [(*prompt, *tokens[:-1]) for prompt, tokens in zip(ids, new, strict=True)]
        writes = prompt_edits(config, edit, lengths, more, records, list(map(len, finished)))
        if not _agrees(model, finished, lengths_B, writes, dictionaries, np.stack(logits_SBV, 1)):
            raise InputError(
                f"The edit of {' or '.join(unproven)} depends on positions or combines them, but "
                "generated tokens come one at a time: one pass over the finished texts gives other "
                "logits. Choose positions in the name: @prompt for the whole prompt, @0 for one "
                "token, or @-1: for the prompt's last token and each new one."
            )
    results: list[Any] = new
    if not return_ids:
        spoken = ([token for token in tokens if token not in ends] for tokens in new)
        results = [_text(model.tokenizer, *each) for each in zip(ids, spoken, strict=True)]
    return results[0] if isinstance(texts, str) or is_conversation(texts) else results


def _agrees(
    model: Model,
    finished: Sequence[Tokens],
    lengths_B: np.ndarray,
    writes: list[Write],
    dictionaries: Sequence[load.Dictionary],
    logits_BSV: np.ndarray,
) -> bool:
    """Whether one pass over the finished texts gives the logits that chose their new tokens."""
    bounds_2B = np.array([lengths_B - 1, list(map(len, finished))], np.int32)
    sites = [located(parse_site(model.config, "logits"), bounds_2B)]
    batch, longest = Batch.of(finished, model.config), max(map(len, finished))
    _, (again_BSV,) = read_sites(model, batch, longest, sites, writes, dictionaries)
    is_new_BS = np.arange(logits_BSV.shape[1]) < (bounds_2B[1] - bounds_2B[0])[:, None]
    rounding = _ROUNDING[model.transformer.unembedding.dtype.itemsize]
    return np.allclose(np.asarray(again_BSV)[is_new_BS], logits_BSV[is_new_BS], 0, rounding)


def _sampling(
    temperature: float | None, top_k: int | None, top_p: float | None, vocab_size: int
) -> tuple[float | None, int, float | None]:
    """The three settings, checked. A temperature of 0 and a top_p of 1 become None."""
    is_limited = top_k is not None or top_p is not None
    heat = float(is_limited) if temperature is None else check_number("temperature", temperature)
    most = vocab_size if top_k is None else check_integer("top_k", top_k, least=1)
    mass = 1.0 if top_p is None else check_number("top_p", top_p)
    if not 0 <= heat < math.inf:
        raise InputError(f"temperature is {temperature}; use 0 or a positive number.")
    if not 0 < mass <= 1:
        raise InputError(f"top_p is {top_p}; use a probability above 0, and at most 1.")
    return heat or None, min(most, vocab_size), mass if mass < 1 else None


@functools.partial(tuning.jit, static_argnames="top_k")
def _choose(
    logits_BV: jax.Array,
    seed: jax.Array,
    step: int,
    temperature: float | None,
    top_k: int,
    top_p: float | None,
) -> jax.Array:
    """Each text's next token, or -1 if its logits give none."""
    largest_B1 = logits_BV.max(-1, keepdims=True)
    is_usable_B = jnp.isfinite(largest_B1[:, 0]) & ~jnp.isnan(logits_BV).any(-1)
    if temperature is None:
        return jnp.where(is_usable_B, logits_BV.argmax(-1), -1)
    scaled_BV = (logits_BV - largest_B1) / temperature
    if top_k < logits_BV.shape[-1] or top_p is not None:  # Sorting all logits is slow on a CPU.
        top_BC = jax.lax.top_k(scaled_BV, top_k)[0]
        if top_p is not None:
            tail_BC = jax.lax.cumsum(jax.nn.softmax(top_BC), axis=1, reverse=True)
            top_BC = jnp.where(tail_BC > 1 - top_p, top_BC, 0)
        scaled_BV = jnp.where(scaled_BV >= top_BC.min(-1, keepdims=True), scaled_BV, -jnp.inf)
    drawn_B = jax.random.categorical(jax.random.fold_in(jax.random.key(seed), step), scaled_BV)
    return jnp.where(is_usable_B, drawn_B, -1)


def _text(tokenizer: Tokenizer, prompt: Tokens, new: Sequence[int]) -> str:
    """Decoded alone, SentencePiece's first token would lose its space."""
    before, whole = tokenizer.decode(prompt), tokenizer.decode([*prompt, *new])
    return whole[len(before) :] if whole.startswith(before) else tokenizer.decode(new)
