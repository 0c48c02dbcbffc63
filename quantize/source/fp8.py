"""Sources whose weights are already FP8, with a scale for each tensor, row or tile."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch

from quantize.errors import QuantizeError
from quantize.jsonfile import Json
from quantize.source.tensors import Lazy, Stored

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# Both are multipliers, despite the name of the first.
_WEIGHT_SCALES = ("_scale_inv", "_scale")
_RUNTIME_SCALES = (".input_scale", ".activation_scale", ".k_scale", ".v_scale", ".q_scale", ".prob_scale", ".kv_scale")


@dataclass(frozen=True, slots=True)
class Fp8Tensor:
    """Reads as float32, and is copied as bfloat16."""

    codes: Stored  # [..., rows, columns]
    scales: Stored
    grid: tuple[int, int]  # scales down and across one matrix
    tile: tuple[int, int]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16

    def read_scales(self) -> torch.Tensor:
        """float32 [matrices, down, across]"""
        scales = self.scales.read()
        if scales.dtype == torch.uint8:
            scales = scales.view(torch.float8_e8m0fnu)
        return scales.float().reshape(-1, *self.grid)

    def read(self, rows: slice | None = None) -> torch.Tensor:
        return self.fetch(rows)(torch.device("cpu"))

    def fetch(self, rows: slice | None = None) -> Callable[[torch.device], torch.Tensor]:
        """Reads the disk now. The result decodes on a device, to which it sends one byte a weight."""
        return partial(self._decode, self.codes.read(rows), self.read_scales(), rows or slice(None))

    def _decode(self, codes: torch.Tensor, scales: torch.Tensor, rows: slice, device: torch.device) -> torch.Tensor:
        sizes = zip(self.shape[-2:], self.tile, strict=True)
        down, across = (torch.arange(size, device=device) // tile for size, tile in sizes)
        if len(self.shape) == 2:
            scales, down = scales[0], down[rows]
        elif len(scales) > 1:
            scales = scales[rows]
        return codes.to(device).float().mul_(scales.to(device)[..., across][..., down, :])


def decode_fp8(stored: Mapping[str, Stored], config: Json) -> tuple[dict[str, Lazy], dict[str, str]]:
    """The tensors with FP8 weights decoded, and why each scale tensor is left out of them."""
    tensors: dict[str, Lazy] = dict(stored)
    dropped: dict[str, str] = {}
    for name, codes in stored.items():
        if codes.dtype not in FP8:
            continue
        scale = next((name + suffix for suffix in _WEIGHT_SCALES if name + suffix in stored), None)
        if scale is None or len(codes.shape) not in (2, 3):
            raise QuantizeError(
                f"{name} is FP8 but has no scale ({name}_scale_inv or {name}_scale), so it cannot be decoded. "
                "Download the model again, or use its unquantized weights."
            )
        tensors[name] = _with_tiles(name, codes, stored[scale], config)
        dropped[scale] = "the source's FP8 weight scale, applied when decoding"
    if dropped:
        dropped |= {name: "the source's FP8 run-time scale" for name in stored if name.endswith(_RUNTIME_SCALES)}
    return {name: tensor for name, tensor in tensors.items() if name not in dropped}, dropped


def _with_tiles(name: str, codes: Stored, scales: Stored, config: Json) -> Fp8Tensor:
    *stack, rows, columns = codes.shape
    stated = (config.get("quantization_config") or {}).get("weight_block_size")
    count = math.prod(scales.shape)
    tiles = [*([tuple(stated)] if stated else []), (rows, columns), (128, 128), (1, columns), (1, 32), (1, 128)]
    for tile in [*tiles, (rows, 1)]:
        grid = (-(-rows // tile[0]), -(-columns // tile[1]))
        wanted = [*stack, *grid]
        # With every axis there, a scale for each row is told from one for each column even in a square matrix.
        if len(scales.shape) == len(wanted):
            fits = list(scales.shape) == wanted
        else:
            fits = [size for size in wanted if size != 1] == [size for size in scales.shape if size != 1]
        if fits or (count == 1 and grid == (1, 1)):
            return Fp8Tensor(codes, scales, grid, tile)
    raise QuantizeError(
        f"{name} is {list(codes.shape)} in FP8, but its scales are {list(scales.shape)}, which fits no known tiling. "
        "State it as quantization_config.weight_block_size in config.json."
    )
