"""Flattens a row to cells with dotted names, taking off the wrappers around a request or a response."""

import re
from typing import Any

from quantize.data.apis.turns import is_structured, is_turn
from quantize.data.fields import names
from quantize.data.fields.values import LIST, MAPPING, Cells, is_blank, parse, require_shallow
from quantize.data.rows import BadRow

ABSENT = object()

_DEEPEST_WRAPPER = 5
_KEY_OF_AN_EXCHANGE = re.compile(
    r"""(messages|choices|candidates|contents?|parts|input|output|prompt|error|value|body)\\*["']"""
)
_STATUS_KEYS = ("status", "status_code", "statusCode")
_WHOLE = (*names.IMAGE, *names.TOOLS, *names.SYSTEM, *names.ASIDE)
_ALWAYS_TEXT = tuple(name for name in names.TEXT if name not in ("body", "content"))
_MAY_BE_PARTS = (*names.SYSTEM, "content", "parts")
_MAY_BE_TEXT = (*names.TEXT, *names.PROMPT, *names.CONTEXT, *names.RESPONSE, *names.OTHER_RESPONSE, *names.SYSTEM)


def spread(row: dict[Any, Any], prefix: str = "", depth: int = 0) -> Cells:
    """Return the row's cells. A mapping, or a string that holds one, is opened if it has a part of an exchange."""
    cells: Cells = {}
    for key, value in row.items():
        name = f"{prefix}{key}"
        if isinstance(value, str):
            value = unquote(name, value)
        if isinstance(value, dict) and depth < _DEEPEST_WRAPPER and names.leaf(name) not in _WHOLE:
            inner = {} if is_turn(value) else spread(value, f"{name}.", depth + 1)
            if any(names.leaf(cell) in names.KNOWN for cell in inner):
                cells |= inner
                continue
        cells[name] = value
    return cells if depth else _regrouped(cells)


def _regrouped(cells: Cells) -> Cells:
    """Make one cell again of a turn that was exported as a column for each key, such as `message.role`."""
    groups: dict[str, Cells] = {}
    for name, value in cells.items():
        if "." in name and not is_blank(value):
            parent, _, key = name.rpartition(".")
            groups.setdefault(parent, {})[key] = value
    for parent, group in groups.items():
        if is_turn(group) or (names.leaf(parent) in names.SYSTEM and "parts" in group):
            for key in group:
                del cells[f"{parent}.{key}"]
            cells[parent] = group
    return cells


def dig(row: dict[Any, Any], path: str) -> Any:
    """Return the value at a dotted path, in which a number indexes a list: None past a blank, or else ABSENT."""
    value: Any = row
    rest = names.steps(path)
    while rest:
        if isinstance(value, str):
            value = parse(value) or value
        if is_blank(value):
            return None
        if isinstance(value, list) and rest[0].isdecimal():
            value, rest = value[int(rest[0])] if int(rest[0]) < len(value) else None, rest[1:]
            continue
        keys = [str(key) for key in value] if isinstance(value, dict) else []
        fitting = [(len(steps), key) for key in keys if (steps := names.steps(key)) == rest[: len(steps)]]
        if not fitting:
            return ABSENT
        length, key = max(fitting)  # a key may have dots in it
        value, rest = value.get(key), rest[length:]
    return unquote(path, value) if isinstance(value, str) else value


def unquote(name: str, text: str) -> Any:
    """Return the structure that a table holds as the string `text`. A prompt or answer that is JSON stays text."""
    if text.lstrip()[:1] not in ("{", "["):
        return text
    leaf = names.leaf(name)
    if LIST.match(text):
        parsed = parse(text)
        if not isinstance(parsed, list):
            return _broken(name, text, leaf in names.MESSAGES)
        is_listed = leaf in (*names.TOOLS, *names.HISTORY, *names.MESSAGES, *names.CHOICES)
        is_parts = leaf in _MAY_BE_PARTS and isinstance(parsed[0], dict) and list(parsed[0]) == ["text"]
        return parsed if is_listed or is_parts or is_structured(parsed) else text
    if leaf not in _ALWAYS_TEXT and MAPPING.match(text) and _KEY_OF_AN_EXCHANGE.search(text):
        parsed = parse(text)
        if not isinstance(parsed, dict):
            return _broken(name, text, leaf == "request")
        return parsed if leaf not in _MAY_BE_TEXT or _is_of_an_api(parsed) else text
    return text


def _broken(name: str, text: str, is_refused: bool) -> str:
    if is_refused:
        raise BadRow(
            f"the column {name[:60]!r} begins as JSON but is not valid. A spreadsheet cuts a cell at 32,767 "
            "characters. Correct the row, or remove it"
        )
    return text


def _is_of_an_api(mapping: dict[Any, Any]) -> bool:
    require_shallow(mapping)
    inner = (value for name, value in spread(mapping).items() if names.leaf(name) in names.KNOWN)
    is_request = "model" in mapping and ("input" in mapping or "prompt" in mapping)
    is_http = "body" in mapping and any(isinstance(mapping.get(key), int) for key in _STATUS_KEYS)
    is_error = isinstance(mapping.get("error"), dict)
    return is_request or is_http or is_error or is_turn(mapping) or any(map(is_structured, inner))
