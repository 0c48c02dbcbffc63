"""A LoRA on a block's fused experts, which PEFT trains and saves through `target_parameters`.

With E experts and rank r, lora_A is [E * r, in], one expert after another. lora_B is [out, r * E], with the experts
alternating. A module with two such parameters is wrapped twice, and its first parameter has the inner wrapper.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from quantize.families import family_named
from quantize.source.derived import Fetched
from quantize.source.matrices import Matrix
from quantize.source.tensors import Stored
from quantize.source.weights import Wrapped, fetch

_DOWN = "down_proj"


@dataclass(frozen=True)
class Stack:
    """One parameter of a block in a loaded model, with the adapter's factors for it."""

    matrices: Sequence[Matrix]  # that it holds, of all the experts
    a: Stored
    b: Stored

    @cached_property
    def experts(self) -> int:
        return 1 + max(matrix.expert.index for matrix in self.matrices if matrix.expert)

    @property
    def sides(self) -> tuple[int, int]:
        """The numbers of outputs and of inputs of one expert."""
        rows, columns = self.matrices[0].shape
        return rows * len(self.matrices) // self.experts, columns

    @property
    def rank(self) -> int:
        return self.a.shape[0] // self.experts

    def fits(self, is_swapped: bool) -> bool:
        outputs, inputs = self.sides[::-1] if is_swapped else self.sides
        width = self.rank * self.experts
        return width > 0 and (self.a.shape, self.b.shape) == ((width, inputs), (outputs, width))


def parameters_of(block: Sequence[Matrix]) -> dict[str, list[Matrix]]:
    """Return the matrices of each of the block's parameters in a loaded model, in the order that PEFT wraps them."""
    has_gate = any(matrix.expert and matrix.expert.projection == "gate" for matrix in block)
    first = "gate_up_proj" if has_gate else "up_proj"
    parameters: dict[str, list[Matrix]] = {first: [], _DOWN: []}
    for matrix in block:
        parameters[_DOWN if matrix.expert and matrix.expert.projection == "down" else first].append(matrix)
    return parameters


def are_swapped(stacks: Sequence[Stack], model_type: str) -> bool | None:
    """Return whether lora_A has the outputs and lora_B the inputs, or None if the factors fit neither way.

    Earlier releases of PEFT saved most families so. Only if every stack is square does the family have to tell.
    """
    usual = family_named(model_type).swaps_expert_lora
    return next((way for way in (usual, not usual) if all(stack.fits(way) for stack in stacks)), None)


@dataclass(frozen=True)
class Update:
    """What the adapter adds to the matrices of one stack."""

    stack: Stack
    read_b: Callable[[], Tensor]
    scale: float
    is_swapped: bool
    model_type: str

    def factors(self, matrix: Matrix) -> tuple[Tensor, Tensor]:
        """Read one matrix's own factors, [out, rank] and [rank, in]."""
        assert matrix.expert
        index, rank, experts = matrix.expert.index, self.stack.rank, self.stack.experts
        a, b = self.stack.a.read(slice(index * rank, (index + 1) * rank)), self.read_b()[:, index::experts]
        left, right = (a.T, b.T) if self.is_swapped else (b, a)
        rows, is_up = matrix.shape[0], matrix.expert.projection == "up"
        if len(left) == rows:
            return left, right
        if family_named(self.model_type).interleaves_gate_up:
            return left[int(is_up) :: 2], right
        return (left[rows:] if is_up else left[:rows]), right


@dataclass(frozen=True, slots=True)
class MergedExperts(Wrapped):
    """A tensor of the base that holds one expert's matrix, or a stack of them, with the adapter's update added."""

    matrices: Sequence[Matrix]
    update: Update

    def fetch(self, rows: slice | None = None) -> Fetched:
        start, stop, _ = (rows or slice(None)).indices(self.shape[0])
        wanted = (m for m in self.matrices if not m.stacked or (m.expert and start <= m.expert.index < stop))
        factors = {matrix: self.update.factors(matrix) for matrix in wanted}
        return partial(self._merge, fetch(self.base, rows), factors, slice(start, stop))

    def _merge(
        self, base: Fetched, factors: Mapping[Matrix, tuple[Tensor, Tensor]], rows: slice, device: torch.device
    ) -> Tensor:
        """Add each update, rounded to the parameter's dtype first as PEFT does."""
        values = base(device).clone()
        for matrix, (left, right) in factors.items():
            if matrix.stacked and matrix.expert:
                expert = values[matrix.expert.index - rows.start]
                target = (expert.T if matrix.transposed else expert)[slice(*matrix.stacked)]
            else:
                target, left = values, left[rows]
            product = left.to(device, torch.float32) @ right.to(device, torch.float32)
            target += (product * self.update.scale).to(values.dtype)
        return values
