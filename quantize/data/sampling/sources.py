"""Where each task's rows come from."""

import hashlib
import json
import math
from collections import Counter
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from quantize.config.data import DataSettings, TaskSettings
from quantize.data.builtin import seeds
from quantize.data.builtin import text as builtin
from quantize.data.columns.layout import ColumnFinder
from quantize.data.readers import entries, hub, local
from quantize.data.request import Request
from quantize.data.rows import Pool, Row
from quantize.data.sampling import scanning
from quantize.errors import QuantizeError, some

_QUICK = Request("calibration", samples=1, seq_len=2, seed=0)
_QUICK_ENTRIES = 1000
_HASHED_BYTES = 2**26


def check(data: DataSettings) -> None:
    """Refuse local data that is missing, empty, of an unknown kind, or unreadable from its first row."""
    for name, task in data.tasks.items():
        _check_task(task, _finder(data, name, _QUICK))


def fingerprint(data: DataSettings) -> str:
    """A hash of the settings and the files behind them, which does not depend on where those lie.

    It makes no request and reads no large file, so only the hash of the tokens drawn proves that data is the same.
    """
    tasks = []
    for name, task in data.tasks.items():
        content: Any = None
        if task.builtin:
            content = builtin.checksum(task.builtin)
        elif task.path:
            content = _identify(local.listing(task.path))
        tasks.append([name, task.model_dump(mode="json", exclude={"path"}, exclude_defaults=True), content])
    return hashlib.sha256(json.dumps(tasks, sort_keys=True).encode()).hexdigest()


def pools(data: DataSettings, request: Request) -> dict[str, Pool]:
    """Each task's rows. Every task is checked before any is read at length."""
    for name, task in data.tasks.items():
        _check_task(task, _finder(data, name, request))
    if sum(bool(task.written_by) for task in data.tasks.values()) > 1:
        raise QuantizeError("Two tasks that are written by the source would hold the same text. Keep one.")
    found = {
        name: builtin.pool(task.builtin, request) if task.builtin else _pool(data, name, request)
        for name, task in data.tasks.items()
        if not task.written_by
    }
    return {name: found.get(name) or _written(data.shares[name], request) for name in data.tasks}


def _written(share: float, request: Request) -> Pool:
    if request.author is None:
        raise QuantizeError(
            "Text that the source writes exists only in a run's calibration: it cannot be shown before, or scored on."
        )
    rows = tuple(
        Row(
            "self",
            messages=({"role": "user", "content": one["prompt"]}, {"role": "assistant", "content": one["answer"]}),
        )
        for one in request.author(math.ceil(share * request.samples) * request.seq_len)
    )
    return Pool(rows, {"written_by": "source", "prompts": seeds.VERSION}, {"read": len(rows)})


def _finder(data: DataSettings, name: str, request: Request) -> ColumnFinder:
    if request.purpose == "scoring":
        return ColumnFinder(data.tasks[name], "`{key}: {value}` in a data .yaml")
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
    found = local.listing(task.path)
    first = local.Listing(found.root, found.files[:1], found.attached)
    for part in local.parts(first, finder, scan=2**62)[:1]:
        with closing(entries.read(part, finder, _QUICK.seq_len, Counter())) as rows:
            seen = 0
            for seen, row in enumerate(islice(rows, _QUICK_ENTRIES), 1):  # noqa: B007
                if row:
                    return
        if seen < _QUICK_ENTRIES and part.is_whole_file and len(found.files) == 1:
            raise _no_text(task)


def _no_text(task: TaskSettings) -> QuantizeError:
    return QuantizeError(f"{task.path or task.hub} holds no text: it is empty, or all its rows are. Give other data.")


def _pool(data: DataSettings, name: str, request: Request) -> Pool:
    task, finder, warnings = data.tasks[name], _finder(data, name, request), []
    limit = scanning.scan_size(request, data.shares[name], is_local=bool(task.path))
    if task.path:
        found = local.listing(task.path)
        parts = local.parts(found, finder, limit)
        source = _describe(found)
        if found.skipped:
            warnings.append(f"skipped {some(map(found.name, found.skipped))}, being empty or of an unknown kind")
    else:
        parts, source = hub.open_set(task)
    scan = scanning.sample(parts, finder, request, limit)
    if not scan.rows:
        raise _no_text(task)
    if heads := [part.path.name for part in scan.unfinished if part.path and part.is_whole_file]:
        warnings.append(
            f"only the beginning of {some(heads)} was sampled; an uncompressed .jsonl or .txt file, or a Parquet "
            "file with many row groups, is sampled from end to end"
        )
    if task.path and found.attached and not any(row.images for row in scan.rows):
        warnings.append(f"no row names the folder's images; pick their column with {finder.key('image_column')}")
    if scan.counts["empty"]:
        warnings.append(
            f"skipped rows with no text in {', '.join(sorted(finder.used))} ({scan.counts['empty']:,} in all)"
        )
    if scan.counts["duplicate"]:
        warnings.append(f"skipped rows that repeat another (at least {scan.counts['duplicate']:,})")
    if scan.counts["unasked"]:
        warnings.append(f"conversations with no user's turn were read as they are ({scan.counts['unasked']:,} in all)")
    warnings += entries.response_warnings(scan.counts)
    if finder.unused:
        warnings.append(_unused_text(finder, scan.counts["read"] + scan.counts["empty"]))
    source |= {"columns": sorted(finder.used), "read": "part" if scan.unfinished else "whole"}
    counts = {key: scan.counts[key] for key in ("read", "empty", "duplicate")} | entries.response_faults(scan.counts)
    notes = tuple(f"Task {name}: {warning}." for warning in warnings)
    return Pool(tuple(scan.rows), source, counts, notes, dict(sorted(finder.unused.items())))


def _unused_text(finder: ColumnFinder, rows: int) -> str:
    places = (f"{name} ({count:,} of {rows:,} rows)" for name, count in sorted(finder.unused.items()))
    return (
        f"read {', '.join(sorted(finder.used)) or 'the turns'}, and did not use the text in {some(places, 8)}. "
        f"To read other columns, set {finder.key('prompt_column')} and {finder.key('response_column')}"
    )


def _describe(found: local.Listing) -> dict[str, Any]:
    if found.root.is_dir():
        counts = {"files": len(found.files), "skipped_files": len(found.skipped)}
        return {"folder": found.root.resolve().name} | ({"split": "train"} if found.is_split else {}) | counts
    return {"file": found.root.name}


def _identify(found: local.Listing) -> list[Any]:
    """Each file's name and size, with its hash if all are small together."""
    try:
        stats = {path: path.stat() for path in (*found.files, *found.attached)}
        is_small = sum(stat.st_size for stat in stats.values()) <= _HASHED_BYTES
        return [
            [
                found.name(path),
                stat.st_size,
                hashlib.sha256(path.read_bytes()).hexdigest() if is_small else None,
            ]
            for path, stat in stats.items()
        ]
    except OSError as error:
        raise QuantizeError(f"Cannot read {error.filename}: {error.strerror}. Check the file.") from None
