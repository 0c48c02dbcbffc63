"""A user's prompts for a model to answer, from any file that calibration reads."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

from quantize.config.data import TaskSettings
from quantize.data import parsing
from quantize.data.cells import is_blank
from quantize.data.columns import ColumnFinder
from quantize.data.encoder import Encoder
from quantize.data.names import plain_name
from quantize.data.readers import local
from quantize.data.rows import Message, Row, clean
from quantize.data.template import parts_of
from quantize.data.transcript import spell_out
from quantize.errors import QuantizeError

MOST_PROMPTS = 200
_EXPECTED = "expected"


@dataclass(frozen=True)
class Prompt:
    where: str
    text: str
    """Of its last turn."""
    tokens: list[int]
    expected: str | None = None


def typed_prompt(text: str, encoder: Encoder) -> Prompt:
    return _prompt("The prompt", [{"role": "user", "content": text}], (), None, encoder)


def read_prompts(path: str, encoder: Encoder) -> list[Prompt]:
    """In the file's order. A line of a text file is a prompt, and a conversation is one without its last answer."""
    prompts = []
    for row, expected in islice(_rows(path), MOST_PROMPTS + 1):
        messages = list(row.messages) or [{"role": "user", "content": row.text}]
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        if row.pictures or not messages:
            fault = "images, which prompts may not" if row.pictures else "an answer and no prompt"
            raise QuantizeError(f"{row.where}: this row has {fault}. Correct the row, or remove it.")
        prompts.append(_prompt(str(row.where), messages, row.tools, expected, encoder))
    if not 0 < len(prompts) <= MOST_PROMPTS:
        held = f"over {MOST_PROMPTS}" if prompts else "no"
        raise QuantizeError(f"eval.prompts={path} holds {held} prompts. Give from 1 to {MOST_PROMPTS}.")
    return prompts


def _prompt(where: str, turns: list[Message], tools: Sequence[Any], expected: str | None, encoder: Encoder) -> Prompt:
    tokens = encoder.prompt(spell_out(turns, encoder.template.shows, Counter()), tools)
    return Prompt(where, "".join(part["text"] for part in parts_of(turns[-1])), tokens, expected)


def _rows(path: str) -> Iterator[tuple[Row, str | None]]:
    finder = ColumnFinder(TaskSettings(path=path), None)
    for part in local.parts(local.listing(path), finder, scan=2**62):
        with closing(part.read()) as entries:
            for entry in entries:
                row = (
                    Row(entry.where, clean(entry.value))
                    if part.running_text
                    else parsing.parse(entry, part, finder, Counter())
                )
                if row and row.content():
                    yield row, _expected(entry.value, entry.where)


def _expected(cells: Any, where: object) -> str | None:
    named = [cells[name] for name in cells if plain_name(name) == _EXPECTED] if isinstance(cells, dict) else []
    if not named or is_blank(named[0]):
        return None
    if not isinstance(named[0], str | int | float):
        raise QuantizeError(f"{where}: `{_EXPECTED}` is not text. Give the words that a right answer holds.")
    return clean(str(named[0]))
