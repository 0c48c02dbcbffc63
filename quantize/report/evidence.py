"""KL by position, task scores and answers to the user's prompts, as rows and lines of plain text."""

import json
from collections import Counter

from quantize.jsonfile import Json
from quantize.records.metrics import Scoring
from quantize.report.terminal import figure, one_line, quoted_lines, say, table

POSITION_HEADER = ("position", "tokens", "KL", "std. error")
TASK_HEADER = ("task", "metric", "items", "source", "checkpoint", "difference", "95% interval")
_LONG_CONTEXT = 256
_WORTH_A_LOOK = ("regression", "implausible")
_MOST_SHOWN = 5


def position_rows(scoring: Scoring) -> list[tuple[str, ...]]:
    """Return the KL by position, unless the samples are short."""
    if not (spans := scoring.scores.positions) or spans[-1].last < _LONG_CONTEXT:
        return []
    return [
        (f"{span.first:,}-{span.last:,}", f"{span.tokens:,}", figure(span.kl, ".4f"), figure(span.kl_stderr, ".4f"))
        for span in spans
    ]


def task_rows(scoring: Scoring) -> list[tuple[str, ...]]:
    rows = []
    for row in scoring.task_scores["rows"] if scoring.task_scores else ():
        scores, gap = (figure(row[model], ".4f") for model in ("source", "checkpoint")), row["difference"]
        rows.append((row["task"], row["metric"], figure(row["items"], ","), *scores, *difference_cells(gap)))
    return rows


def difference_cells(difference: Json) -> tuple[str, str]:
    return figure(difference["mean"], "+.4f"), interval(difference)


def interval(difference: Json) -> str:
    return "n/a" if difference["low"] is None else f"{difference['low']:+.4f} to {difference['high']:+.4f}"


def prompt_tally(entries: list[Json]) -> str:
    counts = Counter(entry["verdict"].replace("_", " ") for entry in entries)
    return f"{len(entries)} of your own: " + ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())


def _where_they_part(entry: Json) -> str:
    if not (where := entry["parting"]):
        return f"The answers are the same, over {entry['checkpoint']['tokens']:,} tokens."
    theirs, ours = where["source"], where["checkpoint"]
    shared = where["after"] if len(where["after"]) <= 40 else f"...{where['after'][-40:]}"
    after = f", after {_quoted(shared)}" if shared else ""
    chances = [figure(choice["source_probability"], ".1%") for choice in (theirs, ours)]
    return (
        f"They part at token {where['token']:,}{after}: the source writes {_quoted(theirs['text'])} and the checkpoint "
        f"{_quoted(ours['text'])}. The source gives those {chances[0]} and {chances[1]}."
    )


def print_evidence(scoring: Scoring) -> None:
    if rows := position_rows(scoring):
        say("")
        table(POSITION_HEADER, rows)
    if rows := task_rows(scoring):
        say("")
        table(TASK_HEADER, rows, left=2)
    if entries := scoring.prompts:
        say("", f"Prompts   {prompt_tally(entries)}")
        for entry in [entry for entry in entries if entry["verdict"] in _WORTH_A_LOOK][:_MOST_SHOWN]:
            say("", *quoted_lines(entry["verdict"], entry["prompt"]), *_answers(entry))


def print_answers(entry: Json) -> None:
    say(*_answers(entry))
    if entry["source"]:
        say("", one_line(_where_they_part(entry)))
    if entry["verdict"] == "implausible":
        say("The source finds the checkpoint's answer implausible.")


def _answers(entry: Json) -> list[str]:
    return [
        line
        for who in ("source", "checkpoint")
        if (answer := entry[who])
        for line in quoted_lines(who, answer["content"] + (" [...]" if answer["finish_reason"] == "length" else ""))
    ]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
