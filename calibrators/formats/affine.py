"""MLX's affine integers: a weight is `code * step + offset`, with a step and an offset for each group."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Literal

import torch
from torch import Tensor

from calibrators import kernels
from calibrators.formats.elements import Element, Unsigned
from calibrators.formats.integer import GroupedIntegers
from calibrators.formats.trials import float_grid
from calibrators.formats.weights import Slot, Tensors
from calibrators.kernels.rule import RANGE, Rule, Trial
from calibrators.numerics import FLOATS, divide, has_kernels

_BITS = (2, 3, 4, 5, 6, 8)
_GROUP_SIZES = (32, 64, 128)
SMALLEST_STEP = 1e-7  # MLX's
# What the search cuts off each end of a group's range, in steps. The best cut hardly depends on the bits.
TRIMS = (0.0, 0.3, 0.6)
REFITS = 3
_MORE_TRIMS = (-0.1, 0.2, 0.5, 0.85)  # for a search that does not refit
_RULE = SMALLEST_STEP, TRIMS, REFITS


@dataclass(frozen=True)
class Affine(GroupedIntegers):
    """In `WeightFormat`'s methods a group's "scale" is the pair (step, offset), on a last axis of 2.

    Both have the weight's own dtype, and a step may be negative.
    """

    group_size: int = 64
    variant: Literal["mlx"] = "mlx"

    def __post_init__(self) -> None:
        for option, allowed in (("bits", _BITS), ("group_size", _GROUP_SIZES)):
            if type(value := getattr(self, option)) is not int or value not in allowed:
                raise ValueError(f"MLX's integers take {option} {', '.join(map(str, allowed))}; got {value!r}")

    @property
    def label(self) -> str:
        return f"affine{self.bits}/g{self.group_size}"

    @property
    def element(self) -> Element:
        return Unsigned(self.bits)

    @property
    def top(self) -> int:
        """Return the largest code."""
        return 2**self.bits - 1

    def layout(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        rows, cols = shape
        groups = Slot((rows, cols // self.group_size), FLOATS)
        return {"codes": Slot((rows, cols * self.bits // 8), (torch.uint8,)), "scales": groups, "offsets": groups}

    # Scales

    def peak_scales(self, peaks: Tensor, tensor_scale: Tensor | None, dtype: torch.dtype) -> Tensor:
        return self._anchored(-peaks, peaks).to(dtype)

    def _anchored(self, low: Tensor, high: Tensor) -> Tensor:
        """Apply MLX's rule in float32: the end of larger magnitude is code 0, and zero lies on the grid."""
        step = divide(high - low, self.top).clamp_(min=SMALLEST_STEP)
        from_low = low.abs() > high.abs()
        anchor, step = torch.where(from_low, low, high), torch.where(from_low, step, -step)
        count = (anchor / step).round_()
        return torch.stack((torch.where(count == 0, step, anchor / count), torch.where(count == 0, 0.0, anchor)), -1)

    def trials(self, dtype: torch.dtype) -> tuple[Rule, float]:
        tried = (Trial(self.top + first + last, trim=first) for first, last in product(_MORE_TRIMS, _MORE_TRIMS))
        # Finer scales would gain little, and would follow every small change of the weights: `admm` could not settle.
        mantissa, normal, lowest, highest = float_grid(dtype)
        grid = min(mantissa, self.bits + 1), normal, lowest, highest
        return Rule(RANGE, tuple(tried), grid, grid), SMALLEST_STEP

    def _trimmed(self, start: Tensor, span: Tensor) -> Iterator[Tensor]:
        for first, last in product(TRIMS, TRIMS):
            step = span / (span.new_full((), first) + last + self.top)
            yield torch.stack((step, start + step * first), -1)

    def steps(self, scales: Tensor, tensor_scale: Tensor | None) -> Tensor:
        return scales[..., 0].float()

    def max_scales(self, weight: Tensor, amax: float) -> Tensor:
        return self._unrounded_scales(weight).to(weight.dtype)

    def _unrounded_scales(self, weight: Tensor) -> Tensor:
        if has_kernels(weight):
            return kernels.affine.choose_scales(weight, self.group_size, self.bits, _RULE, search=False)
        parts = (self.tiles(weight[rows].float()) for rows, _ in self.slabs(weight))
        return torch.cat([self._anchored(*torch.aminmax(part, dim=-1)) for part in parts])

    def exact_scales(self, weight: Tensor, amax: float) -> Tensor:
        if has_kernels(weight):
            return kernels.affine.choose_scales(weight, self.group_size, self.bits, _RULE, search=True).to(weight.dtype)
        return torch.cat([self._search(self.tiles(weight[rows])) for rows, _ in self.slabs(weight)])

    def _search(self, tiles: Tensor) -> Tensor:
        """Try MLX's pair and the trimmed ranges, then refit the most promising. The kernel does the same arithmetic."""
        dtype, tiles = tiles.dtype, tiles.float()
        low, high = torch.aminmax(tiles, dim=-1)
        start = self._anchored(low, high)
        best = next_pair = start.to(dtype).float()
        least = next_error = torch.full_like(low, torch.inf)
        for pair in (start, *self._trimmed(low, high - low), *[None] * REFITS):
            tried = next_pair if pair is None else pair.to(dtype).float()
            error, refit, refit_error = self._measure(tiles, tried, start[..., 0], dtype)
            best, least = torch.where((error < least)[..., None], tried, best), torch.where(error < least, error, least)
            follow = (refit_error < next_error) | (pair is None)
            next_pair, next_error = (
                torch.where(follow[..., None], refit, next_pair),
                torch.where(follow, refit_error, next_error),
            )
        return best.to(dtype)

    def _measure(self, tiles: Tensor, pair: Tensor, unit: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """Return the squared error in `unit`s, the least-squares pair for the same codes, and that pair's error."""
        step, offset = pair.unbind(-1)
        scaled = (tiles - offset[..., None]) * (torch.ones_like(step) / step)[..., None]
        codes = self.element.round(scaled)
        miss = scaled - codes
        terms = torch.stack((codes, codes * codes, miss, miss * codes, miss * miss))
        q, qq, m, mq, mm = reduce(torch.add, terms.unbind(-1))
        mean_q, mean_m = q / self.group_size, m / self.group_size
        covariance = mq - m * mean_q
        slope = covariance / (qq - q * mean_q)
        new_step = (step + step * slope).to(dtype).float()
        new_offset = (offset + (step * mean_m + (step - new_step) * mean_q)).to(dtype).float()
        size = (step / unit).square_()
        return mm * size, torch.stack((new_step, new_offset), -1), (mm - m * mean_m - slope * covariance) * size

    # Weights

    def plain(self, weight: Tensor, amax: float) -> Tensors:
        # MLX picks the codes before it rounds the pair to the weight's dtype.
        unrounded = self._unrounded_scales(weight)
        return self._pack(weight, unrounded, unrounded.to(weight.dtype))

    def pack(self, weight: Tensor, scales: Tensor, tensor_scale: Tensor | None) -> Tensors:
        return self._pack(weight, scales.float(), scales)

    def _pack(self, weight: Tensor, used: Tensor, stored: Tensor) -> Tensors:
        codes = weight.new_empty(self.layout(weight.shape)["codes"].shape, dtype=torch.uint8)
        steps, offsets = (part.contiguous() for part in stored.unbind(-1))
        tensors = {"codes": codes, "scales": steps, "offsets": offsets}
        self.check(tuple(weight.shape), tensors)
        if used.shape != (*steps.shape, 2):
            raise ValueError(f"{self.label} needs a step and an offset for each group")
        if has_kernels(weight):
            kernels.affine.pack(weight, used, self.group_size, self.bits, codes)
            return tensors
        for rows, scale_rows in self.slabs(weight):
            scaled = (self.tiles(weight[rows].float()) - used[scale_rows, :, 1:]) / used[scale_rows, :, :1]
            codes[rows] = self.element.encode(scaled.flatten(1))
        return tensors

    def decode(self, stored: Tensors, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        weight = torch.empty(shape, dtype=dtype, device=stored["codes"].device)
        scales = torch.stack((stored["scales"].float(), stored["offsets"].float()), -1)
        if has_kernels(weight):
            kernels.affine.decode(stored["codes"], scales, self.group_size, self.bits, weight)
            return weight
        for rows, scale_rows in self.slabs(weight):
            values = self.tiles(self.element.decode(stored["codes"][rows]))
            weight[rows] = (values * scales[scale_rows, :, :1] + scales[scale_rows, :, 1:]).flatten(1)
        return weight
