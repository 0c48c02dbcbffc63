"""The fixtures, answered greedily by a checkpoint and by its source: a smoke test."""

import gc
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch

from quantize.check.prompts import FIXTURES, Fixture
from quantize.data import Encoder
from quantize.engine.model.decoding import Decoder
from quantize.engine.model.resident import load_resident
from quantize.export.base import Native, Step
from quantize.export.registry import EXPORTS
from quantize.jsonfile import Json
from quantize.progress import progress
from quantize.source.matrices import text_config
from quantize.source.weights import Weights

_READER = "quantize's reader"
# In weights times tokens. MLX on an x86 CPU does about a billion a second.
_SLOW_BUDGET = 25e9
_SLOW_BUDGET_FOR_ONE = 60e9
_NEW_TOKENS = 24


@dataclass(frozen=True)
class _Alone:
    """A format's own loader, as a `Decoder` of one row."""

    step: Step

    def __call__(self, rows: Sequence[Sequence[int]]) -> torch.Tensor:
        return self.step(rows[0])[None]

    def keep(self, rows: Sequence[int]) -> None:
        """The row is never dropped while it is asked."""


def answer_fixtures(
    label: str, weights: Weights, encoder: Encoder, device: torch.device, trust_remote_code: bool = False
) -> Json:
    """By fixture: the answer, whether it passes, and what ran the model."""
    gc.collect()  # hooks tie a model in cycles, and this one needs the memory of the last
    asked, native, answers = [(one, encoder.prompt(_messages(one))) for one in FIXTURES], _native(weights), []
    with progress(label, len(asked)) as advance:
        model = load_resident(weights, device, trust_remote_code, holds_experts=device.type != "cpu")
        ends = model.generation_config.eos_token_id
        stops = {*(ends if isinstance(ends, list) else [ends]), encoder.tokenizer.eos_token_id}
        share = _native_share(native, weights, [prompt for _, prompt in asked]) if native else 0
        rounds: list[tuple[Decoder | _Alone, list[tuple[Fixture, list[int]]], str]] = []
        rounds += [(_Alone(native.converse()), [one], native.name) for one in asked[:share] if native]
        rounds += [(Decoder(model), asked[share:], _READER)] if asked[share:] else []
        for step, some, backend in rounds:
            answers += [answer | {"backend": backend} for answer in _answer(step, encoder, some, stops, advance)]
    return {fixture.id: answer for fixture, answer in zip(FIXTURES, answers, strict=True)}


def judge_fixtures(ours: Json, theirs: Json) -> Json:
    """The keys that validation.json gets, from the checkpoint's answers and its source's."""
    generation = []
    for fixture in FIXTURES:
        entry = {"id": fixture.id, "messages": _messages(fixture), "expected": fixture.expected, **ours[fixture.id]}
        original = theirs[fixture.id]
        verdict = "passed" if entry["passed"] else "regression" if original["passed"] else "source_fails_too"
        generation.append(entry | {"source_content": original["content"], "verdict": verdict})
    return {
        "generation": generation,
        "generation_backends": dict(Counter(entry["backend"] for entry in generation)),
        "functional_passed": sum(entry["passed"] for entry in generation),
        "functional_total": len(generation),
        "functional_regressions": sum(entry["verdict"] == "regression" for entry in generation),
        "all_generation_logits_finite": all(e["full_vocab_finite_logit_checks"] == e["tokens"] for e in generation),
    }


def _messages(fixture: Fixture) -> list[dict[str, str]]:
    return [{"role": "user", "content": fixture.prompt}]


def _native(weights: Weights) -> Native | None:
    exports = (
        export for export in EXPORTS.values() if weights.packed and export.recognises(weights.files, weights.config)
    )
    return next((export.native(weights) for export in exports), None)


def _native_share(native: Native, weights: Weights, prompts: Sequence[Sequence[int]]) -> int:
    """How many fixtures the format's own loader answers. It depends on the model's size, never on a clock."""
    if not native.is_slow:
        return len(FIXTURES)
    routed = text_config(weights.config).get("num_experts_per_tok", 1)
    used = (m for m in weights.matrices.values() if m.role != "embedding" and (not m.expert or m.expert.index < routed))
    size = sum(math.prod(matrix.shape) for matrix in used)
    costs = list(accumulate(size * (len(ids) + _NEW_TOKENS) for ids in prompts))
    return sum(cost <= _SLOW_BUDGET for cost in costs) or int(costs[0] <= _SLOW_BUDGET_FOR_ONE)


def _answer(
    step: Decoder | _Alone,
    encoder: Encoder,
    asked: Sequence[tuple[Fixture, Sequence[int]]],
    stops: set[int],
    advance: Callable[[float], None],
) -> list[Json]:
    """Greedy answers to several prompts at once. One that has ended leaves the batch."""
    started, rows = time.monotonic(), [prompt for _, prompt in asked]
    answers: list[list[int]] = [[] for _ in asked]
    finite, seconds = [0] * len(asked), [0.0] * len(asked)
    going = list(range(len(asked)))
    for _ in range(_NEW_TOKENS):
        for row, logits in zip(going, step(rows) if going else (), strict=True):
            answers[row].append(int(logits.argmax()))
            finite[row] += bool(logits.isfinite().all())
            seconds[row] = round(time.monotonic() - started, 2)
        places = [place for place, row in enumerate(going) if answers[row][-1] not in stops]
        if 0 < len(places) < len(going):
            step.keep(places)
        going = [going[place] for place in places]
        rows = [answers[row][-1:] for row in going]
        advance(len(asked) / _NEW_TOKENS)
    contents = [encoder.tokenizer.decode(tokens, skip_special_tokens=True).strip() for tokens in answers]
    return [
        {
            "content": content,
            "passed": checks == len(tokens) and fixture.accepts(content),
            "finish_reason": "stop" if tokens[-1] in stops else "length",
            "tokens": len(tokens),
            "full_vocab_finite_logit_checks": checks,
            "seconds": elapsed,
        }
        for (fixture, _), content, tokens, checks, elapsed in zip(
            asked, contents, answers, finite, seconds, strict=True
        )
    ]
