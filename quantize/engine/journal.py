"""Finished layers on disk, so that a run that was stopped can go on from the last.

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

from quantize.engine import trail
from quantize.engine.ranks import Team
from quantize.engine.record import ModuleRecord, Record, Sink
from quantize.engine.seal import are_intact, read_sealed, write_sealed
from quantize.engine.statistics import Statistics
from quantize.jsonfile import Json
from quantize.progress import log

_REST, _PASSES = "rest", "passes"
_DAMAGED = "Some of an earlier attempt's work was damaged on the disk, and was redone."


def has_layers(folder: Path) -> bool:
    return bool(_read_step(folder, 0))


class Journal:
    """`folder` is the sink's. Without one nothing is kept."""

    def __init__(self, folder: Path | None, sink: Sink, statistics: Statistics, record: Record, team: Team) -> None:
        self._folder, self._sink, self._statistics, self._record, self._team = folder, sink, statistics, record, team
        self._steps: list[list[Json]] = team.from_leader(self._recover) if folder else []
        self._next = len(self._steps)
        self._writer = ThreadPoolExecutor(1)
        self._written: Future[None] | None = None
        self.trail = trail.Trail(folder / _PASSES) if folder else None
        # Where the passes stood after the last finished layer, by job.
        self.marks: Json = next(filter(None, map(_marks, reversed(self._steps))), {})
        self._trail_files = [set(), trail.files(self.marks)]
        record.resumed_layers = len({entries[0]["layer"] for entries in self._steps})
        self._write_to(_REST)

    def finished_matrices(self) -> list[str]:
        return [name for entries in self._steps for entry in entries for name in entry["modules"]]

    def restore(self, statistics: bool) -> None:
        """Count in the finished layers."""
        for entries in self._steps:
            for entry in entries:
                self._adopt(entry)
            if statistics:
                self._statistics.restore(entries[0]["statistics"])
        self._steps = []

    @contextmanager
    def step(self, layer: int | None) -> Iterator[None]:
        """Around the work on a decoder layer, or with None on anything else. Afterwards all ranks know all of it."""
        record, team = self._record, self._team
        name = _REST if layer is None else _step_name(self._next)
        modules, rescaled = len(record.modules), len(record.rescaled)
        self._write_to(name)
        yield
        self._statistics.pool()
        entry = {
            "layer": layer,
            "ranks": team.size,
            "tensors": self._sink.take_index(),
            "modules": {key: asdict(one) for key, one in islice(record.modules.items(), modules, None)},
            "rescaled": record.rescaled[rescaled:],
            "marks": dict(self.trail.marks) if self.trail else {},
        }
        changes = self._statistics.changes()
        self._wait()
        entries = team.gather(entry)
        for other in (other for rank, other in enumerate(entries) if rank != team.rank):
            self._adopt(other)
        self._write_to(_REST)
        if self._folder and layer is not None:
            self._next += 1
            self._drop_old_outputs(_marks(entries))
            entry |= {"statistics": changes} if team.leads else {}
            self._written = self._writer.submit(_commit, self._folder, name, team.rank, entry)

    def close(self) -> None:
        try:
            self._wait()
        finally:
            self._writer.shutdown()

    def _wait(self) -> None:
        written, self._written = self._written, None
        if written:
            written.result()

    def _write_to(self, name: str) -> None:
        if self._folder:
            (self._folder / name).mkdir(exist_ok=True)
            self._sink.write_to(f"{name}/{self._team.rank}.bin")

    def _adopt(self, entry: Json) -> None:
        self._sink.adopt(entry["tensors"])
        self._record.modules |= {name: ModuleRecord(**fields) for name, fields in entry["modules"].items()}
        self._record.rescaled += entry["rescaled"]

    def _drop_old_outputs(self, marks: Json) -> None:
        """The layer before this one is now safe on every rank, so the outputs of the one before that can go."""
        if marks and self.trail and self._team.leads:
            older, previous = self._trail_files
            self._trail_files = [previous, trail.files(marks)]
            for file in older - previous:
                (self.trail.folder / file).unlink(missing_ok=True)

    def _recover(self) -> list[list[Json]]:
        """The entries of each finished layer. All else is removed."""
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
        later = [path for path in self._folder.glob("step-*/*.json") if path.parent.name >= _step_name(len(steps))]
        if _read_step(self._folder, len(steps)) or any(
            path.parent.name > _step_name(len(steps)) or not read_sealed(path) for path in later
        ):
            self._record.warnings.append(_DAMAGED)
            log.warning(_DAMAGED)
        kept = {_PASSES, *map(_step_name, range(len(steps)))}
        for path in (path for path in self._folder.iterdir() if path.name not in kept):
            shutil.rmtree(path)
        needed = trail.files(next(filter(None, map(_marks, reversed(steps))), {}))
        for path in (path for path in (self._folder / _PASSES).glob("*") if path.name not in needed):
            path.unlink()
        return steps


def _step_name(number: int) -> str:
    return f"step-{number:04d}"


def _marks(entries: Iterable[Json]) -> Json:
    return {job: mark for entry in entries for job, mark in entry["marks"].items()}


def _read_step(folder: Path, number: int) -> list[Json]:
    """Nothing, unless every rank's entry is whole."""
    step = folder / _step_name(number)
    first = read_sealed(step / "0.json")
    entries = [first, *(read_sealed(step / f"{rank}.json") for rank in range(1, first["ranks"] if first else 0))]
    return list(filter(None, entries)) if all(entries) else []


def _is_intact(folder: Path, entries: list[Json], within: str) -> bool:
    return are_intact(folder, (pair for one in entries for pair in one["files"].items() if pair[0].startswith(within)))


def _commit(folder: Path, name: str, rank: int, entry: Json) -> None:
    """In a thread, while the next layer is being worked on."""
    files = [f"{name}/{rank}.bin"] * bool(entry["tensors"]) + [f"{_PASSES}/{f}" for f in trail.files(entry["marks"])]
    write_sealed(folder / name / f"{rank}.json", entry, folder, files)
