"""Finds a checkpoint's files: in a local folder, or on the Hugging Face hub."""

import contextlib
import dataclasses
import glob
import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub.utils
from huggingface_hub import constants, errors

from circuitjax import storage
from circuitjax.doubts import doubt
from circuitjax.errors import InputError
from circuitjax.models import families
from circuitjax.models.loading import adapters, saved, tokenizer_files, weights
from circuitjax.models.loading.adapters import Adapter
from circuitjax.parts.config import Config

GENERATION_FILE = "generation_config.json"

_ADAPTER_FILES = adapters.CONFIG_FILE, adapters.WEIGHTS_FILE
_SMALL_FILES = "config.json", adapters.CONFIG_FILE, *tokenizer_files.FILES
# Only chat and generation need these, so a cache without them still serves offline.
_OPTIONAL_FILES = tokenizer_files.TEMPLATE_FILE, GENERATION_FILE
_REMEMBERED_BYTES = 2**28
_WEIGHT_FILES = weights.SINGLE_FILE, weights.INDEX_FILE, "model-*.safetensors"


@dataclasses.dataclass(frozen=True)
class Files:
    """A checkpoint on disk.

    Attributes:
      folder: Holds `config.json`, and the weights once they are fetched.
      commit: The hub's, or a fingerprint of a local folder's weights. An adapter adds its own.
      origin: The name and the commit to fetch the weights by. With an adapter, they are its base's.
    """

    folder: Path
    config: Config
    commit: str
    origin: tuple[str, str] = ("", "")
    adapter: Adapter | None = None


class _SlowOnlyBar(huggingface_hub.utils.tqdm):
    """A progress bar that appears after two seconds, so that cached files show none."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 2, "leave": False})

    def display(self, *arguments: Any, **options: Any) -> bool:
        # The hub redraws its bars itself, which `delay` does not hold back.
        return self.format_dict["elapsed"] > 2 and super().display(*arguments, **options)


def fetch(model: str, revision: str | None) -> Files:
    """Downloads the config, the tokenizer and any adapter, unless cached. Weights come later."""
    folder, commit = _find(model, revision)
    if not (folder / adapters.CONFIG_FILE).exists():
        if (folder / adapters.WEIGHTS_FILE).exists():
            doubt(
                "unapplied_adapter",
                f"{model} has an adapter's weights and no {adapters.CONFIG_FILE}, so the adapter "
                "cannot be applied. Add that file.",
            )
        return _whole_model(model, folder, commit)
    if commit:
        download(model, _ADAPTER_FILES, commit)
    adapter = Adapter(folder, read_json(folder / adapters.CONFIG_FILE))
    # As in transformers, only a local folder can be its own adapter's base.
    is_beside = not commit and weights.has_weights(folder) and (folder / "config.json").exists()
    base = _whole_model(model, folder, None) if is_beside else _base_of(adapter)
    adapter = dataclasses.replace(adapter, is_base_tied=base.config.tied)
    both = f"{base.commit}+lora-{_adapter_fingerprint(folder)}"
    return Files(base.folder, adapter.adapted(base.config), both, base.origin, adapter)


def fetch_weights(model: str, commit: str) -> None:
    """Adds a hub model's weights to the folder that `fetch` gave."""
    if commit.startswith("local-"):
        return
    folder = download(model, _WEIGHT_FILES, commit)
    if missing := [path for path in weights.weight_files(folder) if not path.exists()]:
        names = [Path(os.path.relpath(path, folder)).as_posix() for path in missing]
        download(model, list(map(glob.escape, names)), commit)


def _find(model: str, revision: str | None) -> tuple[Path, str | None]:
    """The folder with a model's small files, and its commit if it is on the hub."""
    if not model:  # An unset shell variable, which would otherwise mean the current folder.
        raise InputError("The model's name is empty. Give a hub id, a folder or a .toml card.")
    local = Path(model).expanduser()
    if local.is_dir():
        if revision is not None:
            raise InputError(f"{model} is a local folder, which has no revision {revision!r}.")
        return local, None
    if local.exists() or model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise InputError(
            f"{model} is not a folder. Give a hub id such as openai-community/gpt2, a folder "
            "that holds config.json and safetensors weights, or a .toml model card."
        )
    try:
        folder = download(model, _SMALL_FILES + _OPTIONAL_FILES, revision)
    except InputError:
        if not constants.HF_HUB_OFFLINE:
            raise
        folder = download(model, _SMALL_FILES, revision)
    return folder, folder.name


