"""What the engine hands on: quantized matrices to a sink, and a record of what it measured."""

from dataclasses import dataclass, field
from typing import Protocol

from calibrators import Quantized
from quantize.planning.plan import Choice
from quantize.source.matrices import Matrix


class Sink(Protocol):
    def weight(self, matrix: Matrix, choice: Choice, quantized: Quantized) -> None: ...

    def input_amax(self, matrix: Matrix, choice: Choice, amax: float) -> None: ...

    def kv_amax(self, block: str, keys: float, values: float) -> None: ...


@dataclass
class ModuleRecord:
    weight_amax: float  # of its fused group, where the group shares a tensor scale
    error: float  # |decoded - weight| / |weight|, in the Frobenius norm
    input_amax: float | None = None
    tokens: dict[str, int] | None = None  # by task; None if no calibration ran
    fallback: str | None = None


@dataclass
class Record:
    modules: dict[str, ModuleRecord] = field(default_factory=dict)
    kv_amax: dict[str, tuple[float, float]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
