"""Converts turns as OpenAI, Anthropic, Gemini, Bedrock and ShareGPT spell them to one spelling."""

from typing import Any

from quantize.data.apis import streams
from quantize.data.apis.tools import tool_call
from quantize.data.fields.unused import Leftovers
from quantize.data.fields.values import as_text, first, listed
from quantize.data.rows import BadRow, Message, clean
from quantize.jsonfile import Json

_ROLE_KEYS = ("role", "from", "speaker", "type")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_CALL_KEYS = ("tool_calls", "function_call")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_BODY_KEYS = (*_CONTENT_KEYS, *_CALL_KEYS, *_REASONING_KEYS, "refusal")
_KEPT_KEYS = ("name", "tool_call_id")
_ASSISTANTS = ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bing", "bard", "function_call")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(_ASSISTANTS, "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}

# The types of part. Gemini and Bedrock give no type, and have it as the part's only key.
_TEXT = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_IMAGE = ("image", "image_url", "input_image")
_THOUGHT = ("thinking", "reasoning", "reasoningContent")
_CALL = ("tool_use", "server_tool_use", "function_call", "custom_tool_call", "functionCall", "toolUse")
_RESULT = ("tool_result", "function_call_output", "custom_tool_call_output", "functionResponse", "toolResult")
_NO_CONTENT = ("cachePoint", "thoughtSignature", "thought_signature")
_UNTYPED = (
    *("text", *_CALL, *_RESULT, "function_response", "json", "image", "inlineData", "inline_data"),
    *("reasoningContent", "citationsContent", "guardContent", "document", "fileData", "file_data"),
    *("executableCode", "executable_code", "codeExecutionResult", "code_execution_result", *_NO_CONTENT),
)
_NOT_READ = ("audio", "input_audio", "audio_url", "video", "input_video", "video_url")


def is_turn(value: Any) -> bool:
    turn = _lower_keys(value) if isinstance(value, dict) else {}
    return _role(turn) is not None and any(key in turn for key in _BODY_KEYS)


def is_empty(message: Message) -> bool:
    return not (message["content"] or "tool_calls" in message or "reasoning_content" in message)


def is_structured(value: Any) -> bool:
    """Return whether `value` is what an API sends or returns, and not some other mapping or list."""
    if not isinstance(value, list):
        return is_turn(value)
    if not value or not isinstance(head := value[0], dict):
        return False
    is_part = head.get("type") in (*_TEXT, *_IMAGE, *_THOUGHT, *_CALL, *_RESULT, "redacted_thinking")
    return is_part or "parts" in head or _is_choice(head) or any(map(is_turn, value)) or streams.is_stream(value)


