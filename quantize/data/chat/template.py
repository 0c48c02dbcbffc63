"""Renders conversations through a model's chat template, and works around what that template refuses."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from quantize.data.rows import Message
from quantize.tokens import probes, rendering
from quantize.tokens.model_tokens import pick_template

NO_TEMPLATE = "the model has no chat template, so conversations were written as plain text"
SYSTEM_FOLDED = "the chat template takes no system turn, so system prompts were put into the first user turn"
REJECTED = "the chat template rejected some conversations, which were written as plain text"
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_PROBE = "Qz7probe"
_TAG = re.compile(r"<[^<>\s]+>")
_QUESTION = {"role": "user", "content": "a"}
_CALL_ID = "a1b2c3d4e"  # Mistral's template insists on nine letters and digits.


class Template:
    """Renders with the model's template for conversations with tools if `has_tools`, and else with its default."""

    def __init__(
        self, tokenizer: Any, templates: dict[str, str], image_token: str = "", has_tools: bool = False
    ) -> None:
        self._tokenizer, self._templates, self._image_token = tokenizer, templates, image_token
        self._probe_tools = [probes.TOOL] if has_tools else []  # a template for tools may fail with none
        self.source = pick_template(templates, has_tools)

    def for_tools(self, tools: Sequence[Any]) -> "Template":
        """Return the template that transformers takes for a conversation with these tools."""
        return self._with_tools if tools else self

    @cached_property
    def _with_tools(self) -> "Template":
        if pick_template(self._templates, has_tools=True) == self.source:
            return self
        return Template(self._tokenizer, self._templates, self._image_token, has_tools=True)

    def render(
        self, messages: Sequence[Message], *, tools: Sequence[dict] = (), generation: bool = False
    ) -> tuple[str, str | None]:
        """Return the conversation's text, and a note on how it had to be changed for the template, if it had."""
        if (chosen := self.for_tools(tools)) is not self:
            return chosen.render(messages, tools=tools, generation=generation)
        if not self.source:
            return self._plain(messages, generation), NO_TEMPLATE
        has_system = any(message["role"] == "system" for message in messages)
        if (not has_system or self._takes_system) and (text := self._apply(messages, tools, generation)):
            return text, None
        if has_system and (text := self._apply(_fold_system(messages), tools, generation)):
            return text, SYSTEM_FOLDED
        return self._plain(messages, generation), REJECTED

    @cached_property
    def preamble(self) -> str:
        """The text before the first turn of a conversation with no system turn, such as a default system prompt."""
        if not self.source:
            return ""
        turn = {"role": "user", "content": _PROBE}
        before = [_QUESTION, {"role": "assistant", "content": "b"}]
        alone, later = self._apply([turn]) or "", self._apply([*before, turn]) or ""
        earlier = self._apply(before) or ""
        if later.startswith(earlier) and alone.endswith(later[len(earlier) :]) and _PROBE in alone:
            return alone.removesuffix(later[len(earlier) :])
        # The template rewrites earlier turns, as those with thinking tags do; all that is sure is the BOS.
        bos = self._tokenizer.bos_token or ""
        return bos if alone.startswith(bos) and later.count(bos) == 1 else ""

    @cached_property
    def shows(self) -> frozenset[str]:
        """The things that the template prints, of a turn's "tool_calls" and `REASONING_KEYS`, and the role "tool"."""

        def call(name: str) -> Message:
            tool_call = {"id": _CALL_ID, "type": "function", "function": {"name": name, "arguments": {"x": 1}}}
            return {"role": "assistant", "content": "", "tool_calls": [tool_call]}

        turns_by_key: dict[str, list[Message]] = {
            "tool_calls": [call(_PROBE)],
            "tool": [call("f"), {"role": "tool", "name": "f", "tool_call_id": _CALL_ID, "content": _PROBE}],
            **{key: [{"role": "assistant", "content": "b", key: _PROBE}] for key in REASONING_KEYS},
        }
        rendered = {key: self.source and self._apply([_QUESTION, *turns]) for key, turns in turns_by_key.items()}
        return frozenset(key for key, text in rendered.items() if _PROBE in (text or ""))

    @cached_property
    def assistant_frame(self) -> tuple[str, tuple[str, ...]]:
        """The text just before the assistant writes, and the ways in which its turn ends. Either may be empty."""
        asked, prompted = (self.render([_QUESTION], generation=generation)[0] for generation in (False, True))
        answer = {"role": "assistant", "content": _PROBE}
        last, earlier = (self.render([_QUESTION, answer, *more])[0].partition(_PROBE)[2] for more in ([], [_QUESTION]))
        opening = prompted.removeprefix(asked) if prompted.startswith(asked) else ""
        # With thinking switched off, a prompt goes on to an empty thought, which is the model's to write.
        opening = opening.partition("<think>")[0]
        closing = last.strip().partition("\n")[0]
        # Some templates end the last turn with another token than the rest.
        other = _TAG.match(earlier.lstrip()) if closing and closing not in earlier else None
        return opening, tuple(filter(None, (closing, other and other[0])))

    @cached_property
    def _takes_system(self) -> bool:
        """Whether a system turn is printed. Some templates raise at one, and others drop it without a word."""
        return _PROBE in (self._apply([{"role": "system", "content": _PROBE}, _QUESTION]) or "")

    @cached_property
    def _needs_parts(self) -> bool:
        return _PROBE not in (self._jinja([{"role": "user", "content": _PROBE}]) or "")

    def _apply(self, messages: Sequence[Message], tools: Sequence[dict] = (), generation: bool = False) -> str | None:
        has_images = any(part["type"] == "image" for message in messages for part in parts_of(message))
        content_of = parts_of if self._needs_parts or has_images else self._text
        return self._jinja([{**message, "content": content_of(message)} for message in messages], tools, generation)

    def _jinja(self, messages: Sequence[Message], tools: Sequence[dict] = (), generation: bool = False) -> str | None:
        return rendering.render(self._tokenizer, self.source or "", messages, tools or self._probe_tools, generation)

    def _text(self, message: Message) -> str:
        return "".join(part["text"] if part["type"] == "text" else self._image_token for part in parts_of(message))

    def _plain(self, messages: Sequence[Message], generation: bool) -> str:
        turns = "".join(f"{message['role'].capitalize()}: {self._text(message)}\n\n" for message in messages)
        return f"{turns}Assistant:" if generation else turns


def parts_of(message: Message) -> list[dict[str, str]]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def _fold_system(messages: Sequence[Message]) -> list[Message]:
    """Return the conversation with its system turns moved to the start of the first user turn."""
    gap = {"type": "text", "text": "\n\n"}
    system = [part for message in messages if message["role"] == "system" for part in (*parts_of(message), gap)]
    rest = [message for message in messages if message["role"] != "system"]
    if rest and rest[0]["role"] == "user":
        return [{**rest[0], "content": system + parts_of(rest[0])}, *rest[1:]]
    return [{"role": "user", "content": system[:-1]}, *rest]
