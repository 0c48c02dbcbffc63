"""Hashes files, and makes sure that what is read from one is what was hashed, however much later it is read."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from quantize.errors import QuantizeError
from quantize.jsonfile import file_sha256

Stamp = tuple[int, int, int, int]
_WORTH_A_HANDOVER = 2**18


def _stamp(status: os.stat_result) -> Stamp:
    """Return what shows a change: no program can set a ctime. Each node numbers a shared device differently."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Watch:
    """Remembers each file's stamp from when it was first seen, and its SHA-256 once that is known.

    A file whose stamp has moved is hashed again, so one that was only touched, or replaced by a copy, is still read.
    Any other change raises. A path that was never given to `add` is read without checks.
    """

    def __init__(self) -> None:
        self._stamps: dict[Path, Stamp] = {}
        self._hashes: dict[Path, str] = {}

    def __contains__(self, path: Path) -> bool:
        return path in self._stamps

    def add(self, path: Path) -> int:
        """Watch the file as it is now, forgetting what it was, and return its size."""
        status = path.stat()
        self._hashes.pop(path, None)
        self._stamps[path] = _stamp(status)
        return status.st_size

    def stamp(self, path: Path) -> Stamp:
        return self._stamps[path]

    def check(self, path: Path) -> None:
        if path in self and (stamp := _stamp_now(path)) != self._stamps[path]:
            if path not in self._hashes or file_sha256(path) != self._hashes[path] or _stamp_now(path) != stamp:
                raise _changed(path)
            self._stamps[path] = stamp

    def check_hashed(self) -> None:
        for path in list(self._hashes):
            self.check(path)

    def sha256(self, path: Path) -> str:
        """Return the file's hash, for which it is read only the first time."""
        if path in self._hashes:
            self.check(path)
            return self._hashes[path]
        sha = file_sha256(path)
        self.record(path, sha)
        return sha

    def record(self, path: Path, sha: str) -> None:
        """Keep a SHA-256 that was taken while the file had its present stamp."""
        if path in self:
            self.check(path)
            if self._hashes.setdefault(path, sha) != sha:
                raise _changed(path)

    def read_into(self, path: Path, offset: int, buffer: memoryview) -> int:
        """Fill `buffer` and return the bytes read. The stamp is taken afterwards, from the very file that was read."""
        for _ in range(2):
            with path.open("rb") as stream:
                stream.seek(offset)
                count, stamp = stream.readinto(buffer), _stamp(os.fstat(stream.fileno()))
            if self._stamps.get(path, stamp) == stamp:
                return count
            self.check(path)
        raise _changed(path)


def _stamp_now(path: Path) -> Stamp:
    try:
        return _stamp(path.stat())
    except FileNotFoundError:
        raise _changed(path) from None


def _changed(path: Path) -> QuantizeError:
    return QuantizeError(
        f"{path} was changed or removed while it was in use. Give the command again once nothing writes to it."
    )


class Hasher:
    """Hashes one piece in a thread while the caller gets the next. A piece must not change until the next call."""

    def __init__(self, first: bytes) -> None:
        self._sha, self._pool = hashlib.sha256(), ThreadPoolExecutor(1)
        self._pending = self._pool.submit(self._sha.update, first)

    def update(self, data: memoryview) -> None:
        self._pending.result()
        if len(data) < _WORTH_A_HANDOVER:
            self._sha.update(data)
        else:
            self._pending = self._pool.submit(self._sha.update, data)

    def hexdigest(self) -> str:
        self._pending.result()
        self._pool.shutdown()
        return self._sha.hexdigest()
