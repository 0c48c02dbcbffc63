"""Which columns hold a row's text."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quantize.config.data import TaskSettings
from quantize.data.apis.responses import Outcome, settle
from quantize.data.apis.turns import is_structured
from quantize.data.columns.cells import ABSENT, dig, spread
from quantize.data.fields import names as usual
from quantize.data.fields.names import leaf, lies_in, plain_name, steps
from quantize.data.fields.values import Cells, is_blank
from quantize.data.rows import BadRow
from quantize.errors import QuantizeError, some, suggest

_NEVER_ALONE = (*usual.RESPONSE, *usual.SYSTEM, *usual.TOKEN_IDS, "rejected", "expected", "id", "idx", "index", "label")
"""A row with only one of these has lost its text."""

_TOP_LEVEL = (*usual.MESSAGES, *usual.TEXT, *usual.PROMPT, *usual.RESPONSE, *usual.CONTEXT, *usual.IMAGE)
_IN_A_HEADER = (*_TOP_LEVEL, *usual.OTHER_PROMPT, *usual.CHOSEN, *usual.CHOICES, *usual.TOKEN_IDS[:2])
_BATCH_ID = "custom_id"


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
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for name in vars(self).values() if name is not None))


class _Unclear(Exception):
    pass


class _NoText(_Unclear):
    pass


class ColumnFinder:
    """Finds one task's layouts. `key_format` spells a task's `key` and `value` as the user would set them.

    It keeps the names of the columns that were `used`, and counts the rows in which others held `unused` text.
    """

    def __init__(self, task: TaskSettings, key_format: str) -> None:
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
        """Whether a row of a table could be its header."""
        if self._chosen:
            return any(_leads_to(cell, path) for cell in cells for path in self._chosen)
        return any(leaf(cell) in _IN_A_HEADER and " " not in cell.rpartition(".")[0] for cell in cells)

    def may_read(self, column: str) -> bool:
        """By its name alone."""
        return leaf(column) in usual.KNOWN or any(_leads_to(column, path) for path in self._named)

    def find(
        self, row: dict[str, Any], where: object, file: Path | None, *, take_only: bool | None = None
    ) -> tuple[Cells, Layout, Outcome | None]:
        """The row's cells, the role of each, and what went wrong with its response.

        A lone column of any name is the text if `take_only`; by default, if no other layout has been met.
        """
        try:
            cells = spread(row)
        except BadRow as error:
            raise QuantizeError(f"{where}: {error}.") from None
        for path in self._named:
            if _at(cells, path) or (path in self._chosen and _inside(cells, path)):
                continue
            # A request that failed lacks the keys of a response.
            if (value := dig(row, path)) is not ABSENT or (len(steps(path)) > 1 and plain_name(path) in self.used):
                cells[path] = None if value is ABSENT else value
        outcome = settle(cells, self.task.response_column)
        fit = self._candidates(cells)
        # An image folder's metadata file names its images under file_name; a set of source code means something else.
        is_metadata = file is not None and file.name.lower().startswith("metadata.")
        try:
            if (layout := self._layouts.get(key := (*fit.items(), is_metadata))) is None:
                if len(self._layouts) > 1024:
                    self._layouts.clear()
                layout = self._layouts[key] = self._resolve(fit, is_metadata, list(cells))
                self.used.update(map(plain_name, layout.names))
            return cells, layout, outcome
        except _NoText as error:
            if (layout := self._last_resort(cells, fit, take_only)) is not None:
                self.used.update(map(plain_name, layout.names))
                return cells, layout, outcome
            if outcome:
                return cells, Layout(), outcome
            raise self._refusal(error, cells, where) from None
        except _Unclear as error:
            raise self._refusal(error, cells, where) from None

    def _candidates(self, cells: Cells) -> dict[str, bool]:
        """The cells that may have a role, by name and value, and whether each is structured as an API has it."""
        fit = {}
        for name, value in cells.items():
            is_usual = leaf(name) in usual.KNOWN and not lies_in(name, usual.ASIDE)
            if (is_usual and _looks_the_part(name, value, cells)) or any(_at([name], path) for path in self._named):
                fit[name] = is_structured(value)
        if "user" in fit and "user" not in self._named and any(map(_is_other_prompt, fit)):
            del fit["user"]  # Beside a request, it says who sent it.
        if any(_is_other_response(name) for name in fit) and not self.task.response_column:
            return {name: fit[name] for name in fit if not (leaf(name) in usual.RESPONSE and is_blank(cells[name]))}
        return fit

    def _resolve(self, fit: dict[str, bool], is_metadata: bool, every: list[str]) -> Layout:
        task = self.task
        asked = [name for name in fit if not lies_in(name, usual.AROUND_RESPONSE)]
        top = [name for name in fit if len(steps(name)) == 1]

        def chosen(path: str, *wanted: Sequence[str]) -> str:
            inside = _inside(fit, path)
            if found := _one(_at(fit, path)) or next(filter(None, (_nearest(inside, one) for one in wanted)), None):
                return found
            raise _Unclear(f"there is no column {path!r}.{suggest(path, every)}".rstrip(".?"))

        images = (*usual.IMAGE, "file_name") if is_metadata else usual.IMAGE
        common = Layout(
            system=_nearest(asked, usual.SYSTEM, any_one=True) or _nearest(fit, usual.SYSTEM, any_one=True),
            history=_nearest(asked, usual.HISTORY, any_one=True),
            image=chosen(task.image_column) if task.image_column else None,
            tools=_nearest(asked, usual.TOOLS, any_one=True) or _nearest(fit, usual.TOOLS, any_one=True),
        )
        if task.image_column is None:
            common = replace(common, image=_nearest(top, images))
        conversations, prompts = (*usual.MESSAGES, *usual.OTHER_MESSAGES), (usual.PROMPT, ["input"], usual.OTHER_PROMPT)
        if task.column:
            named = chosen(task.column, conversations, *prompts, usual.TEXT)
            is_request = fit[named] or (steps(named) != steps(task.column) and leaf(named) not in usual.TEXT)
            return replace(
                common, main=named, response=_response(fit, named, beside_messages=True) if is_request else None
            )
        is_pair = bool(task.prompt_column or task.response_column)
        has_response, has_text = bool(_response(fit)), any(leaf(name) in usual.TEXT for name in top)
        main = None if is_pair else _nearest(top, usual.MESSAGES)
        if not (main or is_pair) and (has_response or not has_text):
            main = _nearest(asked, conversations)
        if main:
            return replace(common, main=main, response=_response(fit, main, beside_messages=True))
        if is_pair or has_response or not has_text:
            prompt = chosen(task.prompt_column, conversations, *prompts) if task.prompt_column else None
            prompt = prompt or (_nearest(asked, conversations) if is_pair else None)
            prompt = prompt or next(filter(None, (_nearest(asked, one) for one in prompts)), None)
            if prompt and (is_pair or not has_text or prompt in top):
                response = (
                    chosen(task.response_column, usual.OTHER_RESPONSE, usual.RESPONSE, usual.IN_A_RESPONSE)
                    if task.response_column
                    else _nearest([name for name in top if name != prompt], usual.RESPONSE) or _response(fit, prompt)
                )
                beside = [name for name in asked if name not in (prompt, response) and _are_siblings(name, prompt)]
                context = None if task.prompt_column else _nearest(beside, usual.CONTEXT, any_one=True)
                return replace(common, prompt=prompt, context=context, response=response)
        if is_pair:
            raise _Unclear("no column is named as a prompt")
        main = _nearest([name for name in top if not (fit[name] and name == "content" and "role" in every)], usual.TEXT)
        if main or common.image:
            return replace(common, main=main)
        if main := _nearest(top, usual.CHOSEN) or _nearest([name for name in asked if name not in top], usual.TEXT):
            return replace(common, main=main)
        if (response := _response(fit, beside_messages=True)) and fit[response]:
            return replace(common, response=response)
        raise _NoText("no column has a usual name for text")

    def _last_resort(self, cells: Cells, fit: dict[str, bool], take_only: bool | None) -> Layout | None:
        """An empty layout is that of a row with no text: a request that failed, or one that was not logged."""
        if len(cells) == 1:
            ((name, value),) = cells.items()
            is_allowed = (not self.used or plain_name(name) in self.used) if take_only is None else take_only
            if is_allowed and leaf(name) not in _NEVER_ALONE and not isinstance(value, int | float):
                return Layout(main=name)
        mappings = [name for name in cells if isinstance(cells[name], dict) and len(steps(name)) == 1]
        if main := _nearest(mappings, (*usual.MESSAGES, *usual.TEXT, *usual.PROMPT), any_one=True):
            return Layout(main=main)  # Reading it says what is wrong with it.
        blank = [name for name, value in cells.items() if is_blank(value)]
        has_lost_text = any(leaf(name) == "request" or _inside(self.used, name) or name in self.used for name in blank)
        return Layout() if _BATCH_ID in cells or has_lost_text else None

    def _refusal(self, why: Exception, cells: Cells, where: object) -> QuantizeError:
        if any(leaf(name) in usual.TOKEN_IDS[:2] for name in cells):
            hint = " Token ids are not read, since they hold for one tokenizer only: give the text."
        else:
            hint = " A table needs a header row." * (len(cells) == 1)
        pair = f"{self.key('prompt_column')} and {self.key('response_column')}"
        remedy = f"Pick one with {self.key('column')}, or a pair with {pair}."
        listed = some((repr(name[:60]) for name in cells), 30)
        return QuantizeError(f"{where}: {why}. The columns are {listed}. {remedy}{hint}")


def _looks_the_part(name: str, value: Any, cells: Cells) -> bool:
    """Many of the names also have other uses: an API's `user` is an id, and a quiz has `choices`."""
    own, parent = leaf(name), name[: name.rfind(".") + 1]
    if own in (*usual.IMAGE, "file_name") or is_structured(value):
        return True
    if own == "user" and f"{parent}model" in cells and {f"{parent}input", f"{parent}prompt"} & cells.keys():
        return False
    if isinstance(value, dict):
        return own in usual.SYSTEM and "parts" in value
    if own in _TOP_LEVEL and not parent:
        return True
    if is_blank(value):
        return False
    if own in (*usual.TOOLS, *usual.HISTORY, *usual.MESSAGES, "parts"):
        return isinstance(value, list)
    if own in usual.CHOICES:
        return isinstance(value, list) and isinstance(value[0], dict) and value[0].keys() == {"text"}
    if own == "instructions" and f"{parent}input" not in cells and not lies_in(name, usual.AROUND_RESPONSE):
        return False
    return isinstance(value, str | list) and own not in (*usual.OTHER_MESSAGES, "message", "result", "chunks")


