"""Quantizes a fused group's matrices together."""

from collections.abc import Callable, Iterable

import torch

from calibrators.api import pick
from quantize.engine.record import ModuleRecord, Record, Sink
from quantize.errors import QuantizeError
from quantize.planning.plan import Plan
from quantize.source.matrices import Matrix
from quantize.source.tensors import peak


class GroupEncoder:
    def __init__(self, plan: Plan, sink: Sink, record: Record, device: torch.device, advance: Callable[[float], None]):
        self._plan, self._sink, self._record, self._device, self._advance = plan, sink, record, device, advance

    def encode(self, matrices: Iterable[Matrix], read: Callable[[Matrix], torch.Tensor]) -> None:
        """Quantize the groups of those of `matrices` that the plan takes and that are not done yet."""
        for matrix in matrices:
            if matrix.name in self._plan.choices and matrix.name not in self._record.modules:
                self._encode_group({member: read(member) for member in self._plan.groups[matrix.group]})

    def _encode_group(self, weights: dict[Matrix, torch.Tensor]) -> None:
        choices = self._plan.choices
        peaks = {matrix: peak(weight) for matrix, weight in weights.items()}
        # Engines keep one tensor scale for a fused matrix, and do not rescale its parts.
        shared = max(
            (peaks[matrix] for matrix in weights if choices[matrix.name].scheme.shares_tensor_scale), default=0
        )
        for matrix, stored in weights.items():
            choice = choices[matrix.name]
            amax = shared if choice.scheme.shares_tensor_scale else peaks[matrix]
            weight = stored.to(self._device, torch.float32 if stored.dtype == torch.float64 else None)
            try:
                quantized = pick(weight, choice.scheme, choice.chain, amax, None)
            except ValueError as error:
                raise QuantizeError(f"{matrix.name}: {error}.") from error
            self._sink.weight(matrix, choice, quantized)
            self._record.modules[matrix.name] = ModuleRecord(amax, relative_error(quantized.dequantize(), weight))
            self._advance(weight.numel())


def relative_error(decoded: torch.Tensor, weight: torch.Tensor) -> float:
    """Overwrites `decoded`."""
    size = torch.linalg.vector_norm(weight, dtype=torch.float32).item()
    return round(torch.linalg.vector_norm(decoded.sub_(weight)).item() / size, 6) if size else 0.0
