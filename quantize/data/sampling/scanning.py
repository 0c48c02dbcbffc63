"""Takes a seeded sample of the rows of a source of any size, in bounded time and memory."""

import heapq
from collections import Counter, deque
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field

from quantize.data.columns.layout import ColumnFinder
from quantize.data.readers import entries
from quantize.data.readers.parts import Part
from quantize.data.rows import Request, Row, rank

_MIN_LOCAL_SCAN = 2**26
_MIN_HUB_SCAN = 2**24
_SCAN_PER_TOKEN = 256
_OPEN_PARTS = 8
MAX_CHARS_PER_TOKEN = 12  # well above any tokenizer's average, so that the rows kept are sure to fill the request


@dataclass
class Scan:
    rows: list[Row] = field(default_factory=list)  # in the order in which to use them
    counts: Counter[str] = field(default_factory=Counter)
    unfinished: list[Part] = field(default_factory=list)  # the parts at which reading stopped


def scan_size(request: Request, share: float, *, is_local: bool) -> int:
    """Return the most characters to read for a task. One with under a quarter of the samples reads less."""
    wanted = round(_SCAN_PER_TOKEN * request.tokens * min(1, 4 * share))
    return max(_MIN_LOCAL_SCAN if is_local else _MIN_HUB_SCAN, wanted)


def sample(parts: list[Part], finder: ColumnFinder, request: Request, limit: int) -> Scan:
    """Keep the distinct rows of lowest rank in about `limit` characters of `parts`, enough to fill `request`.

    A rank depends only on the seed and the row's content, so the order of rows and files has no effect on a source that
    is read whole.
    """
    scan = Scan()
    highest_first: list[int] = []
    kept: dict[int, tuple[Row, int]] = {}
    copies: Counter[int] = Counter()
    total, half_sample = 0, MAX_CHARS_PER_TOKEN * request.seq_len // 2
    with closing(_rows(parts, finder, request, limit, scan)) as rows:
        for row in rows:
            place = rank(row.content(), request.seed)
            if place in kept:
                copies[place] += 1
                continue
            # A long row counts for half a sample at most, so that there are rows to spare.
            worth = half_sample if row.images else min(_text_size(row), half_sample)
            kept[place] = row, worth
            heapq.heappush(highest_first, -place)
            total += worth
            while total - kept[-highest_first[0]][1] >= MAX_CHARS_PER_TOKEN * request.tokens:
                place = -heapq.heappop(highest_first)
                total -= kept.pop(place)[1]
                copies.pop(place, None)
    scan.rows = [kept[place][0] for place in sorted(kept)]
    scan.counts["duplicate"] = copies.total()
    return scan


def _text_size(row: Row) -> int:
    return len(row.text) + sum(len(part.get("text", "")) + 1 for message in row.messages for part in message["content"])


def _rows(
    parts: list[Part], finder: ColumnFinder, request: Request, limit: int, scan: Scan
) -> Generator[Row, None, None]:
    """Yield rows from a few parts at a time, taken in seeded order, until `limit` characters have been read."""
    waiting = deque(sorted(parts, key=lambda part: rank(part.name, request.seed)))
    reading: deque[tuple[Part, Generator[Row | None, None, None]]] = deque()
    try:
        while (waiting or reading) and scan.counts["characters"] <= limit:
            if waiting and len(reading) < _OPEN_PARTS:
                part = waiting.popleft()
                reading.appendleft((part, entries.read(part, finder, request.seq_len, scan.counts)))
            for row in reading[0][1]:
                if row is None:
                    reading.rotate(-1)
                    break
                yield row
            else:
                reading.popleft()
        scan.unfinished = [part for part, _ in reading] or list(waiting)[:1]
    finally:
        for _, rows in reading:
            rows.close()
