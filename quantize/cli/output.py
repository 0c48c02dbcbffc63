"""Logs and errors go to stderr, and JSON to stdout."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from quantize.errors import CheckError
from quantize.jsonfile import Json
from quantize.progress import ON_A_BAR, log
from quantize.report.terminal import plain


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, ON_A_BAR, False):
            print(plain(record.getMessage()), file=sys.stderr)  # looked up now: a progress bar swaps the stream


@contextmanager
def log_to_stderr() -> Iterator[None]:
    handler = _Stderr()
    if not any(isinstance(other, _Stderr) for other in log.handlers):
        log.addHandler(handler)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.propagate = True


def print_error(error: Exception) -> int:
    """Print the error, and return the exit status that it stands for."""
    print(plain(f"error: {error}"), file=sys.stderr)
    return 1 if isinstance(error, CheckError) else 2


def print_json(content: Json) -> None:
    print(json.dumps(content, indent=2))
