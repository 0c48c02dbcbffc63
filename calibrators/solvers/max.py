"""Calibrator `max`: each scale follows from the largest magnitude under it."""

from torch import Tensor

from calibrators.formats import Scheme
from calibrators.formats.scheme import Quantized
from calibrators.solvers.calibrator import Calibrator
from calibrators.solvers.moments import Moments


class Max(Calibrator):
    name = "max"

    def refusal(self, scheme: Scheme) -> None:
        return None

    def encode(self, weight: Tensor, scheme: Scheme, amax: float, inputs: Moments | None) -> Quantized:
        return scheme.plain(weight, amax)
