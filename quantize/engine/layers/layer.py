"""The base class of the layers that methods act on.

It has no activations. As it is, it serves recipes that need no data, and what lies outside a model's layers.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from calibrators import Quantized
from quantize.engine.layers.context import Calibration, Target
from quantize.engine.layers.stage import Expert, Group, Stage
from quantize.engine.model.experts import ExpertBlock, Read
from quantize.engine.passes.dispatch import TokenDispatch
from quantize.engine.ranks import ALONE
from quantize.engine.record import ModuleRecord
from quantize.source.matrices import Matrix

Probe = Callable[[Mapping[str, Tensor]], Any]  # runs a module on a small input, with these parameters replaced


@dataclass(frozen=True)
class Traceable:
    """A module that can be run again on a small input, to find out how its parts are connected."""

    module: nn.Module
    probes: Sequence[Probe]  # on one rank
    tensors: Mapping[str, str]  # the checkpoint's names of the parameters that may be changed
    hooked: Collection[str]  # the matrices whose inputs can be watched
    blocks: Mapping[nn.Module, ExpertBlock] = field(default_factory=dict)


@dataclass
class Rescaling:
    """Holds the factors on a layer's matrices by name. They cancel each other, so the model that runs is unchanged."""

    columns: dict[str, Tensor] = field(default_factory=dict)  # multiplied by these, as its input is divided by them
    rows: dict[str, Tensor] = field(default_factory=dict)  # divided by these

    def apply(self, matrix: Matrix, weight: Tensor, device: torch.device) -> Tensor:
        columns, rows = self.columns.get(matrix.name), self.rows.get(matrix.name)
        if columns is None and rows is None:
            return weight
        values = weight.to(device, torch.float32)
        values = values if columns is None else values * columns
        return (values if rows is None else values / rows[:, None]).to(weight.dtype)

    def undo(self, matrix: Matrix, weight: Tensor) -> Tensor:
        columns, rows = self.columns.get(matrix.name), self.rows.get(matrix.name)
        weight = weight if columns is None else weight / columns
        return weight if rows is None else weight * rows[:, None]


class Layer:
    """A layer holds the matrices of one part of the model, as one target quantizes them."""

    has_activations = False
    has_quantized_stream = False
    can_trace_early = True  # `traceables` can be called before the source has passed
    block: ExpertBlock | None = None  # its experts, if they are run one at a time

    def __init__(self, run: Calibration, target: Target, matrices: Iterable[Matrix], index: int | None = None) -> None:
        """`index` is that of a decoder layer, and None for anything else."""
        self.run, self.target, self.matrices, self.index = run, target, list(matrices), index
        due = (m for m in self.matrices if m.name in target.plan.choices and m.name not in target.record.modules)
        self.groups: dict[str, Group] = {matrix.group: target.plan.groups[matrix.group] for matrix in due}
        self._pending = dict(self.groups)
        self.rescaling = Rescaling()
        self.skipped: dict[str, dict[str, str]] = {}  # by matrix and method: why it was not applied
        # Unless it can trace early, this gets each part's prefix, module and probe when a task first enters the part.
        self.on_first_call: Callable[[str, nn.Module, Probe], None] = lambda *_: None

    @property
    def dispatches(self) -> Sequence[TokenDispatch]:
        """The dispatches whose tokens `expert_stages` needs."""
        return ()

    def traceables(self) -> Iterator[Traceable]:
        return iter(())

    def stages_before_experts(self) -> Iterator[Stage]:
        """Yield the stages that the experts' inputs depend on."""
        return iter(())

    def expert_stages(self, expert: Expert) -> Iterator[Stage]:
        yield Stage(self.take(expert.matrices), ALONE, expert.read)

    def stages(self) -> Iterator[Stage]:
        """Yield the stages that are left after the experts."""
        yield Stage(list(self._pending.values()), self.run.ranks, self.run.read)

    def take(self, matrices: Iterable[Matrix]) -> list[Group]:
        """Return those of the matrices' groups that no stage has had yet, and mark them as taken."""
        return [self._pending.pop(matrix.group) for matrix in matrices if matrix.group in self._pending]

    def advance(self) -> None:
        """Hand the outputs on to the next layer."""

    def weight(self, matrix: Matrix, read: Read) -> Tensor:
        """Return the `[out, in]` weight that is to be quantized: the source's, after any rescaling."""
        return self.rescaling.apply(matrix, read(matrix), self.run.compute.device)

    def set(self, matrix: Matrix, quantized: Quantized, record: ModuleRecord) -> None:
        """Store a matrix's result, in place of any earlier one. In `refine`, call it on every rank."""
        target = self.target
        target.writer.weight(matrix, target.plan.choices[matrix.name], quantized)
        if matrix.name not in target.record.modules:
            target.advance(math.prod(matrix.shape) * self._solved_at_once(matrix))
        target.record.modules[matrix.name] = record

    def _solved_at_once(self, matrix: Matrix) -> int:
        """Return how many matrices like this one all the ranks together solve at the same time."""
        return self.run.ranks.size

    def skip(self, matrix: Matrix, method: str, reason: str) -> None:
        """Note for the manifest that a method which the matrix's rule names was not applied to it."""
        self.skipped.setdefault(matrix.name, {})[method] = reason

    def rewrite(self, tensor: str, values: Tensor) -> None:
        """Store new values for a source tensor that is not quantized. Call it on every rank."""
        if self.run.ranks.is_main:
            self.target.writer.tensor(tensor, values.to(self.run.source.tensors[tensor].dtype))
            self.target.record.rescaled.append(tensor)
