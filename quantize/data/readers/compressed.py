"""Unpacks compressed files, but only as far as text can plausibly have been packed."""

import bz2
import gzip
import io
import lzma
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from quantize.errors import QuantizeError

COMPRESSIONS = (".gz", ".bz2", ".xz")

# So much from any file, and so much more for each of its own bytes. A spreadsheet may save 2**20 empty rows.
_BYTES, _BYTES_FOR_EACH = 2**26, 500
_LINES, _LINES_FOR_EACH = 2**20 + 2**16, 8

Opener = Callable[[IO[bytes]], Any]
_OPENERS: dict[bytes, Opener] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ": lzma.open}


def opener_for(head: bytes) -> Opener | None:
    """Choose a decompressor by a file's first eight bytes, since browsers unpack a download and keep its name."""
    if head.startswith(b"BZh") and head[4:7] == b"1AY":
        return bz2.open
    return next((opener for magic, opener in _OPENERS.items() if head.startswith(magic)), None)


def check_expansion(path: Path, packed: int, size: int, lines: int = 0) -> None:
    """Refuse the file if `packed` of its bytes have given too large a `size`, or too many `lines`."""
    if size > _BYTES + _BYTES_FOR_EACH * packed or lines > _LINES + _LINES_FOR_EACH * packed:
        amount = f"{size:,} bytes in {lines:,} lines" if lines else f"{size:,} bytes"
        raise QuantizeError(
            f"{path} expands past the limit: {packed:,} of its bytes give {amount}. "
            "Remove its blank and repeated rows, or save it uncompressed."
        )


class Unpacked(io.RawIOBase):
    def __init__(self, path: Path, packed: IO[bytes], opener: Opener) -> None:
        self._path, self._packed, self._stream = path, packed, opener(packed)
        self._size = self._lines = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read1(len(buffer))
        self._size += len(data)
        self._lines += max(data.count(b"\n"), data.count(b"\r"))
        check_expansion(self._path, self._packed.tell(), self._size, self._lines)
        buffer[: len(data)] = data
        return len(data)
