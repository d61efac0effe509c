"""A folder's tokenizer files to a `tokenizers` backend that gives AutoTokenizer's ids.

AutoTokenizer does not take tokenizer.json as it stands: a tokenizer's class rebuilds the steps
around the vocabulary, and other files add tokens. Importing it takes four seconds, so the common
cases are built here and the rest are left to it.
"""

import dataclasses
import json
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from circuitjax.errors import InputError

FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
)
TEMPLATE_FILE = "chat_template.jinja"

_PLAIN = "PreTrainedTokenizer"  # The class that rebuilds nothing.
_FAMILY_CLASSES = {
    "gemma2": "GemmaTokenizer",
    "gemma3": "GemmaTokenizer",
    "gemma3_text": "GemmaTokenizer",
    "gpt2": "GPT2Tokenizer",
    "gpt_neox": "GPTNeoXTokenizer",
    "qwen2": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
}
# The families for which AutoTokenizer overrules the class that the files name.
_OVERRULED = ("mistral", "olmo2", "olmo3", "phi3", "qwen2")
_END = "<|endoftext|>"
# The byte-level classes, and the special tokens that each has unless the files name others.
_BYTE_LEVEL = {
    "GPT2Tokenizer": {"bos_token": _END, "eos_token": _END, "unk_token": _END},
    "GPTNeoXTokenizer": {
        "bos_token": _END,
        "eos_token": _END,
        "unk_token": _END,
        "pad_token": "<|padding|>",
    },
    "Qwen2Tokenizer": {"eos_token": _END, "unk_token": _END, "pad_token": _END},
}
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclasses.dataclass(frozen=True)
class TokenizerFiles:
    """The folder with a tokenizer's files, and the one with its model's `config.json`."""

    folder: Path
    model_folder: Path

    @classmethod
    def find(cls, folder: Path, adapter: Path | None) -> "TokenizerFiles | None":
        """An adapter's own tokenizer, unless it only repeats its base's files; else the base's."""
        if adapter and not _contents(adapter).items() <= _contents(folder).items():
            return cls(adapter, folder)
        return cls(folder, folder) if any((folder / name).exists() for name in FILES) else None

    def read(self) -> tuple[tokenizers.Tokenizer, int | None]:
        """The backend, and the id of the start token or else of the end token."""
        if not (self.folder / "tokenizer.json").exists():
            if not any((self.folder / name).exists() for name in ("vocab.json", "tokenizer.model")):
                raise FileNotFoundError("it has no tokenizer.json, vocab.json or tokenizer.model.")
            converted = self.hugging_face()
            start = converted.bos_token_id
            return converted.backend_tokenizer, converted.eos_token_id if start is None else start
        backend, settings = self._stored(), self._settings()
        end_id = backend.token_to_id(_END)  # GPT-2's files name no special token.
        kind = self._class(backend)
        if self._needs_transformers(backend, kind):
            backend = self.hugging_face().backend_tokenizer
        else:
            _rebuild(backend, kind, settings)
        named = _json(self.folder / "special_tokens_map.json") | settings
        special = named.get("bos_token") or named.get("eos_token")
        return backend, backend.token_to_id(_text(special)) if special else end_id

    def hugging_face(self) -> Any:
        """AutoTokenizer's tokenizer, unless that would force another kind on the vocabulary."""
        import transformers

        if (self.folder / "tokenizer.json").exists() and self._is_misfit(self._stored()):
            return transformers.PreTrainedTokenizerFast.from_pretrained(self.folder)
        options: dict[str, Any] = {"trust_remote_code": False}
        if self.folder != self.model_folder:
            options["config"] = transformers.AutoConfig.from_pretrained(
                self.model_folder, **options
            )
        return transformers.AutoTokenizer.from_pretrained(self.folder, **options)

    def _stored(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_file(str(self.folder / "tokenizer.json"))

    def _settings(self) -> dict[str, Any]:
        settings = _json(self.folder / "tokenizer_config.json")
        if "added_tokens_decoder" in settings:  # It replaced the older files.
            return settings
        return settings | _json(self.folder / "special_tokens_map.json")

    def _classes(self) -> tuple[str | None, str]:
        """The class that the files name, and the one that AutoTokenizer takes."""
        config = _json(self.model_folder / "config.json")
        family = config.get("model_type", "")
        named = self._settings().get("tokenizer_class") or config.get("tokenizer_class")
        if named:
            named = named.removesuffix("Fast").replace("TokenizersBackend", _PLAIN)
        usual = _FAMILY_CLASSES.get(family, _PLAIN)
        return named, named if named and family not in _OVERRULED else usual

    def _class(self, backend: tokenizers.Tokenizer) -> str:
        return _PLAIN if self._is_misfit(backend) else self._classes()[1]

    def _is_misfit(self, backend: tokenizers.Tokenizer) -> bool:
        """Whether the family's class is for another kind of vocabulary, as toy models' often is."""
        named, taken = self._classes()
        is_bpe = isinstance(backend.model, tokenizers.models.BPE)
        fits = is_bpe and is_byte_level(backend) == (taken in _BYTE_LEVEL)
        # DeepSeek's distilled Llamas name Llama 2's class for their byte-level vocabulary.
        is_misnamed = taken == "LlamaTokenizer" and is_byte_level(backend)
        return is_misnamed or (taken not in (named, _PLAIN) and not fits)

    def _needs_transformers(self, backend: tokenizers.Tokenizer, kind: str) -> bool:
        settings, added = self._settings(), backend.get_added_tokens_decoder()
        if settings.get("auto_map") or settings.get("split_special_tokens"):
            return True
        if kind != _PLAIN and not (kind in _BYTE_LEVEL and _is_plain_bpe(backend)):
            return True
        if "added_tokens_decoder" in settings:
            listed = settings["added_tokens_decoder"]
            if listed != {str(index): token.__getstate__() for index, token in added.items()}:
                return True
        elif (self.folder / "added_tokens.json").exists():
            return True
        # `_rebuild` adds only the tokens that are given as plain text under one of `_ROLES`.
        others: list[Any] = []
        for key, value in settings.items():
            if key in ("additional_special_tokens", "extra_special_tokens"):
                others += value.values() if isinstance(value, dict) else value or []
            elif key.endswith("_token") and isinstance(
                value, dict if key in _ROLES else str | dict
            ):
                others.append(value)
        return not set(map(_text, others)) <= {token.content for token in added.values()}


def chat_template(folder: Path) -> str | None:
    """A folder's chat template. As in transformers, its own file comes before the config's."""
    try:
        if (folder / TEMPLATE_FILE).exists():
            return (folder / TEMPLATE_FILE).read_text(encoding="utf-8")
        found = _json(folder / "tokenizer_config.json").get("chat_template")
        if isinstance(found, list):
            found = {each["name"]: each["template"] for each in found}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read the chat template in {folder}: {error}") from error
    return found.get("default") if isinstance(found, dict) else found


def is_byte_level(backend: tokenizers.Tokenizer) -> bool:
    """Whether text becomes bytes before it is looked up, so that none is unknown."""
    steps = backend.pre_tokenizer
    return steps is not None and b'"ByteLevel"' in steps.__getstate__()


def _is_plain_bpe(backend: tokenizers.Tokenizer) -> bool:
    options = "dropout unk_token continuing_subword_prefix end_of_word_suffix ignore_merges"
    is_bpe = isinstance(backend.model, tokenizers.models.BPE) and is_byte_level(backend)
    return is_bpe and not any(getattr(backend.model, option) for option in options.split())


def _rebuild(backend: tokenizers.Tokenizer, kind: str, settings: dict[str, Any]) -> None:
    """Does to the backend what the class of that name does in transformers 5."""
    if kind in _BYTE_LEVEL:
        is_qwen, adds_space = kind == "Qwen2Tokenizer", bool(settings.get("add_prefix_space"))
        steps: list[Any] = [pre_tokenizers.ByteLevel(adds_space, use_regex=not is_qwen)]
        if is_qwen:
            steps.insert(0, pre_tokenizers.Split(tokenizers.Regex(_QWEN_WORDS), "isolated"))
        backend.normalizer = None if kind == "GPT2Tokenizer" else normalizers.NFC()
        backend.pre_tokenizer, backend.decoder = (
            pre_tokenizers.Sequence(steps),
            decoders.ByteLevel(),
        )
    if kind == "GPTNeoXTokenizer":
        backend.post_processor = None
    named = _BYTE_LEVEL.get(kind, {}) | settings
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    special = [_text(named[role]) for role in _ROLES if named.get(role)]
    backend.add_special_tokens([token for token in special if token not in added])


def _contents(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in FILES if (folder / name).exists()}


def _text(token: str | dict[str, Any]) -> str:
    return token["content"] if isinstance(token, dict) else token


def _json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}
