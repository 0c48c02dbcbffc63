"""Says whether a checkpoint is good, and sets its KL beside those of known formats."""

import math
from bisect import bisect_right
from collections.abc import Collection
from pathlib import PurePath
from typing import NamedTuple

from quantize.planning.advice import measured
from quantize.records.metrics import Scoring
from quantize.report import agreement, facts, long_answers
from quantize.report.terminal import counted, figure


class Grade(NamedTuple):
    word: str
    meaning: str
    colour: str  # a CSS class of the report


GRADES = (
    Grade("Very good", "it predicts almost as the source does", "fine"),
    Grade("Good", "it stays close to the source", "fine"),
    Grade("Fair", "it differs noticeably from the source, so try it on your own task", "open"),
    Grade("Poor", "it differs much from the source, so expect worse answers", "bad"),
)
# Where each grade ends. These are a judgement: 8-bit formats measure under the first, and good 4-bit ones the second.
_KL_LIMITS = (0.03, 0.1, 0.3)
_BROKEN_SHARE = 1 / 8  # of a set of prompts. Each such share that the checkpoint breaks rules out one more grade.
_BROKEN = ("regression", "implausible", "loops")
# Where each grade ends, in the share of the long answers that the checkpoint loses beyond those that its source loses.
_LOST_LIMITS = (2 / 24, 3 / 24, 5 / 24)
_FEW_TOKENS = 1000
_OWN = "prompts of yours"

KNOWN_FORMATS = {
    "gguf_q8_0": "GGUF Q8_0",
    "fp8_dynamic": "FP8",
    "gguf_q4_k_m": "GGUF Q4_K_M",
    "int4": "INT4 weights",
    "nvfp4": "NVFP4 weights and activations",
}
SCALE_HEADER = ("beside known formats", "measured on", "KL (nats)")
SCALE_CAUTION = "Those are our recipes on small models and other text, so they are only a rough scale for yours."
OURS = "this checkpoint"


def grade(scoring: Scoring) -> Grade | None:
    """Return the worst of the grades that the KL and the answers allow. A scoring that failed has none."""
    if scoring.failure or scoring.scores.kl is None:
        return None
    by_prompts = map(_rank, _prompt_sets(scoring).values())
    return GRADES[max(bisect_right(_KL_LIMITS, scoring.scores.kl), _rank_by_loops(scoring), *by_prompts)]


def headline(scoring: Scoring) -> str:
    """Return the grade with its reason, or the failure."""
    if scoring.agreement and not scoring.failure:
        return agreement.headline(scoring.agreement)
    if (given := grade(scoring)) is None:
        return str(scoring.failure)
    if scoring.long_answers and (rank := _rank_by_loops(scoring)) and GRADES[rank] == given:
        return f"{given.word}: {long_answers.reason(scoring.long_answers)}."
    deciding = [
        f"{_broken(verdicts)} of {len(verdicts)} {name}"
        for name, verdicts in _prompt_sets(scoring).items()
        if _broken(verdicts) and GRADES[_rank(verdicts)] == given
    ]
    if deciding:
        return f"{given.word}: it answers {' and '.join(deciding)} worse than the source does."
    return f"{given.word}: {given.meaning}."


def grounds(scoring: Scoring) -> list[str]:
    """Return the sentences that the grade rests on."""
    scores, lines = scoring.scores, []
    if scores.kl is not None:
        error = "" if scores.kl_stderr is None else f" (standard error {facts.nats(scores.kl_stderr)})"
        lines += [
            f"It picks the source's next token {figure(scores.top1_agreement, '.1%')} of the time.",
            f"Its KL divergence from the source is {facts.nats(scores.kl)} nats a token{error}. 0 is no change.",
        ]
    lines += doubts(scoring)
    if scoring.agreement:
        return [*agreement.grounds(scoring.agreement), *lines]
    tally = f"Test prompts: {facts.fixture_tally(scoring.fixtures)}."
    lines.append(tally if scoring.fixtures else "The test prompts were not run.")
    if scoring.long_answers:
        lines += long_answers.grounds(scoring.long_answers)
    if own := _prompt_sets(scoring)[_OWN]:
        lines.append(f"Your own prompts: {_broken(own)} of {len(own)} answered clearly worse than by the source.")
    return lines


def doubts(scoring: Scoring) -> list[str]:
    """Return a sentence on each reason not to rely on the scores."""
    scores, lines = scoring.scores, []
    if scores.tokens < _FEW_TOKENS:
        lines.append(f"That is from only {counted(scores.tokens, 'token')}, too few to rely on.")
    if any(facts.FLATTERED in warning for warning in scoring.warnings):
        lines.append("Some of the scoring text was also calibration text, which flatters these figures.")
    if scoring.images == 0:
        lines.append("No image was scored, so this says nothing of how it sees.")
    return lines


def scale_rows(kl: float, recipe: str | None = None) -> list[tuple[str, str, str]]:
    """Return the checkpoint among the known formats, least KL first. A shipped `recipe` adds its own figure."""
    names, known = KNOWN_FORMATS | ({recipe: f"recipe {recipe}, as shipped"} if recipe else {}), measured()
    rows = [
        (known[name]["kl"], KNOWN_FORMATS.get(name, label), PurePath(known[name]["model"]).name)
        for name, label in names.items()
        if name in known and known[name]["kl"] is not None
    ]
    return [(label, model, facts.nats(value)) for value, label, model in sorted([*rows, (kl, OURS, "")])]


def _prompt_sets(scoring: Scoring) -> dict[str, Collection[str]]:
    own = [entry["verdict"] for entry in scoring.prompts or ()]
    return {"test prompts": scoring.fixtures.values(), _OWN: own}


def _rank_by_loops(scoring: Scoring) -> int:
    """Return the position of the best grade that the long answers leave."""
    if not (long := scoring.long_answers):
        return 0
    return bisect_right(_LOST_LIMITS, (long.lost("checkpoint") - long.lost("source")) / len(long.answers))


def _broken(verdicts: Collection[str]) -> int:
    return sum(verdict in _BROKEN for verdict in verdicts)


def _rank(verdicts: Collection[str]) -> int:
    """Return the position of the best grade that these prompts leave."""
    return min(math.ceil(_broken(verdicts) / max(len(verdicts), 1) / _BROKEN_SHARE), len(GRADES) - 1)
