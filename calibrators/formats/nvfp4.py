"""NVFP4: E2M1 codes, an E4M3 scale for each 16 of them, and a float32 scale for the tensor."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from calibrators import kernels
from calibrators.formats.activations import ActivationFormat
from calibrators.formats.elements import E2M1, E2M1_MAX, E4M3, E4M3_MAX, Element
from calibrators.formats.weights import BlockSearch, Slot, Tensors, WeightFormat
from calibrators.kernels import gpu
from calibrators.kernels.rule import PEAK, Rule, Trial
from calibrators.numerics import has_kernels, ordered_sum, scale_for

_LARGEST_CODE = 126  # 448; 127 is NaN
_FIRST_NORMAL_CODE = 8  # 2**-6
# The codes above and below that of a block's peak.
_NEARBY = Rule(PEAK, tuple(Trial(E2M1_MAX, move) for move in (*range(8), *range(-1, -7, -1))), E4M3.grid)
_WEIGHTED_MOVES = range(-3, 8)


def _or_one(tensor_scale: Tensor | None, device: torch.device) -> Tensor:
    return torch.ones((), dtype=torch.float32, device=device) if tensor_scale is None else tensor_scale


def _number(tensor_scale: Tensor | None) -> float:
    return 1.0 if tensor_scale is None else tensor_scale.item()


@dataclass(frozen=True)
class Nvfp4(WeightFormat):
    """`scale_floor` rules out subnormal block scales, which vLLM's Marlin kernel zeroes."""

    scale_floor: bool = False

    name: ClassVar[str] = "nvfp4"
    shares_tensor_scale: ClassVar[bool] = True
    block = 16
    element = E2M1()

    def __post_init__(self) -> None:
        if not isinstance(self.scale_floor, bool):
            raise ValueError(f"scale_floor must be true or false; got {self.scale_floor!r}")

    @property
    def lowest_code(self) -> int:
        """Return the byte of the smallest block scale allowed."""
        return _FIRST_NORMAL_CODE if self.scale_floor else 1

    @property
    def lowest_scale(self) -> float:
        return self.lowest_code * 2.0**-9

    def layout(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        rows, cols = shape
        return {
            "codes": Slot((rows, cols // 2), (torch.uint8,)),
            "scales": Slot((rows, cols // 16), (torch.float8_e4m3fn,)),
            "tensor_scale": Slot((), (torch.float32,)),
        }

    def tensor_scale(self, amax: float, device: torch.device) -> Tensor | None:
        return scale_for(amax, E2M1_MAX * E4M3_MAX).to(device)

    def peak_scales(self, peaks: Tensor, tensor_scale: Tensor | None, dtype: torch.dtype) -> Tensor:
        scales = peaks / (E2M1_MAX * _or_one(tensor_scale, peaks.device))
        return E4M3().encode(torch.where(scales == 0, 1.0, scales).clamp_(min=self.lowest_scale))

    def trials(self, dtype: torch.dtype) -> tuple[Rule, float]:
        return _NEARBY, self.lowest_scale

    def stored_scales(self, scales: Tensor, tensor_scale: Tensor | None, dtype: torch.dtype) -> Tensor:
        return E4M3().encode(scales if tensor_scale is None else scales / tensor_scale)

    def steps(self, scales: Tensor, tensor_scale: Tensor | None) -> Tensor:
        return scales.float() if tensor_scale is None else scales.float() * tensor_scale

    def max_scales(self, weight: Tensor, amax: float) -> Tensor:
        if not has_kernels(weight):
            return super().max_scales(weight, amax)
        tensor_scale = self.tensor_scale(amax, weight.device)
        return kernels.nvfp4.choose_scales(weight, _number(tensor_scale), self.lowest_code, search=False)

    def exact_scales(self, weight: Tensor, amax: float) -> Tensor:
        tensor_scale = _or_one(self.tensor_scale(amax, weight.device), weight.device)
        if has_kernels(weight):
            return kernels.nvfp4.choose_scales(weight, tensor_scale.item(), self.lowest_code, search=True)
        return gpu.search_nvfp4(self._sweep_slabs, weight, tensor_scale, lowest_code=self.lowest_code)

    def search(self, weight: Tensor, amax: float, energy: Tensor | None = None) -> BlockSearch:
        return _Nvfp4Search.of(self, weight, amax)

    def weighted_scales(self, weight: Tensor, energy: Tensor, tensor_scale: Tensor | None) -> Tensor:
        """Return the scale near each block's peak with the least squared error, weighted by the columns' `energy`."""
        lowest, moves = self.lowest_code, _WEIGHTED_MOVES
        if has_kernels(weight):
            return kernels.nvfp4.weighted_scales(weight, energy, _number(tensor_scale), lowest, moves)
        tensor_scale = _or_one(tensor_scale, weight.device)
        return gpu.weighted_nvfp4(self._weighted_slabs, weight, energy, tensor_scale, lowest_code=lowest, moves=moves)

    def _weighted_slabs(self, weight: Tensor, energy: Tensor, tensor_scale: Tensor) -> Tensor:
        return torch.cat([self._weighted(weight[rows], energy, tensor_scale) for rows, _ in self.slabs(weight)])

    def _weighted(self, weight: Tensor, energy: Tensor, tensor_scale: Tensor) -> Tensor:
        """Do `weighted_scales` in torch. The kernels do the same arithmetic."""
        sizes, importances = self.tiles(weight.float()).abs(), energy.view(-1, self.block)
        start = best = self.peak_scales(sizes.amax(-1), tensor_scale, weight.dtype).view(torch.uint8)
        sizes, least = sizes / tensor_scale, torch.full_like(start, torch.inf, dtype=torch.float32)
        for move in _WEIGHTED_MOVES:
            code = (start.int() + move).clamp_(self.lowest_code, _LARGEST_CODE).byte()
            scale = code.view(torch.float8_e4m3fn).float()
            miss = sizes * (torch.ones_like(scale) / scale)[..., None]
            miss -= self.element.round(miss)
            error = ordered_sum(miss * miss * importances) * (scale * scale)
            best, least = torch.where(error < least, code, best), torch.minimum(error, least)
        return best.view(torch.float8_e4m3fn)

    def _sweep_slabs(self, weight: Tensor, tensor_scale: Tensor) -> Tensor:
        return torch.cat([self._sweep(weight[rows], tensor_scale) for rows, _ in self.slabs(weight)])

    def _sweep(self, weight: Tensor, tensor_scale: Tensor) -> Tensor:
        """Try every allowed scale on every block; the smallest wins a tie. The kernels do the same arithmetic."""
        sizes = self.tiles(weight.float()).abs()
        start = self.peak_scales(sizes.amax(-1), tensor_scale, weight.dtype).view(torch.uint8)
        sizes = sizes / tensor_scale
        values = torch.arange(_LARGEST_CODE + 1, device=weight.device).byte().view(torch.float8_e4m3fn).float()
        inverses, squares = torch.ones_like(values) / values, values * values
        best, least = start, torch.full_like(start, torch.inf, dtype=torch.float32)
        for code in range(self.lowest_code, _LARGEST_CODE + 1):
            miss = sizes * inverses[code]
            miss -= self.element.round(miss)
            error = ordered_sum(miss.mul_(miss)) * squares[code]
            best, least = torch.where(error < least, code, best), torch.minimum(error, least)
        # A block that every scale rounds to zero has nothing to choose.
        vanishes = sizes.amax(-1) * inverses[self.lowest_code] <= 0.25
        return torch.where(vanishes, start, best).view(torch.float8_e4m3fn)

    def _pack_by_kernel(self, weight: Tensor, into: Tensors) -> None:
        kernels.nvfp4.pack(weight, into["scales"], _number(into.get("tensor_scale")), into["codes"])

    def _decode_by_kernel(self, stored: Tensors, into: Tensor) -> None:
        kernels.nvfp4.decode(stored["codes"], stored["scales"], _number(stored.get("tensor_scale")), into)


@dataclass(frozen=True, eq=False)
class _Nvfp4Search(BlockSearch):
    weights: Nvfp4

    def least_error(self, weight: Tensor, energy: Tensor | None = None) -> Tensor:
        energy = weight.new_ones(weight.shape[1], dtype=torch.float32) if energy is None else energy
        return self.weights.steps(self.weights.weighted_scales(weight, energy, self.tensor_scale), self.tensor_scale)


class Nvfp4Activations(ActivationFormat):
    """Block scales are computed on the fly, under a calibrated tensor scale."""

    name: ClassVar[str] = "nvfp4"
    is_static: ClassVar[bool] = True
    block: ClassVar[int] = 16
    element: ClassVar[Element] = E2M1()
    reach: ClassVar[float] = E2M1_MAX * E4M3_MAX

    def _round(self, x: Tensor, scale: float) -> Tensor:
        if has_kernels(x):
            return kernels.nvfp4.simulate(x, scale)
        return gpu.simulate_nvfp4(self._round_blocks, x, scale)

    def _round_blocks(self, x: Tensor, input_scale: float) -> Tensor:
        scale = torch.full((), input_scale, dtype=torch.float32, device=x.device)
        blocks = x.float().unflatten(1, (-1, self.block))
        # Unlike a weight's, an activation's block scale has no floor: one that underflows zeroes its block.
        steps = E4M3().round(blocks.abs().amax(-1, keepdim=True) / (E2M1_MAX * scale)) * scale
        rounded = E2M1().round(blocks / torch.where(steps == 0, 1.0, steps)) * steps
        return rounded.flatten(1).to(x.dtype)
