"""What the summary, the report and the card say of the long answers."""

from typing import Literal

from quantize.records.metrics import LongAnswerPair, LongAnswers
from quantize.report.terminal import quoted_lines, say

WORDS = {"ends": "It ends.", "loops": "It loops.", "never_ends": "It never ends."}
HEADER = ("answers of", "end", "loop", "never end")
_TAIL = 240  # characters of an answer, on the terminal


def method(long: LongAnswers) -> str:
    return (
        f"Both models answered {len(long.answers)} prompts with their likeliest token at each step. An answer is lost "
        f"if it loops, saying the same thing three times in a row, or has not ended after {long.max_tokens:,} tokens."
    )


def rows(long: LongAnswers) -> list[tuple[str, ...]]:
    endings = {"this checkpoint": long.endings("checkpoint"), "the source": long.endings("source")}
    return [(whose, *(str(counts[ending]) for ending in WORDS)) for whose, counts in endings.items()]


def reason(long: LongAnswers) -> str:
    """Return the clause that explains a grade which the long answers have decided."""
    ours, theirs = long.lost("checkpoint"), long.lost("source")
    return f"it loops or never ends in {ours} of {len(long.answers)} long answers, and the source in {theirs}"


def grounds(long: LongAnswers) -> list[str]:
    def tally(whose: Literal["source", "checkpoint"]) -> str:
        endings = long.endings(whose)
        return f"loops in {endings['loops']} and runs past {long.max_tokens:,} tokens in {endings['never_ends']}"

    lines = [f"Long answers: of {len(long.answers)}, it {tally('checkpoint')}. The source {tally('source')}."]
    if 2 * long.lost("source") > len(long.answers):
        lines.append("The source loses most of them itself, so they say little of this checkpoint.")
    return lines


def worst_first(long: LongAnswers) -> list[LongAnswerPair]:
    return sorted(long.answers, key=lambda pair: (not _is_broken(pair), pair.checkpoint.ending != "loops"))


def print_example(long: LongAnswers) -> None:
    """Show the end of one answer that only the checkpoint loses, if there is one."""
    if _is_broken(pair := worst_first(long)[0]):
        content = pair.checkpoint.content
        tail = content if len(content) <= _TAIL else f"[...] {content[-_TAIL:]}"
        say("", f"A long answer that only the source finishes. {WORDS[pair.checkpoint.ending]}")
        say(*quoted_lines("prompt", pair.prompt), *quoted_lines("checkpoint", " ".join(tail.split())))


def _is_broken(pair: LongAnswerPair) -> bool:
    return pair.source.ending == "ends" != pair.checkpoint.ending
