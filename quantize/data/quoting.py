"""A mapping or a list that a table holds as a string."""

import ast
import json
import re
import warnings
from typing import Any

MAPPING = re.compile(r"""\s*\{\s*["']""")
LIST = re.compile(r"""\s*\[\s*[{\[]\s*["']""")

_DECODER = json.JSONDecoder(strict=False)


def parse(text: str) -> Any:
    """From JSON, or from Python's spelling as pandas writes it. None if it is neither."""
    for reader in (_DECODER.decode, ast.literal_eval) if MAPPING.match(text) or LIST.match(text) else ():
        try:
            with warnings.catch_warnings(action="ignore"):
                return reader(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None
