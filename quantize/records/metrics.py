"""metrics.json: a run's sizes, times, serving verdicts, warnings and scores."""

from collections import Counter
from functools import reduce
from pathlib import Path
from typing import Literal, Self

from pydantic import PositiveInt

from quantize.config.recipe import Engine
from quantize.errors import CheckError
from quantize.jsonfile import Json
from quantize.records.manifest import RecordedEval
from quantize.records.section import Section
from quantize.serving.kernels import Support

RUINOUS_KL = 2.0  # a token that the source writes is then typically seven times less likely under the checkpoint


class Scores(Section):
    """A figure that is not finite is None."""

    kl: float | None
    kl_stderr: float | None
    kl_p99: float | None
    top1_agreement: float | None
    source_perplexity: float | None
    perplexity: float | None
    tokens: int


class PositionSpan(Section):
    first: int
    last: int
    tokens: int
    kl: float | None
    kl_stderr: float | None


class OverallScores(Scores):
    tasks: dict[str, Scores]
    positions: list[PositionSpan]


class AgreementScores(Section):
    """A figure is None if a model's outputs are not finite. A reranker has no cosines."""

    queries: int
    cosine: float | None
    lowest_cosine: float | None
    pair_agreement: float | None  # the share of pairs of passages that a query orders as with the source
    top1_agreement: float | None


class Agreement(AgreementScores):
    """The scores of an embedder or a reranker, in place of those of the next token."""

    kind: str
    passages: int  # that each query ranks
    tasks: dict[str, AgreementScores]


class GroupLoss(Section):
    """One fused group's shares of the estimated KL."""

    kind: str
    layer: int | None
    weights: float
    activations: float


class Remedy(Section):
    override: str
    gain: float  # as a share of the KL
    is_upper_bound: bool
    bytes: int


class Losses(Section):
    tokens: int
    estimated_kl: float
    groups: list[GroupLoss]
    remedies: list[Remedy]


class LongAnswer(Section):
    content: str
    tokens: int
    ending: Literal["ends", "loops", "never_ends"]


class LongAnswerPair(Section):
    prompt: str
    source: LongAnswer
    checkpoint: LongAnswer


class LongAnswers(Section):
    """Both models' greedy answers to the built-in prompts. One that loops or never ends is lost."""

    max_tokens: int
    answers: list[LongAnswerPair]

    def endings(self, whose: Literal["source", "checkpoint"]) -> Counter[str]:
        return Counter(getattr(pair, whose).ending for pair in self.answers)

    def lost(self, whose: Literal["source", "checkpoint"]) -> int:
        return len(self.answers) - self.endings(whose)["ends"]


class ScoringData(Section):
    sha256: str


class KlLimit(Section):
    limit: float
    passed: bool


