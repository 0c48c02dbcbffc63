"""Keeps finished layers on disk, so that a run that was stopped can go on from the last.

Each rank writes an entry for each layer, with the hashes of the files that it names. A layer is finished when all its
entries exist. What lies outside the decoder's layers (embeddings, vision towers, the head) is always redone.
"""

import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from itertools import count, islice
from pathlib import Path

from quantize.engine.ranks import Communicator
from quantize.engine.record import ModuleRecord, Record, TensorWriter
from quantize.engine.store.checkpoint import ActivationCheckpoint, are_intact, files, write_with_hashes
from quantize.engine.store.observers import Observers
from quantize.jsonfile import Json, read_sealed
from quantize.progress import log

_REST, _PASSES = "rest", "passes"
_DAMAGED = "Some of an earlier attempt's work was damaged on the disk, and was redone."


def has_layers(folder: Path) -> bool:
    return bool(_read_step(folder, 0))


class Journal:
    """The journal lies in `folder`, which is the writer's. Without a folder it keeps nothing."""

    def __init__(
        self, folder: Path | None, writer: TensorWriter, observers: Observers, record: Record, ranks: Communicator
    ) -> None:
        self._folder, self._writer, self._observers = folder, writer, observers
        self._record, self._ranks = record, ranks
        self._steps: list[list[Json]] = ranks.from_main(self._recover) if folder else []
        self._next = len(self._steps)
        self._thread = ThreadPoolExecutor(1)
        self._written: Future[None] | None = None
        positions = _latest_positions(self._steps)
        self.checkpoint = ActivationCheckpoint(folder / _PASSES, positions) if folder else None
        self._checkpoint_files = [set(), files(positions)]
        record.resumed_layers = len({entries[0]["layer"] for entries in self._steps})
        self._write_to(_REST)

    def finished_matrices(self) -> list[str]:
        return [name for entries in self._steps for entry in entries for name in entry["modules"]]

    def restore(self, statistics: bool) -> None:
        """Count in the finished layers. Their statistics replace what skipping them has brought."""
        self._observers.pool()
        for entries in self._steps:
            for entry in entries:
                self._adopt(entry)
            if statistics:
                self._observers.restore(entries[0]["statistics"])
        self._steps = []

    @contextmanager
    def committing(self, layer: int | None) -> Iterator[None]:
        """Wrap the quantizing of a decoder layer, or with None of anything else. All ranks then know its results."""
        record, ranks = self._record, self._ranks
        name = _REST if layer is None else _step_name(self._next)
        modules, rescaled = len(record.modules), len(record.rescaled)
        self._write_to(name)
        yield
        self._observers.pool()
        entry = {
            "layer": layer,
            "ranks": ranks.size,
            "tensors": self._writer.take_index(),
            "modules": {key: asdict(module) for key, module in islice(record.modules.items(), modules, None)},
            "rescaled": record.rescaled[rescaled:],
            "marks": dict(self.checkpoint.positions) if self.checkpoint else {},
        }
        changes = self._observers.changes()
        self._wait()
        entries = ranks.gather(entry)
        for other in (other for rank, other in enumerate(entries) if rank != ranks.rank):
            self._adopt(other)
        self._write_to(_REST)
        if self._folder and layer is not None:
            self._next += 1
            self._drop_old_outputs(_positions(entries))
            entry |= {"statistics": changes} if ranks.is_main else {}
            self._written = self._thread.submit(_commit, self._folder, name, ranks.rank, entry)

    def close(self) -> None:
        with self._thread:
            self._wait()

    def _wait(self) -> None:
        written, self._written = self._written, None
        if written:
            written.result()

    def _write_to(self, name: str) -> None:
        if self._folder:
            (self._folder / name).mkdir(exist_ok=True)
            self._writer.write_to(f"{name}/{self._ranks.rank}.bin")

    def _adopt(self, entry: Json) -> None:
        self._writer.adopt(entry["tensors"])
        self._record.modules |= {name: ModuleRecord(**fields) for name, fields in entry["modules"].items()}
        self._record.rescaled += entry["rescaled"]

    def _drop_old_outputs(self, positions: Json) -> None:
        """Delete the outputs of the layer before last, since the last one is now safe on every rank."""
        if positions and self.checkpoint and self._ranks.is_main:
            older, previous = self._checkpoint_files
            self._checkpoint_files = [previous, files(positions)]
            for file in older - previous:
                (self.checkpoint.folder / file).unlink(missing_ok=True)

    def _recover(self) -> list[list[Json]]:
        """Return the entries of each finished layer, and remove everything else from the folder."""
        assert self._folder
        steps = []
        for number in count():
            entries = _read_step(self._folder, number)
            if not entries or not _is_intact(self._folder, entries, _step_name(number)):
                break
            steps.append(entries)
        while steps and not _is_intact(self._folder, steps[-1], _PASSES):  # only the latest outputs are kept
            steps.pop()
        # A kill can leave only the next layer's entries incomplete, and what exists of those is whole.
        unfinished = _step_name(len(steps))
        later = [path for path in self._folder.glob("step-*/*.json") if path.parent.name >= unfinished]
        strays = (path for path in later if path.parent.name > unfinished or not read_sealed(path))
        if _read_step(self._folder, len(steps)) or any(strays):
            self._record.warnings.append(_DAMAGED)
            log.warning(_DAMAGED)
        kept = {_PASSES, *map(_step_name, range(len(steps)))}
        for path in (path for path in self._folder.iterdir() if path.name not in kept):
            shutil.rmtree(path)
        needed = files(_latest_positions(steps))
        for path in (path for path in (self._folder / _PASSES).glob("*") if path.name not in needed):
            path.unlink()
        return steps


def _step_name(number: int) -> str:
    return f"step-{number:04d}"


def _positions(entries: Iterable[Json]) -> Json:
    return {name: position for entry in entries for name, position in entry["marks"].items()}


def _latest_positions(steps: list[list[Json]]) -> Json:
    return next(filter(None, map(_positions, reversed(steps))), {})


def _read_step(folder: Path, number: int) -> list[Json]:
    """Return every rank's entry for a layer, or nothing unless all of them are whole."""
    step = folder / _step_name(number)
    first = read_sealed(step / "0.json")
    entries = [first, *(read_sealed(step / f"{rank}.json") for rank in range(1, first["ranks"] if first else 0))]
    return list(filter(None, entries)) if all(entries) else []


def _is_intact(folder: Path, entries: list[Json], within: str) -> bool:
    hashes = ((name, sha) for entry in entries for name, sha in entry["files"].items() if name.startswith(within))
    return are_intact(folder, hashes)


def _commit(folder: Path, name: str, rank: int, entry: Json) -> None:
    """Write a rank's entry. This runs in a thread, while the next layer is being quantized."""
    named = [f"{_PASSES}/{file}" for file in files(entry["marks"])]
    if entry["tensors"]:
        named.append(f"{name}/{rank}.bin")
    write_with_hashes(folder / name / f"{rank}.json", entry, folder, named)
