"""Users' text files, in whichever Unicode encoding and with whichever line ends they were saved."""

import codecs
import io
from pathlib import Path
from typing import IO

from quantize.errors import QuantizeError

HEAD_BYTES = 4096
"""How much of a file `detect_encoding` needs."""

UNDECODABLE = "\udcff"
"""Stands for bytes that are not valid in the encoding. No valid file decodes to a lone surrogate."""

_SMALL_FILE_BYTES = 16 * 2**20
_MARK_ERRORS = "quantize.mark"
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)

codecs.register_error(_MARK_ERRORS, lambda error: (UNDECODABLE, getattr(error, "end")))  # noqa: B009


def detect_encoding(head: bytes, default: str = "utf-8") -> str:
    """The encoding of a file that begins with `head`. A byte-order mark decodes to U+FEFF under it."""
    for mark, encoding in _BOMS:
        if head.startswith(mark):
            return encoding
    if b"\0" not in head:
        return default
    # Text holds no NUL, so these are the high bytes of wide characters.
    zeros = [head[i::4].count(0) for i in range(4)]
    units = len(head) // 4
    if zeros[3] >= units and zeros[2] > units // 2:
        return "utf-32-le"
    if zeros[0] >= units and zeros[1] > units // 2:
        return "utf-32-be"
    even, odd = zeros[0] + zeros[2], zeros[1] + zeros[3]
    if max(even, odd) > max(4 * min(even, odd), len(head) // 100, 1):
        return "utf-16-le" if odd > even else "utf-16-be"
    return default


def decode(stream: IO[bytes], encoding: str) -> io.TextIOWrapper:
    """`stream` as text in which every line ends in a line feed and invalid bytes are `UNDECODABLE`."""
    return io.TextIOWrapper(stream, encoding=encoding, errors=_MARK_ERRORS, newline=None)


def read_text(path: str | Path) -> str:
    """The whole of a small text file, with no byte-order mark and with line feeds for line ends."""
    try:
        with Path(path).open("rb") as stream:
            raw = stream.read(_SMALL_FILE_BYTES + 1)
    except OSError as error:
        raise QuantizeError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(raw) > _SMALL_FILE_BYTES:
        raise QuantizeError(f"{path} is over {_SMALL_FILE_BYTES // 2**20} MiB, too large for settings. Check the path.")
    encoding = detect_encoding(raw[:HEAD_BYTES])
    text = decode(io.BytesIO(raw), encoding).read().lstrip("\ufeff")
    flaws = [at for at in (text.find(UNDECODABLE), text.find("\0")) if at >= 0]
    if flaws:
        line = text.count("\n", 0, min(flaws)) + 1
        raise QuantizeError(f"{path}, line {line}: this is not {encoding.upper()} text. Save the file as UTF-8.")
    return text
