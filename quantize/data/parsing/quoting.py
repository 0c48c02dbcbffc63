"""A mapping or a list that a table holds as a string."""

import ast
import json
import re
import warnings
from typing import Any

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
