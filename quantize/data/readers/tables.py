"""Reads CSV and TSV as spreadsheets save them: with any usual delimiter, a title above the header, blank rows."""

import csv
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice

from quantize.data.columns.layout import ColumnFinder
from quantize.data.fields.names import leads_to, plain_name
from quantize.data.readers.parts import ROW_LIMIT, Entries, Entry, Part, too_long
from quantize.data.readers.text_file import FENCE, Place, TextFile
from quantize.errors import QuantizeError

_DELIMITERS = (",", ";", "\t", "|")
_HEAD_ROWS = 40
_MOST_BLANK = 2**26
_FREE_PADDING = 256  # cells that a short row may lack before they count as read

_Record = tuple[Place, list[str]]


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    quoting: int = csv.QUOTE_MINIMAL
    skip_space: bool = False


@dataclass(frozen=True)
class _Guess:
    """How the head of a file reads under one dialect."""

    dialect: _Dialect
    header: _Record  # the likeliest
    is_named: bool  # whether the header has a known name
    misfits: int  # rows of another width than the header


def parts(file: TextFile, name: str, finder: ColumnFinder) -> list[Part]:
    """Return one part. A quoted cell may hold line ends, so no row can be found from the middle of the file."""
    return [Part(name, partial(_entries, file, finder), file.path, is_whole_file=True)]


def _entries(file: TextFile, finder: ColumnFinder) -> Entries:
    guess = _sniff(file, finder)
    if guess is None:
        return
    header_place, names = guess.header[0], _trim(guess.header[1])
    needed = None
    for place, cells in _unfenced(_records(file, guess.dialect), header_place):
        if place.line <= header_place.line or _trim(cells) == names:
            continue
        row = dict(zip(names, [*cells, *[""] * len(names)], strict=False))
        needed = needed or _width_read(row, place, names, header_place, finder)
        if len(_trim(cells)) > len(guess.header[1]) or len(cells) < needed:
            raise QuantizeError(
                f"{place}: this row has {len(cells)} cells, but the header on line {header_place.line} has "
                f"{len(guess.header[1])}. Put double quotes around a cell that holds {guess.dialect.delimiter!r} "
                "or a line break, or remove the row."
            )
        size = sum(map(len, cells)) + max(len(cells), len(names) - _FREE_PADDING)
        yield Entry(place, row, size)


def _unfenced(records: Iterable[_Record], header: Place) -> Iterator[_Record]:
    """Leave out Markdown's fences. If one opens above the header, the next ends the table."""
    is_open = has_ended = False
    for place, cells in records:
        if has_ended:
            raise QuantizeError(f"{place}: this text follows the fence that ends the table. Remove it.")
        if not _is_fence(cells):
            yield place, cells
        elif place.line < header.line:
            is_open = not is_open
        else:
            has_ended = is_open


def _is_fence(cells: list[str]) -> bool:
    return bool(FENCE.fullmatch(cells[0])) and len(_trim(cells)) == 1


def _width_read(first: dict[str, str], place: Place, names: list[str], header: Place, finder: ColumnFinder) -> int:
    """Return how many cells a row needs in order to reach the last column that is read."""
    # A lone cell with a space in it is more likely a first row or a title than a name.
    take_only = len(names) == 1 and " " not in names[0].strip()
    _, layout, _ = finder.find(first, place, header.file.path, take_only=take_only)
    read = [name for name in names if any(leads_to(name, column) for column in layout.columns)]
    if twice := [name for name, count in Counter(read).items() if count > 1]:
        raise QuantizeError(f"{header}: two columns are named {twice[0]!r}. Rename one.")
    return 1 + max(map(names.index, read), default=0)


def _records(file: TextFile, dialect: _Dialect) -> Generator[_Record, None, None]:
    """Yield the rows that are not blank, each with the line on which it begins."""
    start, size, blank = None, 0, 0

    def lines() -> Iterator[str]:
        nonlocal start, size
        for place, line in file.lines():
            start, size = start or place, size + len(line)
            if size > ROW_LIMIT:
                raise QuantizeError(f"{too_long(start)} If it is not that long, it has a quote that is never closed.")
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), ROW_LIMIT))
    options = {"delimiter": dialect.delimiter, "quoting": dialect.quoting, "skipinitialspace": dialect.skip_space}
    try:
        for cells in csv.reader(lines(), strict=True, **options):  # type: ignore[arg-type]
            if start and _trim(cells):
                yield start, cells
            elif (blank := blank + size) > _MOST_BLANK:
                raise QuantizeError(
                    f"{start}: the blank rows so far hold over {_MOST_BLANK:,} characters. Remove them."
                )
            start, size = None, 0
    except csv.Error:
        raise _BadQuote(
            f"{start}: this row has a stray or unclosed double quote. Close the cell, and double each quote inside it."
        ) from None


class _BadQuote(QuantizeError):
    """A quote is stray or unclosed. Under the wrong delimiter that is expected, unlike a file's other faults."""


def _sniff(file: TextFile, finder: ColumnFinder) -> _Guess | None:
    """Choose the dialect under which the head has a header with known names, and rows as wide as it."""
    is_tsv = ".tsv" in (suffix.lower() for suffix in file.path.suffixes)
    delimiters = sorted(_DELIMITERS, key=lambda delimiter: (delimiter == "\t") != is_tsv)
    dialects = [_Dialect(delimiter, skip_space=skip) for skip in (False, True) for delimiter in delimiters]
    # TSV as most programs write it has no quoting: a cell may simply begin with a quote.
    dialects.append(_Dialect("\t", csv.QUOTE_NONE))
    guesses = [guess for dialect in dialects if (guess := _guess(file, dialect, finder))]
    return min(guesses, key=_doubt, default=None)


def _doubt(guess: _Guess) -> tuple[int, ...]:
    # Cells of JSON have commas of their own, so with no names to go by, a header below the top is suspect.
    place, cells = guess.header
    return not guess.is_named, len(cells) == 1, 0 if guess.is_named else place.line, guess.misfits


def _guess(file: TextFile, dialect: _Dialect, finder: ColumnFinder) -> _Guess | None:
    head: list[_Record] = []
    broken = 0
    try:
        with closing(_records(file, dialect)) as records:
            for record in islice(records, _HEAD_ROWS):
                if not _is_fence(record[1]) and (head or not plain_name(record[1][0]).startswith("sep=")):
                    head.append(record)
    except _BadQuote:
        broken = _HEAD_ROWS
    if not head:
        return None
    width = max(Counter(len(_trim(cells)) for _, cells in head).items(), key=lambda item: item[::-1])[0]
    named = [record for record in head if finder.knows(record[1])]
    # A title such as "Questions" or a note such as "Text,exported on Monday" is narrower than the real header.
    wide = [record for record in named or head if len(_trim(record[1])) >= width]
    header = (wide or named)[0]
    misfits = sum(len(cells) != len(header[1]) for place, cells in head if place.line > header[0].line)
    return _Guess(dialect, header, bool(named), misfits + broken)


def _trim(cells: list[str]) -> list[str]:
    """Return `cells` without the empty ones that spreadsheets add on the right."""
    return cells[: max((at + 1 for at, cell in enumerate(cells) if cell.strip()), default=0)]
