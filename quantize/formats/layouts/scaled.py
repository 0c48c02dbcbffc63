"""Weights of one byte each, FP8 or int8, with a scale for each tensor, row or tile."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from calibrators import Quantized
from calibrators.formats import SCHEMES, Scheme
from quantize.errors import QuantizeError
from quantize.source.derived import EXPONENT_DTYPES, NOT_FINITE, Encoded, Fetched, ReadPart, multipliers
from quantize.source.matrices import Matrix
from quantize.source.tensors import Stored, moved

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_LARGEST_INT8_SPAN = 255

Tile = tuple[int, int]


@dataclass(frozen=True, slots=True)
class ScaledWeight(Encoded):
    """A matrix, or a stack of experts."""

    codes: Stored  # [..., rows, columns]
    scales: Stored
    zero_points: Stored | None
    grid: Tile  # how many scales one matrix has, down and across
    tile: Tile  # how many rows and columns share a scale

    def fetch(self, rows: slice | None = None) -> Fetched:
        zeros = self.zero_points.read().float() if self.zero_points else None
        return partial(self._decode, self.codes.read(rows), multipliers(self.scales.read()), zeros, rows or slice(None))

    def _decode(self, codes: Tensor, scales: Tensor, zeros: Tensor | None, rows: slice, device: torch.device) -> Tensor:
        values = moved(codes, device).float()
        if zeros is not None:
            values.sub_(self._spread(zeros, rows, device))
        return values.mul_(self._spread(scales, rows, device))

    def _spread(self, by_tile: Tensor, rows: slice, device: torch.device) -> Tensor:
        sizes = zip(self.shape[-2:], self.tile, strict=True)
        down, across = (torch.arange(size, device=device) // tile for size, tile in sizes)
        by_tile = by_tile.reshape(-1, *self.grid)
        if len(self.shape) == 2:
            by_tile, down = by_tile[0], down[rows]
        elif len(by_tile) > 1:
            by_tile = by_tile[rows]
        return moved(by_tile, device)[..., across][..., down, :]

    def fault(self, read: ReadPart, peaks: Mapping[str, float]) -> str | None:
        largest = peaks.get(self.parts[0], 1.0) if self.codes.dtype in FP8 else _LARGEST_INT8_SPAN
        return NOT_FINITE if self.overflows(read(self.scales), largest) else None

    def in_scheme(self, scheme: Scheme) -> Quantized:
        return _assemble(scheme, self.codes.read(), self.scales.read().reshape(self.grid))

    def quantized(self, matrix: Matrix) -> Quantized | None:
        if self.scheme is None or (self.zero_points and self.zero_points.read().float().any()):
            return None
        index = matrix.expert.index if matrix.stacked and matrix.expert else 0
        codes = self.codes.read(slice(index, index + 1))[0] if matrix.stacked else self.codes.read()
        scales = self.scales.read().reshape(-1, *self.grid)
        scales, tile = scales[min(index, len(scales) - 1)], self.tile
        if matrix.transposed:
            codes, scales, tile = codes.T, scales.T, tile[::-1]
        start, stop, step = matrix.stacked or (0, len(codes), 1)
        weights = self.scheme.weights
        if not weights.has_one_scale:
            if tile != (weights.tile_rows, weights.block) or start % tile[0] or (step > 1 and tile[0] > 1):
                return None
            scales = scales[start // tile[0] : -(-stop // tile[0]) : step]
        return _assemble(self.scheme, codes[start:stop:step], scales)


def find_scaled(stored: Mapping[str, Stored], stated: Iterable[Tile]) -> Iterator[tuple[str, ScaledWeight]]:
    """Yield each weight of one byte by its name. `stated` are the tiles that config.json names."""
    for name, codes in stored.items():
        if codes.dtype not in (*FP8, torch.int8):
            continue
        module = name.removesuffix(".weight")
        # All are multipliers, despite the name of the first. The last two are DeepSeek V4's and Mistral's.
        spellings = (f"{name}_scale_inv", f"{name}_scale", f"{module}.scale", f"{module}.qscale_weight")
        scale = next((spelling for spelling in spellings if spelling in stored), None)
        if codes.dtype == torch.int8 and scale != f"{module}.weight_scale":
            continue
        if scale is None or len(codes.shape) not in (2, 3):
            raise QuantizeError(
                f"{name} is FP8 but has no scale ({name}_scale_inv or {name}_scale), so it cannot be decoded. "
                "Download the model again, or use its unquantized weights."
            )
        scales, zeros = stored[scale], stored.get(f"{name}_zero_point")
        if zeros and zeros.shape != scales.shape:
            raise QuantizeError(f"{name}_zero_point is {list(zeros.shape)}, unlike its scales. Download it again.")
        parts = (name, scale, f"{name}_zero_point") if zeros else (name, scale)
        grid, tile = _tiling(name, codes, scales, stated)
        scheme, origin = _scheme(codes, scales, grid, tile), "FP8" if codes.dtype in FP8 else "int8"
        yield (
            name,
            ScaledWeight(codes.shape, parts, torch.bfloat16, origin, 8, scheme, codes, scales, zeros, grid, tile),
        )


def _assemble(scheme: Scheme, codes: Tensor, scales: Tensor) -> Quantized:
    """Give one matrix's codes and grid of scales the dtypes and shapes that `scheme` has."""
    if codes.dtype == torch.int8:
        codes = codes.view(torch.uint8) ^ 0x80
    if scheme.weights.layout(codes.shape)["scales"].dtypes == (torch.float32,):
        scales = multipliers(scales)
    elif scales.dtype in EXPONENT_DTYPES:
        scales = scales.view(torch.uint8)
    scales = scales.squeeze() if scheme.weights.has_one_scale else scales
    return Quantized(scheme, codes.shape, codes.contiguous(), scales.contiguous())


