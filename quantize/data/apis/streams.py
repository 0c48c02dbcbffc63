"""Puts each API's streamed response together as it would have been sent in one piece."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

from quantize.data.fields.values import first
from quantize.jsonfile import Json, parse_json

_EVENTS_TO_RECOGNISE = 8
_ANTHROPIC_EVENTS = ("message_start", "content_block_start", "content_block_delta")
_BEDROCK_EVENTS = ("messageStart", "contentBlockStart", "contentBlockDelta", "contentBlockStop", "messageStop")
_RESPONSES_TEXTS = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning_summary_text.delta": "reasoning",
}


class Assembled(NamedTuple):
    items: list[Json]  # choices, or output items
    has_ended: bool  # whether the API's own last event arrived


Assembler = Callable[[list[Json]], Assembled]


def is_stream(items: list[Any]) -> bool:
    return assembler_for(items) is not None


def assembler_for(events: list[Any]) -> Assembler | None:
    """Recognise the API by its first events. An assembler raises AttributeError, KeyError or TypeError on odd ones."""
    for event in events[:_EVENTS_TO_RECOGNISE]:
        if not isinstance(event, dict):
            return None
        kind = str(event.get("type"))
        if _is_openai(event):
            return _openai
        if kind.startswith("response."):
            return _responses
        if kind in _ANTHROPIC_EVENTS:
            return _anthropic
        if _lists_mappings_with(event.get("candidates"), ("content", "finishReason", "finish_reason"), (dict, str)):
            return None if isinstance(event["candidates"][0].get("content"), str) else _gemini
        if first(event, (*_BEDROCK_EVENTS, "contentBlockIndex")) is not None:
            return _bedrock
        if _is_ollama(event, is_alone=len(events) == 1):
            return _ollama
        if _whole_response(event):
            return _first_whole_response
    return None


def _lists_mappings_with(value: Any, keys: tuple[str, ...], kinds: type | tuple[type, ...]) -> bool:
    head = value[0] if isinstance(value, list) and value else None
    return isinstance(head, dict) and isinstance(first(head, keys), kinds)


def _is_openai(event: Json) -> bool:
    choices = event.get("choices")
    if isinstance(choices, list) and str(event.get("object")).startswith(("chat.completion", "text_completion")):
        return True
    if _lists_mappings_with(choices, ("text",), str):
        return bool({"index", "finish_reason"} & event["choices"][0].keys())
    return _lists_mappings_with(choices, ("delta", "message"), dict)


def _is_ollama(event: Json, *, is_alone: bool) -> bool:
    if not isinstance(event.get("done"), bool):
        return False
    # An answer of {"response": ..., "done": true} could be any agent's.
    is_generated = isinstance(event.get("response"), str) and (not is_alone or "model" in event)
    return is_generated or isinstance(event.get("message"), dict)


class _Turn:
    """The pieces of one assistant's turn, in the order of their arrival."""

    def __init__(self) -> None:
        self._texts: dict[str, dict[object, list[str]]] = {"text": {}, "reasoning": {}}
        self._calls: dict[object, Json] = {}
        self.other_parts: list[Json] = []

    def add(self, kind: str, piece: Any, block: object = None) -> None:
        """Add a piece of "text" or "reasoning". The pieces of one block join with nothing between them."""
        if piece:
            self._texts[kind].setdefault(block, []).append(piece)

    def add_to_call(self, block: object, identity: Any = None, name: Any = None, arguments: Any = None) -> None:
        call = self._calls.setdefault(block, {"id": None, "name": "", "arguments": []})
        call["id"] = call["id"] or identity
        if name and name != call["name"]:  # Some servers repeat the name in each piece.
            call["name"] += name
        if arguments:
            call["arguments"].append(arguments)

    def choice(self, has_ended: bool) -> Json:
        """Return the turn as an OpenAI choice, without any call whose arguments were cut off."""
        parts = [
            {"type": kind, "text": _joined(pieces)}
            for kind in ("reasoning", "text")
            for pieces in self._texts[kind].values()
        ]
        calls = []
        for call in self._calls.values():
            pieces = call["arguments"]
            arguments = pieces[0] if len(pieces) == 1 else _joined(pieces)
            if has_ended or _is_complete(arguments):
                calls.append(call | {"arguments": arguments})
        return {"message": {"role": "assistant", "content": parts + self.other_parts, "tool_calls": calls}}


