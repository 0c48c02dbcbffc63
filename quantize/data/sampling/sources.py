"""Gathers each task's rows from where they lie: files, the Hub, the built-in text or the source model."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from quantize.config.data import DataSettings, TaskSettings
from quantize.data.apis.responses import NOTES, Outcome
from quantize.data.builtin import seeds
from quantize.data.builtin import text as builtin
from quantize.data.columns.layout import ColumnFinder
from quantize.data.readers import entries, hub, local
from quantize.data.readers.memory import Rows
from quantize.data.rows import Pool, Request, Row
from quantize.data.sampling import scanning
from quantize.errors import QuantizeError, some
from quantize.jsonfile import file_sha256
from quantize.lending import borrow

_QUICK = Request("calibration", samples=1, seq_len=2, seed=0)
_QUICK_ENTRIES = 1000
_HASHED_BYTES = 2**26


def check(data: DataSettings) -> None:
    """Refuse local data that is missing, empty, of an unknown kind, or unreadable from its first row."""
    for name, task in data.tasks.items():
        _check_task(task, _finder(data, name, _QUICK))


def fingerprint(data: DataSettings) -> str:
    """Return a hash of the settings and the files behind them, which does not depend on where those lie.

    It makes no request and reads no large file, so only the hash of the tokens drawn proves that data is the same.
    """
    tasks = [
        [name, task.model_dump(mode="json", exclude={"path"}, exclude_defaults=True), _identify(task)]
        for name, task in data.tasks.items()
    ]
    return hashlib.sha256(json.dumps(tasks, sort_keys=True).encode()).hexdigest()


def pools(data: DataSettings, request: Request) -> dict[str, Pool]:
    """Return each task's rows. Every task is checked before any is read at length."""
    for name, task in data.tasks.items():
        _check_task(task, _finder(data, name, request))
    if sum(bool(task.written_by) for task in data.tasks.values()) > 1:
        raise QuantizeError("Two tasks that are written by the source would hold the same text. Keep one.")
    if data.may_fall_back:
        hub.require_reachable(data)
    # Writing takes long, so it waits until every other task has been read without fault.
    read = {name: _pool(data, name, request) for name, task in data.tasks.items() if not task.written_by}
    return {name: read.get(name) or _written(data.shares[name], request) for name in data.tasks}


def _written(share: float, request: Request) -> Pool:
    if request.author is None:
        raise QuantizeError(
            "Text that the source writes exists only in a run's calibration: it cannot be shown before, or scored on."
        )
    rows = []
    for written in request.author(math.ceil(share * request.samples) * request.seq_len):
        turns = ({"role": "user", "content": written["prompt"]}, {"role": "assistant", "content": written["answer"]})
        rows.append(Row("self", messages=turns))
    return Pool(tuple(rows), {"written_by": "source", "prompts": seeds.VERSION}, {"read": len(rows)})


def _finder(data: DataSettings, name: str, request: Request) -> ColumnFinder:
    if request.purpose == "scoring":
        return ColumnFinder(data.tasks[name])
    prefix = "data" if len(data.tasks) == 1 else f"data.tasks.{name}"
    return ColumnFinder(data.tasks[name], prefix + ".{key}={value}")


def _check_task(task: TaskSettings, finder: ColumnFinder) -> None:
    if task.hub and Path(task.hub).exists():
        raise QuantizeError(
            f"{task.hub} exists on this machine, and `datasets` would read it in place of the Hub's. "
            f"To read it, use {finder.key('path', task.hub)}; otherwise run from another folder."
        )
    if not task.path:
        return
    listed = local.listing(task.path)
    first = local.Listing(listed.root, listed.files[:1], listed.attached)
    for part in local.parts(first, finder)[:1]:
        with closing(entries.read(part, finder, _QUICK.seq_len, Counter())) as rows:
            seen = 0
            for seen, row in enumerate(islice(rows, _QUICK_ENTRIES), 1):  # noqa: B007
                if row:
                    return
        if seen < _QUICK_ENTRIES and part.is_whole_file and len(listed.files) == 1:
            raise _no_text(task)


