"""compressed-tensors' schemes that we do not write. Their weights are decoded by the readers of quantized sources."""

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
from calibrators.formats.integer import Int
from calibrators.formats.mx import Mxfp8Activations
from calibrators.numerics import split_padded
from quantize.errors import QuantizeError
from quantize.formats.compressed_tensors import spelling
from quantize.formats.packed import find_packed
from quantize.formats.reading import Own, positive_scalar, require
from quantize.formats.scaled import FP8, find_scaled
from quantize.jsonfile import Json
from quantize.source.derived import Encoded, Fetched
from quantize.source.weights import Packed

_MXFP8_INPUTS = spelling.INPUTS["mxfp4"] | {"num_bits": 8}
_MODULE = "module"


@dataclass(frozen=True)
class _DeclaredWeights(Int):
    """Tells reports the bits of a code and the columns that share a scale. It takes no part in decoding."""

    name: ClassVar[str] = "declared"

    def __post_init__(self) -> None:
        """Unlike our own integers, these may have a scale for each row, which counts as a group of 1."""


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


@dataclass(frozen=True, eq=False)
class _Fetched(Quantized):
    """Holds the stored tensors inside `decode`. `codes` and `scales` are empty, and only tell the device."""

    decode: Fetched = field(kw_only=True)

    def __post_init__(self) -> None:
        """`describe` has checked the shapes."""

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.decode(self.codes.device).to(dtype)


def scheme_of(weights: Json, inputs: Json | None) -> Scheme | None:
    """Return a scheme that is named after a group's settings, or None if they cannot be read."""
    if not _has_known_grid(weights, float_bits=(4, 8)):
        return None
    stored = _DeclaredWeights(weights["num_bits"], max(weights["group_size"] or 1, 1))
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
    """A format that we have too is rounded as ours is, with the constants of the serving kernels."""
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


def describe(scheme: Scheme, weights: Json, own: Own) -> Packed:
    """`weights` are the group's settings. Tensors that do not fit them raise ValueError."""
    needed = ["weight" if "weight" in own else "weight_packed", "weight_scale"]
    require(own, needed if weights["symmetric"] else [*needed, "weight_zero_point"], scheme.label)
    encoded = _decoder(weights, own)
    if math.prod(own["weight_scale"].shape) != _scale_count(weights, *encoded.shape):
        raise ValueError(f"its weight_scale does not fit {scheme.label}")
    input_scale = None
    if isinstance(inputs := scheme.inputs, _StaticInputs) and not inputs.is_symmetric:
        require(own, ["input_zero_point"], scheme.label)
        if math.prod(own["input_zero_point"].shape) != 1:
            raise ValueError("its input_zero_point is not one number")
        scheme = replace(scheme, inputs=replace(inputs, zero_point=own["input_zero_point"].read().float().item()))
    if scheme.activations == "static":
        leaf = "input_global_scale" if "input_global_scale" in own else "input_scale"
        require(own, [leaf], scheme.label)
        input_scale = positive_scalar(own[leaf]) ** (1 if leaf == "input_scale" else -1)
    return Packed(scheme, encoded.shape, partial(_load, scheme, encoded), input_scale)


def _decoder(weights: Json, own: Own) -> Encoded:
    stored = {f"{_MODULE}.{leaf}": tensor for leaf, tensor in own.items()}
    tile = weights["block_structure"] or [1, weights["group_size"] or 0]
    try:
        decoders: dict[str, Encoded] = dict(find_packed(stored, [weights["num_bits"]]))
        decoders = decoders or dict(find_scaled(stored, [(tile[0], tile[1])] if tile[1] > 0 else []))
    except QuantizeError as error:
        raise ValueError("its scales or zero points do not fit its codes") from error
    encoded = decoders.get(f"{_MODULE}.weight")
    is_fp8 = "weight" in own and own["weight"].dtype in FP8
    if not encoded or len(encoded.shape) != 2 or is_fp8 != ((weights["type"], weights["num_bits"]) == ("float", 8)):
        raise ValueError("its codes and scales are not stored as the config says")
    return encoded


def _scale_count(weights: Json, rows: int, columns: int) -> int:
    tiles = {"tensor": (rows, columns), "channel": (1, columns), "block": weights["block_structure"]}
    down, across = tiles.get(weights["strategy"]) or (1, weights["group_size"])
    return math.ceil(rows / down) * math.ceil(columns / across)


def _load(scheme: Scheme, encoded: Encoded) -> Quantized:
    if fault := encoded.fault(lambda part: part.read(), {}):
        raise ValueError(f"it {fault}")
    empty = torch.empty(0, dtype=torch.uint8)
    return _Fetched(scheme, encoded.shape, empty, empty, decode=encoded.fetch())
