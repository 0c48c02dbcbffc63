"""Reads the events of a streamed response from the text or the list in which a log kept them."""

import base64
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from quantize.data.fields import values
from quantize.jsonfile import Json

_SERVER_SENT = re.compile(
    r"""[\s\ufeff]*+(?:(?:event|id|retry|):.*+\s*+)*+data: *(?:\{\s*(?:"|$)|\[DONE)"""
    r"""|\s*event: *(?:message_start|response\.created|error)\s*(?:d\w*:?\s*)?$"""
)
_FRAMING = re.compile(r"^(?:data:|(?:event|id|retry|):.*)", re.MULTILINE)
_STARTS_A_LINE = re.compile(r"(?:data|event): ")
_JSON = re.compile(r'\s*(?:\[\s*)?\{\s*"')
_BETWEEN_EVENTS = re.compile(r"[\s\ufeff,\[\]]*")
_END_MARK = "DONE]"
_LISTED_TEXTS = re.compile(r"""\s*\[\s*b?["']""")
# Bedrock sends binary frames. In each, the payload follows this header.
_AWS_HEADER = re.compile(r":message-type.{1,3}?(event|exception)(?=\{)", re.DOTALL)
_ENVELOPE_KEYS = ("data", "chunk", "bytes", "response")


@dataclass(frozen=True)
class Events:
    """The events that arrived whole. `rest` is the text after them, which could not be read."""

    events: list[Json]
    rest: str = ""
    is_framed: bool = False  # the text was in a streaming protocol, and so cannot be an answer that merely is JSON
    has_end_mark: bool = False


def read_events(value: Any) -> Events | None:
    """Read server-sent events, lines of JSON, a JSON array, AWS frames, or a list of events or of pieces of those."""
    if isinstance(value, str) and value.startswith(("b'", 'b"')):  # Python's spelling of a body that is bytes.
        with suppress(ValueError, SyntaxError, AttributeError, TypeError, RecursionError, MemoryError):
            value = values.python_literal(value).decode(errors="ignore")
    if isinstance(value, str) and value.lstrip()[:1] == "[" and not _JSON.match(value):
        value = (values.parse(f"[{value}]") or [None])[0] if _LISTED_TEXTS.match(value) else values.parse(value)
    if isinstance(value, bytes):
        value = value.decode(errors="ignore")
    if isinstance(value, list) and value and all(isinstance(piece, str) for piece in value):
        are_lines = not any("\n" in piece for piece in value)  # If not, they are whole events or network reads.
        value = "".join(f"\n{piece}" if are_lines or _STARTS_A_LINE.match(piece) else piece for piece in value)
    if isinstance(value, str):
        return _from_text(value)
    if isinstance(value, list) and value and isinstance(value[0], dict):
        events = [_opened(event) for event in value if isinstance(event, dict)]
        return Events(events, has_end_mark=value[-1] == "[DONE]")
    return None


def _from_text(text: str) -> Events | None:
    if _JSON.match(text):
        return _scan(text, is_framed=False)
    if values.MAPPING.match(text):  # In Python's spelling.
        return Events([_opened(event)]) if isinstance(event := values.parse(text), dict) else None
    if _SERVER_SENT.match(text):
        return _scan(_FRAMING.sub("", text.lstrip("\ufeff \t").replace("\r", "\n")), is_framed=True)
    if "\0" in text[:16] and (headers := list(_AWS_HEADER.finditer(text))):
        events = []
        with suppress(ValueError, RecursionError):
            for header in headers:
                payload = values.DECODER.raw_decode(text, header.end())[0]
                events.append(_opened(payload) if header[1] == "event" else {"error": payload})
        return Events(events, is_framed=True)
    return None


def _scan(text: str, *, is_framed: bool) -> Events:
    """Read JSON objects one after another, up to the first thing that is not one."""
    events, position = [], 0
    with suppress(ValueError, RecursionError):
        while (gap := _BETWEEN_EVENTS.match(text, position)) and text.startswith("{", position := gap.end()):
            event, position = values.DECODER.raw_decode(text, position)
            events.append(_opened(event))
    has_end_mark = text.startswith(_END_MARK, position)
    return Events(events, "" if has_end_mark else text[position:], is_framed, has_end_mark)


def _opened(event: Json) -> Json:
    """Take off what a client library put around an event, such as {"event": NAME, "data": EVENT}."""
    for key in _ENVELOPE_KEYS:
        if key == "response" and (event.get("type") or "done" in event):  # OpenAI's and Ollama's own key.
            break
        inner = event.get(key)
        if key == "bytes" and isinstance(inner, str) and not inner.startswith("{"):
            with suppress(ValueError):
                inner = base64.b64decode(inner)
        if isinstance(inner, bytes):
            inner = inner.decode(errors="replace")
        if isinstance(inner, str):
            inner = values.parse(inner)
        if isinstance(inner, dict):
            event = inner
    return event
