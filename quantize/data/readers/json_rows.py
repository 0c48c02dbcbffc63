"""Reads JSON: a value a line, an array, or one object that holds the rows. The content decides, not the suffix."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import IO, Any

from quantize.data.apis.streams import is_stream
from quantize.data.apis.turns import is_structured, is_turn
from quantize.data.fields.names import CONTEXT, KNOWN, OTHER_PROMPT, PROMPT, leaf, names_messages
from quantize.data.fields.values import DECODER
from quantize.data.readers.parts import ROW_LIMIT, Entries, Entry, Part, size_of, too_long
from quantize.data.readers.text_file import FENCE, Lines, Place, TextFile
from quantize.errors import QuantizeError

_SPACE = re.compile(rf"(?:[\s\ufeff\x1a]+|{FENCE.pattern})*+", re.MULTILINE)
_PEEK = 2**16


def parts(file: TextFile, name: str, scan: int) -> list[Part]:
    # Blocks change no row, so even a file that is probably read whole is divided: it may have too many short rows.
    # Small files are told apart only when they are read, so that a folder of many is not opened twice.
    small = scan // 16
    if file.path.stat().st_size <= small or not _is_line_by_line(file):
        return [Part(name, partial(_whole, file), file.path, is_whole_file=True)]
    return file.parts(name, small, _line_entries)


def _whole(file: TextFile) -> Entries:
    if _is_line_by_line(file):
        yield from _line_entries(file.lines)
    else:
        with file.text() as stream:
            yield from _document(_Cursor(file, stream))


def _is_line_by_line(file: TextFile) -> bool:
    """Return whether the first line is a whole value and another follows it."""
    with file.text() as stream:
        lines = (line.lstrip("\ufeff") for line in iter(partial(stream.readline, ROW_LIMIT), ""))
        first = next((line for line in lines if _holds_a_row(line)), "")
        try:
            DECODER.decode(first)
        except (ValueError, RecursionError):
            return False
        return not _SPACE.fullmatch(stream.read(_PEEK))


def _line_entries(lines: Callable[[], Lines]) -> Entries:
    for place, line in lines():
        try:
            yield Entry(place, DECODER.decode(line) if _holds_a_row(line) else None, len(line))
        except (ValueError, RecursionError) as error:
            raise _invalid(place, error) from None


def _holds_a_row(line: str) -> bool:
    return bool(line.strip()) and not FENCE.match(line)


def _invalid(place: Place, error: Exception) -> QuantizeError:
    reason = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else "too large or too deep"
    return QuantizeError(f"{place}: this is not valid JSON ({reason}). Correct the row, or remove it.")


class _Cursor:
    """A position in a JSON document that always has a row's limit of text in view."""

    def __init__(self, file: TextFile, stream: IO[str]) -> None:
        self._file, self._stream = file, stream
        self._text, self._at, self._line = "", 0, 1
        self._is_all_read = False
        self.is_named_for_lines = not {".jsonl", ".ndjson"}.isdisjoint(map(str.lower, file.path.suffixes))

    @property
    def place(self) -> Place:
        return Place(self._file, self._line)

    def peek(self) -> str:
        """Return the next character that is not white space, or "" at the end."""
        while True:
            if not self._is_all_read and len(self._text) - self._at <= ROW_LIMIT:
                more = self._stream.read(2 * ROW_LIMIT)
                self._text, self._at, self._is_all_read = self._text[self._at :] + more, 0, not more
                continue
            space = _SPACE.match(self._text, self._at)
            if not space or space.end() == self._at:
                return self._text[self._at : self._at + 1]
            self._advance(space.end())

    def skip(self, character: str) -> bool:
        is_there = self.peek() == character
        self._at += is_there
        return is_there

    def value(self) -> Entry:
        self.peek()
        place, start = self.place, self._at
        try:
            value, end = DECODER.raw_decode(self._text, start)
        except json.JSONDecodeError as error:
            ran_off = error.msg.startswith("Unterminated") or error.pos - start >= ROW_LIMIT
            if ran_off and len(self._text) - start > ROW_LIMIT:
                raise too_long(place) from None
            self._file.check(self._text[start : error.pos + 1], place)
            end = start + len(self._text[start : error.pos + 1].rstrip())
            at = place._replace(line=place.line + self._text.count("\n", start, end))
            begins = f" The row begins on line {place.line}." if at != place else ""
            raise QuantizeError(f"{_invalid(at, error)}{begins}") from None
        except (ValueError, RecursionError) as error:
            raise _invalid(place, error) from None
        if end - start > ROW_LIMIT:
            raise too_long(place)
        self._file.check(self._text[start:end], place)
        self._advance(end)
        return Entry(place, value, end - start)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to


