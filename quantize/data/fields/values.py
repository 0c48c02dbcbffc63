"""A mapping or a list that a table holds as a string."""

import ast
import json
import re
import warnings
from typing import Any

Cells = dict[str, Any]  # a row's values by dotted name

MAPPING = re.compile(r"""\s*\{\s*["']""")
LIST = re.compile(r"""\s*\[\s*[{\[]\s*["']""")

_DECODER = json.JSONDecoder(strict=False)
_MOST_PYTHON_ITEMS = 2**18


def python_literal(text: str) -> Any:
    """Python's parser needs up to a kilobyte for each item, so a text with very many counts as not valid."""
    if text.count(",") > _MOST_PYTHON_ITEMS:
        raise ValueError("too many items")
    return ast.literal_eval(text)


def parse(text: str) -> Any:
    """From JSON, or from Python's spelling as pandas writes it. None if it is neither."""
    for reader in (_DECODER.decode, python_literal) if MAPPING.match(text) or LIST.match(text) else ():
        try:
            with warnings.catch_warnings(action="ignore"):
                return reader(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def is_blank(value: Any) -> bool:
    """Return whether `value` is missing. pandas writes that as NaN, the one value that differs from itself."""
    return not value.strip() if isinstance(value, str) else value is None or value == [] or value != value


def first(mapping: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Return the first value under `keys` that is not None, which Parquet gives for keys that only other rows have."""
    return next((mapping[key] for key in keys if mapping.get(key) is not None), None)


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
