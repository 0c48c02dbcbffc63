"""Whether a checkpoint's KL is within its limit: `eval.max_kl`, or else the KL past which any model is ruined."""

from pathlib import Path

from quantize.errors import CheckError
from quantize.records.metrics import KlLimit, Scoring

# At a KL of 2, a token that the source writes is typically seven times less likely under the checkpoint.
RUINOUS_KL = 2.0


def judged(scoring: Scoring, max_kl: float | None) -> Scoring:
    """Return the result with the user's limit, and whether it was met. A limit from earlier is dropped."""
    kl = scoring.scores.kl
    limit = None if max_kl is None else KlLimit(limit=max_kl, passed=kl is not None and kl <= max_kl)
    return scoring.replace(max_kl=limit)


def failure(scoring: Scoring) -> str | None:
    """Say why a result is past its limit, or return None if it is within it."""
    kl, limit = scoring.scores.kl, scoring.max_kl
    if kl is None:
        return "FAILED: the scores are not finite. The checkpoint or its source gives NaN or infinite logits."
    if limit:
        return None if limit.passed else f"FAILED: KL is {kl:.4g}, above eval.max_kl={limit.limit}."
    if kl > RUINOUS_KL:
        return f"FAILED: quantization has ruined this model. KL is {kl:.4g}, and the limit is {RUINOUS_KL:g}."
    return None


def require_within_limit(scoring: Scoring | None, checkpoint: Path | None = None) -> None:
    """Raise CheckError if a result is past its limit. `checkpoint` is where a run has left its files."""
    if scoring and (reason := failure(scoring)):
        if not scoring.max_kl and scoring.scores.kl is not None:
            reason += " Use more bits or a better calibrator, or set another limit with eval.max_kl."
        raise CheckError(f"{reason} The files stay in {checkpoint}." if checkpoint else reason)