def _document(cursor: _Cursor) -> Entries:
    is_first = True
    while cursor.peek():
        if cursor.skip("["):
            if not is_first and cursor.peek() == "]":  # no row, yet reading it takes time
                yield Entry(cursor.place, None, 2)
            yield from _array(cursor)
        else:
            entry = cursor.value()
            rows = _unwrap(entry.value, cursor.is_named_for_lines) if is_first and not cursor.peek() else None
            if rows is None:
                yield entry
            for number, row in enumerate(rows or (), 1):
                yield Entry(f"{entry.where}, row {number}", row, size_of(row))
        is_first = False


def _array(cursor: _Cursor) -> Entries:
    turns, size = [], 0
    while not cursor.skip("]"):
        if not cursor.peek():
            raise QuantizeError(f"{cursor.place}: the file ends before its closing ]. Copy it again, or complete it.")
        entry = cursor.value()
        if is_turn(entry.value):
            turns.append(entry)
            size += entry.size
            if size > ROW_LIMIT:
                raise too_long(turns[0].where)
        else:
            yield entry
        if not cursor.skip(",") and cursor.peek() not in ("]", ""):
            raise QuantizeError(f"{cursor.place}: this is not valid JSON (a comma is missing before it). Add one.")
    if turns:
        yield Entry(turns[0].where, [turn.value for turn in turns], size)


def _unwrap(value: Any, is_named_for_lines: bool) -> list[Any] | None:
    """Return the rows inside a file's only object, as in {"data": [...]} or pandas' columns, or None if it is one."""
    if not isinstance(value, dict) or not value:
        return None
    columns = [list(c.values()) if isinstance(c, dict) and all(map(str.isdigit, c)) else c for c in value.values()]
    lists = [column for column in columns if isinstance(column, list) and column]
    holds_exchange = any(is_turn(column[0]) or (is_stream(column) and _asks(value)) for column in lists)
    if holds_exchange or any(names_messages(key) and _is_flat(value[key]) for key in value):
        return None
    named = [column for key, column in zip(value, columns, strict=True) if leaf(key) in KNOWN]
    tables = [column for column in lists if isinstance(column[0], dict)]
    # One exchange may hold a list of choices, of tools or of anything else.
    if any(map(is_structured, named)) or (tables and is_named_for_lines and any(isinstance(c, str) for c in named)):
        return None
    if len(tables) == 1 and not any(isinstance(column, dict) for column in named):
        is_part_of_row = len(named) > 1 and any(column is tables[0] for column in named)
        return None if is_part_of_row and len(lists) < len(columns) else tables[0]
    has_text = any(isinstance(cell, str | list | dict) for column in lists for cell in column)
    if len(lists) == len(columns) and len(set(map(len, lists))) == 1 and has_text and (named or not is_named_for_lines):
        return [dict(zip(value, row, strict=True)) for row in zip(*lists, strict=True)]
    return None


def _asks(row: dict[str, Any]) -> bool:
    return any(leaf(key) in (*PROMPT, *OTHER_PROMPT, *CONTEXT) for key in row)


def _is_flat(value: Any) -> bool:
    """Return whether `value` is one conversation and not a list of them."""
    if not isinstance(value, list) or not all(isinstance(item, str | dict) for item in value):
        return False
    return not any(names_messages(key) for item in value if isinstance(item, dict) for key in item)
