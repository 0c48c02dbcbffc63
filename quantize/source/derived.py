"""A source's tensors that are worked out from stored ones each time they are read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from calibrators import Quantized
from calibrators.formats import Scheme
from quantize.source.matrices import Matrix
from quantize.source.tensors import Stored, peak

Fetched = Callable[[torch.device], Tensor]
ReadPart = Callable[[Stored], Tensor | None]  # None: its shard is not at hand

CPU = torch.device("cpu")
NOT_FINITE = "holds NaN or infinite values"


@dataclass(frozen=True, slots=True)
class Derived(ABC):
    shape: tuple[int, ...]
    parts: tuple[str, ...]  # the tensors in the source's shards that it is made from

    @property
    @abstractmethod
    def dtype(self) -> torch.dtype: ...

    @property
    @abstractmethod
    def origin(self) -> str:
        """Completes "it is"."""

    @abstractmethod
    def fetch(self, rows: slice | None = None) -> Fetched:
        """Reads the disk now. The result does the arithmetic, on a device."""

    def read(self, rows: slice | None = None) -> Tensor:
        return self.fetch(rows)(CPU)

    def fault(self, read: ReadPart, peaks: Mapping[str, float]) -> str | None:
        """Damage that a search of its parts for NaN does not show. `peaks` are those of the floating-point ones."""
        return None


@dataclass(frozen=True, slots=True)
class Encoded(Derived):
    """Quantized already. It reads as float32, and is copied as bfloat16."""

    bits: int
    scheme: Scheme | None  # ours that has the same codes and scales

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16

    @abstractmethod
    def quantized(self, matrix: Matrix) -> Quantized | None:
        """The codes and scales of a matrix that it holds, if they can be had apart from the rest."""

    def overflows(self, scales: Tensor | None, largest_code: float) -> bool:
        return scales is not None and not peak(multipliers(scales)) * largest_code <= torch.finfo(self.dtype).max


def multipliers(scales: Tensor) -> Tensor:
    """float32. A byte is an exponent plus 127."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
