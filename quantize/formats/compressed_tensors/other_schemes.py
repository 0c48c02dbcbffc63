"""compressed-tensors' schemes that we do not write. They are decoded, and their inputs rounded, as the library does."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from calibrators import Quantized
from calibrators.formats import Scheme
from calibrators.formats.activations import ActivationFormat
from calibrators.formats.elements import E4M3, Integer
from calibrators.formats.mx import Mxfp8Activations
from calibrators.numerics import split_padded
from quantize.formats.compressed_tensors import spelling
from quantize.formats.layouts.foreign import ForeignWeights, decodable
from quantize.formats.reading import ModuleTensors, input_scale, module_weight, require
from quantize.jsonfile import Json
from quantize.source.derived import Encoded
from quantize.source.weights import Packed

_MXFP8_INPUTS = spelling.INPUTS["mxfp4"] | {"num_bits": 8}


@dataclass(frozen=True)
class _DynamicInputs(ActivationFormat):
    """Rounds as the library does, with a scale for each token, for each group of columns or for the whole input."""

    name: ClassVar[str] = "declared"

    is_float: bool
    bits: int
    is_symmetric: bool
    strategy: str
    group_size: int | None

    def _round(self, x: Tensor, scale: float) -> Tensor:
        values = x.float().reshape(1, -1) if self.strategy == "tensor" else x.float()
        groups = split_padded(values, self.group_size or values.shape[1])
        low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
        element = E4M3() if self.is_float else Integer(self.bits)
        lowest, highest = element.grid[2:]
        span = 2 * torch.maximum(-low, high) if self.is_symmetric else high - low
        steps = (span / (highest - lowest)).masked_fill(span == 0, torch.finfo(torch.float32).eps)
        zeros = 0.0 if self.is_symmetric else element.round(lowest - low / steps)
        return self._on_grid(groups, steps, zeros).flatten(1)[:, : values.shape[1]].reshape(x.shape).to(x.dtype)

    def _on_grid(self, values: Tensor, steps: Tensor | float, zeros: Tensor | float) -> Tensor:
        element = E4M3() if self.is_float else Integer(self.bits)
        return (element.round(values / steps + zeros) - zeros) * steps


@dataclass(frozen=True)
class _StaticInputs(_DynamicInputs):
    """Has a calibrated scale. Each module has its own zero point, which does not make its scheme another one."""

    is_static: ClassVar[bool] = True

    zero_point: float = field(default=0.0, compare=False)

    def _round(self, x: Tensor, scale: float) -> Tensor:
        return self._on_grid(x.float(), scale, self.zero_point).to(x.dtype)


def scheme_of(weights: Json, inputs: Json | None) -> Scheme | None:
    """Return a scheme that is named after a group's settings, or None if they cannot be read."""
    if not _has_known_grid(weights, float_bits=(4, 8)):
        return None
    stored = ForeignWeights(weights["num_bits"], max(weights["group_size"] or 1, 1))
    if inputs is None:
        return Scheme(_label(weights), stored)
    rounding = _input_format(inputs)
    return Scheme(f"{_label(weights)}+{_label(inputs)}", stored, rounding) if rounding else None


def _has_known_grid(settings: Json, float_bits: tuple[int, ...]) -> bool:
    return settings["num_bits"] in {"int": range(2, 9), "float": float_bits}.get(settings["type"], ())


def _label(settings: Json) -> str:
    grid = f"{'int' if settings['type'] == 'int' else 'fp'}{settings['num_bits']}"
    span = f"g{settings['group_size']}" if "group" in settings["strategy"] else settings["strategy"]
    return f"{grid}{'' if settings['symmetric'] else '_asym'}/{span}"


def _input_format(inputs: Json) -> ActivationFormat | None:
    """Return how inputs are rounded. A format that we have too is rounded as its serving kernel does."""
    known = [(spelling.group(scheme)["input_activations"], scheme.inputs) for scheme in spelling.schemes()]
    for settings, rounding in (*known, (_MXFP8_INPUTS, Mxfp8Activations())):
        if spelling.essence(settings) == inputs:
            return rounding
    strategies = ("token", "tensor", "group") if inputs["dynamic"] is True else ("tensor",)
    if not _has_known_grid(inputs, float_bits=(8,)) or inputs["strategy"] not in strategies:
        return None
    kind = _DynamicInputs if inputs["dynamic"] else _StaticInputs
    group_size = inputs["group_size"] if inputs["strategy"] == "group" else None
    return kind(inputs["type"] == "float", inputs["num_bits"], inputs["symmetric"], inputs["strategy"], group_size)


def read_module(scheme: Scheme, weights: Json, module: ModuleTensors) -> Packed:
    """Read a module whose group has the settings `weights`. Tensors that do not fit those raise ValueError."""
    if not weights["symmetric"]:
        require(module, ["weight_zero_point"], scheme.label)
    tile = weights["block_structure"] or [1, weights["group_size"]]
    weight = module_weight(module, scheme.label, [weights["num_bits"]], tile)
    if (weight.origin == "FP8") != ((weights["type"], weights["num_bits"]) == ("float", 8)):
        raise ValueError("its codes and scales are not stored as the config says")
    if math.prod(weight.scales.shape) != _scale_count(weights, *weight.shape):
        raise ValueError(f"its weight_scale does not fit {scheme.label}")
    if isinstance(inputs := scheme.inputs, _StaticInputs) and not inputs.is_symmetric:
        require(module, ["input_zero_point"], scheme.label)
        if math.prod(module["input_zero_point"].shape) != 1:
            raise ValueError("its input_zero_point is not one number")
        scheme = replace(scheme, inputs=replace(inputs, zero_point=module["input_zero_point"].read().float().item()))
    leaf = "input_global_scale" if "input_global_scale" in module else "input_scale"
    return Packed(scheme, weight.shape, partial(_load, scheme, weight), input_scale(scheme, module, leaf))


def _scale_count(weights: Json, rows: int, columns: int) -> int:
    tiles = {"tensor": (rows, columns), "channel": (1, columns), "block": weights["block_structure"]}
    down, across = tiles.get(weights["strategy"]) or (1, weights["group_size"])
    return math.ceil(rows / down) * math.ceil(columns / across)


def _load(scheme: Scheme, weight: Encoded) -> Quantized:
    if fault := weight.fault(lambda part: part.read(), {}):
        raise ValueError(f"it {fault}")
    return decodable(scheme, weight.shape, weight.fetch())
