"""A folder's tokenizer files, as transformers reads them."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import tokenizers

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

    def read(self) -> Any:
        """AutoTokenizer's tokenizer, unless that would force another kind on the vocabulary.

        A family's class builds its own steps around the vocabulary, which garbles a toy model's.
        """
        import transformers

        path = self.folder / "tokenizer.json"
        if not any(
            (self.folder / x).exists() for x in (path.name, "vocab.json", "tokenizer.model")
        ):
            raise FileNotFoundError("it has no tokenizer.json, vocab.json or tokenizer.model.")
        stored = tokenizers.Tokenizer.from_file(str(path)) if path.exists() else None
        if stored is None or isinstance(stored.model, tokenizers.models.BPE):
            options: dict[str, Any] = {"trust_remote_code": False}
            options["config"] = transformers.AutoConfig.from_pretrained(
                self.model_folder, **options
            )
            found = transformers.AutoTokenizer.from_pretrained(self.folder, **options)
            if stored is None or is_byte_level(found.backend_tokenizer) == is_byte_level(stored):
                return found
        return transformers.PreTrainedTokenizerFast.from_pretrained(self.folder)


def chat_template(folder: Path) -> str | None:
    """A folder's chat template. As in transformers, its own file comes before the config's."""
    try:
        if (folder / TEMPLATE_FILE).exists():
            return (folder / TEMPLATE_FILE).read_text(encoding="utf-8")
        path = folder / "tokenizer_config.json"
        found = json.loads(path.read_bytes()).get("chat_template") if path.exists() else None
        if isinstance(found, list):
            found = {each["name"]: each["template"] for each in found}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read the chat template in {folder}: {error}") from error
    return found.get("default") if isinstance(found, dict) else found


def is_byte_level(backend: tokenizers.Tokenizer) -> bool:
    """Whether text becomes bytes before it is looked up, so that none is unknown."""
    steps = backend.pre_tokenizer
    return steps is not None and b'"ByteLevel"' in steps.__getstate__()


def _contents(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in FILES if (folder / name).exists()}