def _tiling(name: str, codes: Stored, scales: Stored, stated: Iterable[Tile]) -> tuple[Tile, Tile]:
    """Return the grid and the tile that explain the shape of the scales."""
    *stack, rows, columns = codes.shape
    count = math.prod(scales.shape)
    for tile in [*stated, (128, 128), (rows, columns), (1, columns), (1, 32), (1, 128), (rows, 1)]:
        grid = (-(-rows // max(tile[0], 1)), -(-columns // max(tile[1], 1)))
        wanted = [*stack, *grid]
        # With every axis there, a scale for each row is told from one for each column even in a square matrix.
        if len(scales.shape) == len(wanted):
            fits = list(scales.shape) == wanted
        else:
            fits = [size for size in wanted if size != 1] == [size for size in scales.shape if size != 1]
        if fits or (count == 1 and grid == (1, 1)):
            return grid, tile
    raise QuantizeError(
        f"{name} is {list(codes.shape)} in 8 bits, but its scales are {list(scales.shape)}, which fits no known "
        "tiling. State it as quantization_config.weight_block_size in config.json."
    )


def _scheme(codes: Stored, scales: Stored, grid: Tile, tile: Tile) -> Scheme | None:
    """Return our scheme that has the same codes and scales, if there is one."""
    if codes.dtype == torch.int8:
        is_grouped = tile[0] == 1 and tile[1] % 8 == 0 and scales.dtype.itemsize in (2, 4)
        return SCHEMES["int"].with_options(bits=8, group_size=tile[1]) if is_grouped else None
    if codes.dtype != torch.float8_e4m3fn:
        return None
    if tile == (128, 128) and (grid != (1, 1) or len(scales.shape) >= len(codes.shape)):
        return SCHEMES["fp8_block"]
    if grid == (1, 1):
        return SCHEMES["fp8"]
    return SCHEMES["mxfp8"] if tile == (1, 32) and scales.dtype in EXPONENT_DTYPES else None
