"""Prints the log on stderr."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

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
