"""Whether a checkpoint's KL is within its limit: `eval.max_kl`, or else the KL past which any model is ruined."""

from pathlib import Path

from quantize.errors import CheckError
from quantize.jsonfile import Json

# At a KL of 2, a token that the source writes is typically seven times less likely under the checkpoint.
RUINOUS_KL = 2.0


def judged(result: Json, max_kl: float | None) -> Json:
    """Return a scoring's result with the user's limit, and whether it was met. A limit from earlier is dropped."""
    result = {key: value for key, value in result.items() if key != "max_kl"}
    if max_kl is None:
        return result
    kl = result["scores"]["kl"]
    return result | {"max_kl": {"limit": max_kl, "passed": kl is not None and kl <= max_kl}}


def failure(result: Json | None) -> str | None:
    """Say why a scoring's result is past its limit. None if it is within it, or if nothing was scored."""
    if result is None:
        return None
    kl, limit = result["scores"]["kl"], result.get("max_kl")
    if kl is None:
        return "FAILED: the scores are not finite. The checkpoint or its source gives NaN or infinite logits."
    if limit:
        return None if limit["passed"] else f"FAILED: KL is {kl:.4g}, above eval.max_kl={limit['limit']}."
    if kl > RUINOUS_KL:
        return f"FAILED: quantization has ruined this model. KL is {kl:.4g}, and the limit is {RUINOUS_KL:g}."
    return None


def require_within_limit(result: Json | None, checkpoint: Path | None = None) -> None:
    """Raise CheckError if a scoring's result is past its limit. `checkpoint` is where a run has left its files."""
    if result and (reason := failure(result)):
        is_default_limit = "max_kl" not in result and result["scores"]["kl"] is not None
        remedy = " Use more bits or a better calibrator, or set another limit with eval.max_kl."
        where = f" The files stay in {checkpoint}." if checkpoint else ""
        raise CheckError(reason + (remedy if is_default_limit else "") + where)
