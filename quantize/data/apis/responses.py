"""Finds what a logged response really holds: an answer, the beginning of one, or an error."""

import re
from collections.abc import Iterator
from enum import StrEnum
from functools import lru_cache
from typing import Any

from quantize.data.apis import failures, streams
from quantize.data.apis.events import read_events
from quantize.data.apis.turns import is_structured
from quantize.data.fields import names, values
from quantize.data.fields.values import Cells, is_blank

_REQUEST_WRAPPERS = ("request", "req", "params", "request_body")
_OF_A_REQUEST = {
    *(*names.MESSAGES, *names.OTHER_MESSAGES, *names.PROMPT, *names.OTHER_PROMPT, *names.CONTEXT, *names.HISTORY),
    *(*names.SYSTEM, *names.TOOLS, *names.IMAGE),
}
_NOT_LOOKED_INTO = frozenset(names.ASIDE) - {"error"}
_DEEPEST_FIELD = 4
_REQUEST, _RESPONSE, _OTHER, _ASIDE = "request", "response", "other", "aside"  # What a cell can belong to.
_WRAPS_A_RESPONSE = re.compile(r"""\s*\{\s*["'](body|stream|events|chunks|headers|status\w*|ResponseMetadata)["']""")
# How each API's response begins, for one that was cut before its first event was whole.
_BEGINS_AS_AN_API = re.compile(
    r'"id":\s*"(chatcmpl-|cmpl-|msg_|resp_)|"object":\s*"(chat\.completion|text_completion|response")'
    r'|"(choices|candidates)":\s*\[\s*\{\s*"(index|delta|message|content|finish)|"model":\s*"[^"]*",\s*"created_at"'
    r'|"type":\s*"(message_start|response\.created)|"messageStart"|"message":\s*\{\s*"role":\s*"assistant'
    r'|"type":\s*"message",\s*"role":\s*"assistant'
)


class Outcome(StrEnum):
    """What went wrong with a row's response. The value names its count in the manifest."""

    CUT = "cut_responses"
    FAILED = "failed_requests"
    UNKNOWN = "unknown_streams"


NOTES = {
    Outcome.CUT: "responses that were cut off were read as far as they had arrived whole",
    Outcome.FAILED: "requests that failed were read with no answer, and their errors were left out",
    Outcome.UNKNOWN: "responses streamed by an unknown API were left out, and their requests read with no answer",
}


def settle(cells: Cells, response_column: str | None = None) -> Outcome | None:
    """Replace a streamed response in `cells` by its answer, and remove a response that is an error.

    `response_column` is the user's name for the response, whose path may lead into what is replaced.
    """
    sides = {name: _RESPONSE if name == response_column else _side(name) for name in cells}
    asked = [name for name, side in sides.items() if side == _REQUEST]
    # Without a request beside it, a column of another name is a document, whatever it looks like.
    looked_at = [name for name, side in sides.items() if side == _RESPONSE or (side == _OTHER and asked)]
    if not looked_at:
        return None
    _join_thinking(cells, looked_at)
    fields = [(name, *field) for name in looked_at for field in _fields(name, cells[name])]
    is_streamed = any(names.leaf(name) == "stream" and str(value).lower() == "true" for name, value in cells.items())
    outcomes: dict[str, Outcome | None] = {}
    for name, path, value in fields:
        is_response = sides[name] == _RESPONSE
        if is_streamed and is_response and _are_texts(value) and not _read_response(value, is_response):
            value = cells[name] = "".join(value)
        if name not in outcomes and (read := _read_response(value, is_response)) is not None:
            answer, outcomes[name] = read
            _replace(cells, name, path, answer, response_column)
    if outcomes:
        return next(filter(None, outcomes.values()), None)
    if any(is_structured(cells[name]) for name in looked_at):
        is_unfinished = any(names.leaf(path) == "done" and str(value) == "False" for _, path, value in fields)
        return Outcome.CUT if is_unfinished else None
    return _drop_failure(cells, fields, sides, response_column)


@lru_cache(4096)
def _side(name: str) -> str:
    steps = names.steps(name)
    if not _NOT_LOOKED_INTO.isdisjoint(steps):
        return _ASIDE
    if steps[-1] in _OF_A_REQUEST or steps[0] in _REQUEST_WRAPPERS:
        return _REQUEST
    return _RESPONSE if _response_wrapper(name) else _OTHER


def _response_wrapper(name: str) -> tuple[str, ...]:
    """Return the steps of `name` up to the first that names a response, or none."""
    steps = names.steps(name)
    return next((steps[: at + 1] for at, step in enumerate(steps) if step in names.AROUND_RESPONSE), ())


