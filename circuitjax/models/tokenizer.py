"""Text to token ids and back, with the beginning-of-text token under explicit control."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from circuitjax.choices import BOS_MODES
from circuitjax.errors import InputError, one_of
from circuitjax.models.loading.tokenizer_files import TokenizerFiles, is_byte_level

Tokens = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """A checkpoint's tokenizer.

    Attributes:
      backend: The `tokenizers` object that encodes and decodes.
      bos_id: The beginning-of-text token, or the end token where there is none (Qwen).
      unknown_id: The token that stands for any word outside the vocabulary, if there is one.
      has_text: False for a model that came with no tokenizer, whose prompts must be token ids.
      pad_start: For a tokenizer with no beginning-of-text token, its padding token.
    """

    backend: tokenizers.Tokenizer
    bos_id: int | None
    unknown_id: int | None = None
    has_text: bool = True
    pad_start: int | None = None

    @classmethod
    def from_folder(cls, folder: Path, model_folder: Path | None = None) -> "Tokenizer":
        """Reads a Hugging Face folder's tokenizer. An adapter's needs its base's folder too."""
        try:
            found = TokenizerFiles(folder, model_folder or folder).read()
        except Exception as error:  # `tokenizers` raises a bare Exception for a damaged file.
            raise InputError(
                f"Cannot read a tokenizer from {folder}: {error}\n"
                "Save one there with the tokenizer's `save_pretrained`."
            ) from error
        backend = found.backend_tokenizer
        backend.no_padding()
        backend.no_truncation()
        starts = _added_start(backend), found.bos_token_id, found.eos_token_id
        unnamed = backend.token_to_id("<|endoftext|>")  # A toy model's files may name none.
        start = next((token for token in starts if token is not None), unnamed)
        pad_start = found.pad_token_id if starts[:2] == (None, None) else None
        return cls(backend, start, _unknown_id(backend), pad_start=pad_start)

    @functools.cached_property
    def adds_bos(self) -> bool:
        """Whether the tokenizer starts every text with `bos_id` by itself."""
        return _added_start(self.backend) is not None

    def encode(self, text: str) -> Tokens:
        """The tokens of `text` alone: nothing is added."""
        if text and not self.has_text:
            raise InputError(
                "This model has no tokenizer files, so it cannot read text. Give token ids, such "
                "as [3, 9, 4], or save a tokenizer in its folder."
            )
        try:
            return tuple(self.backend.encode(text, add_special_tokens=False).ids)
        except Exception as error:  # `tokenizers` raises a bare Exception.
            if "unk" not in str(error).lower():
                raise
            raise InputError(
                f"The tokenizer has no token for {_first_unknown(self.backend, text)!r}. Use only "
                "text of the model's vocabulary."
            ) from error

    def encode_prompt(self, text: str, bos: str = "auto") -> Tokens:
        """The tokens of a prompt, after one BOS or none. A BOS typed in `text` is not doubled."""
        one_of("bos", bos, BOS_MODES)
        tokens = self.encode(text)
        if bos == "never" or (bos == "auto" and not self.adds_bos):
            return tokens
        if self.bos_id is None:
            raise InputError("This tokenizer has no start or end token; use bos=auto or never.")
        return tokens if tokens[:1] == (self.bos_id,) else (self.bos_id, *tokens)

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """For each token of `encode(text)`, where it starts and ends among the characters.

        Tokens that share a character each cover all of it. Some tokenizers leave out a token's
        spaces, so that a token of spaces alone covers nothing.
        """
        return self.backend.encode(text, add_special_tokens=False).offsets

    def unknown_part(self, text: str) -> str | None:
        """The first part of a text that would become the unknown token, or be dropped."""
        if self.unknown_id is not None and self.unknown_id in self.encode(text):
            for token, (start, end) in zip(self.encode(text), self.offsets(text), strict=True):
                # It may be typed on purpose: GPT-2's unknown token is also its start token.
                if token == self.unknown_id and text[start:end].strip() != self.spelling(token):
                    return text[start:end]
        if not any(map(self._drops, set(text))):
            return None
        for added in self.backend.get_added_tokens_decoder().values():  # These are read whole.
            text = text.replace(added.content, "")
        return next(filter(self._drops, text), None)

    def check_known(self, text: str) -> None:
        """Refuses a text that the model would not see as it was typed."""
        if (part := self.unknown_part(text)) is not None:
            raise InputError(
                f"{part!r:.60} in {text!r:.60} is not in the vocabulary of this model."
            )

    def padding_in(self, rows: Sequence[Tokens]) -> str | None:
        """A clause about padding in these ids, if they seem to have any.

        That is a special token at an end, several times over or in only some rows of one length.
        """
        added, is_even = self.backend.get_added_tokens_decoder(), len(set(map(len, rows))) == 1
        for word, starts in ("start", rows), ("end", [row[::-1] for row in rows]):
            for token in sorted({row[0] for row in starts} & added.keys()):
                runs = {len([*itertools.takewhile(token.__eq__, row)]) for row in starts}
                if added[token].special and (max(runs) > 1 or (is_even and len(runs) > 1)):
                    return (
                        f"token ids {word} in {added[token].content}, which looks like padding and "
                        "would be run as text. Give the texts, or their ids with no padding"
                    )
        return None

    def _drops(self, character: str) -> bool:
        """BPE with no unknown token leaves out a symbol that it lacks, without a word."""
        if character not in self._dropped:
            backend, symbols = self.backend, character
            if backend.normalizer:
                symbols = backend.normalizer.normalize_str(symbols)
            if backend.pre_tokenizer:
                symbols = "".join(
                    part for part, _ in backend.pre_tokenizer.pre_tokenize_str(symbols)
                )
            is_bpe = isinstance(backend.model, tokenizers.models.BPE)
            self._dropped[character] = is_bpe and not all(map(backend.model.tokenize, symbols))
        return self._dropped[character]

    @functools.cached_property
    def _dropped(self) -> dict[str, bool]:
        return {}

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of `tokens`, special ones included."""
        return self.backend.decode([int(token) for token in tokens], skip_special_tokens=False)

    def spelling(self, token: int) -> str | None:
        """A token as the vocabulary writes it, or None if it has no such id."""
        return self.backend.id_to_token(token) if token >= 0 else None

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """The text of each token as it is in mid-sentence, with any space before it."""
        if self._anchor is None:
            return [self.decode([token]) for token in tokens]
        start = len(self.decode([self._anchor]))
        return [self.decode([self._anchor, token])[start:] for token in tokens]

    @functools.cached_property
    def _anchor(self) -> int | None:
        """A plain token to decode others after, as SentencePiece drops a text's first space."""
        if self.backend.decoder is None or is_byte_level(self.backend):
            return None
        tokens = range(self.backend.get_vocab_size())
        return next((t for t in tokens if (self.spelling(t) or "").lstrip("▁").isalnum()), None)