def _whole_model(model: str, folder: Path, commit: str | None) -> Files:
    if (folder / saved.FILE).exists():
        config, digest = saved.describe(folder)
        return Files(folder, config, f"local-{digest}", (model, f"local-{digest}"))
    config = families.read_config(read_json(folder / "config.json"))
    commit = commit or f"local-{_model_fingerprint(folder)}"
    return Files(folder, config, commit, (model, commit))


def _base_of(adapter: Adapter) -> Files:
    name = str(adapter.settings.get("base_model_name_or_path") or "")
    revision = None if Path(name).expanduser().is_dir() else adapter.settings.get("revision")
    try:
        base = _whole_model(name, *_find(name, revision))
    except InputError as error:
        raise InputError(
            f"Cannot load the adapter's base model, which is base_model_name_or_path in "
            f"{adapter.folder / adapters.CONFIG_FILE}. {error}"
        ) from error
    has_adapter = (base.folder / adapters.CONFIG_FILE).exists()
    if has_adapter and _adapter_fingerprint(base.folder) != _adapter_fingerprint(adapter.folder):
        doubt(
            "unapplied_adapter",
            f"The base model {name} has an adapter of its own, which would not be applied. Merge "
            "that one into its weights first.",
        )
    return base


def download(
    repository: str, patterns: Sequence[str], revision: str | None = None, kind: str = "model"
) -> Path:
    """The cache folder, named after its commit, with the files of a "model" or a "dataset"."""
    is_model = kind == "model"
    is_flat = is_model and not any("/" in pattern for pattern in patterns)
    page = f"https://huggingface.co/{repository if is_model else f'datasets/{repository}'}"
    try:
        folder = huggingface_hub.snapshot_download(
            repository,
            repo_type=kind,
            revision=revision,
            allow_patterns=list(patterns),
            ignore_patterns=["*/*"] if is_flat else None,
            # Some versions of the client ask the hub for a commit's files even when offline.
            local_files_only=constants.HF_HUB_OFFLINE,
            tqdm_class=_SlowOnlyBar,
        )
    except errors.GatedRepoError as error:
        raise InputError(
            f"{repository} is gated. Accept its terms at {page}, then sign in with "
            "`hf auth login` or set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(
            f"{repository} has no revision {revision!r}. Its branches and tags are at {page}."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"{repository} is neither a local {'folder' if is_model else 'file'} nor a {kind} on "
            f"the hub. Check its spelling; for a private {kind}, sign in with `hf auth login`."
        ) from error
    except Exception as error:  # The hub's other errors, and those of whichever HTTP client it has.
        cause = str(error.__cause__ or error).strip().partition("\n")[0].replace(": None", "")
        if constants.HF_HUB_OFFLINE and isinstance(error, FileNotFoundError):
            cause = "it is not cached in full, and HF_HUB_OFFLINE is set."
        raise InputError(
            f"Cannot download {repository}: {cause}\nCheck its name, the network and your access "
            "(`hf auth login`), or download it elsewhere and give its path."
        ) from error
    return Path(folder)


def read_json(path: Path) -> dict[str, Any]:
    """The settings in one of a checkpoint's JSON files."""
    try:
        settings = json.loads(path.read_bytes())
        if not isinstance(settings, dict):
            raise ValueError("it is not a JSON object.")
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read {path}: {error}\nA model's folder is what `save_pretrained` writes."
        ) from error
    return settings


def fingerprint(paths: Iterable[Path], option: str = "") -> str:
    """A hash of some files, and of any option that changes how they are read."""
    return hashlib.sha256("".join([*map(file_hash, paths), option]).encode()).hexdigest()[:16]


def _adapter_fingerprint(folder: Path) -> str:
    return fingerprint(filter(Path.exists, (folder / name for name in _ADAPTER_FILES)))


def _model_fingerprint(folder: Path) -> str:
    """A hash of the config and the weights."""
    hashes = map(file_hash, filter(Path.exists, weights.weight_files(folder)))
    content = (folder / "config.json").read_bytes() + "".join(hashes).encode()
    return hashlib.sha256(content).hexdigest()[:16]


def file_hash(path: Path) -> str:
    """A file's SHA-256. Hashing takes a second a gigabyte, so large files' hashes are cached."""
    stat = path.stat()
    state = f"{path.resolve()} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    cached = storage.cache_folder() / "hashes" / hashlib.sha256(os.fsencode(state)).hexdigest()
    with contextlib.suppress(OSError):
        return cached.read_text()
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if stat.st_size > _REMEMBERED_BYTES:
        with contextlib.suppress(OSError), storage.atomic(cached) as output:
            output.write(digest.encode())
    return digest
