"""Counts the operations of a run from headers. Each calibrator states its own; timing.py turns them into time."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from calibrators.formats import Scheme
from calibrators.registry import AWQ, SMOOTH
from calibrators.solvers import awq, smooth
from calibrators.solvers.calibrator import Calibrator
from calibrators.solvers.descent import correction_operations
from calibrators.solvers.max import Max
from calibrators.solvers.moments import sampled_rows
from calibrators.solvers.mse import Mse
from quantize.config.settings import Settings
from quantize.data.sampling.openings import most_openings
from quantize.engine import backward
from quantize.engine.attribution import ATTRIBUTED_TOKENS, ROWS_FOR_ONE_SAMPLED
from quantize.engine.cost.footprint import share_not_cached
from quantize.engine.cost.tuning import step_tokens, text_tokens, tuning_footprint
from quantize.engine.methods.guiding import GRADIENT_TOKENS
from quantize.engine.methods.rescale import EXPERTS_SCORED
from quantize.engine.model.decoding import LONGEST_ANSWER, PROMPTS_AT_ONCE
from quantize.engine.sensitivity import EXPERTS_TRIED, ROWS_TRIED, SENSITIVITY_TOKENS, WINDOW
from quantize.engine.tuning.amounts import CHECKS
from quantize.planning.low_bits import LONG_PROMPTS, wants_long_answers
from quantize.planning.plan import Choice, Plan
from quantize.source.matrices import Matrix, text_config

# These depend on the text, so they are typical values.
_FIXTURE_TOKENS, _FIXTURE_STEPS, _FIXTURES_A_STEP = 750, 24, 5
# How often a value is gone over outside the products: by norms, rotations, gates, sums and copies.
_PASSES_OVER_HIDDEN, _PASSES_OVER_INPUT, _PASSES_FOR_MOMENTS = 24, 3, 6
_PASSES_OVER_LOGITS, _PASSES_OVER_WEIGHTS = 4, 3  # in tuning; the weights are gone over each way
_FITTED = 7 / 8  # of the tokens; the rest are held out


@dataclass(frozen=True)
class Kind:
    """The first five names count floating-point operations in matrix products, `hash` bytes, and the rest values."""

    name: Literal[
        "forward", "attention", "moments", "float32", "rough",
        "hash", "convert", "elementwise", "encode", "decode", "round_input",
    ]  # fmt: skip
    scheme: Scheme | None = None
    calibrator: Calibrator | None = None


Counts = dict[Kind, float]
FORWARD, MOMENTS, FLOAT32 = Kind("forward"), Kind("moments"), Kind("float32")
ATTENTION, ROUGH = Kind("attention"), Kind("rough")
PRODUCTS = (FORWARD, ATTENTION, MOMENTS, FLOAT32, ROUGH)
# Weights are converted on their way to the device. Elementwise passes go over what is there already.
HASH, CONVERT, ELEMENTWISE = Kind("hash"), Kind("convert"), Kind("elementwise")


class _Counter:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._config = plan, text_config(plan.source.config)
        self.stages: dict[str, Counts] = defaultdict(lambda: defaultdict(float))
        matrices = [m for m in plan.source.matrices.values() if len(m.shape) == 2 and m.layer is not None]
        matrices = [matrix for matrix in matrices if not matrix.is_lookup_table]
        self._width, self._vocabulary = self._config.get("hidden_size") or 0, self._config.get("vocab_size") or 0
        self._experts = 1 + max((m.expert.index for m in matrices if m.expert), default=0)
        self._weights = sum(math.prod(matrix.shape) for matrix in matrices)
        self._active = sum(self._reach(matrix) * math.prod(matrix.shape) for matrix in matrices)
        self._inputs = sum(self._reach(matrix) * matrix.shape[1] for matrix in matrices)
        chosen = (matrix for matrix in matrices if matrix.name in plan.choices)
        self._quantized = Counter((m.shape, self._reach(m), plan.choices[m.name].scheme) for m in chosen)

    def _reach(self, matrix: Matrix) -> float:
        """Return the fraction of all tokens that reach a matrix."""
        return (self._config.get("num_experts_per_tok") or 1) / self._experts if matrix.expert else 1.0

    def _forward(self, counts: Counts, kind: Kind, tokens: float, length: int) -> None:
        """Count a pass through the layers. Causal attention does half of its square."""
        layers = self._plan.source.layers
        counts[kind] += 2 * tokens * self._active
        counts[ATTENTION] += 2 * tokens * layers * length * self._width
        values = _PASSES_OVER_HIDDEN * layers * self._width + _PASSES_OVER_INPUT * self._inputs
        counts[ELEMENTWISE] += tokens * values

    def _round_inputs(self, counts: Counts, tokens: int) -> None:
        for (shape, reach, scheme), number in self._quantized.items():
            counts[Kind("round_input", scheme)] += number * tokens * reach * shape[1] if scheme.inputs else 0

    def _decode(self, counts: Counts, times: float) -> None:
        for (shape, _, scheme), number in self._quantized.items():
            counts[Kind("decode", scheme)] += times * number * math.prod(shape)

    def calibrate(self, tokens: int, length: int, not_cached: float) -> None:
        plan, counts = self._plan, self.stages["calibrate"]
        if plan.needs_data:
            self._forward(counts, FORWARD, tokens, length)
            counts[CONVERT] += self._weights
        if any(choice.chain.last.follows_source for choice in plan.distinct_choices):
            self._forward(counts, FORWARD, tokens, length)
            # Each stage runs the norms again.
            counts[ELEMENTWISE] += 2 * _PASSES_OVER_HIDDEN * tokens * plan.source.layers * self._width
            # An MLP whose wide input had no room runs its first matrices again.
            dense = (m for m in plan.source.matrices.values() if m.name in plan.choices and not m.expert)
            widening = sum(math.prod(m.shape) for m in dense if m.layer is not None and m.shape[0] > 2 * self._width)
            counts[FORWARD] += 2 * not_cached * tokens * widening
            # The streams route differently, so an expert's hidden values in the source are computed again.
            first = (m for m in plan.source.matrices.values() if m.expert and m.expert.projection != "down")
            counts[FORWARD] += 2 * tokens * sum(self._reach(m) * math.prod(m.shape) for m in first)
            self._round_inputs(counts, 2 * tokens)
            self._decode(counts, 1)
        if plan.recipe.has_budget:
            self._forward(counts, FORWARD, backward.PASSES * min(tokens, SENSITIVITY_TOKENS), 0)
        alike = defaultdict(list)
        for group in plan.groups.values():
            alike[tuple((m.shape, m.role, bool(m.expert), plan.choices[m.name]) for m in group)].append(group)
        for groups in alike.values():
            of_one: Counts = defaultdict(float)
            self._measure(of_one, groups[0], tokens * self._reach(groups[0][0]))
            for matrix in groups[0]:
                self._fit(of_one, matrix, plan.choices[matrix.name], tokens * self._reach(matrix))
            for kind, amount in of_one.items():
                counts[kind] += len(groups) * amount

    def _measure(self, counts: Counts, group: Sequence[Matrix], tokens: float) -> None:
        """Count the moments of a group's input, which are symmetric, any drift, which is not, and their factoring."""
        chain, (*_, rows, width) = self._plan.choices[group[0].name].chain, group[0].shape
        columns = width if chain.rescaler == AWQ else 0
        if chain.reads_moments and not chain.last.reads_diagonal:
            drift = min(rows, width) if len(group) == 1 and not group[0].expert else width
            columns += width + (2 * drift if chain.last.follows_source else 0)
        counts[MOMENTS] += tokens * columns * width
        counts[ELEMENTWISE] += _PASSES_FOR_MOMENTS * tokens * width if chain.needs_data else 0
        if factoring := chain.last.for_tokens(_FITTED * tokens, width).factor_operations(width):
            counts[FLOAT32] += factoring
            counts[ELEMENTWISE] += _PASSES_FOR_MOMENTS * width**2

    def _fit(self, counts: Counts, matrix: Matrix, choice: Choice, tokens: float) -> None:
        scheme, size = choice.scheme, math.prod(matrix.shape)
        rows, width = size // matrix.shape[-1], matrix.shape[-1]
        last = choice.chain.last.for_tokens(_FITTED * tokens, width)
        counts[Kind("encode", scheme, last)] += size
        counts[Kind("decode", scheme)] += size
        counts[ELEMENTWISE] += 3 * size
        counts[FLOAT32] += last.solve_operations(rows, width)
        counts[ROUGH] += last.rough_operations(rows, width)
        if last.needs_data and not last.reads_diagonal:  # a sample of its rows is checked against mse
            counts[Kind("encode", scheme, Mse())] += (checked := sampled_rows(rows) * width)
            counts[Kind("decode", scheme)] += 2 * checked
            counts[FLOAT32] += (4 if last.follows_source else 2) * checked * width
        if last.is_guided and not matrix.expert:  # of an MLP's three matrices, one has a residual measured
            kind, guiding = (
                (FLOAT32, min(tokens, GRADIENT_TOKENS)) if matrix.role == "attention" else (ROUGH, tokens // 3)
            )
            counts[kind] += 2 * guiding * size
            counts[FLOAT32] += correction_operations(rows, width)
        plainly_rounded = 0.0
        if self._plan.recipe.has_budget:  # some of its rows are rounded in every scheme
            sharing, schemes = self._experts if matrix.expert else 1, 1 + len(self._plan.recipe.ladder)
            counts[Kind("encode", scheme, last)] += (tried := schemes * min(rows, ROWS_TRIED / sharing) * width)
            measured = min(1, EXPERTS_TRIED / sharing) * width * min(width, WINDOW)
            counts[FLOAT32] += SENSITIVITY_TOKENS * self._reach(matrix) * (measured + tried / 2)
        if choice.chain.folds:
            scored = min(1, 1 / 3 + EXPERTS_SCORED / self._experts) if matrix.expert else 1  # every down_proj is
            plainly_rounded += (tried := scored * awq.weights_tried(rows, width))
            counts[FLOAT32] += 2 * tried * width
        if choice.chain.rescaler == SMOOTH:
            counts[FLOAT32] += scored * smooth.search_operations(rows, width)
            counts[ELEMENTWISE] += scored * smooth.search_values(width)
        counts[Kind("encode", scheme, Max())] += plainly_rounded
        counts[Kind("decode", scheme)] += plainly_rounded

    def write_text(self, tokens: float, stage: str = "calibrate") -> None:
        counts, head = self.stages[stage], self._vocabulary * self._width
        self._forward(counts, FLOAT32, tokens, LONGEST_ANSWER)
        counts[FLOAT32] += 2 * tokens * head
        counts[CONVERT] += tokens / PROMPTS_AT_ONCE * (self._weights + head)

    def tune(self, tokens: int, held_out: int, length: int, steps: float, not_held: float) -> None:
        """Count the source's pass, the steps of all ranks and the checks. A share is `not_held`, and is done again."""
        counts, head, checked = self.stages["tune"], self._vocabulary * self._width, (1 + CHECKS) * held_out
        # The way back has two products for each on the way there.
        passes = (tokens + held_out) + (3 + not_held) * tokens + checked
        self._forward(counts, FORWARD, passes, length)
        counts[FORWARD] += 2 * (3 * tokens + held_out + checked) * head
        counts[ELEMENTWISE] += _PASSES_OVER_LOGITS * (2 * tokens + held_out + checked) * self._vocabulary
        self._round_inputs(counts, round((1 + not_held) * tokens) + checked)
        batches = steps * (1 + checked / tokens)
        counts[ELEMENTWISE] += _PASSES_OVER_WEIGHTS * (steps + batches) * self._weights
        self._decode(counts, 2 + not_held * (2 * steps + batches))

    def check_and_write(self) -> None:
        counts = self.stages["write"]
        counts[HASH] += self._plan.source_bytes + 4 * self._plan.output_bytes  # staged, read back, written, verified
        counts[CONVERT] += self._plan.parameters
        self._decode(counts, 1)

    def score(self, tokens: int, length: int, has_fixtures: bool) -> None:
        """Count both models' passes, and the checkpoint's fixtures. The source is asked only those that fail."""
        counts, head = self.stages["score"], self._vocabulary * self._width
        self._forward(counts, FLOAT32, 2 * tokens, length)
        counts[FLOAT32] += 4 * tokens * head
        counts[CONVERT] += 2 * (self._weights + head)
        counts[ELEMENTWISE] += 10 * tokens * self._vocabulary
        self._round_inputs(counts, tokens)
        self._decode(counts, 1)
        if has_fixtures:  # each step decodes the matrices that its few tokens reach, and goes over them and the head
            self._forward(counts, FLOAT32, _FIXTURE_TOKENS, 0)
            counts[CONVERT] += _FIXTURE_STEPS * head
            self._round_inputs(counts, _FIXTURE_TOKENS)
            for (shape, reach, scheme), number in self._quantized.items():
                values = (1 + _FIXTURE_STEPS * (1 - (1 - reach) ** _FIXTURES_A_STEP)) * number * math.prod(shape)
                counts[Kind("decode", scheme)] += values
                counts[CONVERT] += values

    def trace(self, tokens: int, length: int) -> None:
        """Count each layer once more and on the way back, and two products with a sample of each matrix's rows."""
        counts, head = self.stages["score"], self._vocabulary * self._width
        self._forward(counts, FLOAT32, (2 + 2 / ROWS_FOR_ONE_SAMPLED) * tokens, length)
        counts[FLOAT32] += 4 * tokens * head
        counts[CONVERT] += self._weights + head
        counts[ELEMENTWISE] += 5 * tokens * self._vocabulary
        self._round_inputs(counts, tokens)
        self._decode(counts, 2 if self._experts > 1 else 1)  # an expert is decoded again on the way back


def count_operations(plan: Plan, settings: Settings, limit: float = math.inf, ranks: int = 1) -> dict[str, Counts]:
    """Count each stage's operations for all ranks together, if each one's activations may take `limit` bytes."""
    counter, length, options = _Counter(plan), settings.calib.seq_len or 1, settings.eval
    tokens = (settings.calib.samples or 0) * length
    counter.calibrate(
        tokens + plan.takes_openings * most_openings(tokens), length, share_not_cached(plan, settings, limit, ranks)
    )
    if plan.needs_data:
        data = settings.data
        counter.write_text(tokens * sum(part for name, part in data.shares.items() if data.tasks[name].written_by))
    if plan.recipe.tune:
        (trained, held_out), held = text_tokens(settings), tuning_footprint(plan, settings, ranks).held
        counter.tune(trained, held_out, length, trained / step_tokens(settings, ranks), max(1 - limit / held, 0))
    counter.check_and_write()
    if options.enabled:
        counter.score(options.samples * options.seq_len, options.seq_len, options.fixtures)
    stored = ((plan.source.matrices[name], choice.scheme) for name, choice in plan.choices.items())
    if options.enabled and wants_long_answers(options, stored) and plan.source.loaded_bytes < limit:
        counter.write_text(LONG_PROMPTS * options.long_tokens, "score")  # two models, and half of the limit each
    if options.enabled and options.losses:
        counter.trace(min(options.samples * options.seq_len, ATTRIBUTED_TOKENS), options.seq_len)
    return {stage: {kind: n for kind, n in counts.items() if n} for stage, counts in counter.stages.items()}
