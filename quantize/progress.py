"""Progress bars and log lines, on stderr. Each names the run's stage and the model's layer, where there is one."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn

T = TypeVar("T")
log = logging.getLogger("quantize")
log.setLevel(logging.INFO)

SECONDS_BETWEEN_LINES = 20
_SECONDS_BETWEEN_DRAWINGS = 0.5
ON_A_BAR = "is_on_a_bar"  # an attribute of the log records that repeat what a terminal's bar shows

_stage = ContextVar("stage", default="")  # such as "[2/5] "
_show_layer = ContextVar[Callable[[str], None]]("show_layer", default=lambda text: None)


class Stages:
    """Numbers the stages of a run."""

    def __init__(self, titles: Mapping[str, str]) -> None:
        """`titles` gives, in order, the title of the stage that each step belongs to. Steps may share a stage."""
        self._titles, self._order = titles, list(dict.fromkeys(titles.values()))
        self._announced: set[str] = set()

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Log the step's stage if it is new, and put its number before every bar. A step with no title has none."""
        title = self._titles.get(name)
        number = f"[{self._order.index(title) + 1}/{len(self._order)}] " if title else ""
        if title and title not in self._announced:
            self._announced.add(title)
            log.info("%s%s", number, title)
        with _set_to(_stage, number):
            yield


def in_notebook() -> bool:
    return Console().is_jupyter


def at_layer(index: int | None, layers: int) -> None:
    """Tell the open bar which decoder layer is being worked on, counting from 0. None is any other part of a model."""
    _show_layer.get()("" if index is None else f", layer {index + 1} of {layers}")


@contextmanager
def progress(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield a function that adds to the work done. A terminal or a notebook gets a bar, and the log a line at times.

    A negative amount is work that turns out not to be needed.
    """
    console = Console(stderr=True)
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("spent,"),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=console,
        transient=True,
        disable=not (console.is_terminal and log.isEnabledFor(logging.INFO)),
        speed_estimate_period=600,
    )
    label = description = _stage.get() + label
    task = bar.add_task(description, total=total)
    started = reported = time.monotonic()
    done = 0.0

    def show_layer(text: str) -> None:
        nonlocal description
        description = label + text
        bar.update(task, description=description)

    def advance(amount: float) -> None:
        nonlocal done, reported, total
        done, total = done + max(amount, 0), total + min(amount, 0)
        bar.update(task, completed=done, total=total)
        redraw()
        now = time.monotonic()
        if 0 < done < total and now - reported >= SECONDS_BETWEEN_LINES:
            reported = now
            left = timedelta(seconds=round((now - started) * (total - done) / done))
            figures = description, 100 * done / total, left
            log.info("%s: %d%%, about %s left", *figures, extra={ON_A_BAR: console.is_terminal or console.is_jupyter})

    with _drawn(bar) as redraw, _set_to(_show_layer, show_layer):
        yield advance
    log.info("%s: done in %.1f s", label, time.monotonic() - started)


@contextmanager
def _drawn(bar: Progress) -> Iterator[Callable[[], None]]:
    """Show the bar, and yield what redraws it in a notebook. Rich's own live display would need ipywidgets there."""
    if not (bar.console.is_jupyter and log.isEnabledFor(logging.INFO)):
        with bar:
            yield lambda: None
        return
    from IPython.display import DisplayHandle

    handle, drawn = DisplayHandle(), time.monotonic()

    def redraw() -> None:
        nonlocal drawn
        if (now := time.monotonic()) - drawn >= _SECONDS_BETWEEN_DRAWINGS:
            drawn = now
            handle.update(bar)

    handle.display(bar)
    try:
        yield redraw
    finally:
        handle.update({"text/plain": ""}, raw=True)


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


@contextmanager
def _set_to(variable: ContextVar[T], value: T) -> Iterator[None]:
    # Not `reset`: a generator that is left unfinished may be closed in another context.
    previous = variable.get()
    variable.set(value)
    try:
        yield
    finally:
        variable.set(previous)
