"""Entries of any source, as rows."""

import ast
import json
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

from quantize.data.columns import ColumnFinder, Layout, names_messages
from quantize.data.messages import BadRow, clean, conversation, is_turn
from quantize.data.readers.parts import ROW_LIMIT, Entry, Part, too_long
from quantize.data.rows import Row
from quantize.errors import QuantizeError
from quantize.jsonfile import TOO_DEEP, is_too_deep

_PASSAGE_CHARS_PER_TOKEN = 6
"""Enough that a passage of running text usually fills a sample."""

_PIECE_CHARS = 2**16
"""A longer text is divided, so that no more is tokenized than may be used."""

_MIN_ROW_COST = 128
"""A row takes time to parse however short it is, so it counts as at least this many characters."""

_SURROGATE = re.compile("[\ud800-\udfff]")
_LIST_OF_MAPPINGS = re.compile(r"\s*\[\s*\{")


def read(part: Part, finder: ColumnFinder, seq_len: int, counts: Counter[str]) -> Generator[Row | None, None, None]:
    """The rows of `part`, with a None after each entry so that the caller can stop even where none has text.

    `counts` gains the "characters" read, and the entries that were "read" and "empty".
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
            elif (row := _parse(entry, part, finder, counts)) and row.text and finder.task.running_text:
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
    """`row`, divided at line ends or else at spaces if its text is longer than `limit`."""
    text, start = row.text, 0
    while len(text) - start > limit:
        breaks = (text.rfind(mark, start + limit // 2, start + limit) for mark in "\n ")
        end = next((at for at in breaks if at > 0), start + limit)
        if text[start:end].strip():
            yield Row(row.where, text[start:end])
        start = end
    yield Row(row.where, text[start:]) if start else row


def _parse(entry: Entry, part: Part, finder: ColumnFinder, counts: Counter[str]) -> Row | None:
    value = entry.value
    if all(map(_is_blank, value.values() if isinstance(value, dict) else [value])):
        return None
    if isinstance(value, dict):
        layout = finder.find(value, entry.where, part.path)
    elif isinstance(value, str | list):
        layout, value = Layout(main=""), {"": value}
    else:
        raise QuantizeError(
            f'{entry.where}: this row is not text. Write it as {{"text": ...}} or {{"messages": [...]}}.'
        )
    try:
        row = _row(value, layout, entry.where, part)
    except BadRow as error:
        raise QuantizeError(f"{entry.where}: {error}.") from None
    content = row.content()
    if len(content) > ROW_LIMIT:
        raise too_long(entry.where)
    if not content.isascii() and _SURROGATE.search(content):
        raise QuantizeError(f"{entry.where}: this row has half of a character, such as \\ud83d alone. Remove it.")
    counts["read" if content else "empty"] += 1
    return row if content else None


def _row(cells: dict[str, Any], layout: Layout, where: object, part: Part) -> Row:
    def cell(name: str | None) -> Any:
        value = None if name is None or _is_blank(cells[name]) else _unquote(cells[name])
        if isinstance(value, dict | list) and is_too_deep(value):
            raise BadRow(f"this row {TOO_DEEP}. Correct the row, or remove it")
        return value

    main, image = cell(layout.main), cell(layout.image)
    images = image if isinstance(image, list) else [] if image is None else [image]
    if main is not None and not images and not isinstance(main, list):
        return Row(where, _text(main, layout.main))
    prompt, context = cell(layout.prompt), cell(layout.context)
    if context is not None and not isinstance(prompt, list):
        prompt = "\n\n".join(_text(text, layout.context) for text in (prompt, context) if text is not None)
    if main is None and prompt is None and not images:
        return Row(where)
    turns = [
        *_turns("user", main, layout.main),
        *_turns("user", prompt, layout.prompt),
        *_turns("assistant", cell(layout.response), layout.response),
    ]
    messages, pictures = conversation(turns, images, part.path and part.path.parent)
    if messages and messages[0]["role"] != "system" and isinstance(system := cell(layout.system), str):
        messages.insert(0, {"role": "system", "content": [{"type": "text", "text": clean(system)}]})
    tools = cell(layout.tools)
    return Row(where, "", tuple(messages), tuple(pictures), tuple(tools) if isinstance(tools, list) else ())


def _turns(role: str, value: Any, column: str | None) -> list[Any]:
    """A cell is either turns already, or the content of one."""
    if value is None:
        return []
    if isinstance(value, list) and (isinstance(value[0], dict) or names_messages(column or "")):
        return value
    return [value] if is_turn(value) else [{"role": role, "content": _text(value, column)}]


def _text(value: Any, column: str | None) -> str:
    if not isinstance(value, str | int | float):
        raise BadRow(f"the column {column!r} holds neither text nor messages. Correct the row, or pick another column")
    return clean(str(value))


def _is_blank(value: Any) -> bool:
    """pandas writes a missing value as NaN, the one value that differs from itself."""
    return not value.strip() if isinstance(value, str) else value is None or value == [] or value != value


def _unquote(value: Any) -> Any:
    """Messages or tools that a table holds as a string: JSON, or Python's spelling as pandas writes it."""
    if not isinstance(value, str) or not _LIST_OF_MAPPINGS.match(value):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):
                parsed = parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(parsed, list) and isinstance(parsed[0], dict) and (is_turn(parsed[0]) or "function" in parsed[0]):
            return parsed
    return value
