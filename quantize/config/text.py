"""Users' text files, in whichever Unicode encoding and with whichever line ends they were saved."""

import codecs
import io
import re
from pathlib import Path
from typing import IO

import chardet

from quantize.errors import QuantizeError, brief

HEAD_BYTES = 4096
"""How much of a file `detect_encoding` needs."""

UNDECODABLE = "\udcff"
"""Stands for bytes that are not valid in the encoding. No valid file decodes to a lone surrogate."""

_SURROGATE = re.compile("[\ud800-\udfff]")
_SMALL_FILE_BYTES = 16 * 2**20
_MARK_ERRORS = "quantize.mark"
_WIDE = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
_MARKED = ("utf-8-sig", "utf-16", "utf-32")

codecs.register_error(_MARK_ERRORS, lambda error: (UNDECODABLE, getattr(error, "end")))  # noqa: B009


def detect_encoding(head: bytes, default: str = "utf-8") -> str:
    """The encoding of a file that begins with `head`. A byte-order mark decodes to U+FEFF under it.

    Only Unicode's encodings are told apart, and a wide `default` gives way to nothing but a mark.
    """
    candidates = ("utf-8", *_MARKED, *(() if default in _WIDE else _WIDE))
    found = chardet.detect(head, include_encodings=candidates, no_match_encoding="utf-8")["encoding"]
    name = codecs.lookup(found or "utf-8").name
    # Blocks in the middle of a file have no mark, so the codec must not expect one.
    order = "le" if head.startswith(codecs.BOM_UTF16_LE) else "be"
    return {"utf-8": default, "utf-8-sig": "utf-8", "utf-16": f"utf-16-{order}", "utf-32": f"utf-32-{order}"}.get(
        name, name
    )


def decode(stream: IO[bytes], encoding: str) -> io.TextIOWrapper:
    """`stream` as text in which every line ends in a line feed and invalid bytes are `UNDECODABLE`."""
    return io.TextIOWrapper(stream, encoding=encoding, errors=_MARK_ERRORS, newline=None)


def is_unicode(text: str) -> bool:
    """False if `text` has a lone surrogate: an escape such as JSON's \\ud83d, or an argument's undecodable byte."""
    return text.isascii() or not _SURROGATE.search(text)


def require_unicode(argument: str) -> None:
    """Refuse a command-line argument, or a string given in its place, that is not valid text."""
    if not is_unicode(argument):
        raise QuantizeError(
            f"{brief(_SURROGATE.sub('?', argument))!r} is not UTF-8 text where it shows a ?. "
            "Set the terminal to UTF-8 and type it again; if it names a file, rename the file."
        )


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
