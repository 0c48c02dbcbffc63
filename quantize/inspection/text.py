"""A published file's text, as it may have been compressed, saved or pasted."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from quantize import jsonfile
from quantize.data.readers.text_file import TextFile
from quantize.errors import QuantizeError

_LARGEST = 256 * 2**20
_FENCE = re.compile(r"\A```\w*|```\Z")
# Outside JSON's strings: a table's bars and rules, and a web page's spaces.
_TABLE = re.compile(r'("(?:[^"\\]|\\.)*+"?)|\|(?:\s*:?-{3,}:?)?|\xa0')


def read_published(path: Path) -> str:
    """Return a file's text, unpacked and without a Markdown fence around it."""
    text = TextFile(path, remedy="Save it as UTF-8; if it is weights, give their folder").read(_LARGEST)
    return _FENCE.sub("", text.lstrip("\ufeff").strip()).strip()


def parse_json(text: str, origin: str) -> Any:
    """Parse JSON that may have been copied from a web page, with each line in a table's row."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        content = dict(pairs)
        if len(content) < len(pairs):
            ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
            raise QuantizeError(f"{origin} gives {key!r} twice. Remove one of them.")
        return content

    if text.startswith("|") or "\xa0" in text:
        text = _TABLE.sub(lambda match: match[1] or " " * len(match[0]), text)
    try:
        return jsonfile.parse_json(text, object_pairs_hook=unique)
    except ValueError as error:
        raise QuantizeError(f"{origin} is not valid JSON ({error}). Copy the whole file again.") from None
