"""Puts a row's cells together as one document or one conversation."""

from pathlib import Path
from typing import Any

from quantize.data.apis.tools import definitions
from quantize.data.apis.turns import TurnReader, extend, is_turn
from quantize.data.columns.images import place_images, without_images
from quantize.data.columns.layout import Layout
from quantize.data.fields import names
from quantize.data.fields.unused import Leftovers
from quantize.data.fields.values import Cells, is_blank, listed, require_shallow
from quantize.data.rows import BadRow, Message, Row, clean

_NOT_A_MAPPING = 'a turn is not a mapping. Write each as {"role": ..., "content": ...}'
_USUAL_RESPONSES = [(name,) for name in names.RESPONSE]


class Exchange:
    """Builds the row of `cells`. Every cell, or part of one, that the row does not take goes to `left`."""

    def __init__(self, cells: Cells, layout: Layout, left: Leftovers) -> None:
        self._cells, self._layout, self._left = cells, layout, left
        self._taken: set[str | None] = set()

    def row(self, where: object, folder: Path | None, *, with_images: bool) -> Row:
        row = self._row(where, folder, with_images)
        for name, value in self._cells.items():
            if name not in self._taken:
                self._left.add(name, value)
        return row

    def _row(self, where: object, folder: Path | None, with_images: bool) -> Row:
        layout = self._layout
        main, images = self._take(layout.main), listed(self._take(layout.image))
        is_document = main is not None and not isinstance(main, list) and not is_turn(main) and not images
        if is_document and (layout.response is None or names.names_messages(layout.main or "")):
            return Row(where, _text(main, layout.main))
        prompt, context = self._take(layout.prompt), self._peek(layout.context)
        if isinstance(context, str | int | float) and not isinstance(prompt, list | dict):
            texts = (prompt, self._take(layout.context))
            prompt, context = "\n\n".join(_text(text, layout.context) for text in texts if text is not None), None
        if main is None and prompt is None and not images and (layout.main or layout.prompt):
            return Row(where)
        asked = [*self._turns("user", main, layout.main), *self._turns("user", prompt, layout.prompt)]
        messages = self._answered([*self._optional("user", layout.history), *asked])
        if not messages and not images:
            return Row(where)
        if not messages or messages[0]["role"] != "system":
            system = [part for message in self._optional("system", layout.system) for part in message["content"]]
            messages = [{"role": "system", "content": system}, *messages] if system else messages
        if not with_images:
            messages = without_images(messages)
        messages, sources = place_images(messages, images, folder)
        tools = self._take(layout.tools) if isinstance(self._peek(layout.tools), list) else []
        return Row(where, "", tuple(messages), tuple(sources), tuple(definitions(tools)))

    def _answered(self, messages: list[Message]) -> list[Message]:
        """Return `messages` with the response column's answer at their end."""
        layout = self._layout
        if layout.prompt is not None and names.steps(layout.response or "") in _USUAL_RESPONSES:
            answer = self._turns("assistant", self._take(layout.response), layout.response)
        else:
            answer = self._optional("assistant", layout.response)
        if not answer:
            return messages
        # Preference data repeats the conversation before each answer.
        if any(message["role"] == "user" for message in answer):
            if all(message in answer for message in messages[-2:]) and len(answer) >= len(messages):
                return answer
            if messages and messages[-1]["role"] == "user" and messages[-1] in answer:
                return [*messages, *answer[len(answer) - answer[::-1].index(messages[-1]) :]]
        if not (layout.main and messages and messages[-1]["role"] == "assistant"):
            return [*messages, *answer]
        is_repeat = answer[-1]["content"] == messages[-1]["content"]
        if isinstance(self._peek(layout.response), list | dict) and len(answer) == 1 and not is_repeat:
            extend(messages[-1], answer[0])  # The request began the answer.
        elif not is_repeat:
            self._taken.discard(layout.response)
        return messages

    def _optional(self, role: str, column: str | None) -> list[Message]:
        """Read a column that only its name suggested. If it cannot be read, it is left over."""
        try:
            return self._turns(role, self._take(column), column)
        except BadRow:
            self._taken.discard(column)
            return []

    def _turns(self, role: str, value: Any, column: str | None) -> list[Message]:
        if value is None or column is None:
            return []
        if isinstance(value, list) and not any(isinstance(item, dict) for item in value):
            value = self._bare_list(role, value, column)
        elif not isinstance(value, list) and not is_turn(value) and not (isinstance(value, dict) and "parts" in value):
            value = _text(value, column)
        elif names.names_messages(column) and not all(isinstance(turn, dict) for turn in listed(value)):
            raise BadRow(_NOT_A_MAPPING)
        return TurnReader(column, self._left).read(value, role)

    def _bare_list(self, role: str, items: list[Any], column: str) -> Any:
        """Read a list with no mappings: turns that alternate, a system prompt's paragraphs, or several answers."""
        if names.leaf(column) in (*names.MESSAGES, *names.HISTORY):
            texts = [text for item in items for text in (item if isinstance(item, list) and len(item) == 2 else [item])]
            if not all(isinstance(text, str) for text in texts):
                raise BadRow(_NOT_A_MAPPING)
            return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
        if role == "user" or not all(isinstance(item, str) for item in items):
            return _text(items, column)
        if role == "assistant":
            self._left.add(f"{column}.1+", items[1:])
        return items[0] if role == "assistant" else items

    def _peek(self, column: str | None) -> Any:
        return None if column is None or is_blank(self._cells[column]) else self._cells[column]

    def _take(self, column: str | None) -> Any:
        value = self._peek(column)
        require_shallow(value)
        self._taken.add(column)
        return value


def _text(value: Any, column: str | None) -> str:
    if not isinstance(value, str | int | float):
        raise BadRow(f"the column {column!r} holds neither text nor messages. Correct the row, or pick another column")
    return clean(str(value))
