"""Keeps finished layers on disk, so that a run that was stopped can go on from the last.

Layers are recorded in *steps*. Where the model is run, a step ends when the activations are saved, which the clock
decides; otherwise each layer is one. Each rank writes an entry for each step, with the hashes of the files that it
names, and a step is finished when all its entries exist. What lies outside the decoder's layers (embeddings, vision
towers, the head) is always redone.
"""

import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from itertools import count, islice
from pathlib import Path

from quantize.engine.ranks import Communicator
from quantize.engine.record import ModuleRecord, Record, TensorWriter
from quantize.engine.store.checkpoint import ActivationCheckpoint, are_intact, files, flushed
from quantize.engine.store.observers import Observers
from quantize.engine.store.schedule import SaveSchedule
from quantize.jsonfile import Json, read_sealed, write_sealed
from quantize.progress import log

_REST, _PASSES = "rest", "passes"
_DAMAGED = "Some of an earlier attempt's work was damaged on the disk, and was redone."


def has_layers(folder: Path) -> bool:
    return bool(_read_step(folder, 0))


class Journal:
    """The journal lies in `folder`, which is the writer's. Without a folder it keeps nothing."""

    def __init__(
        self,
        folder: Path | None,
        writer: TensorWriter,
        observers: Observers,
        record: Record,
        ranks: Communicator,
        schedule: SaveSchedule,
    ) -> None:
        self._folder, self._writer, self._observers = folder, writer, observers
        self._record, self._ranks = record, ranks
        self._steps: list[list[Json]] = ranks.from_main(self._recover) if folder else []
        self._next = len(self._steps)
        self._thread = ThreadPoolExecutor(1)
        self._written: Future[None] | None = None
        positions = _latest_positions(self._steps)
        self.checkpoint = ActivationCheckpoint(folder / _PASSES, positions, schedule) if folder else None
        # The latest decoder layer whose outputs an earlier attempt has saved, or -1.
        self.saved_layer = max((max(step[0]["layers"]) for step in self._steps if _positions(step)), default=-1)
        self._saved_files = files(positions)
        self._entry = _empty_entry()  # this rank's, for the step that is under way
        self._has_passes = False
        self._begun = 0, 0  # how many modules and rescaled tensors the record had at `begin`
        record.resumed_layers = len({layer for entries in self._steps for layer in entries[0]["layers"]})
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

    def begin(self, layer: int | None) -> None:
        """Call this before quantizing a decoder layer, or with None before anything else."""
        self._begun = len(self._record.modules), len(self._record.rescaled)
        self._write_to(_REST if layer is None else _step_name(self._next))

    def commit(self, layer: int | None) -> None:
        """End what `begin` has begun. All ranks then know its results."""
        record, ranks, (modules, rescaled) = self._record, self._ranks, self._begun
        self._observers.pool()
        news = {
            "tensors": self._writer.take_index(),
            "modules": {key: asdict(module) for key, module in islice(record.modules.items(), modules, None)},
            "rescaled": record.rescaled[rescaled:],
        }
        checkpoint, changes = self.checkpoint, self._observers.changes()
        # A pass that has left this layer out may not have been saved since the one before.
        is_saved = checkpoint is not None and (not self._has_passes or (checkpoint.is_wanted and not checkpoint.behind))
        marks = checkpoint.marks() if checkpoint and is_saved and layer is not None else {}
        self._wait()
        parts = ranks.gather(news | {"is_saved": is_saved, "marks": marks})
        for other in (other for rank, other in enumerate(parts) if rank != ranks.rank):
            self._adopt(other)
        self._write_to(_REST)
        if checkpoint and layer is not None:
            self._extend_entry(layer, news, changes)
            if all(part["is_saved"] for part in parts):
                self._end_step(checkpoint, marks, _positions(parts))

    def before_outputs(self, is_due: bool) -> None:
        """Say whether the outputs that a decoder layer will hand on are due to be saved."""
        if checkpoint := self.checkpoint:
            is_unfinished = self._has_passes and checkpoint.is_wanted and bool(self._entry["layers"])
            self._has_passes = True
            checkpoint.is_wanted = is_due or is_unfinished
            if checkpoint.is_wanted:
                self._wait()

    def close(self) -> None:
        try:
            with self._thread:
                self._wait()
        finally:
            if self.checkpoint:
                self.checkpoint.close()

    def _wait(self) -> None:
        written, self._written = self._written, None
        if written and self.checkpoint:
            with self.checkpoint.schedule.delaying():
                written.result()

    def _extend_entry(self, layer: int, news: Json, statistics: Json) -> None:
        entry = self._entry
        entry["layers"].append(layer)
        entry["tensors"] |= news["tensors"]
        entry["modules"] |= news["modules"]
        entry["rescaled"] += news["rescaled"]
        for kind, table in statistics.items() if self._ranks.is_main else ():
            entry["statistics"].setdefault(kind, {}).update(table)

    def _end_step(self, checkpoint: ActivationCheckpoint, marks: Json, positions: Json) -> None:
        """Have a thread write this rank's entry. `marks` are its passes' positions, and `positions` all ranks'."""
        assert self._folder
        ranks, name = self._ranks, _step_name(self._next)
        entry, self._entry = self._entry | {"ranks": ranks.size, "marks": marks}, _empty_entry()
        self._next += 1
        if positions and ranks.is_main:  # the step before this one is now safe on every rank, and older ones can go
            needed, self._saved_files = self._saved_files | files(positions), files(positions)
            _keep_only(checkpoint.folder, needed)
        self._written = self._thread.submit(_commit, self._folder, name, ranks.rank, entry, checkpoint.flusher())

    def _write_to(self, name: str) -> None:
        if self._folder:
            (self._folder / name).mkdir(exist_ok=True)
            self._writer.write_to(f"{name}/{self._ranks.rank}.bin")

    def _adopt(self, entry: Json) -> None:
        self._writer.adopt(entry["tensors"])
        self._record.modules |= {name: ModuleRecord(**fields) for name, fields in entry["modules"].items()}
        self._record.rescaled += entry["rescaled"]

    def _recover(self) -> list[list[Json]]:
        """Return the entries of each finished step, and remove everything else from the folder."""
        assert self._folder
        steps = []
        for number in count():
            entries = _read_step(self._folder, number)
            if not entries or not _is_intact(self._folder, entries, _step_name(number)):
                break
            steps.append(entries)
        while steps and not _is_intact(self._folder, steps[-1], _PASSES):  # only the latest outputs are kept
            steps.pop()
        # A kill can leave only the next step's entries incomplete, and what exists of those is whole.
        unfinished = _step_name(len(steps))
        later = [path for path in self._folder.glob("step-*/*.json") if path.parent.name >= unfinished]
        strays = (path for path in later if path.parent.name > unfinished or not read_sealed(path))
        if _read_step(self._folder, len(steps)) or any(strays):
            self._record.warnings.append(_DAMAGED)
            log.warning(_DAMAGED)
        kept = {_PASSES, *map(_step_name, range(len(steps)))}
        for path in (path for path in self._folder.iterdir() if path.name not in kept):
            shutil.rmtree(path)
        _keep_only(self._folder / _PASSES, files(_latest_positions(steps)))
        return steps


