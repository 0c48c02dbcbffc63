"""Prints and formats, in such a way that users' text stays text."""

import re
import textwrap
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_PIPE_WIDTH = 200
_GAP = 2  # between columns


def plain(text: object) -> str:
    """Spell out control characters, so that no name can drive the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], str(text))


def one_line(text: object) -> str:
    """Spell out line breaks too, which in a table or a sentence could pass for another row."""
    return plain(text).replace("\n", r"\n").replace("\t", r"\t")


def say(*lines: str) -> None:
    for line in lines:
        print(plain(line))


def print_notes(notes: Iterable[str]) -> None:
    if lines := [f"Note: {note}" for note in notes]:
        say("", *lines)


def labelled(label: str, *lines: str) -> list[str]:
    """Indent lines as a summary does, with the label before the first."""
    return [f"{'' if at else label:10}{one_line(line)}" for at, line in enumerate(lines)]


def quoted_lines(label: str, text: str) -> list[str]:
    """Put someone's text behind a bar, so that none of its lines can pass for ours."""
    return [f"  {'' if at else label:>11} | {line}".rstrip() for at, line in enumerate(text.split("\n"))]


def table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """Print a table whose first `left` columns are words, and the rest figures."""
    console, titles = Console(), list(map(plain, header))
    console = console if console.is_terminal else Console(width=_PIPE_WIDTH, force_jupyter=False)
    cells = [list(map(one_line, row)) for row in rows]
    widths = [max((len(row[at]) for row in cells), default=1) for at in range(len(titles))]
    if sum(map(max, widths, map(len, titles))) + _GAP * (len(titles) - 1) > console.width:
        # Left to itself, rich narrows all columns alike, and breaks the titles within their words.
        titles = [_stacked(title, width) for title, width in zip(titles, widths, strict=True)]
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for position, title in enumerate(titles):
        grid.add_column(Text(title), justify="left" if position < left else "right", overflow="fold")
    for row in cells:
        grid.add_row(*map(Text, row))
    console.print(grid)


def _stacked(title: str, width: int) -> str:
    return textwrap.fill(title, max([1, width, *map(len, title.split())]))


def unit_for(count: float) -> tuple[str, float]:
    return next((unit for unit in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)) if count >= unit[1]), ("kB", 1e3))


def size(count: float) -> str:
    unit, factor = unit_for(count)
    return f"{count / factor:,.{1 if unit == 'kB' else 2}f} {unit}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def figure(value: float | None, spec: str) -> str:
    return "n/a" if value is None else format(value, spec)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