def is_conversation(prompt: Any) -> bool:
    """Whether it is a list of messages."""
    first = prompt[0] if isinstance(prompt, list | tuple) and prompt else None
    return isinstance(first, Mapping) and "role" in first


def byte_tokenizer() -> Tokenizer:
    """One token for each byte, then "<s>": for random models, and for planning."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {character: index for index, character in enumerate(alphabet)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>"])
    return Tokenizer(backend, len(alphabet))


def id_tokenizer(vocab_size: int) -> Tokenizer:
    """For a checkpoint with no tokenizer. It shows each token as its id, and reads no text."""
    vocabulary = {str(index): index for index in range(vocab_size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    return Tokenizer(backend, None, has_text=False)


def _unknown_id(backend: tokenizers.Tokenizer) -> int | None:
    if is_byte_level(backend):
        return None
    if isinstance(backend.model, tokenizers.models.Unigram):
        return json.loads(backend.to_str())["model"]["unk_id"]
    unknown = backend.model.unk_token
    return backend.model.token_to_id(unknown) if unknown else None


def _first_unknown(backend: tokenizers.Tokenizer, text: str) -> str:
    """The first word that a tokenizer with no unknown token fails on."""
    words = backend.pre_tokenizer.pre_tokenize_str(text) if backend.pre_tokenizer else []
    for _, (start, end) in words:
        try:
            backend.encode(text[start:end])
        except Exception:
            return text[start:end]
    return text


def _added_start(backend: tokenizers.Tokenizer) -> int | None:
    """The special token that the tokenizer puts before every text, if there is one."""
    # No word is in every vocabulary, so the text is one token of an id that none has.
    encoding, stand_in = backend.encode("", add_special_tokens=False), 2**31
    encoding.pad(1, pad_id=stand_in)
    first = backend.post_process(encoding).ids[0]
    return None if first == stand_in else first
