"""Keeps each forward pass's layer output on disk, so that a later pass can go straight there.

The model's own code still runs between the layers that are skipped. A pass's *position* tells whether that has brought
it to where the first one was: how many layers it has passed, and the norms of what it brings to the next.
"""

import hashlib
import math
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from quantize.engine.store.activations import ActivationStore, Snapshot
from quantize.engine.store.schedule import SaveSchedule
from quantize.jsonfile import Json, file_sha256, write_sealed
from quantize.source.tensors import numbers


class CannotResumeError(Exception):
    """The model keeps something between layers that the checkpoint does not hold, or its files are damaged."""


class ActivationCheckpoint:
    def __init__(self, folder: Path, positions: Json | None = None, schedule: SaveSchedule | None = None) -> None:
        """`positions` are those of the passes that the folder holds already, by the pass's name."""
        self.folder, self.positions = folder, dict(positions or {})
        self.schedule = schedule or SaveSchedule()
        self.is_wanted = True  # whether the outputs of the current layer are to be saved
        self.behind: set[str] = set()  # the passes that have gone on since they were last saved
        self._marks: dict[str, tuple[int, list[Tensor]]] = {}  # of this rank's passes
        self._hashes: dict[str, Future[str]] = {}  # likewise
        self._thread, self._latest = ThreadPoolExecutor(1), list[Future[str]]()

    def save(self, name: str, depth: int, content: Any, store: ActivationStore) -> None:
        """Copy a pass's content, and leave the copy to a thread that writes and hashes it."""
        with self.schedule.delaying():
            copied = tree_map(lambda leaf: store.snapshot(leaf) if isinstance(leaf, Tensor) else _plain(leaf), content)
            earlier = self._latest
            self._hashes[name] = self._thread.submit(_write, self.folder / _file(name, depth), [copied])
            self._latest = [self._hashes[name]]
            # Copies that no limit counts must not pile up.
            if not all(leaf.is_counted for leaf in tree_leaves(copied) if isinstance(leaf, Snapshot)):
                for written in earlier:
                    written.result()
        self.behind.discard(name)

    def link(self, name: str, depth: int, other: "ActivationCheckpoint") -> None:
        """Take over what another checkpoint has just been given to `save`, in the same space on the disk."""
        file = _file(name, depth)
        self._hashes[name] = self._thread.submit(_link, other._hashes[name], other.folder / file, self.folder / file)
        self.behind.discard(name)

    def load(self, name: str, device: torch.device) -> Any:
        return torch.load(self.folder / _file(name, self.positions[name]["depth"]), map_location=device)

    def mark(self, name: str, depth: int, next_arguments: Any) -> None:
        self._marks[name] = depth, _sizes(next_arguments)

    def require(self, name: str, next_arguments: Any) -> None:
        self.mark(name, self.positions[name]["depth"], next_arguments)
        sizes, marked = numbers(self._marks[name][1]), self.positions[name]["sizes"]
        if len(sizes) != len(marked) or not all(map(_is_close, sizes, marked)):
            raise CannotResumeError("the next layer's inputs are not what they were")

    def marks(self) -> Json:
        """Return the positions of this rank's passes."""
        sizes = iter(numbers([size for _, of_pass in self._marks.values() for size in of_pass]))
        return {
            name: {"depth": depth, "sizes": [next(sizes) for _ in of_pass]}
            for name, (depth, of_pass) in self._marks.items()
        }

    def flusher(self) -> Callable[[], dict[str, str]]:
        """Return a function, for any thread, that waits until the files of `marks` are safe and gives their hashes."""
        hashes = {_file(name, depth): self._hashes.get(name) for name, (depth, _) in sorted(self._marks.items())}
        return lambda: {
            file: flushed(self.folder / file, sha.result() if sha else None) for file, sha in hashes.items()
        }

    def seal(self, record: str) -> None:
        """Finish the files, and write their positions and hashes into the file `record` beside them."""
        self.folder.mkdir(parents=True, exist_ok=True)  # a rank may have had no pass
        write_sealed(self.folder / record, {"marks": self.marks(), "files": self.flusher()()})

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


class _Hashing:
    """A file that hashes what is written to it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.sha, self.flush = file, hashlib.sha256(), file.flush

    def write(self, data: bytes) -> int:
        self.sha.update(data)
        return self._file.write(data)


def _write(path: Path, box: list[Any]) -> str:
    """Write what `box` holds, and return the file's hash. The box is emptied, so that the copy goes when this ends."""
    content = tree_map_only(Snapshot, lambda snapshot: snapshot.read(), box.pop())
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        hashing: Any = _Hashing(file)
        try:
            torch.save(content, hashing)
        except RuntimeError as error:  # torch hides the cause, such as a full disk
            raise error.__context__ or error from None
    return hashing.sha.hexdigest()


def _link(written: Future[str], origin: Path, path: Path) -> str:
    sha = written.result()
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.hardlink_to(origin)
    except OSError:  # the file system has no links
        shutil.copyfile(origin, path)
    return sha


def files(positions: Mapping[str, Json]) -> set[str]:
    return {_file(name, position["depth"]) for name, position in positions.items()}


def _file(name: str, depth: int) -> str:
    return f"{name}-{depth}.pt"


def _plain(leaf: Any) -> Any:
    return leaf if isinstance(leaf, int | float | str) else None


def _sizes(arguments: Any) -> list[Tensor]:
    """Return the tensors' norms. A hash would not do: another machine may round the model's arithmetic differently."""
    tensors = (leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor))
    return [torch.linalg.vector_norm(leaf if leaf.is_complex() else leaf.float()) for leaf in tensors]


def _is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-3) or (math.isnan(a) and math.isnan(b))


def flushed(path: Path, sha: str | None = None) -> str:
    """Flush a file to the disk, and return its hash. It is read only if `sha` does not give that."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())
    return sha or file_sha256(path)


def are_intact(folder: Path, hashes: Iterable[tuple[str, str]]) -> bool:
    """Tell whether each file still has its hash, so that a damaged one is never taken over."""
    return all((folder / name).is_file() and file_sha256(folder / name) == sha for name, sha in hashes)