def _joined(pieces: list[str]) -> str:
    """Join pieces of text. JSON spells an emoji as two halves, which may come apart; a lone half is dropped."""
    return "".join(pieces).encode("utf-16-le", "surrogatepass").decode("utf-16-le", "ignore")


def _is_complete(arguments: Any) -> bool:
    with suppress(ValueError):
        return not isinstance(arguments, str) or parse_json(arguments, strict=False) is not None
    return False


def _assembled(turns: Iterable[_Turn], has_ended: bool) -> Assembled:
    choices = (turn.choice(has_ended) for turn in turns)
    said = [choice for choice in choices if choice["message"]["content"] or choice["message"]["tool_calls"]]
    return Assembled(said, has_ended)


def _openai(chunks: list[Json]) -> Assembled:
    """Assemble a stream of OpenAI's chat or completions API, or of a server that follows them."""
    choices = [choice for chunk in chunks for choice in chunk.get("choices") or ()]
    if all(choice.get("message") and choice.get("delta") is None for choice in choices):
        return Assembled(choices, bool(choices))
    turns: dict[int, _Turn] = defaultdict(_Turn)
    call_ids: dict[object, object] = {}
    for choice in choices:
        turn = turns[choice.get("index") or 0]
        delta = choice.get("delta") or {"content": choice.get("text")}
        turn.add("reasoning", delta.get("reasoning_content") or delta.get("reasoning") or delta.get("thinking"))
        turn.add("text", delta.get("refusal"), "refusal")
        _add_content(turn, delta.get("content"))
        old_style = [{"function": delta["function_call"]}] if delta.get("function_call") else []
        for position, call in enumerate(delta.get("tool_calls") or old_style):
            # Some servers give every call the same index, or none, and tell them apart by id.
            place = (turn, position if call.get("index") is None else call["index"])
            identity = call_ids[place] = call.get("id") or call_ids.get(place)
            function = call.get("function") or call.get("custom") or {}
            arguments = first(function, ("arguments", "input"))
            turn.add_to_call((place, identity), identity, function.get("name"), arguments)
    has_ended = any(choice.get("finish_reason") not in (None, "", "error") for choice in choices)
    return _assembled((turns[index] for index in sorted(turns)), has_ended)


def _add_content(turn: _Turn, content: Any, kind: str = "text") -> None:
    """Add a delta's content, which is a string or a list of text and thinking parts."""
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, dict):
            turn.add(kind, part)
        elif part.get("type") == "thinking":
            _add_content(turn, part.get("thinking"), "reasoning")
        elif part.get("text") is not None:
            turn.add(kind, part["text"])
        else:
            turn.other_parts.append(part)


def _responses(events: list[Json]) -> Assembled:
    """Assemble OpenAI's Responses API, which sends each item whole after its pieces, and all again at the end."""
    last = next((event for event in events if event.get("type") in ("response.completed", "response.incomplete")), None)
    if last and (output := (last.get("response") or {}).get("output")):
        return Assembled(output, True)
    items, unfinished = [], _Turn()
    for event in events:
        if event.get("type") == "response.output_item.done":
            items.append(event["item"])
            unfinished = _Turn()
        elif kind := _RESPONSES_TEXTS.get(event.get("type", "")):
            block = tuple(event.get(key) for key in ("output_index", "content_index", "summary_index"))
            unfinished.add(kind, event["delta"], block)
    rest = [choice["message"] for choice in _assembled([unfinished], True).items]
    return Assembled(items + rest, last is not None)


