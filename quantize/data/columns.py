"""Which columns hold a row's text."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from quantize.config.data import TaskSettings
from quantize.errors import QuantizeError, some, suggest

_MESSAGES = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns")
_TEXT = ("text", "content", "body", "document", "article", "passage", "sentence", "code", "caption")
_PROMPT = ("prompt", "question", "instruction", "problem", "query", "user")
_RESPONSE = ("response", "answer", "completion", "output", "solution", "assistant")
_CONTEXT = ("input", "context")
_SYSTEM = ("system", "system_prompt")
_IMAGE = ("image", "images", "image_path", "image_paths", "image_file", "img")
_NEVER_ALONE = (*_RESPONSE, *_SYSTEM, "id", "idx", "index", "label")
"""A row with only one of these has lost its text."""


@dataclass(frozen=True)
class Layout:
    """The name of the column in each role. `main` holds either text or messages."""

    main: str | None = None
    prompt: str | None = None
    context: str | None = None
    response: str | None = None
    system: str | None = None
    image: str | None = None
    tools: str | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for name in astuple(self) if name is not None))


def plain_name(name: str) -> str:
    """A column's name without the differences that people do not see or mean."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip(" \t\n\ufeff\u200b").casefold())


def names_messages(name: str) -> bool:
    return plain_name(name) in _MESSAGES


class ColumnFinder:
    """Finds one task's layouts. `key_format` spells a task's `key` and `value` as the user would set them."""

    def __init__(self, task: TaskSettings, key_format: str) -> None:
        self.task = task
        self.used: set[str] = set()
        self._key_format = key_format
        self._layouts: dict[tuple[str, ...], Layout] = {}

    def key(self, key: str, value: str = "NAME") -> str:
        return self._key_format.replace("{key}", key).replace("{value}", value)

    def knows(self, cells: Sequence[str]) -> bool:
        """Whether a row of a table could be its header."""
        task = self.task
        chosen = [name for name in (task.column, task.prompt_column, task.response_column) if name]
        return bool(_matching(cells, chosen or (*_MESSAGES, *_TEXT, *_PROMPT, *_RESPONSE, *_CONTEXT, *_IMAGE)))

    def find(self, names: Iterable[str], where: object, file: Path | None, *, take_only: bool | None = None) -> Layout:
        """The layout of rows with these columns.

        A lone column of any name is the text if `take_only`; by default, if no other layout has been met.
        """
        names = tuple(names)
        if names not in self._layouts:
            if len(self._layouts) > 1024:
                self._layouts.clear()
            layout = self._resolve(names, where, file, not self._layouts if take_only is None else take_only)
            self._layouts[names] = self._layouts[layout.names] = layout
            self.used.update(map(plain_name, layout.names))
        return self._layouts[names]

    def _resolve(self, names: tuple[str, ...], where: object, file: Path | None, take_only: bool) -> Layout:
        def unclear(why: str) -> QuantizeError:
            return QuantizeError(
                f"{where}: {why}. The columns are {some((repr(name[:60]) for name in names), 30)}. Pick one with "
                f"{self.key('column')}, or a pair with {self.key('prompt_column')} and {self.key('response_column')}."
                + " A table needs a header row."
                * (len(names) == 1)
            )

        def pick(chosen: str | None, usual: Sequence[str] = ()) -> str | None:
            found = [chosen] if chosen and chosen in names else _matching(names, [chosen] if chosen else usual)
            if chosen and not found:
                raise unclear(f"there is no column {chosen!r}.{suggest(chosen, names)}".rstrip(".?"))
            if len(found) > 1:
                raise unclear(f"it is unclear whether to read {' or '.join(map(repr, found))}")
            return found[0] if found else None

        task = self.task
        # An image folder's metadata file names its images under file_name; a set of source code means something else.
        image_names = (*_IMAGE, "file_name") if file and file.name.lower().startswith("metadata.") else _IMAGE
        common = Layout(
            system=next(iter(_matching(names, _SYSTEM)), None),
            image=None if task.image_column is False else pick(task.image_column, image_names),
            tools=next(iter(_matching(names, ["tools"])), None),
        )
        if task.column:
            return replace(common, main=pick(task.column))
        is_pair = bool(task.prompt_column or task.response_column)
        if not is_pair and (main := pick(None, _MESSAGES)):
            return replace(common, main=main)
        has_prompt = bool(_matching(names, (*_PROMPT, "input")))
        if is_pair or (has_prompt and (_matching(names, _RESPONSE) or not _matching(names, _TEXT))):
            prompt = pick(task.prompt_column, _PROMPT) or pick(None, ["input"])
            response = pick(task.response_column, _RESPONSE)
            if prompt is None:
                raise unclear("no column is named as a prompt")
            others = [name for name in names if name not in (prompt, response)]
            context = None if task.prompt_column else next(iter(_matching(others, _CONTEXT)), None)
            return replace(common, prompt=prompt, context=context, response=response)
        if (main := pick(None, (*_TEXT, *_PROMPT))) or common.image:
            return replace(common, main=main)
        if len(names) == 1 and take_only and not _matching(names, _NEVER_ALONE):
            return Layout(main=names[0])
        raise unclear("no column has a usual name for text")


def _matching(names: Iterable[str], wanted: Iterable[str]) -> list[str]:
    plain = set(map(plain_name, wanted))
    return [name for name in dict.fromkeys(names) if len(name) < 200 and plain_name(name) in plain]