def _is_other_prompt(name: str) -> bool:
    is_wrapped = len(steps(name)) > 1 and not lies_in(name, usual.AROUND_RESPONSE)
    return leaf(name) in usual.OTHER_PROMPT or (is_wrapped and leaf(name) in ("prompt", "input"))


def _is_other_response(name: str) -> bool:
    own = leaf(name)
    if lies_in(name, usual.AROUND_RESPONSE):
        return own in (*usual.RESPONSE, *usual.OTHER_RESPONSE, *usual.IN_A_RESPONSE)
    return own in (*usual.OTHER_RESPONSE, "message", "result") or (own in usual.RESPONSE and len(steps(name)) > 1)


def _response(fit: dict[str, bool], taken: str | None = None, *, beside_messages: bool = False) -> str | None:
    """The likeliest: what an API returned, then the usual names, then the outermost."""

    def is_one(name: str) -> bool:
        is_content = beside_messages and name == "content" and fit[name]
        return name != taken and (is_content or leaf(name) in usual.RESPONSE or _is_other_response(name))

    order = (*usual.RESPONSE, *usual.OTHER_RESPONSE, *usual.IN_A_RESPONSE)
    return min(
        filter(is_one, fit), key=lambda name: (not fit[name], len(steps(name)), order.index(leaf(name))), default=None
    )


def _nearest(names: Iterable[str], wanted: Sequence[str], *, any_one: bool = False) -> str | None:
    """The outermost column with one of the `wanted` names."""
    found = [name for name in names if leaf(name) in wanted]
    depth = min((len(steps(name)) for name in found), default=0)
    return _one([name for name in found if len(steps(name)) == depth][: 1 if any_one else None])


def _one(found: list[str]) -> str | None:
    if len(found) > 1:
        raise _Unclear(f"it is unclear whether to read {' or '.join(map(repr, found))}")
    return found[0] if found else None


def _at(names: Iterable[str], path: str) -> list[str]:
    found = [name for name in names if steps(name) == steps(path)]
    return [path] if path in found else found


def _inside(names: Iterable[str], path: str) -> list[str]:
    return [name for name in names if _leads_to(path, name) and steps(name) != steps(path)]


def _leads_to(name: str, path: str) -> bool:
    return steps(path)[: len(steps(name))] == steps(name)


def _are_siblings(one: str, other: str) -> bool:
    return steps(one)[:-1] == steps(other)[:-1]