class TurnReader:
    """Reads one column. Whatever it passes over goes to `left`.

    A message's parts are `{"type": "text", "text": ...}` and `{"type": "image", "source": ...}`.
    """

    def __init__(self, column: str, left: Leftovers) -> None:
        self._column, self._left = column, left

    def read(self, value: Any, role: str) -> list[Message]:
        """Return the messages in `value`, which is turns, a response, or the content of one turn of `role`."""
        items = value if isinstance(value, list) else [value]
        if items and _is_choice(items[0]):
            self._leave("1+", items[1:])
            items = [_chosen(items[0])]
        messages: list[Message] = []
        loose: list[Any] = []
        for item in items:
            if not _is_whole_turn(item):
                loose.append(item)
                continue
            turn = _lower_keys(item)
            if "parts" in turn and first(turn, _ROLE_KEYS) is None:
                turn["role"] = role
            is_assistant = _role(turn) == "assistant"
            _join(messages, self._loose(loose, role), to_assistant=True)
            # The Responses API makes an item each of a turn's reasoning, its text and its calls.
            _join(messages, self._turn(turn), to_assistant=is_assistant and bool(loose))
            loose = []
        _join(messages, self._loose(loose, role), to_assistant=True)
        return [message for message in messages if not is_empty(message)]

    def _loose(self, items: list[Any], role: str) -> list[Message]:
        """Make messages of parts that have no turn around them. Calls and reasoning can only be the assistant's."""
        runs: list[tuple[str, list[Any]]] = []
        for item in items:
            kind = _kind(item) if isinstance(item, dict) else "text"
            if kind is None:
                raise BadRow("a turn has no role. Use system, user, assistant or tool")
            owner = "assistant" if kind in (*_CALL, *_THOUGHT) else "tool" if kind in _RESULT else role
            if not runs or runs[-1][0] != owner:
                runs.append((owner, []))
            runs[-1][1].append(item)
        return [message for owner, parts in runs for message in self._turn({"role": owner, "content": parts})]

    def _turn(self, turn: Json) -> list[Message]:
        """Return a message for each tool result that the turn holds, and then one for the turn itself."""
        if (role := _role(turn)) is None:
            given = first(turn, _ROLE_KEYS)
            fault = "no role" if given is None else f"the role {str(given)[:40]!r}"
            raise BadRow(f"a turn has {fault}. Use system, user, assistant or tool")
        if not any(key in turn for key in _BODY_KEYS):
            raise BadRow('a turn has no content. Write each as {"role": ..., "content": ...}')
        message: Message = {"role": role, "content": [], **{key: turn[key] for key in _KEPT_KEYS if turn.get(key)}}
        used = {*_ROLE_KEYS, *_KEPT_KEYS, *_CALL_KEYS, "refusal"}
        if key := next((key for key in _REASONING_KEYS if turn.get(key) and isinstance(turn[key], str)), None):
            _add_reasoning(message, turn[key])
            used.add(key)
        key = next((key for key in _CONTENT_KEYS if turn.get(key) is not None), "content")
        content, results = turn.get(key), list[Message]()
        if role == "tool" and not _is_content(content):
            content = as_text(content)
        for part in (*listed(content), *listed(turn.get("refusal") or None)):
            self._part(part, message, results)
        for call in (call for name in _CALL_KEYS for call in listed(turn.get(name) or None)):
            self._call(call, message)
        for name in turn.keys() - used - {key}:
            self._leave(name, turn[name])
        message["content"] = _merged(message["content"])
        return [*results, message] if message["content"] or "tool_calls" in message or not results else results

    def _part(self, part: Any, message: Message, results: list[Message]) -> None:
        if not isinstance(part, dict):
            if not isinstance(part, str | int | float):
                raise BadRow("a turn's content is not text. Give a string, or a list of text and image parts")
            message["content"].append({"type": "text", "text": str(part)})
            return
        kind = _kind(part)
        body = part[kind] if kind and isinstance(part.get(kind), dict) else part
        if kind in _THOUGHT or (kind == "text" and part.get("thought")):
            self._thought(body["reasoningText"] if isinstance(body.get("reasoningText"), dict) else part, message)
        elif kind == "citationsContent":
            for cited in listed(body.get("content")):
                self._part(cited, message, results)
            self._leave("citations", body.get("citations"))
        elif kind == "guardContent":
            self._part(body, message, results)
        elif kind in _TEXT:
            self._part(first(body, ("text", "refusal", "value")) or "", message, results)
            self._leave("citations", first(part, ("citations", "annotations")))
        elif kind in _CALL:
            self._call(body, message)
        elif kind in (*_RESULT, "function_response"):
            identity = first(body, ("tool_use_id", "call_id", "toolUseId", "id"))
            content = first(body, ("content", "output", "response"))
            result = {"role": "tool", "name": body.get("name"), "tool_call_id": identity, "content": content}
            results += self._turn(result)
        elif kind == "json":
            self._part(as_text(part["json"]), message, results)
        elif kind in _IMAGE or str(first(body, ("mimeType", "mime_type"))).startswith("image/"):
            message["content"].append({"type": "image", "source": _image_source(part, body)})
        elif kind == "document" and isinstance(source := body.get("source"), dict) and source.get("type") == "text":
            self._part(source.get("data") or "", message, results)
            self._leave(kind, [body.get("title"), body.get("context")])
        elif kind is None or kind in _NOT_READ:
            raise BadRow(f"a turn has a part of type {str(kind)[:40]!r}. Keep only text and images")
        elif kind not in _NO_CONTENT:
            self._left.add(self._name(kind), part, is_text=True)

    def _thought(self, part: Json, message: Message) -> None:
        texts = listed(part.get("thinking") or part.get("text") or part.get("content") or part.get("summary") or None)
        for text in texts:
            _add_reasoning(message, as_text(text.get("text") or "" if isinstance(text, dict) else text))
        if part.get("content"):
            self._leave("summary", part.get("summary"))

    def _call(self, given: Any, message: Message) -> None:
        if call := tool_call(given):
            message.setdefault("tool_calls", []).append(call)
        else:
            self._leave("tool_calls", given)

    def _leave(self, key: str, value: Any) -> None:
        self._left.add(self._name(key), value)

    def _name(self, key: str) -> str:
        return f"{self._column}.{key}" if self._column else key


