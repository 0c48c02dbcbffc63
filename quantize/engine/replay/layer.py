"""What a method works on: a layer, and the stages in which its matrices are fitted.

These have no activations to run again. They serve recipes that need no data, and what lies outside a model's layers.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from torch import Tensor, nn

from calibrators import Quantized
from quantize.engine.compute import Compute
from quantize.engine.model.experts import ExpertBlock, Read
from quantize.engine.ranks import Communicator
from quantize.engine.record import ModuleRecord, Record, TensorWriter
from quantize.engine.replay.observers import Observers
from quantize.engine.transforms.folding import Probe
from quantize.engine.transforms.rescaling import Rescaling
from quantize.planning.plan import Plan
from quantize.source.matrices import Matrix

Group = Sequence[Matrix]  # the matrices to quantize that an engine fuses into one, and that so read one input


class Need(Enum):
    """What a method asks of a run. Each costs time or memory."""

    OBSERVATION = auto()  # the source passes through the whole layer before `prepare`. Experts are then read twice
    INPUTS = auto()  # `Stage.inputs`, in an expert's stages too
    QUANTIZED_STREAM = auto()  # each batch also goes through what is quantized so far, and stages come one by one
    PROBE = auto()  # one batch is a single sample, to trace layers with
    GRADIENTS = auto()  # `forward` passes through the quantized experts, which are kept until the layer ends


@dataclass(frozen=True)
class Calibration:
    """What the layers and methods of one run share."""

    plan: Plan
    compute: Compute
    ranks: Communicator
    observers: Observers
    writer: TensorWriter
    record: Record
    advance: Callable[[float], None]  # progress, in weights

    def read(self, matrix: Matrix) -> Tensor:
        return self.plan.source.read(matrix, self.compute.device)


@dataclass(frozen=True)
class Traceable:
    """A module that can be run again on a small input, to find out how its parts are connected."""

    module: nn.Module
    probes: Sequence[Probe]  # on one rank
    tensors: Mapping[str, str]  # the checkpoint's names of the parameters that may be changed
    hooked: Collection[str]  # the matrices whose inputs can be watched
    blocks: Mapping[nn.Module, ExpertBlock] = field(default_factory=dict)


class Layer:
    can_rerun = False
    has_quantized_stream = False
    block: ExpertBlock | None = None  # its experts, if they are run one at a time

    def __init__(self, run: Calibration, matrices: Iterable[Matrix], index: int | None = None) -> None:
        """`index` is a decoder layer's, and None for anything else."""
        self.run, self.matrices, self.index = run, list(matrices), index
        due = (m for m in self.matrices if m.name in run.plan.choices and m.name not in run.record.modules)
        self.groups: dict[str, Group] = {matrix.group: run.plan.groups[matrix.group] for matrix in due}
        self.rescaling = Rescaling()
        self.skipped: dict[str, dict[str, str]] = {}  # by matrix and method: why it was not applied

    def traceables(self) -> Iterator[Traceable]:
        return iter(())

    def observe(self) -> Iterator["Stage"]:
        """Pass the source through, if a method needs that first. Gives each expert while it is in memory."""
        return iter(())

    def stages(self) -> Iterator["Stage"]:
        yield Stage(self, list(self.groups.values()), self.run.ranks, self.run.read)

    def advance(self) -> None:
        """Hand the outputs on to the next layer."""

    def set(self, matrix: Matrix, quantized: Quantized, record: ModuleRecord) -> None:
        """A later call replaces an earlier one. In `refine`, call it on every rank."""
        run = self.run
        run.writer.weight(matrix, run.plan.choices[matrix.name], quantized)
        if matrix.name not in run.record.modules:
            run.advance(math.prod(matrix.shape) * self._sharers(matrix))
        run.record.modules[matrix.name] = record

    def _sharers(self, matrix: Matrix) -> int:
        """How many such matrices are done at once, by all the ranks."""
        return self.run.ranks.size

    def skip(self, matrix: Matrix, method: str, reason: str) -> None:
        """For the manifest: a method that the matrix's rule names was not applied to it."""
        self.skipped.setdefault(matrix.name, {})[method] = reason

    def rewrite(self, tensor: str, values: Tensor) -> None:
        """New values for a source tensor that is not quantized. Call it on every rank."""
        if self.run.ranks.is_main:
            self.run.writer.tensor(tensor, values.to(self.run.plan.source.tensors[tensor].dtype))
            self.run.record.rescaled.append(tensor)


@dataclass
class Stage:
    """Groups that do not depend on each other, so that they can be fitted in any order."""

    layer: Layer
    groups: Sequence[Group]
    ranks: Communicator  # those that are at this stage together, each with its part of the inputs
    read: Read  # a matrix as it is in the source

    def weight(self, matrix: Matrix) -> Tensor:
        """What is to be quantized, [out, in]."""
        return self.layer.rescaling.apply(matrix, self.read(matrix), self.layer.run.compute.device)

    def inputs(self, group: Group) -> Iterator[Tensor]:
        """[..., in], as the source has them, a batch at a time. None can be had of a layer that cannot be rerun."""
        return iter(())
