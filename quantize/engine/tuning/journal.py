"""Keeps a tuning's latest state and its best one on disk, so that a run that was stopped can go on."""

import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path

from quantize.engine.ranks import Communicator
from quantize.engine.store.checkpoint import are_intact
from quantize.engine.store.schedule import SaveSchedule
from quantize.engine.tuning.optimizer import Optimizer
from quantize.jsonfile import Json, read_sealed, write_sealed
from quantize.progress import log

_RECORD = "tuning.json"
DAMAGED = "An earlier attempt's tuning was damaged on the disk, and was redone."


@dataclass
class Position:
    """Says how far a tuning has come. A state goes by the number of samples that it was trained on."""

    samples: int = 0
    steps: int = 0
    best: int = 0  # 0 is the start
    checks: list[tuple[int, float | None]] = field(default_factory=list)  # states, and their held-out KL if finite

    def add_check(self, kl: float | None) -> None:
        if kl is not None and all(earlier is None or kl < earlier for _, earlier in self.checks):
            self.best = self.samples
        self.checks.append((self.samples, kl))


class TuningJournal:
    def __init__(self, folder: Path, basis: str, ranks: Communicator) -> None:
        """Take over what `folder` holds, if that was made on the same `basis`."""
        self._folder, self._basis, self._ranks = folder, basis, ranks
        self._schedule = SaveSchedule()
        found = ranks.from_main(self._recover)
        self.position, self.was_damaged = Position(**found.get("position", {})), "damaged" in found
        self._hashes: dict[str, str] = found.get("files", {})

    def state(self, samples: int) -> Path | None:
        """Return the folder of a state. The start has none."""
        return self._folder / str(samples) if samples else None

    def is_due(self) -> bool:
        return self._ranks.from_main(self._schedule.is_due)

    def save(self, optimizer: Optimizer) -> None:
        """Save the state at `position`, and remove those that are neither that nor the best."""
        name, kept = str(self.position.samples), {str(self.position.samples), str(self.position.best)}
        self._schedule.restart()
        with self._schedule.delaying():
            for part in self._ranks.gather(optimizer.save(self._folder / name)):
                self._hashes |= {f"{name}/{file}": sha for file, sha in part.items()}
            self._hashes = {file: sha for file, sha in self._hashes.items() if file.partition("/")[0] in kept}
            self._ranks.from_main(lambda: self._commit(kept))

    def _commit(self, kept: set[str]) -> None:
        content = {"basis": self._basis, "position": asdict(self.position), "files": self._hashes}
        write_sealed(self._folder / _RECORD, content)
        for stale in [path for path in self._folder.iterdir() if path.is_dir() and path.name not in kept]:
            shutil.rmtree(stale)

    def _recover(self) -> Json:
        found, is_there = read_sealed(self._folder / _RECORD), (self._folder / _RECORD).exists()
        is_other = bool(found and found["basis"] != self._basis)
        if found and not is_other and are_intact(self._folder, found["files"].items()):
            return found
        shutil.rmtree(self._folder, ignore_errors=True)
        if is_there and not is_other:
            log.warning(DAMAGED)
            return {"damaged": True}
        return {}
