"""The user's own prompts, answered by a checkpoint and by its source."""

import math
import re
from collections.abc import Callable, Sequence
from statistics import fmean

from quantize.data import Encoder
from quantize.data.prompts import Prompt
from quantize.evaluation.fixture_prompts import UNPRINTABLE
from quantize.evaluation.generation import Answer, TextGenerator
from quantize.evaluation.loops import LoopFinder
from quantize.jsonfile import Json
from quantize.progress import progress
from quantize.source.weights import Weights

_AT_ONCE = 8
_IMPLAUSIBLE = 3.0  # nats a token: the source finds such an answer's tokens 20 times less likely than its own


def answer_prompts(
    source: Weights | None,
    quantized: Weights,
    prompts: Sequence[Prompt],
    encoder: Encoder,
    max_tokens: int,
    load: Callable[[Weights], TextGenerator],
) -> list[Json]:
    """Return, for each prompt, both answers, where they part, and a verdict. One model is in memory at a time."""
    ours = _answers("Answering with the checkpoint", load(quantized), prompts, max_tokens)
    entries: list[Json] = [
        {"prompt": prompt.text, "expected": prompt.expected, "checkpoint": _described(answer, encoder)}
        for prompt, answer in zip(prompts, ours, strict=True)
    ]
    if source is None:
        return [entry | dict.fromkeys(("source", "parting", "implausibility", "verdict")) for entry in entries]
    model, loops = load(source), LoopFinder(encoder.spelling)
    theirs = _answers("Answering with the source", model, prompts, max_tokens)
    for entry, prompt, answer, original in zip(entries, prompts, ours, theirs, strict=True):
        is_same = answer.tokens == original.tokens
        judged = original.log_probabilities if is_same else model.log_probabilities(prompt.tokens, answer.tokens)
        gap = fmean(original.log_probabilities) - fmean(judged)
        is_sound = answer.is_finite and gap < _IMPLAUSIBLE
        entry["source"] = _described(original, encoder)
        entry["parting"] = None if is_same else _first_difference(answer, original, judged, encoder)
        entry["implausibility"] = gap if math.isfinite(gap) else None
        only_ours_loops = not answer.has_ended and loops(answer.tokens) and not loops(original.tokens)
        entry["verdict"] = "loops" if is_sound and only_ours_loops else _verdict(entry, is_sound)
    return entries


def _answers(label: str, model: TextGenerator, prompts: Sequence[Prompt], max_tokens: int) -> list[Answer]:
    groups = ([prompt.tokens for prompt in prompts[at : at + _AT_ONCE]] for at in range(0, len(prompts), _AT_ONCE))
    with progress(label, len(prompts)) as advance:
        return [answer for group in groups for answer in model.answer(group, max_tokens, advance)]


def _described(answer: Answer, encoder: Encoder) -> Json:
    return {"content": answer.text(encoder), "tokens": len(answer.tokens), "finish_reason": answer.finish_reason}


def _first_difference(answer: Answer, original: Answer, judged: list[float], encoder: Encoder) -> Json:
    """Describe the first token that differs, with the source's probability of each choice, which shows a near tie."""
    steps = enumerate(zip(answer.tokens, original.tokens, strict=False))
    at = next((at for at, (a, b) in steps if a != b), min(len(answer.tokens), len(original.tokens)) - 1)

    def choice(chosen: Answer, by_source: list[float]) -> Json:
        chance = math.exp(by_source[at])
        return {"text": encoder.spelling([chosen.tokens[at]]), "source_probability": chance if chance >= 0 else None}

    return {
        "token": at + 1,
        "after": encoder.spelling(answer.tokens[:at]),
        "source": choice(original, original.log_probabilities),
        "checkpoint": choice(answer, judged),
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
    """Return whether the answer holds `expected`, in any case and spacing, and not within a longer word or number."""
    words = r"\s+".join(map(re.escape, expected.casefold().split()))
    pattern = rf"(?<![a-z0-9])(?<!\d[.,]){words}(?![a-z0-9]|[.,]\d)"
    # The last character may have been cut in two.
    return not UNPRINTABLE.search(answer.rstrip("\ufffd")) and bool(re.search(pattern, answer.casefold()))
