"""Progress bars and log lines, on stderr."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn

T = TypeVar("T")
log = logging.getLogger("quantize")
log.setLevel(logging.INFO)

SECONDS_BETWEEN_LINES = 20


@contextmanager
def progress(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield a function that adds to the work done. A terminal gets a bar; a pipe gets a line now and then.

    A negative amount is work that turns out not to be needed.
    """
    console = Console(stderr=True)
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("left"),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not (console.is_terminal and log.isEnabledFor(logging.INFO)),
        speed_estimate_period=600,
    )
    task = bar.add_task(label, total=total)
    started = reported = time.monotonic()
    done = 0.0

    def advance(amount: float) -> None:
        nonlocal done, reported, total
        done, total = done + max(amount, 0), total + min(amount, 0)
        bar.update(task, completed=done, total=total)
        now = time.monotonic()
        if not console.is_terminal and 0 < done < total and now - reported > SECONDS_BETWEEN_LINES:
            reported = now
            left = timedelta(seconds=round((now - started) * (total - done) / done))
            log.info("%s: %d%%, about %s left", label, 100 * done / total, left)

    with bar:
        yield advance
    log.info("%s: done in %.1f s", label, time.monotonic() - started)


def track(label: str, items: Iterable[T]) -> Iterator[T]:
    """Iterate with a progress bar in which every item weighs the same."""
    counted = items if isinstance(items, Sized) else list(items)
    with progress(label, len(counted)) as advance:
        for item in counted:
            yield item
            advance(1)


@contextmanager
def quiet(is_quiet: bool) -> Iterator[None]:
    """Show no bars, and log only warnings, if `is_quiet`."""
    level = log.level
    log.setLevel(logging.WARNING if is_quiet else level)
    try:
        yield
    finally:
        log.setLevel(level)
