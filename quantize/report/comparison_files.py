"""Presents a comparison of runs: as a table on the terminal, as JSON, as CSV and as a page."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from quantize.jsonfile import Json
from quantize.report import facts
from quantize.report.comparison import Group
from quantize.report.pages import REPORT, is_page, require_replaceable, write_page, write_text
from quantize.report.terminal import figure, one_line, say, size, table

CSV = "comparison.csv"
_SCORE_COLUMNS = (*facts.KL_COLUMNS, facts.AGREEMENT_COLUMN, "perplexity")
_HEADER = ("#", "run", "unbeaten", "size", "bits a weight", *_SCORE_COLUMNS, "time", "peak memory")
# Those that fit in 80 columns.
_ON_THE_TERMINAL = ("unbeaten", "run", "size", "bits a weight", "KL (nats)", "perplexity", "time", "peak memory")
_FIELDS = ["model", "recipe", "export", "size_bytes", "bits_per_weight", "kl", "kl_stderr", "top1_agreement"]
_FIELDS += ["perplexity", "source_perplexity", "seconds", "peak_memory_bytes", "source_id", "text_id", "folder"]
_CSV_START = b'"group","run","pareto",'
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]")


def check_destination(folder: Path) -> None:
    require_replaceable(folder, {REPORT: lambda page: is_page(page, "comparison"), CSV: _is_sheet})


def records(groups: Sequence[Group]) -> list[Json]:
    """Return a record for each run. Scores compare only within a `group`, and `pareto` is None without scores."""
    return [
        {"group": number, "run": label, "pareto": None if run.kl is None else at in group.front}
        | {field: getattr(run, field) for field in _FIELDS}
        for number, group in enumerate(groups, 1)
        for at, (label, run) in enumerate(zip(group.labels, group.entries, strict=True))
    ]


def write_comparison(folder: Path, groups: Sequence[Group], left_out: Sequence[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    sheet, rows = io.StringIO(), records(groups)
    csv.writer(sheet, quoting=csv.QUOTE_NONNUMERIC).writerows([rows[0], *(map(_cell, row.values()) for row in rows)])
    write_text(folder / CSV, sheet.getvalue())
    shown = [(group, cells, _chart(group, cells)) for group, cells in _tables(groups)]
    write_page(folder, "comparison", groups=shown, header=_HEADER, verdict=_verdict(groups), left_out=left_out)


def print_comparison(folder: Path, groups: Sequence[Group], left_out: Sequence[str]) -> None:
    for group, rows in _tables(groups):
        say("", one_line(f"{group.model}. {group.detail}."))
        columns = [_HEADER.index(title) for title in _ON_THE_TERMINAL]
        table(["", *_ON_THE_TERMINAL[1:]], ([row[at] for at in columns] for row in rows), left=2)
    if groups:
        say("", one_line(_verdict(groups)))
    if left_out:
        say("", *map(one_line, left_out))
    if groups:
        say("", f"Table     {folder / CSV}", f"Report    {folder / REPORT}")


def _is_sheet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_CSV_START)) == _CSV_START


def _cell(value: object) -> object:
    """An apostrophe keeps a spreadsheet from reading text as a formula."""
    if not isinstance(value, str):
        return value
    return f"'{one_line(value)}" if _FORMULA.match(value) else one_line(value)


def _tables(groups: Sequence[Group]) -> Iterator[tuple[Group, list[list[str]]]]:
    numbers = itertools.count(1)
    for group in groups:
        rows = []
        for at, (label, run) in enumerate(zip(group.labels, group.entries, strict=True)):
            row = [str(next(numbers)), label, "*" if at in group.front else "", size(run.size_bytes)]
            row += [f"{run.bits_per_weight:.2f}", figure(run.kl, ".4f"), figure(run.kl_stderr, ".4f")]
            row += [figure(run.top1_agreement, ".1%"), figure(run.perplexity, ",.2f")]
            rows.append([*row, facts.duration(run.seconds), size(run.peak_memory_bytes)])
        yield group, rows


def _verdict(groups: Sequence[Group]) -> str:
    scored = [group for group in groups if group.front]
    if not scored:
        return "No run has scores, so none can be called better. `quantize eval DIR` scores one."
    if len(scored) > 1:
        return (
            f"These runs fall into {len(scored)} groups that differ in source or in scoring text. "
            "Scores do not compare across them. A * marks a run that none in its group beats in both size and KL."
        )
    (group,) = scored
    count = sum(run.kl is not None for run in group.entries)
    smallest, closest = (group.labels[group.front[end]] for end in (0, -1))
    ends = f"The smallest is {smallest}, and the closest to the source is {closest}"
    if group.entries[group.front[0]].kl == group.entries[group.front[-1]].kl:
        ends = f"None is smaller or closer to the source than {smallest}"
    return f"{ends}. A * marks a run that no other beats in both size and KL: {len(group.front)} of {count} scored."


def _chart(group: Group, rows: Sequence[Sequence[str]]) -> str | None:
    if not group.front:
        return None
    from quantize.report import charts  # matplotlib takes a while to import

    scored = ((at, run, run.kl) for at, run in enumerate(group.entries) if run.kl is not None)
    points = [(rows[at][0], run.size_bytes, kl, run.kl_stderr or 0.0, at in group.front) for at, run, kl in scored]
    return charts.front(points)
