"""Decodes users' text files, in whichever Unicode encoding and with whichever line ends they were saved."""

import codecs
import io
import os
import re
from pathlib import Path
from typing import IO

import chardet

from quantize.errors import QuantizeError, brief
from quantize.lending import borrow, is_lent

HEAD_BYTES = 4096  # how much of a file `detect_encoding` needs
UNDECODABLE = "\udcff"  # stands for invalid bytes; no valid file decodes to a lone surrogate

_SURROGATE = re.compile("[\ud800-\udfff]")
_NOT_TEXT = re.compile(f"[\0{UNDECODABLE}]")  # UTF-16 that is read as UTF-8 may be valid, but is full of NULs
_MOST_CHARACTERS = 16 * 2**20
_MARK_ERRORS = "quantize.mark"
_WITH_MARK = ("utf-8-sig", "utf-16", "utf-32")
_WITHOUT_MARK = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")

codecs.register_error(_MARK_ERRORS, lambda error: (UNDECODABLE, getattr(error, "end")))  # noqa: B009


def detect_encoding(head: bytes, default: str = "utf-8") -> str:
    """Return the Unicode encoding that chardet sees in a file's `head`, or `default` if it sees none."""
    candidates = _WITH_MARK if default in _WITHOUT_MARK else _WITH_MARK + _WITHOUT_MARK
    seen = chardet.detect(head, include_encodings=candidates, no_match_encoding=None, empty_input_encoding=None)
    return seen["encoding"] or default


def decode(stream: IO[bytes], encoding: str) -> io.TextIOWrapper:
    """Return `stream` as text in which every line ends in a line feed and invalid bytes are `UNDECODABLE`."""
    return io.TextIOWrapper(stream, encoding=encoding, errors=_MARK_ERRORS, newline=None)


def is_unicode(text: str) -> bool:
    """Return whether `text` has no lone surrogate, such as JSON's \\ud83d or an argument's undecodable byte."""
    return text.isascii() or not _SURROGATE.search(text)


def require_unicode(argument: str) -> None:
    """Refuse a command-line argument, or a string given in its place, that is not valid text."""
    if not is_unicode(argument):
        raise QuantizeError(
            f"{brief(_SURROGATE.sub('?', argument))!r} is not UTF-8 text where it shows a ?. "
            "Set the terminal to UTF-8 and type it again; if it names a file, rename the file."
        )


def find_flaw(text: str, encoding: str) -> tuple[int, str] | None:
    """Return how many lines precede the first thing in `text` that is not text, and a clause that says what it is."""
    if not (flaw := _NOT_TEXT.search(text)):
        return None
    cause = f"this is not {encoding.upper().removesuffix('-SIG')} text"
    if flaw[0] != UNDECODABLE:
        cause = "there is a NUL character, so this is not text, or is UTF-16 with no byte-order mark"
    return text.count("\n", 0, flaw.start()), cause


def read_text(path: str | Path) -> str:
    """Return a small text file's content, with no byte-order mark and with line feeds for line ends."""
    if is_lent(path):
        return borrow(path)
    try:
        with Path(path).open("rb") as stream:
            encoding = detect_encoding(stream.peek()[:HEAD_BYTES])
            text = decode(stream, encoding).read(_MOST_CHARACTERS + 1)
    except OSError as error:
        raise QuantizeError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(text) > _MOST_CHARACTERS:
        raise QuantizeError(f"{path} is over {_MOST_CHARACTERS // 2**20} MiB, too large for settings. Check the path.")
    if flaw := find_flaw(text, encoding):
        raise QuantizeError(f"{path}, line {flaw[0] + 1}: {flaw[1]}. Save the file as UTF-8.")
    return text.lstrip("\ufeff")


def user_path(text: str | Path) -> Path:
    """Return `text` as a path with `~` expanded. Path.expanduser would raise at a name such as `~draft.yaml`."""
    return Path(os.path.expanduser(text))  # noqa: PTH111
