"""The forms that a row's values take: blank, listed, or a mapping or a list that a table holds as a string."""

import ast
import json
import re
import warnings
from typing import Any

from quantize.data.rows import BadRow
from quantize.jsonfile import TOO_DEEP, is_too_deep

Cells = dict[str, Any]  # a row's values by dotted name

MAPPING = re.compile(r"""\s*\{\s*["']""")
LIST = re.compile(r"""\s*\[\s*[{\[]\s*["']""")
DECODER = json.JSONDecoder(strict=False)  # a raw tab inside a string has one meaning

_MOST_PYTHON_ITEMS = 2**18


def python_literal(text: str) -> Any:
    """Evaluate `text`, unless it has very many items: Python's parser needs up to a kilobyte for each."""
    if text.count(",") > _MOST_PYTHON_ITEMS:
        raise ValueError("too many items")
    return ast.literal_eval(text)


def parse(text: str) -> Any:
    """Return the mapping or list in `text`, as JSON or in Python's spelling as pandas writes it, or else None."""
    for reader in (DECODER.decode, python_literal) if MAPPING.match(text) or LIST.match(text) else ():
        try:
            with warnings.catch_warnings(action="ignore"):
                return reader(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def require_shallow(value: Any) -> None:
    if is_too_deep(value):
        raise BadRow(f"this row {TOO_DEEP}. Correct the row, or remove it")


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
