"""Finds the text in a row that no sample will hold."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from quantize.data.fields.names import leaf
from quantize.data.fields.values import parse
from quantize.data.rows import Row, clean

_MOST_NAMES = 30
_OTHERS = "other columns"
_LETTER = re.compile(r"[^\W\d_]")
_PROSE = re.compile(r"\s|[^\W\d_\x00-\x7f]{4}")
_CODED = re.compile(r"://|^data:|^[^\d]{0,200}(\d[^\d]{0,200}){3}\d")
_DATE = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}[\d\s:.,+-]*[A-Z]{1,4}")
_STAMP = re.compile(r"(.*_)?(ts|time|timestamp|date|created|updated|at|agent)")
_BOOKKEEPING = re.compile(
    r"(.*_)?(u?u?ids?|role|from|type|object|model|status|reason|method|url|endpoint|fingerprint|tier|version|format"
    r"|signature|lang|language|split|source|name|user|provider|effort|truncation|tool_choice|verbosity|detail|stream"
    r"|store|level|stop|modalities|include|image|images|path)|finishreason|stopreason|modelversion|modelid"
)
# A longer name is more likely text, which a warning should not quote.
_NAME = re.compile(r"(?=.{1,60}$)\S+( \S+){0,3}")


class Leftovers:
    """Collects what the reading of one row passed over, by the name of its column or key."""

    def __init__(self) -> None:
        self._values: list[tuple[str, Any]] = []
        self._sure: set[str] = set()

    def add(self, name: str, value: Any, *, is_text: bool = False) -> None:
        """Note a value that was not read. `is_text` is for content that cannot be looked into, such as a file."""
        if is_text:
            self._sure.add(name)
        elif value and isinstance(value, str | list | dict):
            self._values.append((name, value))

    def count(self, row: Row, counts: Counter[str]) -> None:
        """Add one for each name that holds text which is nowhere in `row`."""
        names, used = set(self._sure), None
        for name, value in self._values:
            for key, text in _strings(leaf(name), value):
                if _is_text(key, text):
                    used = used or {clean(kept) for _, kept in _strings("", [row.text, *row.messages, *row.tools])}
                    if clean(text) not in used:
                        names.add(name)
                        break
        for name in sorted({name if _NAME.fullmatch(name) else _OTHERS for name in map(str.strip, names)}):
            counts[name if name in counts or len(counts) < _MOST_NAMES else _OTHERS] += 1


def _strings(key: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yield each string in `value` with its key, without recursion, since a column that is not read may be deep."""
    pending = [(key, value)]
    while pending:
        key, value = pending.pop()
        if isinstance(value, str):
            value = parse(value) or value
        if isinstance(value, str):
            yield key, value
        elif isinstance(value, dict):
            pending += ((leaf(str(name)), inner) for name, inner in value.items() if inner)
        elif isinstance(value, list):
            pending += ((key, inner) for inner in value)


def _is_text(key: str, text: str) -> bool:
    """Return whether `text` is prose: several words, or one that does not look like an id or a setting."""
    head = text[:2000].strip()
    if not _LETTER.search(head) or _STAMP.fullmatch(key) or _DATE.fullmatch(head):
        return False
    return bool(_PROSE.search(head)) or not (_BOOKKEEPING.fullmatch(key) or _CODED.search(head))
