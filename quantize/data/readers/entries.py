"""Turns the entries of any source into rows."""

import unicodedata
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing

from quantize.config.text import is_unicode
from quantize.data.apis.responses import settle
from quantize.data.columns.cells import unquote
from quantize.data.columns.exchange import Exchange
from quantize.data.columns.layout import ColumnFinder, Layout
from quantize.data.fields.unused import Leftovers
from quantize.data.fields.values import is_blank
from quantize.data.readers.parts import ROW_LIMIT, Entry, Part, too_long
from quantize.data.rows import Row, reporting_row
from quantize.errors import QuantizeError

_PASSAGE_CHARS_PER_TOKEN = 6  # enough that a passage of running text usually fills a sample
_USUAL_FORMS = '{"text": ...} or {"messages": [...]}'
_PIECE_CHARS = 2**16  # a longer text is divided, so that no more is tokenized than may be used
_MIN_ROW_COST = 128  # a row takes time to parse however short it is, so it counts as this many characters at least


def read(part: Part, finder: ColumnFinder, seq_len: int, counts: Counter[str]) -> Generator[Row | None, None, None]:
    """Yield the rows of `part`, and a None after each entry so that the caller can stop even where none has text.

    `counts` gains the "characters" read, and the entries that were "read", "empty" and "unasked", or had each `Outcome`
    of a response.
    """
    passage_chars = _PASSAGE_CHARS_PER_TOKEN * seq_len
    passage: list[str] = []
    where, size = None, 0
    with closing(part.read()) as entries:
        for entry in entries:
            counts["characters"] += entry.size if part.running_text else max(entry.size, _MIN_ROW_COST)
            if part.running_text:
                text = unicodedata.normalize("NFC", entry.value.rstrip())
                counts["read"] += bool(text)
            elif (row := parse(entry, part, finder, counts)) and row.text and finder.task.running_text:
                text = row.text
            else:
                text = ""
                if row:
                    yield from _pieces(row, max(_PIECE_CHARS, 2 * passage_chars))
            if text:
                where = where or entry.where
                passage.append(text)
                size += len(text) + 1
            if size >= passage_chars:
                yield from _pieces(Row(where, "\n".join(passage)), 2 * passage_chars)
                passage, where, size = [], None, 0
            yield None
    if passage:
        yield Row(where, "\n".join(passage))


def _pieces(row: Row, limit: int) -> Iterator[Row]:
    """Yield `row` in pieces of at most `limit` characters, divided at line ends or else at spaces."""
    text, start = row.text, 0
    while len(text) - start > limit:
        breaks = (text.rfind(mark, start + limit // 2, start + limit) for mark in "\n ")
        end = next((at for at in breaks if at > 0), start + limit)
        if text[start:end].strip():
            yield Row(row.where, text[start:end])
        start = end
    yield Row(row.where, text[start:]) if start else row


def parse(entry: Entry, part: Part, finder: ColumnFinder, counts: Counter[str]) -> Row | None:
    """Return the row that `entry` holds, or None if it has no text, and add it to `counts`."""
    value = entry.value
    if all(map(is_blank, value.values() if isinstance(value, dict) else [value])):
        return None
    if isinstance(value, dict):
        cells, layout, outcome = finder.find(value, entry.where, part.path)
    elif isinstance(value, str | list):
        cells, layout = {"": unquote("text", value) if isinstance(value, str) else value}, Layout(main="")
        outcome = settle(cells, "") if isinstance(cells[""], list) else None
    else:
        raise QuantizeError(f"{entry.where}: this row is not text. Write it as {_USUAL_FORMS}.")
    left, folder = Leftovers(), part.path and part.path.parent
    with reporting_row(entry.where):
        row = Exchange(cells, layout, left).row(entry.where, folder, with_images=finder.task.image_column is not False)
    content = row.content()
    if len(content) > ROW_LIMIT:
        raise too_long(entry.where)
    require_whole_characters(content, entry.where)
    left.count(row, finder.unused)
    counts["read" if content else "empty"] += 1
    if outcome:
        counts[outcome] += 1
    if row.messages:
        counts["unasked"] += all(message["role"] != "user" for message in row.messages)
    return row if content else None


def require_whole_characters(text: str, where: object) -> None:
    if not is_unicode(text):
        raise QuantizeError(f"{where}: this row has half of a character, such as \\ud83d alone. Remove it.")
