"""Reads the rows that a Python caller holds: a list, a `datasets` set, or a stream that may be readable only once."""

import io
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from quantize.data.readers.parts import Entries, Entry, Part, size_of
from quantize.errors import QuantizeError

_TAKEN = "a path, a list of strings, conversations or mappings, a Dataset, an IterableDataset or a generator"
_ROWS_IN_A_PART, _MOST_PARTS = 1000, 1024
_ROWS_AT_ONCE = 32


class Rows:
    """A caller's rows, which can be read again and again. What a stream has given is kept for that."""

    def __init__(self, given: Any, key: str) -> None:
        """`key` is the argument that they came in, for messages."""
        self._key, self._kept = key, list[Any]()
        self._stream: Iterator[Any] | None = None
        if _is_of_datasets(given, "DatasetDict", "IterableDatasetDict"):
            raise QuantizeError(f"{key} takes one split of a {type(given).__name__}. It has {', '.join(given)}.")
        if _is_of_datasets(given, "IterableDataset"):
            given = given.with_format(None)
            self._stream = _started_late(given.decode(False) if given.features else given)
        elif isinstance(given, Iterator | IterableDataset) or _is_of_datasets(given, "IterableColumn"):
            self._stream = _started_late(given)
        elif isinstance(given, bytes | bytearray) or not (isinstance(given, Sequence) or _is_table(given)):
            raise QuantizeError(f"{key} takes {_TAKEN}, not {type(given).__name__}.{_hint(given)}")
        elif isinstance(given, list | tuple) and given and all(map(_names_a_file, given)):
            raise QuantizeError(f"{key} is a list of files' names, which would be read as text. Give their folder.")
        self._given = given

    @property
    def is_stream(self) -> bool:
        return self._stream is not None

    def parts(self) -> list[Part]:
        """Return stretches of the rows, so that a long set is sampled from end to end. Images' paths start here."""
        here = Path("rows")
        if self.is_stream:
            return [Part("0", lambda: self._entries(self._replayed(), 0), here)]
        total = len(self._given)
        size = max(_ROWS_IN_A_PART, -(-total // _MOST_PARTS))
        spans = (range(start, min(start + size, total)) for start in range(0, total, size))
        return [Part(str(span.start), partial(self._span, span), here) for span in spans]

    def _span(self, span: range) -> Entries:
        table = self._given
        if not _is_table(table) or table.format["type"] == "custom":  # a transform is the user's own
            return self._entries((table[index] for index in span), span.start)
        arrow = table.with_format("arrow")  # which leaves images undecoded
        slices = (arrow[start : min(start + _ROWS_AT_ONCE, span.stop)] for start in span[::_ROWS_AT_ONCE])
        return self._entries((row for rows in slices for row in rows.to_pylist()), span.start)

    def _replayed(self) -> Iterator[Any]:
        assert self._stream
        for index in count():
            if index == len(self._kept):
                self._kept += map(_plain, islice(self._stream, 1))  # as it is now: a generator may reuse its objects
            if index == len(self._kept):
                return
            yield self._kept[index]

    def _entries(self, rows: Iterable[Any], first: int) -> Entries:
        for index, row in enumerate(map(_plain, rows), first):
            yield Entry(f"{self._key}[{index}]", row, size_of(row))


def _started_late(rows: Iterable[Any]) -> Iterator[Any]:
    """A recipe that needs no data does not open the stream. It is never closed, since it is the caller's."""
    for row in rows:  # noqa: UP028
        yield row


def _is_of_datasets(given: object, *names: str) -> bool:
    """Only a caller who has imported `datasets` can hold one of its objects."""
    module = sys.modules.get("datasets")
    return any(isinstance(given, getattr(module, name, ())) for name in names)


def _is_table(given: object) -> bool:
    return _is_of_datasets(given, "Dataset")


def _names_a_file(row: object) -> bool:
    return isinstance(row, os.PathLike) or (isinstance(row, str) and os.path.isfile(row))  # noqa: PTH113


def _hint(given: object) -> str:
    return ' Use its to_dict("records").' if type(given).__name__ == "DataFrame" else ""


def _plain(value: Any) -> Any:
    """Return a copy in the types that a file's reader gives, with each picture as the bytes of a PNG."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if type(value).__module__.startswith("PIL."):
        picture = value if value.mode in ("RGB", "RGBA", "L", "LA", "P") else value.convert("RGB")
        picture.save(stream := io.BytesIO(), "PNG")
        return stream.getvalue()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return _plain(value.tolist()) if hasattr(value, "tolist") else value