def _is_whole_turn(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    return "parts" in item or is_turn(item) or first(_lower_keys(item), _ROLE_KEYS[:-1]) is not None


def _is_choice(item: Any) -> bool:
    if not isinstance(item, dict) or _is_whole_turn(item):
        return False
    is_completion = isinstance(item.get("text"), str) and ("finish_reason" in item or "index" in item)
    is_candidate = isinstance(content := item.get("content"), dict) and "parts" in content
    return is_completion or is_candidate or isinstance(first(item, ("message", "delta")), dict)


def _chosen(choice: Json) -> Json:
    turn = first(choice, ("message", "delta", "content"))
    turn = turn if isinstance(turn, dict) else {"content": choice.get("text")}
    return {"content": None, **turn, "role": turn.get("role") or "assistant"}


def _kind(part: Json) -> str | None:
    if isinstance(kind := part.get("type"), str) and kind:
        return kind
    present = [str(key) for key, value in part.items() if value is not None]
    return next((key for key in _UNTYPED if key in present), None)


def _is_content(value: Any) -> bool:
    """Return whether `value` is a turn's content, and not raw data that a tool returned."""
    known = (*_TEXT, *_IMAGE, *_RESULT, *_UNTYPED)
    parts = listed(value) if isinstance(value, dict | list) else []
    return all(isinstance(part, dict) and _kind(part) in known and _is_bare(part) for part in parts)


def _is_bare(part: Json) -> bool:
    return bool(part.get("type")) or sum(value is not None for value in part.values()) == 1


def _image_source(part: Json, body: Json) -> Any:
    source = body.get("source") or body
    if isinstance(source, dict) and isinstance(data := first(source, ("data", "bytes")), str):
        return f"data:,{data}"
    return first(part, ("image", "image_url", "url", "path", "source"))


def _merged(parts: list[Json]) -> list[Json]:
    """Join neighbouring text parts, with a line end between two that would otherwise run together."""
    runs: list[Any] = []
    for part in parts:
        if part["type"] == "image":
            runs.append(part)
        elif not runs or isinstance(runs[-1], dict):
            runs.append([part["text"]])
        elif part["text"]:
            is_spaced = runs[-1][-1][-1:].isspace() or part["text"][0] in " \t\r\n.,;:"
            runs[-1] += [part["text"]] if is_spaced else ["\n", part["text"]]
    merged = (run if isinstance(run, dict) else {"type": "text", "text": clean("".join(run))} for run in runs)
    return [part for part in merged if part.get("text") != ""]


def _join(messages: list[Message], more: list[Message], *, to_assistant: bool) -> None:
    if to_assistant and more and messages and messages[-1]["role"] == more[0]["role"] == "assistant":
        extend(messages[-1], more.pop(0))
    messages += more


def extend(message: Message, more: Message) -> None:
    message["content"] = _merged([*message["content"], *more["content"]])
    _add_reasoning(message, more.get("reasoning_content", ""))
    if "tool_calls" in more:
        message.setdefault("tool_calls", []).extend(more["tool_calls"])


def _add_reasoning(message: Message, text: str) -> None:
    if text := clean(text):
        message["reasoning_content"] = f"{message.get('reasoning_content', '')}\n\n{text}".lstrip()


def _role(turn: Json) -> str | None:
    role = first(turn, _ROLE_KEYS[:-1])
    if role is None and turn.get("type") in ("system", "human", "ai", "tool"):  # LangChain's
        role = turn["type"]
    return _ROLES.get(role.strip().lower()) if isinstance(role, str) else None


def _lower_keys(mapping: dict[Any, Any]) -> Json:
    return {str(key).strip().lower(): value for key, value in mapping.items()}
