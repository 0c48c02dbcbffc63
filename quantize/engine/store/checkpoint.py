"""Keeps each forward pass's latest layer output on disk, so that a later pass can go straight there.

The model's own code still runs between the layers that are skipped. A pass's *position* tells whether that has brought
it to where the first one was: how many layers it has passed, and the norms of what it brings to the next.
"""

import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from quantize.jsonfile import Json, file_sha256, write_sealed


class CannotResumeError(Exception):
    """The model keeps something between layers that the checkpoint does not hold, or its files are damaged."""


class ActivationCheckpoint:
    def __init__(self, folder: Path, positions: Json | None = None) -> None:
        self.folder, self.positions = folder, dict(positions or {})  # by the pass's name

    def save(self, name: str, depth: int, content: Any) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / _file(name, depth)).open("wb") as file:
            try:
                torch.save(tree_map(_storable, content), file)
            except RuntimeError as error:  # torch hides the cause, such as a full disk
                raise error.__context__ or error from None

    def load(self, name: str, device: torch.device) -> Any:
        return torch.load(self.folder / _file(name, self.positions[name]["depth"]), map_location=device)

    def mark(self, name: str, depth: int, next_arguments: Any) -> None:
        self.positions[name] = {"depth": depth, "sizes": _sizes(next_arguments)}

    def require(self, name: str, next_arguments: Any) -> None:
        sizes, marked = _sizes(next_arguments), self.positions[name]["sizes"]
        if len(sizes) != len(marked) or not all(map(_is_close, sizes, marked)):
            raise CannotResumeError("the next layer's inputs are not what they were")


def files(positions: Mapping[str, Json]) -> set[str]:
    return {_file(name, position["depth"]) for name, position in positions.items()}


def _file(name: str, depth: int) -> str:
    return f"{name}-{depth}.pt"


def _storable(leaf: Any) -> Any:
    return leaf if isinstance(leaf, Tensor | int | float | str) else None


def _sizes(arguments: Any) -> list[float]:
    """Return the tensors' norms. A hash would not do: another machine may round the model's arithmetic differently."""
    tensors = (leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor))
    return [torch.linalg.vector_norm(leaf if leaf.is_complex() else leaf.float()).item() for leaf in tensors]


def _is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-3) or (math.isnan(a) and math.isnan(b))


def write_with_hashes(path: Path, content: Json, folder: Path, files: Iterable[str]) -> None:
    """Flush `files`, in `folder`, to the disk, and then write `content` with their hashes under "files"."""
    hashes = {}
    for name in sorted(files):
        with (folder / name).open("r+b") as file:
            os.fsync(file.fileno())
        hashes[name] = file_sha256(folder / name)
    write_sealed(path, content | {"files": hashes})


def are_intact(folder: Path, hashes: Iterable[tuple[str, str]]) -> bool:
    """Tell whether each file still has its hash, so that a damaged one is never taken over."""
    return all((folder / name).is_file() and file_sha256(folder / name) == sha for name, sha in hashes)
