"""What every calibrator provides."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor

from calibrators.quantized import Quantized
from calibrators.schemes import Scheme


class Calibrator(ABC):
    """A way to choose scales and codes, written against `Scheme` rather than one format."""

    name: ClassVar[str]
    needs_data: ClassVar[bool] = False

    def supports(self, scheme: Scheme) -> bool:
        return True

    @abstractmethod
    def encode(self, weight: Tensor, scheme: Scheme, amax: float, inputs: Tensor | None) -> Quantized:
        """Quantize a finite `[out, in]` weight that fits `scheme`, in a tensor or fused group that peaks at `amax`."""