def _no_text(task: TaskSettings) -> QuantizeError:
    name = task.path or task.hub or task.memory
    remedy = "A generator is empty once it has been read." if task.memory else "Give other data."
    return QuantizeError(f"{name} holds no text: it is empty, or all its rows are. {remedy}")


def _pool(data: DataSettings, name: str, request: Request) -> Pool:
    task, finder, warnings = data.tasks[name], _finder(data, name, request), []
    if task.builtin:
        return builtin.pool(task.builtin, request)
    lent: Rows | None = borrow(task.memory) if task.memory else None
    limit = scanning.scan_size(request, data.shares[name], is_local=bool(task.path or (lent and not lent.is_stream)))
    if task.path:
        listed = local.listing(task.path)
        parts = local.parts(listed, finder, limit)
        source = _describe(listed)
        if listed.skipped:
            warnings.append(f"skipped {some(map(listed.name, listed.skipped))}, being empty or of an unknown kind")
    elif lent:
        parts, source = lent.parts(), {"memory": "stream" if lent.is_stream else "rows"}
    else:
        parts, source = hub.open_set(task)
    scan = scanning.sample(parts, finder, request, limit)
    if not scan.rows:
        raise _no_text(task)
    if lent and lent.is_stream and scan.unfinished:
        warnings.append("only the beginning of the stream was sampled, so shuffle it if it is in any order")
    if heads := [part.path.name for part in scan.unfinished if part.path and part.is_whole_file]:
        warnings.append(
            f"only the beginning of {some(heads)} was sampled; an uncompressed .jsonl or .txt file, or a Parquet "
            "file with many row groups, is sampled from end to end"
        )
    if task.path and listed.attached and not any(row.images for row in scan.rows):
        warnings.append(f"no row names the folder's images; pick their column with {finder.key('image_column')}")
    warnings += _row_warnings(scan.counts, finder)
    source |= {"columns": sorted(finder.used), "read": "part" if scan.unfinished else "whole"}
    counts = {key: scan.counts[key] for key in ("read", "empty", "duplicate")}
    counts |= {outcome.value: scan.counts[outcome] for outcome in Outcome if scan.counts[outcome]}
    notes = tuple(f"Task {name}: {warning}." for warning in warnings)
    return Pool(tuple(scan.rows), source, counts, notes, dict(sorted(finder.unused.items())))


def _row_warnings(counts: Counter[str], finder: ColumnFinder) -> Iterator[str]:
    used = ", ".join(sorted(finder.used))
    if counts["empty"]:
        yield f"skipped rows with no text in {used} ({counts['empty']:,} in all)"
    if counts["duplicate"]:
        yield f"skipped rows that repeat another (at least {counts['duplicate']:,})"
    if counts["unasked"]:
        yield f"conversations with no user's turn were read as they are ({counts['unasked']:,} in all)"
    yield from (f"{note} ({counts[outcome]:,} in all)" for outcome, note in NOTES.items() if counts[outcome])
    if finder.unused:
        rows = counts["read"] + counts["empty"]
        places = (f"{name} ({count:,} of {rows:,} rows)" for name, count in sorted(finder.unused.items()))
        yield (
            f"read {used or 'the turns'}, and did not use the text in {some(places, 8)}. "
            f"To read other columns, set {finder.key('prompt_column')} and {finder.key('response_column')}"
        )


def _describe(listed: local.Listing) -> dict[str, Any]:
    if listed.root.is_dir():
        counts = {"files": len(listed.files), "skipped_files": len(listed.skipped)}
        return {"folder": listed.root.resolve().name} | ({"split": "train"} if listed.is_split else {}) | counts
    return {"file": listed.root.name}


def _identify(task: TaskSettings) -> object:
    """Return a checksum of built-in text, or each local file's name and size, with its hash if all are small."""
    if not task.path:
        return task.builtin and builtin.checksum(task.builtin)
    listed = local.listing(task.path)
    try:
        sizes = {path: path.stat().st_size for path in (*listed.files, *listed.attached)}
        is_small = sum(sizes.values()) <= _HASHED_BYTES
        return [[listed.name(path), size, file_sha256(path) if is_small else None] for path, size in sizes.items()]
    except OSError as error:
        raise QuantizeError(f"Cannot read {error.filename}: {error.strerror}. Check the file.") from None
