"""Reads a user's prompts for a model to answer, from any file that calibration reads."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

from quantize.config.text import require_unicode
from quantize.data.chat.template import parts_of
from quantize.data.chat.transcript import spell_out
from quantize.data.columns.layout import ColumnFinder
from quantize.data.encoder import Encoder
from quantize.data.fields.names import plain_name
from quantize.data.fields.values import as_text, is_blank
from quantize.data.readers import entries, local
from quantize.data.readers.parts import Entry
from quantize.data.readers.text_file import FENCE
from quantize.data.rows import Message, Row, clean
from quantize.data.sampling.mixing import scoring_settings
from quantize.errors import QuantizeError

MOST_PROMPTS = 200
_MOST_CHARACTERS = 2**20
_EXPECTED = "expected"


@dataclass(frozen=True)
class Prompt:
    where: str
    text: str  # of its last turn
    tokens: list[int]
    expected: str | None = None


def typed_prompt(text: str, encoder: Encoder) -> Prompt:
    require_unicode(text)
    return _prompt("The prompt", [{"role": "user", "content": text}], (), None, encoder)


def read_prompts(path: str, encoder: Encoder, warnings: list[str] | None = None) -> list[Prompt]:
    """Read the prompts of a file, a folder or a data config in their order, and add to `warnings` what was skipped.

    A line of a text file is a prompt, and a conversation is one without its last answer.
    """
    prompts = []
    for row, expected in islice(_rows(path, [] if warnings is None else warnings), MOST_PROMPTS + 1):
        messages = list(row.messages) or [{"role": "user", "content": row.text}]
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        if row.images or all(message["role"] == "system" for message in messages):
            fault = "images, which prompts may not" if row.images else "no prompt"
            raise QuantizeError(f"{row.where}: this row has {fault}. Correct the row, or remove it.")
        prompts.append(_prompt(str(row.where), messages, row.tools, expected, encoder))
    if not 0 < len(prompts) <= MOST_PROMPTS:
        held = f"over {MOST_PROMPTS}" if prompts else "no"
        raise QuantizeError(f"eval.prompts={path} holds {held} prompts. Give from 1 to {MOST_PROMPTS}.")
    return prompts


def _prompt(where: str, turns: list[Message], tools: Sequence[Any], expected: str | None, encoder: Encoder) -> Prompt:
    shown = spell_out(turns, encoder.template.for_tools(tools).shows, Counter())
    if len(as_text([shown, tools])) > _MOST_CHARACTERS:  # Encoding it to count its tokens would take gigabytes.
        raise QuantizeError(f"{where} has over {_MOST_CHARACTERS:,} characters, too many for a prompt. Shorten it.")
    return Prompt(where, "".join(part["text"] for part in parts_of(turns[-1])), encoder.prompt(shown, tools), expected)


def _rows(path: str, warnings: list[str]) -> Iterator[tuple[Row, str | None]]:
    """Yield each row with its expected words. The warnings give counts alone, since they reach the model card."""
    counts: Counter[str] = Counter()
    skipped_files, unused_columns = 0, set[str]()
    for task in scoring_settings(path).tasks.values():
        if not task.path:
            raise QuantizeError(f"eval.prompts={path} has a task with no `path`. Prompts are read from files only.")
        listing, finder = local.listing(task.path), ColumnFinder(task)
        for part in local.parts(listing, finder):
            with closing(part.read()) as part_entries:
                for entry in part_entries:
                    row = _line(entry) if part.running_text else entries.parse(entry, part, finder, counts)
                    if row:
                        yield row, _expected(entry.value, entry.where)
        skipped_files += len(listing.skipped)
        unused_columns |= {name for name in finder.unused if plain_name(name) != _EXPECTED}
    passed_over = {
        "skipped files that are empty or of an unknown kind": skipped_files,
        "skipped rows with no prompt": counts["empty"],
        "did not use the text of some columns, which `quantize data` names": len(unused_columns),
    }
    warnings += [f"eval.prompts: {what} ({count:,} in all)." for what, count in passed_over.items() if count]


def _line(entry: Entry) -> Row | None:
    text = clean(entry.value)
    return Row(entry.where, text) if text and not FENCE.fullmatch(text) else None


def _expected(cells: Any, where: object) -> str | None:
    named = [cells[name] for name in cells if plain_name(name) == _EXPECTED] if isinstance(cells, dict) else []
    if not named or is_blank(named[0]):
        return None
    if not isinstance(named[0], str | int | float):
        raise QuantizeError(f"{where}: `{_EXPECTED}` is not text. Give the words that a right answer holds.")
    entries.require_whole_characters(str(named[0]), where)
    return clean(str(named[0]))
