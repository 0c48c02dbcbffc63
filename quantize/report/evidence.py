"""KL by position, task scores and answers to the user's prompts, as rows and lines of plain text."""

import json
from collections import Counter

from quantize.jsonfile import Json
from quantize.records.metrics import Scoring
from quantize.report import long_answers
from quantize.report.facts import KL_COLUMNS, decimals, verdict_words
from quantize.report.terminal import figure, one_line, quoted_lines, say, table

POSITION_HEADER = ("position (tokens)", "tokens scored", *KL_COLUMNS)
TASK_HEADER = ("task", "metric", "items", "source", "checkpoint", "checkpoint minus source", "95% interval")
_LONG_CONTEXT = 256
_WORTH_A_LOOK = ("regression", "implausible", "loops")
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
    """Return a difference and its interval, with the same sign convention and the same decimal places."""
    mean, low, high = (difference[key] for key in ("mean", "low", "high"))
    spec = f"+.{decimals(mean, low, high)}f"
    return figure(mean, spec), "n/a" if low is None else f"{low:{spec}} to {high:{spec}}"


def prompt_tally(entries: list[Json]) -> str:
    counts = Counter(verdict_words(entry["verdict"]) for entry in entries)
    return (
        f"{len(entries)} of your own. " + ", ".join(f"{words}: {n}" for words, n in counts.most_common()).capitalize()
    )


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
    if scoring.long_answers:
        long_answers.print_example(scoring.long_answers)
    if entries := scoring.prompts:
        say("", f"Prompts   {prompt_tally(entries)}")
        for entry in [entry for entry in entries if entry["verdict"] in _WORTH_A_LOOK][:_MOST_SHOWN]:
            say("", f"{verdict_words(entry['verdict']).capitalize()}:")
            say(*quoted_lines("prompt", entry["prompt"]), *_answers(entry))


def print_answers(entry: Json) -> None:
    say(*_answers(entry))
    if entry["source"]:
        say("", one_line(_where_they_part(entry)))
    if entry["verdict"] == "implausible":
        say("The source finds the checkpoint's answer implausible.")
    if entry["verdict"] == "loops":
        say("The checkpoint's answer is caught in a loop.")


def _answers(entry: Json) -> list[str]:
    return [
        line
        for who in ("source", "checkpoint")
        if (answer := entry[who])
        for line in quoted_lines(who, answer["content"] + (" [...]" if answer["finish_reason"] == "length" else ""))
    ]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
