"""A conversation as the model will see it: the text, each character's role, and what the template left out."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from quantize.data.chat.template import REASONING_KEYS, REJECTED, Template, parts_of
from quantize.data.fields.values import as_text
from quantize.data.roles import Role, run_of
from quantize.data.rows import Message

CALLS_AS_TEXT = "the chat template does not show tool calls, so they were written into their turns as JSON"
REASONING_AS_TEXT = "the chat template does not show reasoning, so it was written before its answer as text"
RESULTS_AS_USER = "the chat template does not show tool results, so they were written as the user's turns"
LOST_REASONING = "the chat template leaves out the reasoning of earlier turns, so that was not used"
LOST_TEXT = "the chat template left out the text of some turns, so that was not used"
LOST_CALLS = "the chat template left out some tool calls, so those were not used"
LOST_TOOLS = "the chat template does not show tool definitions, so those of some conversations were not used"
NO_ROLES = "the chat template rewrites the text of some conversations, so their tokens count as text of no role"

# The notes that tell of text which was lost, with the manifest's name for it.
UNUSED = {LOST_REASONING: "reasoning", LOST_TEXT: "turns", LOST_CALLS: "tool_calls", LOST_TOOLS: "tool_definitions"}

# A second rendering has these marks around each piece. They are private-use characters, which no template minds.
_MARK = re.compile("\U000f0000(\\d+)(text|reasoning|call\\d+)\U000f0001")


@dataclass(frozen=True)
class Transcript:
    text: str
    roles: bytes
    notes: Counter[str]


def transcribe(template: Template, messages: Sequence[Message], definitions: Sequence[Any] = ()) -> Transcript:
    """Render a conversation whose tools have these `definitions`, and find the role of each character."""
    # A template may refuse parallel calls, or a tool with no description. Plain text is the last resort.
    without_tools = template
    for is_spelled_out, tools in product((False, True), (definitions, _described(definitions), ())):
        template = without_tools.for_tools(tools)
        notes: Counter[str] = Counter()
        shown = spell_out(messages, frozenset() if is_spelled_out else template.shows, notes)
        text, degraded = template.render(shown, tools=tools)
        if degraded != REJECTED:
            break
    notes.update([degraded] if degraded else [])
    if definitions and text == without_tools.render(shown)[0]:
        notes[LOST_TOOLS] += 1
    with_marks = [_marked(at, message) for at, message in enumerate(shown)]
    marked, _ = template.render(with_marks, tools=tools)
    places: dict[int, list[int]] = {}
    kinds_shown: dict[int, set[str]] = defaultdict(set)
    removed = 0
    for match in _MARK.finditer(marked):
        places.setdefault(int(match[1]), []).append(match.start() - removed)
        kinds_shown[int(match[1])].add(match[2])
        removed += len(match[0])
    if _MARK.sub("", marked) != text or _MARK.search(text):
        notes[NO_ROLES] += 1
        return Transcript(text, run_of(Role.TEXT, len(text)), notes)
    for at, message in enumerate(with_marks):
        for kind in {kind for _, kind in _MARK.findall(as_text(message))} - kinds_shown[at]:
            notes[{"text": LOST_TEXT, "reasoning": LOST_REASONING}.get(kind, LOST_CALLS)] += 1
    return Transcript(text, _roles(text, shown, places, template), +notes)


def _described(tools: Sequence[Any]) -> list[Any]:
    return [
        {**tool, "function": {"description": "", **tool["function"]}}
        for tool in tools
        if isinstance(tool, dict) and isinstance(tool.get("function"), dict)
    ]


def spell_out(messages: Sequence[Message], shows: frozenset[str], notes: Counter[str]) -> list[Message]:
    """Return the messages with whatever the template does not show written into their text, and count it in `notes`."""
    result: list[Message] = []
    for given in messages:
        message, before, after = dict(given), list[str](), list[str]()
        if reasoning := message.pop("reasoning_content", None):
            if key := next((key for key in REASONING_KEYS if key in shows), None):
                message[key] = reasoning
            else:
                before.append(reasoning)
                notes[REASONING_AS_TEXT] += 1
        if "tool_calls" in message and "tool_calls" not in shows:
            calls = [call["function"] for call in message.pop("tool_calls")]
            after += (as_text({"name": call.get("name"), "arguments": call["arguments"]}) for call in calls)
            notes[CALLS_AS_TEXT] += len(calls)
        if message["role"] == "tool" and "tool" not in shows:
            message["role"] = "user"
            notes[RESULTS_AS_USER] += 1
        if before or after:
            message["content"] = _paragraphs(*map(_text_parts, before), parts_of(message), *map(_text_parts, after))
        if given["role"] != message["role"] and result and result[-1]["role"] == "user":  # Turns may have to alternate.
            joined = _paragraphs(parts_of(result[-1]), parts_of(message))
            result[-1] = {**result[-1], "content": joined}
        else:
            result.append(message)
    return result


def _text_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _paragraphs(*blocks: list[dict[str, str]]) -> list[dict[str, str]]:
    """Join lists of parts. Texts that meet become one part, since some templates print only a turn's first."""
    parts: list[dict[str, str]] = []
    for block in filter(None, blocks):
        if parts and "text" in parts[-1] and "text" in block[0]:
            block = [*_text_parts(f"{parts.pop()['text']}\n\n{block[0]['text']}"), *block[1:]]
        parts += block
    return parts


def _marked(at: int, message: Message) -> Message:
    """Return message number `at` with a mark around its text, its reasoning and the name of each call."""

    def around(kind: str, text: str) -> str:
        mark = f"\U000f0000{at}{kind}\U000f0001"
        inner = text.strip()
        return text.replace(inner, f"{mark}{inner}{mark}", 1) if inner else text

    def pieces(text: str) -> str:
        """Mark a thought apart from its answer, since templates take it out of the text and may drop it."""
        thought, end, answer = text.rpartition("</think>")
        before, start, thought = thought.rpartition("<think>")
        return f"{before}{start}{around('reasoning', thought)}{end}{around('text', answer)}"

    parts = [{**part, "text": pieces(part["text"])} if "text" in part else part for part in parts_of(message)]
    marked = {**message, "content": parts}
    marked |= {key: around("reasoning", message[key]) for key in REASONING_KEYS if key in message}
    if "tool_calls" in message:
        marked["tool_calls"] = [
            {**call, "function": {**call["function"], "name": around(f"call{nth}", str(call["function"].get("name")))}}
            for nth, call in enumerate(message["tool_calls"])
        ]
    return marked


def _roles(text: str, messages: Sequence[Message], places: dict[int, list[int]], template: Template) -> bytes:
    roles = bytearray(run_of(Role.TEMPLATE, len(text)))
    spans = sorted((marks[0], marks[-1], at) for at, marks in places.items())
    opening, closings = template.assistant_frame
    for index, (start, end, at) in enumerate(spans):
        role = Role[messages[at]["role"].upper()]
        if role == Role.ASSISTANT:
            earliest = spans[index - 1][1] if index else 0
            latest = spans[index + 1][0] if index + 1 < len(spans) else len(text)
            if opening and (opens_at := text.rfind(opening, earliest, start)) >= 0:
                start = opens_at + len(opening)
            ends = [text.index(mark, end) + len(mark) for mark in closings if mark in text[end:latest]]
            if ends:
                end = min(ends)
            elif "tool_calls" in messages[at]:
                end = max(end, latest)
        roles[start:end] = run_of(role, end - start)
    return bytes(roles)
