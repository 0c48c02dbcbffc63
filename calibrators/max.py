"""Calibrator `max`: each scale follows from the largest magnitude under it."""

from torch import Tensor

from calibrators.calibrator import Calibrator
from calibrators.moments import Moments
from calibrators.quantized import Quantized
from calibrators.schemes import Scheme


class Max(Calibrator):
    name = "max"

    def encode(self, weight: Tensor, scheme: Scheme, amax: float, inputs: Moments | None) -> Quantized:
        return scheme.plain(weight, amax)
