"""A row's cells by dotted name, with the wrappers around a request or a response taken off."""

import re
from typing import Any

from quantize.data.apis.turns import is_structured, is_turn
from quantize.data.fields import names
from quantize.data.fields.values import LIST, MAPPING, Cells, is_blank, parse
from quantize.data.rows import BadRow
from quantize.jsonfile import TOO_DEEP, is_too_deep

ABSENT = object()

_DEEPEST_WRAPPER = 5
_KEY_OF_AN_EXCHANGE = re.compile(
    r"""(messages|choices|candidates|contents?|parts|input|output|prompt|error|value|body)\\*["']"""
)
_STATUS_KEYS = ("status", "status_code", "statusCode")
_WHOLE = (*names.IMAGE, *names.TOOLS, *names.SYSTEM, *names.ASIDE)
_ALWAYS_TEXT = tuple(name for name in names.TEXT if name not in ("body", "content"))
_MAY_BE_TEXT = (*names.TEXT, *names.PROMPT, *names.CONTEXT, *names.RESPONSE, *names.OTHER_RESPONSE, *names.SYSTEM)


def spread(row: dict[Any, Any], prefix: str = "", depth: int = 0) -> Cells:
    """A mapping is opened if it holds a part of an exchange. A table may hold one as a string."""
    cells: Cells = {}
    for key, value in row.items():
        name = f"{prefix}{key}"
        if isinstance(value, str):
            value = unquote(name, value)
        if isinstance(value, dict) and depth < _DEEPEST_WRAPPER and names.leaf(name) not in _WHOLE:
            inner = {} if is_turn(value) else spread(value, f"{name}.", depth + 1)
            if any(names.leaf(one) in names.KNOWN for one in inner):
                cells |= inner
                continue
        cells[name] = value
    return cells if depth else _regrouped(cells)


def _regrouped(cells: Cells) -> Cells:
    """A turn that was exported as a column for each of its keys, such as `message.role`, is one cell again."""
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
    """The value at a dotted path, in which a number is a place in a list. None if the way ends at a blank."""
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
        keys = ((key, names.steps(str(key))) for key in value) if isinstance(value, dict) else ()
        found = max(((len(own), str(key)) for key, own in keys if own == rest[: len(own)]), default=None)
        if found is None:
            return ABSENT
        value, rest = value.get(found[1]), rest[found[0] :]
    return unquote(path, value) if isinstance(value, str) else value


def unquote(name: str, text: str) -> Any:
    """What a table holds as a string. A prompt or an answer that merely is JSON stays text."""
    if text.lstrip()[:1] not in ("{", "["):
        return text
    leaf = names.leaf(name)
    if LIST.match(text):
        parsed = parse(text)
        if not isinstance(parsed, list):
            return _broken(name, text, leaf in names.MESSAGES)
        is_listed = leaf in (*names.TOOLS, *names.HISTORY, *names.MESSAGES, *names.CHOICES)
        is_parts = (
            leaf in (*names.SYSTEM, "content", "parts") and isinstance(parsed[0], dict) and [*parsed[0]] == ["text"]
        )
        return parsed if is_listed or is_parts or is_structured(parsed) else text
    if leaf in _ALWAYS_TEXT:
        return text
    if MAPPING.match(text) and _KEY_OF_AN_EXCHANGE.search(text):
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
    if is_too_deep(mapping):
        raise BadRow(f"this row {TOO_DEEP}. Correct the row, or remove it")
    inner = (value for name, value in spread(mapping).items() if names.leaf(name) in names.KNOWN)
    is_request = "model" in mapping and ("input" in mapping or "prompt" in mapping)
    is_http = "body" in mapping and any(isinstance(mapping.get(key), int) for key in _STATUS_KEYS)
    is_known = is_request or is_http
    return is_known or is_turn(mapping) or isinstance(mapping.get("error"), dict) or any(map(is_structured, inner))
