"""Decides which columns hold a row's text."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quantize.config.data import TaskSettings
from quantize.data.apis.responses import Outcome, settle
from quantize.data.apis.turns import is_structured
from quantize.data.columns.cells import ABSENT, dig, spread
from quantize.data.fields import names
from quantize.data.fields.names import leads_to, leaf, lies_in, plain_name, steps
from quantize.data.fields.values import Cells, is_blank
from quantize.data.rows import reporting_row
from quantize.errors import QuantizeError, some, suggest

# A row with only one of these columns has lost its text.
_NEVER_ALONE = (*names.RESPONSE, *names.SYSTEM, *names.TOKEN_IDS, "rejected", "expected", "id", "idx", "index", "label")
_TOP_LEVEL = (*names.MESSAGES, *names.TEXT, *names.PROMPT, *names.RESPONSE, *names.CONTEXT, *names.IMAGE)
_IN_A_HEADER = (*_TOP_LEVEL, *names.OTHER_PROMPT, *names.CHOSEN, *names.CHOICES, *names.TOKEN_IDS[:2])
_MOST_LAYOUTS = 1024
_BATCH_ID = "custom_id"
_CONVERSATIONS = (*names.MESSAGES, *names.OTHER_MESSAGES)
_PROMPTS = (names.PROMPT, ("input",), names.OTHER_PROMPT)  # in order of preference


@dataclass(frozen=True)
class Layout:
    """The name of the column in each role. `main` holds either text or messages."""

    main: str | None = None
    prompt: str | None = None
    context: str | None = None
    response: str | None = None
    system: str | None = None
    history: str | None = None
    image: str | None = None
    tools: str | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for name in vars(self).values() if name is not None))


class _Unclear(Exception):
    """The columns do not say which of them to read."""


class _NoText(_Unclear):
    """No column looks like text."""


class ColumnFinder:
    """Finds one task's layouts. `key_format` spells a task's `key` and `value` as the user would set them.

    It keeps the names of the columns that were `used`, and counts the rows in which others held `unused` text.
    """

    def __init__(self, task: TaskSettings, key_format: str = "`{key}: {value}` in a data .yaml") -> None:
        self.task = task
        self.used: set[str] = set()
        self.unused: Counter[str] = Counter()
        self._key_format = key_format
        self._chosen = [name for name in (task.column, task.prompt_column, task.response_column) if name]
        self._named = [*self._chosen, task.image_column] if task.image_column else self._chosen
        self._layouts: dict[object, Layout] = {}

    def key(self, key: str, value: str = "NAME") -> str:
        return self._key_format.replace("{key}", key).replace("{value}", value)

    def knows(self, cells: Sequence[str]) -> bool:
        """Return whether a table's row with these cells could be its header."""
        if self._chosen:
            return any(leads_to(cell, path) for cell in cells for path in self._chosen)
        return any(leaf(cell) in _IN_A_HEADER and " " not in cell.rpartition(".")[0] for cell in cells)

    def may_read(self, column: str) -> bool:
        """Return whether a column of this name could be read, whatever it holds."""
        return leaf(column) in names.KNOWN or any(leads_to(column, path) for path in self._named)

    def find(
        self, row: dict[str, Any], where: object, file: Path | None, *, take_only: bool | None = None
    ) -> tuple[Cells, Layout, Outcome | None]:
        """Return the row's cells, the role of each, and what went wrong with its response.

        A lone column of any name is the text if `take_only`; by default, if no other layout has been met.
        """
        with reporting_row(where):
            cells = self._cells(row)
        outcome = settle(cells, self.task.response_column)
        usable = self._candidates(cells)
        # An image folder's metadata file names its images under file_name; a set of source code means something else.
        is_metadata = file is not None and file.name.lower().startswith("metadata.")
        if layout := self._layouts.get(key := (*usable.items(), is_metadata)):
            return cells, layout, outcome
        if len(self._layouts) > _MOST_LAYOUTS:
            self._layouts.clear()
        try:
            layout = self._layouts[key] = self._resolve(usable, is_metadata, list(cells))
        except _NoText as error:
            if not (layout := self._last_resort(cells, take_only)) and not outcome:
                raise self._refusal(error, cells, where) from None
        except _Unclear as error:
            raise self._refusal(error, cells, where) from None
        layout = layout or Layout()
        self.used.update(map(plain_name, layout.columns))
        return cells, layout, outcome

    def _cells(self, row: dict[str, Any]) -> Cells:
        """Return the row's cells, with one for each path that the task names, however deep it leads."""
        cells = spread(row)
        for path in self._named:
            if _at(cells, path) or (path in self._chosen and _inside(cells, path)):
                continue
            # A request that failed lacks the keys of a response.
            if (value := dig(row, path)) is not ABSENT or (len(steps(path)) > 1 and plain_name(path) in self.used):
                cells[path] = None if value is ABSENT else value
        return cells

    def _candidates(self, cells: Cells) -> dict[str, bool]:
        """Return the cells that are usable by name and value, each with whether it is structured as in an API."""
        usable = {}
        for name, value in cells.items():
            is_usual = leaf(name) in names.KNOWN and not lies_in(name, names.ASIDE)
            if (is_usual and _looks_the_part(name, value, cells)) or any(_at([name], path) for path in self._named):
                usable[name] = is_structured(value)
        if "user" in usable and "user" not in self._named and any(map(_is_other_prompt, usable)):
            del usable["user"]  # Beside a request, it says who sent it.
        if any(_is_other_response(name) for name in usable) and not self.task.response_column:
            unanswered = [name for name in usable if leaf(name) in names.RESPONSE and is_blank(cells[name])]
            return {name: usable[name] for name in usable if name not in unanswered}
        return usable

    def _resolve(self, usable: dict[str, bool], is_metadata: bool, every: list[str]) -> Layout:
        """Choose the layout: the columns that the task names, or else a conversation, a prompt or a document."""
        task = self.task
        asked = [name for name in usable if not lies_in(name, names.AROUND_RESPONSE)]
        top = [name for name in usable if len(steps(name)) == 1]

        def chosen(path: str, *wanted: Sequence[str]) -> str:
            if name := _only(_at(usable, path)) or _nearest(_inside(usable, path), *wanted):
                return name
            raise _Unclear(f"there is no column {path!r}.{suggest(path, every)}".rstrip(".?"))

        image = chosen(task.image_column) if task.image_column else None
        if task.image_column is None:
            image = _nearest(top, (*names.IMAGE, "file_name") if is_metadata else names.IMAGE)
        common = Layout(
            system=_nearest(asked, names.SYSTEM, any_one=True) or _nearest(usable, names.SYSTEM, any_one=True),
            history=_nearest(asked, names.HISTORY, any_one=True),
            image=image,
            tools=_nearest(asked, names.TOOLS, any_one=True) or _nearest(usable, names.TOOLS, any_one=True),
        )
        if task.column:
            named = chosen(task.column, _CONVERSATIONS, *_PROMPTS, names.TEXT)
            is_request = usable[named] or (steps(named) != steps(task.column) and leaf(named) not in names.TEXT)
            response = _response(usable, named, beside_messages=True) if is_request else None
            return replace(common, main=named, response=response)
        is_pair = bool(task.prompt_column or task.response_column)
        has_text = any(leaf(name) in names.TEXT for name in top)
        may_be_exchange = is_pair or not has_text or _response(usable)
        if not is_pair:
            main = _nearest(top, names.MESSAGES) or (_nearest(asked, _CONVERSATIONS) if may_be_exchange else None)
            if main:
                return replace(common, main=main, response=_response(usable, main, beside_messages=True))
        prompt = chosen(task.prompt_column, _CONVERSATIONS, *_PROMPTS) if task.prompt_column else None
        if may_be_exchange:
            prompt = prompt or _nearest(asked, _CONVERSATIONS, *_PROMPTS)
        if prompt and (is_pair or not has_text or prompt in top):
            if task.response_column:
                response = chosen(task.response_column, names.OTHER_RESPONSE, names.RESPONSE, names.IN_A_RESPONSE)
            else:
                others = [name for name in top if name != prompt]
                response = _nearest(others, names.RESPONSE) or _response(usable, prompt)
            parent = steps(prompt)[:-1]
            beside = [name for name in asked if name not in (prompt, response) and steps(name)[:-1] == parent]
            context = None if task.prompt_column else _nearest(beside, names.CONTEXT, any_one=True)
            return replace(common, prompt=prompt, context=context, response=response)
        if is_pair:
            raise _Unclear("no column is named as a prompt")
        texts = [name for name in top if not (usable[name] and name == "content" and "role" in every)]
        if (main := _nearest(texts, names.TEXT)) or image:
            return replace(common, main=main)
        if main := _nearest(top, names.CHOSEN) or _nearest([name for name in asked if name not in top], names.TEXT):
            return replace(common, main=main)
        if (response := _response(usable, beside_messages=True)) and usable[response]:
            return replace(common, response=response)
        raise _NoText("no column has a usual name for text")

    def _last_resort(self, cells: Cells, take_only: bool | None) -> Layout | None:
        """Take a lone column, or return an empty layout for a request that failed or that was not logged."""
        if len(cells) == 1:
            ((name, value),) = cells.items()
            is_allowed = (not self.used or plain_name(name) in self.used) if take_only is None else take_only
            if is_allowed and leaf(name) not in _NEVER_ALONE and not isinstance(value, int | float):
                return Layout(main=name)
        mappings = [name for name in cells if isinstance(cells[name], dict) and len(steps(name)) == 1]
        if main := _nearest(mappings, (*names.MESSAGES, *names.TEXT, *names.PROMPT), any_one=True):
            return Layout(main=main)  # Reading it says what is wrong with it.
        blank = [name for name, value in cells.items() if is_blank(value)]
        has_lost_text = any(leaf(name) == "request" or _inside(self.used, name) or name in self.used for name in blank)
        return Layout() if _BATCH_ID in cells or has_lost_text else None

    def _refusal(self, why: Exception, cells: Cells, where: object) -> QuantizeError:
        if any(leaf(name) in names.TOKEN_IDS[:2] for name in cells):
            hint = " Token ids are not read, since they hold for one tokenizer only: give the text."
        else:
            hint = " A table needs a header row." if len(cells) == 1 else ""
        pair = f"{self.key('prompt_column')} and {self.key('response_column')}"
        remedy = f"Pick one with {self.key('column')}, or a pair with {pair}."
        listed = some((repr(name[:60]) for name in cells), 30)
        return QuantizeError(f"{where}: {why}. The columns are {listed}. {remedy}{hint}")