class Scoring(Section):
    """The result of scoring a checkpoint on one text."""

    settings: RecordedEval
    data: ScoringData
    scored: dict[str, str]  # by task, whose tokens count: "all" or "assistant"
    scores: OverallScores
    fixtures: dict[str, str]  # each one's verdict
    warnings: list[str]
    losses: Losses | None = None
    long_answers: LongAnswers | None = None
    prompts: list[Json] | None = None
    task_scores: Json | None = None
    max_kl: KlLimit | None = None
    agreement: Agreement | None = None  # if set, `scores` has only its count of tokens
    images: int | None = None  # among what was scored; None if the model takes none

    def judged(self, max_kl: float | None) -> Self:
        """Return this result with the user's limit, and whether it was met. A limit from earlier is dropped."""
        kl = self.scores.kl
        return self.replace(max_kl=KlLimit(limit=max_kl, passed=kl is not None and kl <= max_kl) if max_kl else None)

    @property
    def failure(self) -> str | None:
        """Why the KL is past `eval.max_kl`, or else past the KL that ruins any model. None if it is within that."""
        kl, limit = self.scores.kl, self.max_kl
        if self.agreement and self.agreement.pair_agreement is not None:
            return None
        if kl is None:
            return "FAILED: the scores are not finite. The checkpoint or its source gives NaN or infinite logits."
        if limit:
            return None if limit.passed else f"FAILED: KL is {kl:.4g}, above eval.max_kl={limit.limit}."
        if kl > RUINOUS_KL:
            return f"FAILED: quantization has ruined this model. KL is {kl:.4g}, and the limit is {RUINOUS_KL:g}."
        return None

    def require_within_limit(self, checkpoint: Path | None = None) -> None:
        """Raise CheckError for a failure. `checkpoint` is where a run has left its files."""
        if reason := self.failure:
            if not self.max_kl and self.scores.kl is not None:
                reason += " Use a recipe with more bits, or set another limit with eval.max_kl."
            raise CheckError(f"{reason} The files stay in {checkpoint}." if checkpoint else reason)

    def noting(self, warning: str) -> Self:
        return self.replace(warnings=[*self.warnings, warning])

    def with_answers_of(self, earlier: "Scoring") -> Self:
        """Return this result with an earlier one's answers to whichever prompts it did not run."""
        kinds = ("fixtures", "long_answers", "prompts")
        return self.replace(**{kind: getattr(self, kind) or getattr(earlier, kind) for kind in kinds})

    def has_same_tokens(self, other: "Scoring") -> bool:
        return (self.data.sha256, self.scores.tokens) == (other.data.sha256, other.scores.tokens)


class ServingVerdict(Section):
    """One engine's `serving.Verdict`."""

    status: str
    reasons: list[str]
    notes: list[str]
    tp: int | None
    tp_sizes: list[int]
    arguments: list[str]


class HardwareFit(Section):
    """A `serving.deployment.Deployment`."""

    name: str
    count: int
    memory_bytes: int
    usable_bytes: int
    context: int
    kernels: dict[str, Support]
    support: Support
    weight_bytes: int
    cache_bytes: int
    prompt_bytes: int
    sequences: int | None
    fits: bool
    tp: PositiveInt
    arguments: list[str]


class InTransformers(Section):
    """Whether stock transformers loads the checkpoint and, if not, the recipes whose results of this model it does."""

    loads: bool
    instead: list[str]


class Metrics(Section):
    format_version: PositiveInt
    source_bytes: PositiveInt
    output_bytes: int
    bits_per_weight: float
    seconds: dict[str, float]  # by stage
    peak_memory_bytes: int
    peak_gpu_memory_bytes: int = 0
    spilled_bytes: int | None = None
    serving: dict[Engine, ServingVerdict]
    hardware: HardwareFit | None
    transformers: InTransformers | None = None
    warnings: list[str]
    left_out_files: list[str] | None = None
    eval: Scoring | None
    earlier_evals: list[Scoring]

    @property
    def scorings(self) -> list[Scoring]:
        """One result for each text that the checkpoint was scored on, the latest first."""
        return [scoring for scoring in (self.eval, *reversed(self.earlier_evals)) if scoring]

    @property
    def latest(self) -> Scoring | None:
        """The latest result, with the latest answers to prompts, which do not depend on the text."""
        return self.eval and reduce(Scoring.with_answers_of, self.scorings)

    @property
    def failure(self) -> str | None:
        return next((scoring.failure for scoring in self.scorings if scoring.failure), None)

    def with_scoring(self, new: Scoring) -> Self:
        """Return these metrics with `new` as the latest result. It replaces an earlier one on the same tokens."""
        for old in filter(new.has_same_tokens, self.scorings):  # prompts and tasks are slow, and do not use the text
            new = new.with_answers_of(old).replace(task_scores=new.task_scores or old.task_scores)
        earlier = [old for old in reversed(self.scorings) if not new.has_same_tokens(old)]
        return self.replace(eval=new, earlier_evals=earlier)
