"""The base class of the calibrators."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

from torch import Tensor

from calibrators.formats import Scheme
from calibrators.formats.scheme import Quantized
from calibrators.solvers.moments import Moments


@dataclass(frozen=True)
class Calibrator(ABC):
    """A calibrator chooses scales and codes for any `WeightFormat` that it supports. Its fields are its options."""

    name: ClassVar[str]
    needs_data: ClassVar[bool] = False
    reads_diagonal: ClassVar[bool] = False  # of the inputs' second moments, and nothing else of them
    # About how much of plain rounding's output error remains, for methods that trade it against another error.
    leaves: ClassVar[float] = 1.0
    # It can make up for the errors of earlier matrices, if its inputs' drift from the source model's is measured.
    follows_source = False
    # It takes `Guided` moments, where a layer can be run again to measure them.
    is_guided: ClassVar[bool] = False
    # No row's codes depend on another row, so ranks can each solve some.
    rows_are_independent: ClassVar[bool] = False
    # A tensor scale covers this many times the largest weight, so that the largest blocks can scale up too.
    headroom: ClassVar[float] = 1.0
    # It has a scale for each column, so after `awq` it takes the inputs and does the rescaling itself.
    absorbs_awq: ClassVar[bool] = False
    # It factors the inputs' Hessian, so that later columns make up for each error.
    has_feedback: ClassVar[bool] = False
    # Its memory at the peak: bytes for each weight of a fused group, and float32 `[in, in]` matrices.
    bytes_per_weight: ClassVar[int] = 7
    square_matrices: ClassVar[int] = 0

    def factor_operations(self, width: int) -> float:
        """Count the floating-point operations that a fused group's input costs, once its moments are known."""
        return 0

    def solve_operations(self, rows: int, width: int) -> float:
        """Count the floating-point operations in the matrix products of one `encode`."""
        return 0

    def rough_operations(self, rows: int, width: int) -> float:
        """Count those of its other products, which `products.rough` does."""
        return 0

    def for_tokens(self, tokens: float, width: int) -> "Calibrator":
        """Return the calibrator that really does the work, for an input of that width and so many tokens."""
        return self

    def supports(self, scheme: Scheme) -> bool:
        return self.refusal(scheme) is None

    def refusal(self, scheme: Scheme) -> str | None:
        """Say why this calibrator does not support the scheme, or return None if it does."""
        return None if scheme.weights.has_scales else "there are no scales to choose"

    def adapt(self, scheme: Scheme) -> Scheme:
        """Return the scheme in the layout that this calibrator fills."""
        return scheme

    def apply(self, weight: Tensor, scheme: Scheme, amax: float, inputs: Moments | None) -> Quantized:
        """Call `encode` with the columns in the order that the scheme stores them in."""
        if (order := scheme.weights.column_order(weight.shape[1])) is None:
            return self.encode(weight, scheme, amax, inputs)
        order, in_order = order.to(weight.device), scheme.with_options(heads=None)
        return replace(self.encode(weight[:, order], in_order, amax, inputs and inputs.reordered(order)), scheme=scheme)

    @abstractmethod
    def encode(self, weight: Tensor, scheme: Scheme, amax: float, inputs: Moments | None) -> Quantized:
        """Quantize a finite `[out, in]` weight that fits `scheme`, in a tensor or fused group that peaks at `amax`."""