def _looks_the_part(name: str, value: Any, cells: Cells) -> bool:
    """Return whether `value` suits its name. Many have other uses: an API's `user` is an id, a quiz has `choices`."""
    last, parent = leaf(name), name[: name.rfind(".") + 1]
    if last in (*names.IMAGE, "file_name") or is_structured(value):
        return True
    if last == "user" and f"{parent}model" in cells and {f"{parent}input", f"{parent}prompt"} & cells.keys():
        return False
    if isinstance(value, dict):
        return last in names.SYSTEM and "parts" in value
    if last in _TOP_LEVEL and not parent:
        return True
    if is_blank(value):
        return False
    if last in (*names.TOOLS, *names.HISTORY, *names.MESSAGES, "parts"):
        return isinstance(value, list)
    if last in names.CHOICES:
        return isinstance(value, list) and isinstance(value[0], dict) and value[0].keys() == {"text"}
    if last == "instructions" and f"{parent}input" not in cells and not lies_in(name, names.AROUND_RESPONSE):
        return False
    return isinstance(value, str | list) and last not in (*names.OTHER_MESSAGES, "message", "result", "chunks")


def _is_other_prompt(name: str) -> bool:
    is_wrapped = len(steps(name)) > 1 and not lies_in(name, names.AROUND_RESPONSE)
    return leaf(name) in names.OTHER_PROMPT or (is_wrapped and leaf(name) in ("prompt", "input"))


