"""A source's tensors that are worked out from stored ones each time they are read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from calibrators import Quantized
from calibrators.formats import Scheme
from quantize.source.matrices import Matrix
from quantize.source.tensors import Stored, moved, peak

Fetched = Callable[[torch.device], Tensor]  # finishes a read: decodes what came from the disk, on a device
ReadPart = Callable[[Stored], Tensor | None]  # reads a stored tensor, or gives None if its shard is not at hand

CPU = torch.device("cpu")
EXPONENT_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
NOT_FINITE = "holds NaN or infinite values"


@dataclass(frozen=True, slots=True)
class Derived(ABC):
    shape: tuple[int, ...]
    parts: tuple[str, ...]  # the tensors in the source's shards that it is made from
    dtype: torch.dtype  # of a copy
    origin: str  # what it is made from, in words that complete "it is"

    @abstractmethod
    def fetch(self, rows: slice | None = None) -> Fetched:
        """Read the disk now, and return a function that does the arithmetic on a device."""

    def read(self, rows: slice | None = None) -> Tensor:
        return self.fetch(rows)(CPU)

    def fault(self, read: ReadPart, peaks: Mapping[str, float]) -> str | None:
        """Describe any damage that a search of its parts for NaN misses. `peaks` are their largest magnitudes."""
        return None


@dataclass(frozen=True, slots=True)
class Encoded(Derived):
    """A weight that is quantized already. It reads as float32, and is copied in 16 bits."""

    bits: int
    scheme: Scheme | None  # our scheme that has the same codes and scales, if there is one

    @abstractmethod
    def quantized(self, matrix: Matrix) -> Quantized | None:
        """Return the codes and scales of a matrix that it holds, or None if `scheme` cannot hold them as they are."""

    def overflows(self, scales: Tensor | None, largest_code: float) -> bool:
        """Tell whether a code times one of the scales can exceed what a copy holds."""
        return scales is not None and not peak(multipliers(scales)) * largest_code <= torch.finfo(self.dtype).max


def moved_whole(quantized: Quantized, device: torch.device) -> Quantized:
    """Return a quantized matrix on a device, without waiting for a GPU."""
    tensors: dict[str, Any] = {name: moved(tensor, device) for name, tensor in quantized.tensors.items()}
    return replace(quantized, **tensors)


def multipliers(scales: Tensor) -> Tensor:
    """Convert scales to float32. A scale of one byte is an exponent plus 127."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
