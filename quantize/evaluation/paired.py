"""The difference between two models that were measured on the same samples."""

import math
from collections.abc import Sequence
from statistics import NormalDist

from quantize.jsonfile import Json

FEWEST_SAMPLES = 8  # below this, the spread of the samples says too little for an interval
_Z = NormalDist().inv_cdf(0.975)


def difference(ours: Sequence[float], theirs: Sequence[float], sizes: Sequence[int]) -> Json:
    """Return ours less theirs for each unit, with a 95% interval. A sample's figure is a sum over its `sizes` units."""
    gaps, total, count = [a - b for a, b in zip(ours, theirs, strict=True)], sum(sizes), len(sizes)
    if not total or not all(map(math.isfinite, gaps)):
        return {"mean": None, "low": None, "high": None}
    mean = math.fsum(gaps) / total
    if count < FEWEST_SAMPLES:
        return {"mean": mean, "low": None, "high": None}
    squares = math.fsum((gap - mean * size) ** 2 for gap, size in zip(gaps, sizes, strict=True))
    margin = _student(count - 1) * math.sqrt(squares * count / (count - 1)) / total
    return {"mean": mean, "low": mean - margin, "high": mean + margin}


def _student(freedom: int) -> float:
    """Return the 97.5th percentile of Student's t, by its expansion around the normal's."""
    z = _Z
    terms = (z, (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384)
    return sum(term / freedom**power for power, term in enumerate(terms))
