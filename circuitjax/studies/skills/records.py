"""The graphs of a study's samples, in the layout of the paper's published ones."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from circuitjax import storage
from circuitjax.errors import InputError
from circuitjax.memory.edges import Convention, MemoryEdges
from circuitjax.memory.graphs import GRAPHS
from circuitjax.models.tokenizer import Tokens

ROLES = ("original", "background", "self")

_BY_ROLE = ("deleted", "token_ids", "text")
_ERRORS = ("error_deleted", "error_skill", "error_kind")
_OPTIONAL = ("token_ids", "text", "answer", *_ERRORS)


@dataclasses.dataclass(frozen=True, eq=False)
class Records:
    """Three graphs for each sample, by `ROLES`, and one for each sample that the model got wrong.

    Attributes:
      deleted: uint8 [samples, 3, bytes].
      skill: [samples].
      token_ids: [samples, 3, longest], padded with -1.
      text: [samples, 3].
      answer: [samples], the model's token on the original.
      error_deleted: uint8 [errors, bytes].
      error_skill: [errors].
      error_kind: [errors].
    """

    edges: MemoryEdges
    convention: Convention
    deleted: np.ndarray
    skill: np.ndarray
    token_ids: np.ndarray | None = None
    text: np.ndarray | None = None
    answer: np.ndarray | None = None
    error_deleted: np.ndarray | None = None
    error_skill: np.ndarray | None = None
    error_kind: np.ndarray | None = None

    @property
    def skills(self) -> list[str]:
        """The skills' names, from the simplest kind to the most complex, and then as they come."""
        rank = {"previous_token": 0, "induction": 1}
        return sorted(dict.fromkeys(self.skill.tolist()), key=lambda name: rank.get(name, 2))

    @property
    def conventions(self) -> dict[str, Any]:
        """What gives the packed bits their meaning: the model's sizes, and the convention."""
        return dataclasses.asdict(self.edges) | dataclasses.asdict(self.convention)

    def tokens(self, sample: int, role: int = 0) -> Tokens:
        """One text, without its padding."""
        assert self.token_ids is not None
        return tuple(token for token in self.token_ids[sample, role].tolist() if token >= 0)

    def first(self, counts: Mapping[str, int | None]) -> "Records":
        """Each skill's first samples: all of them where its count is None."""
        each = [np.flatnonzero(self.skill == name)[:count] for name, count in counts.items()]
        rows = np.sort(np.concatenate(each))
        if len(rows) == len(self.skill):
            return self
        arrays = {name: getattr(self, name) for name in (*_BY_ROLE, "skill", "answer")}
        return dataclasses.replace(self, **{n: x[rows] for n, x in arrays.items() if x is not None})

    def save(self, path: Path) -> None:
        """Writes an `.npz`."""
        arrays = {name: value for name, value in vars(self).items() if type(value) is np.ndarray}
        if self.token_ids is not None:
            arrays["n_tokens"] = (self.token_ids >= 0).sum(-1, dtype=np.int32)
        storage.write_arrays(path, roles=np.array(ROLES), **arrays, **self.conventions)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Records":
        """Reads such a file, given itself or its folder, and checks it."""
        path = Path(path).expanduser()
        path = path / GRAPHS if path.is_dir() else path
        arrays = storage.read_arrays(path)
        try:
            return cls.of(arrays)
        except (IndexError, TypeError, ValueError) as error:
            raise InputError(f"{path}: {error}") from error

    @classmethod
    def of(cls, arrays: Mapping[str, np.ndarray]) -> "Records":
        """Makes the records from a file's arrays, and checks them."""
        if lacking := [name for name in ("deleted", "roles", "skill") if name not in arrays]:
            raise InputError(
                f"it lacks {', '.join(lacking)}. Skills need three graphs for each sample, as "
                "`circuitjax skills` saves them."
            )
        found = {name: x.astype(str) if x.dtype.kind == "S" else x for name, x in arrays.items()}
        edges = MemoryEdges(*(int(np.ravel(found.get(n, 12))[0]) for n in ("n_layers", "n_heads")))
        senders = str(np.ravel(found.get("senders", "layer0"))[0])
        norms = int(np.ravel(found.get("mlp_norms", 2 if senders == "layer0" else 1))[0])
        roles, deleted = found["roles"].tolist(), found["deleted"]
        skill = found["skill"].astype(str)
        if sorted(roles) != sorted(ROLES):
            raise InputError(f"roles is {roles}; expected {', '.join(ROLES)}.")
        shape = skill.size, len(ROLES), -(-edges.count // 8)
        if not skill.size or skill.ndim != 1:
            raise InputError("skill must have one name for each sample, and at least one.")
        if (deleted.shape, deleted.dtype) != (shape, np.uint8):
            raise InputError(
                f"deleted is {deleted.dtype} {deleted.shape}, but {shape[0]:,} samples of a model "
                f"with n_layers {edges.n_layers} and n_heads {edges.n_heads} need uint8 {shape}."
            )
        for name in set(_BY_ROLE) & set(found):
            if found[name].shape[:2] != shape[:2]:
                raise InputError(f"{name} has the shape {found[name].shape}; expected {shape[:2]}.")
            if roles != list(ROLES):
                found[name] = found[name][:, [roles.index(role) for role in ROLES]]
        _check_optional(found, shape[2])
        optional = {name: found.get(name) for name in _OPTIONAL}
        return cls(edges, Convention(senders, norms), found["deleted"], skill, **optional)


def _check_optional(arrays: Mapping[str, np.ndarray], width: int) -> None:
    """Checks the token ids, and the wrong samples' graphs of `width` bytes."""
    ids = arrays.get("token_ids")
    if ids is not None and (ids.ndim != 3 or ids.dtype.kind not in "iu" or not ids.size):
        raise InputError("token_ids must be whole numbers of the shape [samples, 3, longest].")
    if given := [arrays[name] for name in _ERRORS if name in arrays]:
        count = given[-1].size
        shapes = [(count, width), (count,), (count,)]
        if [x.shape for x in given] != shapes or given[0].dtype != np.uint8:
            raise InputError(
                f"each wrong sample needs {width:,} uint8 in error_deleted, and a name in both "
                "error_skill and error_kind."
            )
