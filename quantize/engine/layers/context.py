"""Holds what the layers and methods of a calibration share: one pass through the source, and a list of targets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from torch import Tensor

from quantize.engine.compute import Compute
from quantize.engine.ranks import Communicator
from quantize.engine.record import Record, TensorWriter
from quantize.engine.store.observers import Observers
from quantize.planning.plan import Plan
from quantize.source.matrices import Matrix
from quantize.source.weights import Weights


class Requirement(Enum):
    """A requirement is something that a method asks of a calibration. Each costs time or memory."""

    OBSERVATION = auto()  # the source passes through the whole layer before `prepare`. Experts are then read twice
    QUANTIZED_STREAM = auto()  # each batch also goes through what is quantized so far, and stages come one by one
    PROBE = auto()  # one batch is a single sample, to trace layers with
    GRADIENTS = auto()  # `forward` passes through the quantized experts, which are kept until the layer ends


@dataclass(frozen=True)
class Target:
    """A target is one quantized model that a calibration makes."""

    plan: Plan
    writer: TensorWriter
    record: Record
    advance: Callable[[float], None]  # reports progress, in weights


@dataclass(frozen=True)
class Calibration:
    source: Weights
    compute: Compute
    ranks: Communicator
    observers: Observers
    targets: Sequence[Target]  # the feeds and the journal serve exactly one

    def read(self, matrix: Matrix) -> Tensor:
        return self.source.read(matrix, self.compute.device)
