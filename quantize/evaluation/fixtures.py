"""The fixtures, answered greedily by a checkpoint: a smoke test. Its source is asked those that it fails."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch

from quantize.data import Encoder
from quantize.evaluation.fixture_prompts import FIXTURES, Fixture
from quantize.evaluation.generation import Answer, TextGenerator
from quantize.formats.base import Native, Step
from quantize.formats.registry import EXPORTS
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
class _NativeDecoder:
    """Wraps a format's own loader as a `Decoder` of one row."""

    step: Step

    def __call__(self, rows: Sequence[Sequence[int]]) -> torch.Tensor:
        return self.step(rows[0])[None]

    def keep(self, rows: Sequence[int]) -> None:
        """The row is never dropped while it is asked."""


def answer_fixtures(
    label: str,
    weights: Weights,
    fixtures: Sequence[Fixture],
    encoder: Encoder,
    device: torch.device,
    trust_remote_code: bool = False,
) -> Json:
    """Return, by fixture, the answer, whether it passes, and what ran the model."""
    prompts, native = [encoder.prompt(_messages(fixture)) for fixture in fixtures], _native(weights)
    with progress(label, len(prompts)) as advance:
        model = TextGenerator(weights, encoder, device, trust_remote_code)
        share = _native_share(native, weights, prompts) if native else 0
        answers: list[tuple[Answer, str]] = [
            (model.answer([prompt], _NEW_TOKENS, advance, _NativeDecoder(native.converse()))[0], native.name)
            for prompt in prompts[:share]
            if native
        ]
        answers += [(answer, _READER) for answer in model.answer(prompts[share:], _NEW_TOKENS, advance)]
    answered = zip(fixtures, answers, strict=True)
    return {fixture.id: _described(fixture, *answer, encoder) for fixture, answer in answered}


def judge_fixtures(ours: Json, theirs: Json) -> Json:
    """Return the keys that validation.json gains, from the checkpoint's answers and those that its source gave."""
    generation = []
    for fixture in FIXTURES:
        entry = {"id": fixture.id, "messages": _messages(fixture), "expected": fixture.expected, **ours[fixture.id]}
        original = theirs.get(fixture.id, {})
        verdict = "passed" if entry["passed"] else "regression" if original["passed"] else "source_fails_too"
        generation.append(entry | {"source_content": original.get("content"), "verdict": verdict})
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
    exports = (export for export in EXPORTS.values() if export.recognises(weights.files, weights.config))
    return next((export.native(weights) for export in exports), None) if weights.packed else None


def _native_share(native: Native, weights: Weights, prompts: Sequence[Sequence[int]]) -> int:
    """Return how many fixtures the format's own loader answers. That depends on the model's size, never on a clock."""
    if not native.is_slow:
        return len(prompts)
    routed = text_config(weights.config).get("num_experts_per_tok", 1)
    used = (m for m in weights.matrices.values() if m.role != "embedding" and (not m.expert or m.expert.index < routed))
    size = sum(math.prod(matrix.shape) for matrix in used)
    costs = list(accumulate(size * (len(ids) + _NEW_TOKENS) for ids in prompts))
    return sum(cost <= _SLOW_BUDGET for cost in costs) or int(costs[0] <= _SLOW_BUDGET_FOR_ONE)


def _described(fixture: Fixture, answer: Answer, backend: str, encoder: Encoder) -> Json:
    content = answer.text(encoder)
    return {
        "content": content,
        "passed": answer.is_finite and fixture.accepts(content),
        "finish_reason": answer.finish_reason,
        "tokens": len(answer.tokens),
        "full_vocab_finite_logit_checks": answer.finite_steps,
        "seconds": answer.seconds,
        "backend": backend,
    }