def _fields(path: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield a cell, and whatever lies in its mappings, each with its dotted path."""
    if is_blank(value):
        return
    yield path, value
    if isinstance(value, str) and _WRAPS_A_RESPONSE.match(value):
        value = values.parse(value)
    if isinstance(value, dict) and depth < _DEEPEST_FIELD and not is_structured(value):
        for key, inner in value.items():
            if names.leaf(str(key)) not in _NOT_LOOKED_INTO:
                yield from _fields(f"{path}.{key}", inner, depth + 1)


def _join_thinking(cells: Cells, looked_at: list[str]) -> None:
    """Make one turn of the `thinking` and the `response` that Ollama's generate endpoint gives side by side."""
    for name in looked_at:
        prefix = name.removesuffix("thinking")
        answer = cells.get(f"{prefix}response")
        if prefix != name and f"{prefix}done" in cells and isinstance(answer, str) and not is_blank(cells[name]):
            cells[f"{prefix}response"] = {"role": "assistant", "content": answer, "thinking": cells[name]}
            cells[name] = None


def _are_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(piece, str) for piece in value)


def _read_response(value: Any, is_response: bool) -> tuple[list[Any] | None, Outcome | None] | None:
    """Return the answer in `value` and what went wrong with it, or None if it is not in an API's form."""
    if (read := read_events(value)) is None:
        return None
    events = read.events
    if len(events) == 1 and read.rest and not read.is_framed and not read.rest.startswith(("{", "<")):
        return None  # An answer that begins with an example.
    errors = [event for event in events if _is_error_event(event)]
    if assemble := streams.assembler_for(events):
        try:
            items, has_ended = assemble(events)
        except (AttributeError, KeyError, TypeError, RecursionError):
            return None, Outcome.UNKNOWN
        if has_ended or (read.has_end_mark and not errors):
            return items or None, None
        return items or None, Outcome.FAILED if errors and not items else Outcome.CUT
    if not is_response:
        return None
    if events and len(errors) == len(events):
        return None, Outcome.FAILED
    if not events:
        return (None, Outcome.CUT) if read.is_framed or _BEGINS_AS_AN_API.search(read.rest[:1000]) else None
    return (None, Outcome.UNKNOWN) if read.is_framed and (len(events) > 1 or read.rest or read.has_end_mark) else None


def _is_error_event(event: dict[str, Any]) -> bool:
    feedback = event.get("promptFeedback")
    is_blocked = isinstance(feedback, dict) and bool(feedback.get("blockReason"))
    is_api_error = isinstance(event.get("error"), dict) and "message" in event["error"]
    return is_blocked or is_api_error or event.get("type") == "response.failed" or failures.is_error_object(event)


def _replace(cells: Cells, name: str, path: str, answer: list[Any] | None, response_column: str | None) -> None:
    """Put `answer`, which was at `path` in the cell `name`, where a layout will find it."""
    if names.leaf(name) in names.AROUND_RESPONSE or name == response_column:
        cells[name] = answer
    else:
        del cells[name]
        cells[f"{name}.choices"] = answer
    if response_column and (names.leads_to(response_column, path) or names.leads_to(path, response_column)):
        cells[response_column] = answer


def _drop_failure(
    cells: Cells, fields: list[tuple[str, str, Any]], sides: dict[str, str], response_column: str | None
) -> Outcome | None:
    """Remove the responses that are errors. An error inside one speaks for it alone, and one beside it for all."""
    asked = [name for name, side in sides.items() if side == _REQUEST]
    is_log = any(names.steps(name)[0] in _REQUEST_WRAPPERS for name in asked)
    responses = [
        name for name, side in sides.items() if side == _RESPONSE or (is_log and names.leaf(name) in names.HTTP_BODY)
    ]
    texts = {name for name in responses if _may_be_an_answer(name, cells[name], response_column)}
    failed: set[str] = set()
    has_failed = False
    for name, path, value in fields:
        # A flattened table has a column for each key of an error.
        key, wrapper = "error" if names.lies_in(path, ["error"]) else names.leaf(path), _response_wrapper(path)
        if (name in texts and path == name) or (wrapper and key in names.HTTP_BODY and isinstance(value, str)):
            is_error = isinstance(value, str) and failures.is_error_text(
                value, is_http_body=key in names.HTTP_BODY, request=lambda: str([cells[column] for column in asked])
            )
            is_error = is_error or failures.is_error_object({key: value})
        elif wrapper:
            is_error = failures.is_failed_status(key, value) or failures.is_error_field(key, value)
            is_error = is_error or failures.is_error_object(value if isinstance(value, dict) else {key: value})
        elif failures.is_failed_status(key, value):
            # Outside a log, a word such as "failed" may grade a real answer, and so may an `error` column.
            is_error = is_log or not texts or str(value).strip()[0].isdigit()
        else:
            is_error = (is_log or not texts) and failures.is_error_field(key, value)
        if is_error:
            has_failed = True
            failed |= {column for column in responses if names.steps(column)[: len(wrapper)] == wrapper}
            if wrapper or is_log:
                failed.add(name)
    if not has_failed or texts - failed:
        return None
    for name in failed:
        del cells[name]
    if response_column:
        cells[response_column] = None
    return Outcome.FAILED


def _may_be_an_answer(name: str, value: Any, response_column: str | None) -> bool:
    is_named = name == response_column or names.leaf(name) in (*names.AROUND_RESPONSE, *names.IN_A_RESPONSE)
    return is_named and not is_blank(value) and not isinstance(value, dict)
