"""How much of each kind of work a run is, counted from headers. The rates of a device turn that into time."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Literal

from calibrators.formats import Scheme
from calibrators.registry import AWQ, SMOOTH
from calibrators.solvers.calibrator import Calibrator
from calibrators.solvers.max import Max
from calibrators.solvers.mse import Mse
from quantize.config.settings import Settings
from quantize.planning.plan import Choice, Plan
from quantize.source.matrices import Matrix, text_config

_AWQ_TRIALS = ((18, 128), (3, 1024))  # how many, each on so many rows
_AWQ_EXPERTS = 4  # that a shared input's factors are scored on
_SMOOTH_PRODUCTS, _SMOOTH_ROWS = 11 * 2 * 2 * 512, 256  # for each weight: 11 trials of two products on 512 tokens
GRADIENT_TOKENS = 4096  # on which `descent` measures the rows of attention
_SENSITIVITY_TOKENS, _SENSITIVITY_BATCHES = 4096, 5
_SENSITIVITY_PASSES = 5  # forth, forth again, back, and the gradients of the weights
ATTRIBUTED_TOKENS = 1024
PROMPTS_AT_ONCE, LONGEST_ANSWER = 32, 384  # with data=self
_FIXTURE_TOKENS, _FIXTURE_STEPS = 500, 16


@dataclass(frozen=True)
class Kind:
    """`forward`, `moments` and `float32` count operations in matrix products, `hash` bytes, and the rest values."""

    name: Literal["forward", "moments", "float32", "hash", "convert", "encode", "decode", "round_input"]
    scheme: Scheme | None = None
    calibrator: Calibrator | None = None


Work = dict[Kind, float]
FORWARD, MOMENTS, FLOAT32 = Kind("forward"), Kind("moments"), Kind("float32")
HASH, CONVERT = Kind("hash"), Kind("convert")


def solve_operations(rows: int, width: int, follows_source: bool) -> float:
    """Of gptq: the error feedback, and any pull towards the source's outputs."""
    return (1 + 6 * follows_source) * rows * width**2


def factor_operations(width: int) -> float:
    return 4 / 3 * width**3


