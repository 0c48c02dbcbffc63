"""A conversation as the model will see it: the text, whose each character is, and what the template left out."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from quantize.data.roles import Role, run_of
from quantize.data.rows import Message
from quantize.data.template import REJECTED, Template, parts_of
from quantize.data.tools import as_text

CALLS_AS_TEXT = "the chat template does not show tool calls, so they were written into their turns as JSON"
REASONING_AS_TEXT = "the chat template does not show reasoning, so it was written before its answer as text"
RESULTS_AS_USER = "the chat template does not show tool results, so they were written as the user's turns"
LOST_REASONING = "the chat template leaves out the reasoning of earlier turns, so that was not used"
LOST_TEXT = "the chat template left out the text of some turns, so that was not used"
LOST_CALLS = "the chat template left out some tool calls, so those were not used"
LOST_TOOLS = "the chat template does not show tool definitions, so those of some conversations were not used"
NO_ROLES = "the chat template rewrites the text of some conversations, so their tokens count as text of no role"

UNUSED = {
    LOST_REASONING: "reasoning",
    LOST_TEXT: "turns",
    LOST_CALLS: "tool_calls",
    LOST_TOOLS: "tool_definitions",
}
"""The notes that tell of text which was lost, with the manifest's name for it."""

# A second rendering has these marks around each piece. They are private-use characters, which no template minds.
_MARK = re.compile("\U000f0000(\\d+)(text|reasoning|call\\d+)\U000f0001")


@dataclass(frozen=True)
class Transcript:
    text: str
    roles: bytes
    notes: Counter[str]


def transcribe(template: Template, messages: Sequence[Message], tools: Sequence[Any] = ()) -> Transcript:
    notes: Counter[str] = Counter()
    shown = spell_out(messages, template.shows, notes)
    text, degraded = template.render(shown, tools=tools)
    if degraded == REJECTED and template.shows:
        notes.clear()
        shown = spell_out(messages, frozenset(), notes)
        text, degraded = template.render(shown, tools=tools)
    notes.update([degraded] if degraded else [])
    if tools and text == template.render(shown)[0]:
        notes[LOST_TOOLS] += 1
    marked, _ = template.render([_marked(at, message) for at, message in enumerate(shown)], tools=tools)
    places: dict[int, list[int]] = {}
    found, removed = set(), 0
    for match in _MARK.finditer(marked):
        places.setdefault(int(match[1]), []).append(match.start() - removed)
        found.add((int(match[1]), match[2]))
        removed += len(match[0])
    if _MARK.sub("", marked) != text or _MARK.search(text):
        notes[NO_ROLES] += 1
        return Transcript(text, run_of(Role.TEXT, len(text)), notes)
    for at, message in enumerate(shown):
        notes[LOST_TEXT] += any(part.get("text") for part in parts_of(message)) and (at, "text") not in found
        notes[LOST_REASONING] += "reasoning_content" in message and (at, "reasoning") not in found
        notes[LOST_CALLS] += sum((at, f"call{one}") not in found for one in range(len(message.get("tool_calls", ()))))
    return Transcript(text, _roles(text, shown, places, template), +notes)


def spell_out(messages: Sequence[Message], shows: frozenset[str], notes: Counter[str]) -> list[Message]:
    """What the template has no place for goes into the text of the turn."""
    result: list[Message] = []
    for given in messages:
        message, before, after = dict(given), list[str](), list[str]()
        if "reasoning_content" in message and "thinking" in shows:
            message["thinking"] = message["reasoning_content"]
        elif "reasoning_content" in message and "reasoning_content" not in shows:
            before.append(message.pop("reasoning_content"))
            notes[REASONING_AS_TEXT] += 1
        if "tool_calls" in message and "tool_calls" not in shows:
            calls = [call["function"] for call in message.pop("tool_calls")]
            after += (as_text({"name": call.get("name"), "arguments": call["arguments"]}) for call in calls)
            notes[CALLS_AS_TEXT] += len(calls)
        if message["role"] == "tool" and "tool" not in shows:
            message["role"] = "user"
            notes[RESULTS_AS_USER] += 1
        if before or after:
            message["content"] = _with_paragraphs(before, parts_of(message), after)
        if given["role"] != message["role"] and result and result[-1]["role"] == "user":  # Turns may have to alternate.
            joined = [*parts_of(result[-1]), {"type": "text", "text": "\n\n"}, *parts_of(message)]
            result[-1] = {**result[-1], "content": joined}
        else:
            result.append(message)
    return result


def _with_paragraphs(before: list[str], parts: list[dict[str, str]], after: list[str]) -> list[dict[str, str]]:
    blocks = [[{"type": "text", "text": text}] for text in before] + [parts] * bool(parts)
    blocks += [[{"type": "text", "text": text}] for text in after]
    return [part for block in blocks for part in ({"type": "text", "text": "\n\n"}, *block)][1:]


def _marked(at: int, message: Message) -> Message:
    def around(kind: str, text: str) -> str:
        mark = f"\U000f0000{at}{kind}\U000f0001"
        return f"{mark}{text}{mark}" if text.strip() else text

    parts = [{**part, "text": around("text", part["text"])} if "text" in part else part for part in parts_of(message)]
    marked = {**message, "content": parts}
    marked |= {key: around("reasoning", message[key]) for key in ("reasoning_content", "thinking") if key in message}
    if "tool_calls" in message:
        marked["tool_calls"] = [
            {**call, "function": {**call["function"], "name": around(f"call{one}", str(call["function"].get("name")))}}
            for one, call in enumerate(message["tool_calls"])
        ]
    return marked


def _roles(text: str, messages: Sequence[Message], places: dict[int, list[int]], template: Template) -> bytes:
    roles = bytearray(run_of(Role.TEMPLATE, len(text)))
    spans = sorted((marks[0], marks[-1], at) for at, marks in places.items())
    opening, closing = template.assistant_frame
    for index, (start, end, at) in enumerate(spans):
        role = Role[messages[at]["role"].upper()]
        if role == Role.ASSISTANT:
            earliest = spans[index - 1][1] if index else 0
            latest = spans[index + 1][0] if index + 1 < len(spans) else len(text)
            if opening and (found := text.rfind(opening, earliest, start)) >= 0:
                start = found + len(opening)
            if closing and (found := text.find(closing, end, latest)) >= 0:
                end = found + len(closing)
            elif "tool_calls" in messages[at]:
                end = max(end, latest)
        roles[start:end] = run_of(role, end - start)
    return bytes(roles)