def _anthropic(events: list[Json]) -> Assembled:
    turn, has_ended = _Turn(), False
    for event in events:
        index, delta = event.get("index"), event.get("delta") or {}
        block = event.get("content_block") if event.get("type") == "content_block_start" else None
        if block and str(block.get("type")).endswith("tool_use"):
            turn.add_to_call(index, block.get("id"), block.get("name"))
        elif block and block.get("type") not in ("text", "thinking"):
            turn.other_parts.append(block)
        turn.add("text", (block or delta).get("text"), index)
        turn.add("reasoning", (block or delta).get("thinking"), index)
        if delta.get("partial_json"):
            turn.add_to_call(index, arguments=delta["partial_json"])
        has_ended = has_ended or event.get("type") == "message_stop" or bool(delta.get("stop_reason"))
    return _assembled([turn], has_ended)


def _gemini(chunks: list[Json]) -> Assembled:
    parts: dict[int, list[Json]] = defaultdict(list)
    candidates = [candidate for chunk in chunks for candidate in chunk.get("candidates") or ()]
    for candidate in candidates:
        parts[candidate.get("index") or 0] += (candidate.get("content") or {}).get("parts") or ()
    turns = []
    for index in sorted(parts):
        turns.append(turn := _Turn())
        for block, (is_text, run) in enumerate(groupby(parts[index], lambda part: part.get("text") is not None)):
            for part in run:
                if is_text:
                    turn.add("reasoning" if part.get("thought") else "text", part["text"], block)
                else:
                    turn.other_parts.append(part)
    return _assembled(turns, any(first(candidate, ("finishReason", "finish_reason")) for candidate in candidates))


def _bedrock(events: list[Json]) -> Assembled:
    """Assemble Bedrock's ConverseStream. An event is its payload, with or without its name around it."""
    turn, has_ended = _Turn(), False
    for event in events:
        payload = first(event, _BEDROCK_EVENTS) or event
        index, delta = payload.get("contentBlockIndex"), payload.get("delta") or {}
        turn.add("text", delta.get("text"), index)
        turn.add("reasoning", (delta.get("reasoningContent") or {}).get("text"), index)
        if call := (payload.get("start") or delta).get("toolUse"):
            turn.add_to_call(index, call.get("toolUseId"), call.get("name"), call.get("input"))
        has_ended = has_ended or event.get("messageStop") is not None or bool(payload.get("stopReason"))
    return _assembled([turn], has_ended)


def _ollama(chunks: list[Json]) -> Assembled:
    """Assemble a stream of Ollama's chat or generate endpoint. A call arrives in one piece."""
    turn = _Turn()
    for number, chunk in enumerate(chunks):
        message = chunk.get("message") or {"content": chunk.get("response"), "thinking": chunk.get("thinking")}
        turn.add("text", message.get("content"))
        turn.add("reasoning", message.get("thinking"))
        for position, call in enumerate(message.get("tool_calls") or ()):
            function = call["function"]
            turn.add_to_call((number, position), call.get("id"), function.get("name"), function.get("arguments"))
    return _assembled([turn], any(chunk.get("done") for chunk in chunks))


def _whole_response(response: Json) -> list[Json]:
    """Return the items of an unstreamed response of Anthropic's Messages, Responses or Converse."""
    output = response.get("output")
    if response.get("type") == "message" and response.get("role") == "assistant" and response.get("model"):
        return [response]
    if isinstance(output, dict) and isinstance(output.get("message"), dict):
        return [output["message"]]
    return output if response.get("object") == "response" and isinstance(output, list) else []


def _first_whole_response(responses: list[Json]) -> Assembled:
    """Take the first of several unstreamed responses. The others become choices, to be reported as unused."""
    answer, *others = filter(None, map(_whole_response, responses))
    if others and len(answer) == 1:
        return Assembled([{"message": items[-1]} for items in (answer, *others)], True)
    return Assembled(answer, True)