def _empty_entry() -> Json:
    return {"layers": [], "tensors": {}, "modules": {}, "rescaled": [], "statistics": {}}


def _keep_only(folder: Path, names: set[str]) -> None:
    for path in [path for path in folder.glob("*") if path.name not in names]:
        path.unlink()


def _step_name(number: int) -> str:
    return f"step-{number:04d}"


def _positions(entries: Iterable[Json]) -> Json:
    return {name: position for entry in entries for name, position in entry["marks"].items()}


def _latest_positions(steps: list[list[Json]]) -> Json:
    return next(filter(None, map(_positions, reversed(steps))), {})


def _read_step(folder: Path, number: int) -> list[Json]:
    """Return every rank's entry for a step, or nothing unless all of them are whole."""
    step = folder / _step_name(number)
    first = read_sealed(step / "0.json")
    entries = [first, *(read_sealed(step / f"{rank}.json") for rank in range(1, first["ranks"] if first else 0))]
    return list(filter(None, entries)) if all(entries) else []


def _is_intact(folder: Path, entries: list[Json], within: str) -> bool:
    hashes = ((name, sha) for entry in entries for name, sha in entry["files"].items() if name.startswith(within))
    return are_intact(folder, hashes)


def _commit(folder: Path, name: str, rank: int, entry: Json, flush_passes: Callable[[], dict[str, str]]) -> None:
    """Write a rank's entry. This runs in a thread, while the next layer is being quantized."""
    hashes = {f"{_PASSES}/{file}": sha for file, sha in flush_passes().items()}
    if entry["tensors"]:
        hashes[f"{name}/{rank}.bin"] = flushed(folder / name / f"{rank}.bin")
    write_sealed(folder / name / f"{rank}.json", entry | {"files": hashes})
