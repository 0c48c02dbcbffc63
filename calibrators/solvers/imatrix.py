"""Calibrator `imatrix`: the search of `mse`, with each column's error weighted by the energy of its input."""

from typing import ClassVar

from torch import Tensor

from calibrators.formats import Scheme
from calibrators.formats.scheme import Quantized
from calibrators.solvers.calibrator import Calibrator
from calibrators.solvers.moments import Moments


class Imatrix(Calibrator):
    name = "imatrix"
    needs_data: ClassVar[bool] = True
    reads_diagonal: ClassVar[bool] = True
    rows_are_independent: ClassVar[bool] = True
    leaves: ClassVar[float] = 0.6
    bytes_per_weight: ClassVar[int] = 20
    square_matrices: ClassVar[int] = 1

    def refusal(self, scheme: Scheme) -> str | None:
        return None if scheme.weights.has_short_blocks else "it picks a scale for each short block of a row"

    def encode(self, weight: Tensor, scheme: Scheme, amax: float, inputs: Moments | None) -> Quantized:
        assert inputs is not None
        search = scheme.weights.search(weight, amax, importance := inputs.importance)
        return Quantized(scheme, weight.shape, **search.pack(weight, search.least_error(weight, importance)))
