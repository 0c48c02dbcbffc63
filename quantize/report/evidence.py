"""KL by position, task scores and answers to the user's prompts, as rows and lines of plain text."""

import json
from collections import Counter

from quantize.jsonfile import Json
from quantize.report.terminal import figure, one_line, quoted_lines, say, table

POSITION_HEADER = ("position", "tokens", "KL", "std. error")
TASK_HEADER = ("task", "metric", "items", "source", "checkpoint", "difference", "95% interval")
_LONG_CONTEXT = 256
_WORTH_A_LOOK = ("regression", "implausible")
_MOST_SHOWN = 5


def position_rows(scores: Json) -> list[tuple[str, ...]]:
    """None for short samples, or for scores of an earlier release."""
    spans = scores.get("positions", ())
    return [
        (
            f"{one['first']:,}-{one['last']:,}",
            f"{one['tokens']:,}",
            figure(one["kl"], ".4f"),
            figure(one["kl_stderr"], ".4f"),
        )
        for one in (spans if spans and spans[-1]["last"] >= _LONG_CONTEXT else ())
    ]


def task_rows(result: Json) -> list[tuple[str, ...]]:
    return [
        (
            *(row["task"], row["metric"], figure(row["items"], ","), figure(row["source"], ".4f")),
            *(figure(row["checkpoint"], ".4f"), figure(row["difference"]["mean"], "+.4f"), interval(row["difference"])),
        )
        for row in result.get("task_scores", {}).get("rows", ())
    ]


def interval(difference: Json) -> str:
    return "n/a" if difference["low"] is None else f"{difference['low']:+.4f} to {difference['high']:+.4f}"


def prompt_tally(entries: list[Json]) -> str:
    counts = Counter(entry["verdict"].replace("_", " ") for entry in entries)
    return f"{len(entries)} of your own: " + ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())


def parting(entry: Json) -> str:
    if not (where := entry["parting"]):
        return f"The answers are the same, over {entry['checkpoint']['tokens']:,} tokens."
    theirs, ours = where["source"], where["checkpoint"]
    after = f", after {_quoted('...' * (len(where['after']) > 40) + where['after'][-40:])}" if where["after"] else ""
    chances = [figure(one["source_probability"], ".1%") for one in (theirs, ours)]
    return (
        f"They part at token {where['token']:,}{after}: the source writes {_quoted(theirs['text'])} and the checkpoint "
        f"{_quoted(ours['text'])}. The source gives those {chances[0]} and {chances[1]}."
    )


def print_evidence(result: Json) -> None:
    if rows := position_rows(result["scores"]):
        say("")
        table(POSITION_HEADER, rows)
    if rows := task_rows(result):
        say("")
        table(TASK_HEADER, rows, left=2)
    if entries := result.get("prompts"):
        say("", f"Prompts   {prompt_tally(entries)}")
        for entry in [entry for entry in entries if entry["verdict"] in _WORTH_A_LOOK][:_MOST_SHOWN]:
            say("", *quoted_lines(entry["verdict"], entry["prompt"]), *_answers(entry))


def print_answers(entry: Json) -> None:
    say(*_answers(entry))
    if entry["source"]:
        say("", one_line(parting(entry)))
    if entry["verdict"] == "implausible":
        say("The source finds the checkpoint's answer implausible.")


def _answers(entry: Json) -> list[str]:
    return [
        line
        for who in ("source", "checkpoint")
        if (answer := entry[who])
        for line in quoted_lines(who, answer["content"] + " [...]" * (answer["finish_reason"] == "length"))
    ]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