class _Counter:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._config = plan, text_config(plan.source.config)
        self.stages: dict[str, Work] = defaultdict(lambda: defaultdict(float))
        self._matrices = [m for m in plan.source.matrices.values() if len(m.shape) == 2 and m.layer is not None]
        self._experts = 1 + max((m.expert.index for m in self._matrices if m.expert), default=0)
        self._weights = sum(math.prod(matrix.shape) for matrix in self._matrices)
        self._active = sum(self._share(matrix) * math.prod(matrix.shape) for matrix in self._matrices)
        self._quantized = Counter(
            (m.shape, self._share(m), plan.choices[m.name]) for m in self._matrices if m.name in plan.choices
        )

    def _share(self, matrix: Matrix) -> float:
        """Of all tokens, those that reach it."""
        return (self._config.get("num_experts_per_tok") or 1) / self._experts if matrix.expert else 1.0

    def _forward(self, tokens: int, length: int) -> float:
        attention = self._plan.source.layers * length * (self._config.get("hidden_size") or 0)
        return 2 * tokens * (self._active + attention)

    def _round_inputs(self, work: Work, tokens: int) -> None:
        for (shape, share, choice), count in self._quantized.items():
            work[Kind("round_input", choice.scheme)] += count * tokens * share * shape[1] * bool(choice.scheme.inputs)

    def _decode(self, work: Work, times: float) -> None:
        for (shape, _, choice), count in self._quantized.items():
            work[Kind("decode", choice.scheme)] += times * count * math.prod(shape)

    def calibrate(self, tokens: int, length: int) -> None:
        plan, work = self._plan, self.stages["calibrate"]
        if plan.needs_data:
            work[FORWARD] += self._forward(tokens, length)
            work[CONVERT] += self._weights
        if any(choice.chain.last.follows_source for choice in set(plan.choices.values())):
            work[FORWARD] += self._forward(tokens, length)
            self._round_inputs(work, 2 * tokens)
            self._decode(work, 1)
        if plan.recipe.has_budget:
            work[FORWARD] += _SENSITIVITY_PASSES * self._forward(min(tokens, _SENSITIVITY_TOKENS), 0)
        for group in plan.groups.values():
            for matrix in group if plan.recipe.has_budget else ():  # each batch rounds it in every scheme
                tried = _SENSITIVITY_BATCHES * (1 + len(plan.recipe.ladder)) * math.prod(matrix.shape)
                work[Kind("encode", plan.choices[matrix.name].scheme, Max())] += tried
                work[Kind("decode", plan.choices[matrix.name].scheme)] += tried
            self._measure(work, group[0], plan.choices[group[0].name], tokens)
            for matrix in group:
                self._fit(work, matrix, plan.choices[matrix.name])
                if plan.choices[matrix.name].chain.last.is_guided and not matrix.expert:
                    seen = min(tokens, GRADIENT_TOKENS) if matrix.role == "attention" else tokens // 3  # one in an MLP
                    work[FLOAT32] += 2 * seen * math.prod(matrix.shape)

    def _measure(self, work: Work, matrix: Matrix, choice: Choice, tokens: int) -> None:
        """The moments of a group's input."""
        chain, width = choice.chain, matrix.shape[-1]
        is_full = chain.reads_moments and not chain.last.reads_diagonal
        products = is_full * (1 + 2 * chain.last.follows_source) + (chain.rescaler == AWQ)
        work[MOMENTS] += products * tokens * self._share(matrix) * width**2
        work[FLOAT32] += chain.last.has_feedback * factor_operations(width)

    def _fit(self, work: Work, matrix: Matrix, choice: Choice) -> None:
        last, scheme, width = choice.chain.last, choice.scheme, matrix.shape[-1]
        size = math.prod(matrix.shape)
        work[Kind("encode", scheme, last)] += size
        is_checked = last.needs_data and not last.reads_diagonal  # against mse
        work[Kind("decode", scheme)] += size * (1 + 2 * is_checked)
        work[CONVERT] += 3 * size
        if is_checked:
            work[Kind("encode", scheme, Mse())] += size
            work[FLOAT32] += last.has_feedback * solve_operations(size // width, width, last.follows_source)
            work[FLOAT32] += 2 * size * width * (1 + last.follows_source)
        work[FLOAT32] += 2 * last.sweeps * size * width
        if last.is_guided and not matrix.expert:  # the regressions and their check
            work[FLOAT32] += 10 * size * width
        if choice.chain.folds:
            tried = sum(count * min(size, rows * width) for count, rows in _AWQ_TRIALS)
            scored = min(1, 1 / 3 + _AWQ_EXPERTS / self._experts) if matrix.expert else 1  # every down_proj is
            work[Kind("encode", scheme, Max())] += scored * tried
            work[Kind("decode", scheme)] += scored * tried
            work[FLOAT32] += scored * 2 * tried * width
            if choice.chain.rescaler == SMOOTH:
                work[FLOAT32] += scored * _SMOOTH_PRODUCTS * min(size, _SMOOTH_ROWS * width)

    def write_text(self, tokens: float) -> None:
        work, head = (
            self.stages["calibrate"],
            (self._config.get("vocab_size") or 0) * (self._config.get("hidden_size") or 0),
        )
        work[FLOAT32] += self._forward(round(tokens), LONGEST_ANSWER) + 2 * tokens * head
        work[CONVERT] += tokens / PROMPTS_AT_ONCE * (self._weights + head)

    def check_and_write(self) -> None:
        work = self.stages["write"]
        work[HASH] += self._plan.source_bytes + 4 * self._plan.output_bytes  # staged, read back, written and verified
        work[CONVERT] += self._plan.parameters
        self._decode(work, 1)

    def score(self, tokens: int, length: int, has_fixtures: bool) -> None:
        work, words = self.stages["score"], self._config.get("vocab_size") or 0
        head = words * (self._config.get("hidden_size") or 0)
        tokens += has_fixtures * _FIXTURE_TOKENS
        work[FLOAT32] += 2 * (self._forward(tokens, length) + 2 * tokens * head)
        work[CONVERT] += 2 * self._weights + 10 * tokens * words
        self._round_inputs(work, tokens)
        steps = has_fixtures * _FIXTURE_STEPS  # each reads the weights that its tokens reach
        work[CONVERT] += steps * (self._active + 2 * head)
        self._decode(work, 1 + has_fixtures + steps * self._active / max(self._weights, 1))

    def trace(self, tokens: int, length: int) -> None:
        work = self.stages["score"]
        work[FLOAT32] += _SENSITIVITY_PASSES * self._forward(tokens, length)
        work[CONVERT] += 4 * self._weights
        self._round_inputs(work, tokens)
        self._decode(work, 1)


def count_work(plan: Plan, settings: Settings) -> dict[str, Work]:
    """By stage, for all ranks together."""
    counter, length, options = _Counter(plan), settings.calib.seq_len or 1, settings.eval
    counter.calibrate((settings.calib.samples or 0) * length, length)
    written = sum(share for name, share in settings.data.shares.items() if settings.data.tasks[name].written_by)
    counter.write_text(plan.needs_data * written * (settings.calib.samples or 0) * length)
    counter.check_and_write()
    if options.enabled:
        counter.score(options.samples * options.seq_len, options.seq_len, options.fixtures)
    if options.enabled and options.losses:
        counter.trace(min(options.samples * options.seq_len, ATTRIBUTED_TOKENS), options.seq_len)
    return {stage: {kind: amount for kind, amount in work.items() if amount} for stage, work in counter.stages.items()}
