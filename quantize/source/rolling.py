"""A hub source that is never whole on the disk: a shard is fetched when it is needed, and deleted afterwards."""

import os
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from quantize.errors import QuantizeError
from quantize.jsonfile import Json, read_sealed, write_sealed
from quantize.progress import log
from quantize.source import hub
from quantize.source.files import Files, HubFiles
from quantize.source.scan import require_sound, scan_shard
from quantize.source.tensors import chunks, raw
from quantize.source.watch import Watch
from quantize.source.weights import Weights

_RECENT = 3


class Rolling:
    """Fetches each shard on demand, hashes and checks it, and copies the tensors in `kept` out of it for later.

    All state is in `folder`, so ranks and later attempts share it. Each process hashes what it finds there before it
    reads it, and fetches the shard again if that has changed.
    """

    def __init__(self, source: Weights, files: HubFiles, folder: Path, kept: Collection[str]) -> None:
        self._source, self._files, self._folder = source, files, folder
        self._numbers = {shard: number for number, shard in enumerate(source.shards)}
        self._kept = {(source.stored[name].file, source.stored[name].offset): name for name in kept}
        self._paths: dict[str, Path] = {}
        self._hashes: dict[str, str] = {}  # of the shards whose copies this process has made or checked
        self.used: set[str] = set()
        self.watch = Watch()
        self._recent: deque[str] | None = None
        (folder / "shards").mkdir(parents=True, exist_ok=True)

    def locate(self, file: str, offset: int) -> tuple[Path, int]:
        is_kept = (file, offset) in self._kept
        if not is_kept or not self._is_recorded(file):
            self._fetch(file)
        return (self._state_file(file, str(offset)), 0) if is_kept else (self._paths[file], offset)

    def release(self, keep: Collection[str]) -> None:
        for shard in self._numbers.keys() - set(keep):
            (self._folder / "shards" / shard).unlink(missing_ok=True)

    @contextmanager
    def in_order(self) -> Iterator[None]:
        """Keep only the last few shards fetched, for a lone reader that has no layers to release them by."""
        self._recent = deque(maxlen=_RECENT)
        try:
            yield
        finally:
            self._recent = None

    def hashes(self) -> dict[str, str]:
        """Return each shard's SHA-256. Those that nothing has read yet are fetched now, one at a time."""
        for shard in self._numbers:
            self.release(keep=[shard])
            if not self._is_recorded(shard):
                self._fetch(shard)
        self.release(keep=())
        return {shard: self._hashes[shard] for shard in self._numbers}

    def _state_file(self, shard: str, ending: str) -> Path:
        return self._folder / f"{self._numbers[shard]}.{ending}"

    def _sha256_now(self, path: Path) -> str:
        """Hash the file afresh. From now on it must stay as it is."""
        self.watch.add(path)
        return self.watch.sha256(path)

    def _is_recorded(self, shard: str) -> bool:
        if shard not in self._hashes and (record := read_sealed(self._state_file(shard, "json"))):
            copies = (self._state_file(shard, str(offset)) for file, offset in self._kept if file == shard)
            if all(path.is_file() and self._sha256_now(path) == record["copies"].get(path.name) for path in copies):
                self._hashes[shard] = record["sha256"]
        return shard in self._hashes

    def _fetch(self, shard: str) -> None:
        self.used.add(shard)
        if shard in self._paths and self._paths[shard].exists():
            return
        if self._recent is not None:
            self._recent.append(shard)
            self.release(keep=self._recent)
        with FileLock(self._state_file(shard, "lock")):
            path, record = self._folder / "shards" / shard, read_sealed(self._state_file(shard, "json"))
            if path.exists() and not (record and self._sha256_now(path) == record["sha256"]):
                log.warning("%s is damaged or was never checked, so it is fetched again.", path)
                path.unlink(missing_ok=True)
            if not path.exists():
                log.info("Fetching %s", shard)
                path = self._files.fetch(shard, self._folder / "shards")
                self.watch.add(path)
                if record and self.watch.sha256(path) != record["sha256"]:
                    raise QuantizeError(
                        f"{shard} of {self._files.name} is not what it was when this run first fetched it, so one of "
                        "the two downloads is damaged. Delete the run's folder, and start again."
                    )
            if not self._is_recorded(shard):
                local = Files(str(path.parents[shard.count("/")]), self._files.sizes, watch=self.watch)
                record = self._check_and_copy(shard, local)
                write_sealed(self._state_file(shard, "json"), record)
                self._hashes[shard] = record["sha256"]
            self._paths[shard] = path

    def _check_and_copy(self, shard: str, local: Files) -> Json:
        """Check a fetched shard and copy its kept tensors out. Return the hashes of the shard and of the copies."""
        scan, copies = scan_shard(local, self._source.stored, shard), {}
        hub.require_as_published(local.path(shard), scan.hashes[shard])
        require_sound(self._source, scan, local)
        for offset, name in ((offset, name) for (file, offset), name in self._kept.items() if file == shard):
            with (path := self._state_file(shard, str(offset))).open("wb") as copy:
                copy.writelines(map(raw, chunks(replace(self._source.stored[name], files=local))))
                copy.flush()
                os.fsync(copy.fileno())
            copies[path.name] = self._sha256_now(path)
        return {"sha256": scan.hashes[shard], "copies": copies}
