"""Computes SHA-256 in a thread of its own, since it takes as long as the reading or writing beside it."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

_WORTH_A_HANDOVER = 2**18


class Hasher:
    """Hashes one piece while the caller gets the next. A piece must not change until the next call."""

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
