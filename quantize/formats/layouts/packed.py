"""Weights that are packed several to a byte or word: MXFP4, NVFP4, and compressed-tensors' integers."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from calibrators import Quantized
from calibrators.formats import SCHEMES, Scheme, csf
from calibrators.formats.elements import E2M1_MAX, unpack_bits
from quantize.errors import QuantizeError
from quantize.source.derived import EXPONENT_DTYPES, NOT_FINITE, Encoded, Fetched, ReadPart, moved_whole
from quantize.source.matrices import Matrix
from quantize.source.tensors import Computed, Lazy, Stored, dtype_name, moved

# The names of the tensors that hold NVFP4's block scales, if those are packed too.
CSF_NAMES = {field: f"weight_scale.csf32_{field}" for field in csf.FIELDS}


@dataclass(frozen=True, slots=True)
class PackedWeight(Encoded):
    """A matrix, or a stack of experts. A stack is stored as [experts, out, in], and reads as [experts, in, out]."""

    scheme: Scheme
    codes: Stored  # as uint8 [all the rows, bytes]
    scales: Lazy  # [all the rows, blocks]
    tensor_scale: Lazy | None = None  # a multiplier
    zero_points: Lazy | None = None  # with the shape of `scales`
    stated_shape: Stored | None = None

    def fetch(self, rows: slice | None = None) -> Fetched:
        start, stop, _ = (rows or slice(None)).indices(self.shape[0])
        height = self.shape[2] if len(self.shape) == 3 else 1
        stored_rows = slice(start * height, stop * height)
        zeros = self.zero_points.read(stored_rows) if self.zero_points else None
        with self._naming_damage():
            return partial(self._decode, self._load(self.scheme, stored_rows), zeros)

    def _decode(self, quantized: Quantized, zeros: Tensor | None, device: torch.device) -> Tensor:
        quantized, weights = moved_whole(quantized, device), self.scheme.weights
        if zeros is None:
            values = quantized.dequantize()
        else:
            levels = weights.tiles(weights.element.decode(quantized.codes)) - moved(zeros, device)[..., None]
            values = (levels * quantized.scales.float()[..., None]).flatten(1)
        return values.unflatten(0, (-1, self.shape[2])).mT if len(self.shape) == 3 else values

    def _load(self, scheme: Scheme, rows: slice) -> Quantized:
        codes, tensor_scale = self.codes.read(rows), self.tensor_scale.read() if self.tensor_scale else None
        shape = (len(codes), codes.shape[1] * 8 // self.bits)
        has_zeros = "zero_points" in scheme.weights.layout(shape)
        zeros = self.zero_points.read(rows).to(torch.int8) if self.zero_points and has_zeros else None
        return Quantized(scheme, shape, codes, self.scales.read(rows), tensor_scale, zero_points=zeros)

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise QuantizeError(f"{self.parts[0]}: {error}. The source is damaged: download it again.") from error

    def in_scheme(self, scheme: Scheme) -> Quantized:
        if self.stated_shape and tuple(self.stated_shape.read().tolist()) != self.shape:
            raise ValueError("its weight_shape does not fit its weight_packed")
        return self._load(scheme, slice(None))

    def quantized(self, matrix: Matrix) -> Quantized | None:
        if (self.zero_points and self.zero_points.read().any()) or matrix.transposed != (len(self.shape) == 3):
            return None
        with self._naming_damage():
            if not (matrix.stacked and matrix.expert):
                return self._load(self.scheme, slice(None))
            first, rows = matrix.expert.index * self.shape[2], slice(*matrix.stacked)
            expert = self._load(self.scheme, slice(first, first + self.shape[2]))
        return Quantized(self.scheme, matrix.shape, expert.codes[rows].contiguous(), expert.scales[rows].contiguous())

    def fault(self, read: ReadPart, peaks: Mapping[str, float]) -> str | None:
        stated = read(self.stated_shape) if self.stated_shape else None
        if stated is not None and tuple(stated.flatten().tolist()) != self.shape:
            return f"has a weight_shape of {stated.tolist()}, but codes for {list(self.shape)}"
        scales = read(self.scales) if isinstance(self.scales, Stored) and self.scales.dtype == torch.uint8 else None
        return NOT_FINITE if self.overflows(scales, E2M1_MAX) else None


def find_packed(stored: Mapping[str, Stored], int_bits: Collection[int]) -> Iterator[tuple[str, PackedWeight]]:
    """Yield each packed weight by its name. `int_bits` are the widths of integers that config.json names.

    A module's own tensors tell its number format, since configs misname mixed checkpoints.
    """
    for name, codes in stored.items():
        module, _, leaf = name.rpartition(".")
        if codes.dtype.is_floating_point or 0 in codes.shape:
            continue
        if name.endswith("_blocks") and (stack := _mxfp4_stack(name.removesuffix("_blocks"), stored)):
            yield name.removesuffix("_blocks"), stack
        elif leaf in ("weight", "weight_packed") and len(codes.shape) == 2:
            tensors = _Module(module, leaf, stored)
            is_words = leaf == "weight_packed" and codes.dtype == torch.int32
            if weight := tensors.integers(int_bits) if is_words else tensors.mxfp4() or tensors.nvfp4():
                yield f"{module}.weight", weight


def _mxfp4_stack(name: str, stored: Mapping[str, Stored]) -> PackedWeight | None:
    parts = (f"{name}_blocks", f"{name}_scales")
    codes, scales = stored[parts[0]], stored.get(parts[1])
    if not (scales and scales.dtype in EXPONENT_DTYPES and len(scales.shape) == 3):
        return None
    if (codes.dtype, codes.shape) != (torch.uint8, (*scales.shape, 16)):
        return None
    experts, rows, blocks = scales.shape
    flat = _as_bytes(codes, experts * rows, 16 * blocks), _as_bytes(scales, experts * rows, blocks)
    return PackedWeight((experts, 32 * blocks, rows), parts, torch.bfloat16, "MXFP4", 4, SCHEMES["mxfp4"], *flat)


class _Module:
    """One module's stored tensors. Each public method returns its weight if they are in that number format."""

    def __init__(self, name: str, codes_leaf: str, stored: Mapping[str, Stored]) -> None:
        self._name, self._codes_leaf, self._stored = name, codes_leaf, stored
        self._codes = stored[f"{name}.{codes_leaf}"]
        self._rows, self._row_bytes = self._codes.shape[0], self._codes.shape[1] * self._codes.dtype.itemsize

    def _get(self, leaf: str) -> Stored | None:
        return self._stored.get(f"{self._name}.{leaf}")

    def _weight(self, scheme: Scheme, leaves: Collection[str], scales: Lazy) -> PackedWeight:
        parts = tuple(f"{self._name}.{leaf}" for leaf in (self._codes_leaf, *leaves) if self._get(leaf))
        codes, label = _as_bytes(self._codes, self._rows, self._row_bytes), scheme.weights.label
        shape, origin = (self._rows, self._row_bytes * 8 // scheme.bits), label if "int" in label else label.upper()
        return PackedWeight(shape, parts, torch.bfloat16, origin, scheme.bits, scheme, codes, scales)

    def _has_a_scale_for_each(self, scales: Stored, four_bit_codes: int) -> bool:
        return self._codes.dtype.itemsize == 1 and scales.shape == (self._rows, self._row_bytes * 2 / four_bit_codes)

    def mxfp4(self) -> PackedWeight | None:
        for leaf in ("weight_scale", "scale"):
            scales = self._get(leaf)
            if scales and scales.dtype in EXPONENT_DTYPES and self._has_a_scale_for_each(scales, 32):
                return self._weight(SCHEMES["mxfp4"], [leaf], _as_bytes(scales, *scales.shape))
        return None

    def nvfp4(self) -> PackedWeight | None:
        # compressed-tensors stores the reciprocal of ModelOpt's tensor scale.
        leaf = "weight_scale_2" if self._get("weight_scale_2") else "weight_global_scale"
        tensor_scale, plain = self._get(leaf), self._get("weight_scale")
        fields = {field: tensor for field, name in CSF_NAMES.items() if (tensor := self._get(name))}
        if not tensor_scale or tensor_scale.shape not in ((), (1,)):
            return None
        scales: Lazy
        if plain and plain.dtype == torch.float8_e4m3fn and self._has_a_scale_for_each(plain, 16):
            scales = plain
        elif fields and self._codes.dtype == torch.uint8 and self._row_bytes % 8 == 0:
            shape = (self._rows, self._row_bytes // 8)
            scales = Computed(torch.float8_e4m3fn, shape, partial(_unpack_scales, fields, shape))
        else:
            return None
        weight = self._weight(SCHEMES["nvfp4_w4a16"], ["weight_scale", leaf, *CSF_NAMES.values()], scales)
        multiplier = partial(_tensor_scale, tensor_scale, is_reciprocal=leaf == "weight_global_scale")
        return replace(weight, tensor_scale=Computed(torch.float32, (), multiplier))

    def integers(self, int_bits: Collection[int]) -> PackedWeight | None:
        leaves = ("weight_scale", "weight_zero_point", "weight_shape")
        scales, zeros, stated = map(self._get, leaves)
        if not (scales and stated and stated.shape == (2,) and scales.dtype.is_floating_point):
            return None
        # Headers do not tell 8 bits in groups of 64 from 4 in groups of 128, so a mix of widths costs a read.
        bits = next(iter(int_bits)) if len(int_bits) == 1 else self._row_bytes * 8 // max(int(stated.read()[1]), 1)
        if len(scales.shape) != 2 or scales.shape[0] != self._rows or 0 in scales.shape or not 2 <= bits <= 8:
            return None
        group, rest = divmod(self._row_bytes * 8, bits * scales.shape[1])
        if rest or group % 8 or scales.dtype.itemsize not in (2, 4):
            return None
        weight = self._weight(SCHEMES["int"].with_options(bits=bits, group_size=group), leaves, scales)
        return replace(weight, stated_shape=stated, zero_points=zeros and self._zero_points(zeros, scales, bits))

    def _zero_points(self, zeros: Stored, scales: Stored, bits: int) -> Lazy:
        if (zeros.dtype, zeros.shape) == (torch.int8, scales.shape):
            return zeros
        if (zeros.dtype, zeros.shape) != (torch.int32, (-(-self._rows * bits // 32), scales.shape[1])):
            raise QuantizeError(
                f"{self._name}.weight_zero_point is {dtype_name(zeros.dtype)} {list(zeros.shape)}, which does not fit "
                f"scales of {list(scales.shape)}. Download the model again."
            )
        return Computed(torch.float32, scales.shape, partial(_unpack_zero_points, zeros, self._rows, bits))


def _as_bytes(tensor: Stored, *shape: int) -> Stored:
    return replace(tensor, dtype=torch.uint8, shape=shape)


def _tensor_scale(stored: Stored, is_reciprocal: bool) -> Tensor:
    value = stored.read().float().reshape(())
    value = value.reciprocal() if is_reciprocal else value
    if not 0 <= value < torch.inf:
        raise ValueError(f"it has a tensor scale of {value}, which is not positive and finite")
    return value


def _unpack_scales(fields: Mapping[str, Stored], shape: tuple[int, int]) -> Tensor:
    return csf.unpack({field: tensor.read() for field, tensor in fields.items()}, *shape).view(torch.float8_e4m3fn)


def _unpack_zero_points(zeros: Stored, rows: int, bits: int) -> Tensor:
    """Unpack signed zero points from words that run down the columns."""
    stream = zeros.read().T.flatten().view(torch.uint8).view(zeros.shape[1], -1)
    padded = torch.nn.functional.pad(stream, (0, -stream.shape[1] % bits))
    return unpack_bits(padded, bits)[:, :rows].T.float() - (1 << bits - 1)
