"""What every reader gives: the parts of a source, and the entries of a part."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from quantize.errors import QuantizeError

ROW_LIMIT = 16 * 2**20  # the most characters that a row may hold
_IMAGE_COST = 16 * 2**10


class Entry(NamedTuple):
    """A row as its file has it: a string, a mapping or a list. `size` is about how many characters it took."""

    where: object
    value: Any
    size: int


Entries = Generator[Entry, None, None]


@dataclass(frozen=True)
class Part:
    """A stretch of a source. `name` is the same on any machine, and `path` is None if it is in no local file."""

    name: str
    read: Callable[[], Entries]
    path: Path | None
    running_text: bool = False
    is_whole_file: bool = False


def too_long(where: object) -> QuantizeError:
    return QuantizeError(
        f"{where}: this row is over the limit of {ROW_LIMIT:,} characters. Split it into several rows or lines."
    )


def size_of(value: Any) -> int:
    """Count the characters in a decoded row. An image counts for little, so that a scan gets through many."""
    size, values = 0, [value]
    for item in values:
        if isinstance(item, dict | list):
            values += item.values() if isinstance(item, dict) else item
        else:
            size += len(item) + 1 if isinstance(item, str) else _IMAGE_COST if isinstance(item, bytes) else 8
    return size
