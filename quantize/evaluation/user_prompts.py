"""The user's own prompts, answered by a checkpoint and by its source."""

import math
import re
from collections.abc import Callable, Sequence
from statistics import fmean

from quantize.data import Encoder
from quantize.data.prompts import Prompt
from quantize.evaluation.fixture_prompts import UNPRINTABLE
from quantize.evaluation.generation import Answer, Speaker
from quantize.jsonfile import Json
from quantize.progress import progress
from quantize.source.weights import Weights

_AT_ONCE = 8
_IMPLAUSIBLE = 3.0
"""In nats a token: the source finds each token of such an answer 20 times less likely than one of its own."""


def answer_prompts(
    source: Weights | None,
    quantized: Weights,
    prompts: Sequence[Prompt],
    encoder: Encoder,
    most: int,
    load: Callable[[Weights], Speaker],
) -> list[Json]:
    """For each prompt both answers, where they part, and a verdict. One model is in memory at a time."""
    ours = _answers("Answering with the checkpoint", load(quantized), prompts, most)
    entries: list[Json] = [
        {"prompt": prompt.text, "expected": prompt.expected, "checkpoint": _described(answer, encoder)}
        for prompt, answer in zip(prompts, ours, strict=True)
    ]
    if source is None:
        return [entry | dict.fromkeys(("source", "parting", "implausibility", "verdict")) for entry in entries]
    speaker = load(source)
    theirs = _answers("Answering with the source", speaker, prompts, most)
    for entry, prompt, mine, original in zip(entries, prompts, ours, theirs, strict=True):
        is_same = mine.tokens == original.tokens
        judged = original.log_probabilities if is_same else speaker.log_probabilities(prompt.tokens, mine.tokens)
        gap = fmean(original.log_probabilities) - fmean(judged)
        is_sound = mine.is_finite and gap < _IMPLAUSIBLE
        entry["source"] = _described(original, encoder)
        entry["parting"] = None if is_same else _parting(mine, original, judged, encoder)
        entry["implausibility"] = gap if math.isfinite(gap) else None
        entry["verdict"] = _verdict(entry, is_sound)
    return entries


def _answers(label: str, speaker: Speaker, prompts: Sequence[Prompt], most: int) -> list[Answer]:
    groups = ([prompt.tokens for prompt in prompts[at : at + _AT_ONCE]] for at in range(0, len(prompts), _AT_ONCE))
    with progress(label, len(prompts)) as advance:
        return [answer for group in groups for answer in speaker.answer(group, most, advance)]


def _described(answer: Answer, encoder: Encoder) -> Json:
    return {"content": answer.text(encoder), "tokens": len(answer.tokens), "finish_reason": answer.finish_reason}


def _parting(mine: Answer, original: Answer, judged: list[float], encoder: Encoder) -> Json:
    """The first token that differs, with the source's probability of each choice: close ones mean a near tie."""
    pairs = enumerate(zip(mine.tokens, original.tokens, strict=False))
    at = next((at for at, (a, b) in pairs if a != b), min(len(mine.tokens), len(original.tokens)) - 1)

    def choice(answer: Answer, by_source: list[float]) -> Json:
        chance = math.exp(by_source[at])
        return {"text": encoder.spelling([answer.tokens[at]]), "source_probability": chance if chance >= 0 else None}

    return {
        "token": at + 1,
        "after": encoder.spelling(mine.tokens[:at]),
        "source": choice(original, original.log_probabilities),
        "checkpoint": choice(mine, judged),
    }


def _verdict(entry: Json, is_sound: bool) -> str:
    if entry["expected"] is None:
        return "implausible" if not is_sound else "differs" if entry["parting"] else "same"
    if is_sound and _holds(entry["checkpoint"]["content"], entry["expected"]):
        return "passed"
    if _holds(entry["source"]["content"], entry["expected"]):
        return "regression"
    return "source_fails_too" if is_sound else "implausible"


def _holds(answer: str, expected: str) -> bool:
    """In any case and spacing, and not as part of a longer word or number."""
    words = r"\s+".join(map(re.escape, expected.casefold().split()))
    pattern = rf"(?<![a-z0-9])(?<!\d[.,]){words}(?![a-z0-9]|[.,]\d)"
    # The last character may have been cut in two.
    return not UNPRINTABLE.search(answer.rstrip("\ufffd")) and bool(re.search(pattern, answer.casefold()))
