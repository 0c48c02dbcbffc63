"""A response that was logged as the events in which it was streamed."""

import re
from collections import defaultdict
from typing import Any

from quantize.jsonfile import Json, parse_json

_SERVER_SENT = re.compile(r"\s*(event: *[\w.]+\s+)?data: *\{")
_DATA = re.compile(r"^data: *(\{.*)", re.MULTILINE)
_FIRST_EVENTS = ("message_start", "response.created")


def server_sent(text: str) -> list[Json] | None:
    """The events, if that is what `text` holds."""
    try:
        events = [parse_json(line) for line in _DATA.findall(text)] if _SERVER_SENT.match(text) else []
    except ValueError:
        return None
    return events if is_stream(events) else None


def is_stream(items: list[Any]) -> bool:
    is_mappings = bool(items) and all(isinstance(item, dict) for item in items)
    return is_mappings and (isinstance(items[0].get("choices"), list) or items[0].get("type") in _FIRST_EVENTS)


def assemble(events: list[Json]) -> list[Any]:
    """The choices, blocks or items that the response would have held unstreamed."""
    try:
        if events[0].get("type") == "message_start":
            return _blocks(events)
        if events[0].get("type") == "response.created":
            return [event["item"] for event in events if event.get("type") == "response.output_item.done"]
        return _choices(events)
    except (AttributeError, KeyError, TypeError):
        raise ValueError("its streamed events are of no known form") from None


def _choices(chunks: list[Json]) -> list[Json]:
    texts: dict[int, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    calls: dict[int, dict[int, Json]] = defaultdict(dict)
    for choice in (choice for chunk in chunks for choice in chunk.get("choices") or ()):
        at = choice.get("index") or 0
        delta = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
        for key, value in delta.items():
            texts[at][key] += [value] if isinstance(value, str) and key != "role" else []
        for place, piece in enumerate(delta.get("tool_calls") or ()):
            call = calls[at].setdefault(piece.get("index", place), {"id": piece.get("id"), "name": "", "arguments": ""})
            for key in ("name", "arguments"):
                call[key] += (piece.get("function") or {}).get(key) or ""
    messages = (
        {key: "".join(pieces) for key, pieces in texts[at].items()} | {"tool_calls": [*calls[at].values()]}
        for at in sorted(texts)
    )
    return [{"message": message | {"role": "assistant"}} for message in messages]


def _blocks(events: list[Json]) -> list[Json]:
    blocks = {event["index"]: dict(event["content_block"]) for event in events if event.get("content_block")}
    pieces: dict[tuple[int, str], list[str]] = defaultdict(list)
    for event in (event for event in events if event.get("type") == "content_block_delta"):
        for key, target in (("text", "text"), ("thinking", "thinking"), ("partial_json", "input")):
            if event["delta"].get(key):
                pieces[event["index"], target].append(event["delta"][key])
    for (index, key), texts in pieces.items():
        blocks[index][key] = "".join(texts)
    return list(blocks.values())
