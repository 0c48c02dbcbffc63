"""Quantizes a fused group's matrices together, from what the data has shown so far."""

from collections.abc import Callable, Iterable

import torch

from calibrators.api import pick
from calibrators.moments import Moments
from quantize.engine.record import ModuleRecord, Record, Sink
from quantize.engine.smoothing import FEWEST_TOKENS, Read, Smoother
from quantize.engine.statistics import Statistics
from quantize.errors import QuantizeError, some
from quantize.planning.names import condense
from quantize.planning.plan import Plan
from quantize.source.matrices import Matrix
from quantize.source.tensors import peak


class GroupEncoder:
    def __init__(
        self, plan: Plan, statistics: Statistics, sink: Sink, device: torch.device, advance: Callable[[float], None]
    ) -> None:
        self.plan, self.statistics, self.record = plan, statistics, Record()
        self.smoother = Smoother(plan, statistics, sink, self.record, device)
        self._sink, self._device, self._advance = sink, device, advance
        for group in plan.groups.values():
            if any(plan.choices[matrix.name].chain.reads_moments for matrix in group):
                statistics.watch(group[0].name)

    def encode(self, matrices: Iterable[Matrix], read: Read) -> None:
        """Quantize the groups of those of `matrices` that the plan takes and that are not done yet."""
        for matrix in matrices:
            if matrix.name in self.plan.choices and matrix.name not in self.record.modules:
                self._encode_group(self.plan.groups[matrix.group], read)

    def finish(self, matrices: Iterable[Matrix]) -> None:
        """For matrices that all of the data has passed."""
        self.encode(matrices, self.plan.source.read)
        self.smoother.flush()

    def require_inputs(self, matrices: Iterable[Matrix]) -> None:
        """Raise if one of these needs an input scale, and no data has reached it."""
        choices, seen = self.plan.choices, self.statistics.input_amax
        static = (m.name for m in matrices if m.name in choices and choices[m.name].scheme.activations == "static")
        if idle := [name for name in static if name not in seen]:
            raise no_data(
                idle, "no calibration sample reached them, or the model uses their weights without calling them"
            )

    def _encode_group(self, group: list[Matrix], read: Read) -> None:
        choices = self.plan.choices
        weights = {matrix: self._as_stored(matrix, self.smoother.rescaled(matrix, read)) for matrix in group}
        peaks = {matrix: peak(weight) for matrix, weight in weights.items()}
        # Engines keep one tensor scale for a fused matrix, and do not rescale its parts.
        shared = max((peaks[matrix] for matrix in group if choices[matrix.name].scheme.shares_tensor_scale), default=0)
        seen = self.statistics.take(group[0].name) if any(choices[m.name].chain.reads_moments for m in group) else None
        moments = seen.moments if seen and _is_usable(seen.moments) else None
        for matrix, weight in weights.items():
            choice = choices[matrix.name]
            amax = shared if choice.scheme.shares_tensor_scale else peaks[matrix]
            try:
                quantized = pick(
                    weight, choice.scheme, choice.chain, amax, moments if choice.chain.reads_moments else None
                )
            except ValueError as error:
                raise QuantizeError(f"{matrix.name}: {error}.") from error
            self._sink.weight(matrix, choice, quantized)
            module = ModuleRecord(choice.chain.label, amax, _relative_error(quantized.dequantize(), weight))
            if choice.chain.folds and self.smoother.factors(matrix) is None:
                module.calibrator, module.fallback = choice.chain.last.name, self.smoother.reason(matrix)
            elif choice.chain.reads_moments and moments is None:
                module.calibrator, module.fallback = choice.chain.last.name, "it saw too few tokens, or none finite"
            self.record.modules[matrix.name] = module
            self._advance(weight.numel())

    def _as_stored(self, matrix: Matrix, weight: torch.Tensor) -> torch.Tensor:
        """Integer scales take the weight's dtype, which for an FP8 source is that of the rest of the output."""
        is_integer = self.plan.choices[matrix.name].scheme.name == "int"
        dtype = self.plan.source.tensors[matrix.tensor].dtype if is_integer else weight.dtype
        return weight.to(self._device, torch.float32 if dtype == torch.float64 else dtype)


def _is_usable(moments: Moments | None) -> bool:
    return moments is not None and moments.tokens >= FEWEST_TOKENS and bool(moments.second.isfinite().all())


def _relative_error(decoded: torch.Tensor, weight: torch.Tensor) -> float:
    """Overwrites `decoded`."""
    size = torch.linalg.vector_norm(weight, dtype=torch.float32).item()
    return round(torch.linalg.vector_norm(decoded.sub_(weight)).item() / size, 6) if size else 0.0


def no_data(names: list[str], why: str) -> QuantizeError:
    return QuantizeError(
        f"{some(condense(names))} need calibrated input scales, but {why}. "
        "Add data that reaches them, or a rule that gives them scheme none, or one that needs no data, such as mxfp8."
    )