def _is_other_response(name: str) -> bool:
    last = leaf(name)
    if lies_in(name, names.AROUND_RESPONSE):
        return last in (*names.RESPONSE, *names.OTHER_RESPONSE, *names.IN_A_RESPONSE)
    return last in (*names.OTHER_RESPONSE, "message", "result") or (last in names.RESPONSE and len(steps(name)) > 1)


def _response(usable: dict[str, bool], taken: str | None = None, *, beside_messages: bool = False) -> str | None:
    """Return the likeliest response column: what an API returned, then the outermost, then the usual names."""

    def may_answer(name: str) -> bool:
        is_content = beside_messages and name == "content" and usable[name]
        return name != taken and (is_content or leaf(name) in names.RESPONSE or _is_other_response(name))

    order = (*names.RESPONSE, *names.OTHER_RESPONSE, *names.IN_A_RESPONSE)
    answers = filter(may_answer, usable)
    return min(answers, key=lambda name: (not usable[name], len(steps(name)), order.index(leaf(name))), default=None)


def _nearest(columns: Collection[str], *wanted: Sequence[str], any_one: bool = False) -> str | None:
    """Return the outermost column with a name from the first of the `wanted` groups that any column has."""
    for group in wanted:
        if matches := [name for name in columns if leaf(name) in group]:
            depth = min(len(steps(name)) for name in matches)
            outermost = [name for name in matches if len(steps(name)) == depth]
            return outermost[0] if any_one else _only(outermost)
    return None


def _only(columns: list[str]) -> str | None:
    if len(columns) > 1:
        raise _Unclear(f"it is unclear whether to read {' or '.join(map(repr, columns))}")
    return columns[0] if columns else None


def _at(columns: Iterable[str], path: str) -> list[str]:
    matches = [name for name in columns if steps(name) == steps(path)]
    return [path] if path in matches else matches


def _inside(columns: Iterable[str], path: str) -> list[str]:
    return [name for name in columns if leads_to(path, name) and steps(name) != steps(path)]
