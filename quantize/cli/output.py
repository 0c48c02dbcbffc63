"""Errors go to stderr, and JSON to stdout."""

import json
import sys

from quantize.errors import CheckError
from quantize.jsonfile import Json
from quantize.report.terminal import plain


def print_error(error: Exception) -> int:
    """Print the error, and return the exit status that it stands for."""
    print(plain(f"error: {error}"), file=sys.stderr)
    return 1 if isinstance(error, CheckError) else 2


def print_json(content: Json) -> None:
    print(json.dumps(content, indent=2))
