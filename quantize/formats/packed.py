"""Weights that are packed several to a byte or word: MXFP4, NVFP4, and compressed-tensors' integers."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from calibrators import Quantized
from calibrators.formats import SCHEMES, Scheme, csf
from calibrators.formats.elements import E2M1_MAX, unpack_bits
from quantize.errors import QuantizeError
from quantize.source.derived import NOT_FINITE, Encoded, Fetched, ReadPart
from quantize.source.matrices import Matrix
from quantize.source.tensors import Computed, Lazy, Stored, dtype_name

_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
_CSF = "weight_scale.csf32_"


@dataclass(frozen=True, slots=True)
class Blocks(Encoded):
    """A stack of experts is stored as [experts, out, in], and reads as gpt-oss has it: [experts, in, out]."""

    scheme: Scheme
    codes: Stored  # as uint8 [all the rows, bytes]
    scales: Lazy  # [all the rows, blocks]
    tensor_scale: Lazy | None = None  # a multiplier
    zero_points: Lazy | None = None  # like `scales`
    stated_shape: Stored | None = None

    @property
    def origin(self) -> str:
        label = self.scheme.weights.label
        return label if label.startswith("int") else label.upper()

    def fetch(self, rows: slice | None = None) -> Fetched:
        start, stop, _ = (rows or slice(None)).indices(self.shape[0])
        height = self.shape[2] if len(self.shape) == 3 else 1
        own = slice(start * height, stop * height)
        return partial(self._decode, self._load(own), self.zero_points.read(own) if self.zero_points else None)

    def _decode(self, quantized: Quantized, zeros: Tensor | None, device: torch.device) -> Tensor:
        quantized, weights = quantized.to(device), self.scheme.weights
        if zeros is None:
            values = quantized.dequantize()
        else:
            levels = weights.tiles(weights.element.decode(quantized.codes)) - zeros.to(device)[..., None]
            values = (levels * quantized.scales.float()[..., None]).flatten(1)
        return values.unflatten(0, (-1, self.shape[2])).mT if len(self.shape) == 3 else values

    def _load(self, rows: slice) -> Quantized:
        codes, tensor_scale = self.codes.read(rows), self.tensor_scale.read() if self.tensor_scale else None
        shape = (len(codes), codes.shape[1] * 8 // self.bits)
        return Quantized(self.scheme, shape, codes, self.scales.read(rows), tensor_scale)

    def quantized(self, matrix: Matrix) -> Quantized | None:
        if (self.zero_points and self.zero_points.read().any()) or matrix.transposed != (len(self.shape) == 3):
            return None
        if not (matrix.stacked and matrix.expert):
            return self._load(slice(None))
        first, own = matrix.expert.index * self.shape[2], slice(*matrix.stacked)
        whole = self._load(slice(first, first + self.shape[2]))
        return Quantized(self.scheme, matrix.shape, whole.codes[own].contiguous(), whole.scales[own].contiguous())

    def fault(self, read: ReadPart, peaks: Mapping[str, float]) -> str | None:
        stated = read(self.stated_shape) if self.stated_shape else None
        if stated is not None and tuple(stated.flatten().tolist()) != self.shape:
            return f"has a weight_shape of {stated.tolist()}, but codes for {list(self.shape)}"
        scales = read(self.scales) if isinstance(self.scales, Stored) and self.scales.dtype == torch.uint8 else None
        return NOT_FINITE if self.overflows(scales, E2M1_MAX) else None


def find_packed(stored: Mapping[str, Stored], int_bits: Collection[int]) -> Iterator[tuple[str, Blocks]]:
    """Each module is told by its own tensors, since configs misname mixed checkpoints. `int_bits` are config.json's."""
    for name, codes in stored.items():
        module, _, leaf = name.rpartition(".")
        if codes.dtype.is_floating_point or 0 in codes.shape:
            continue
        if name.endswith("_blocks") and (stack := _stack(name.removesuffix("_blocks"), stored)):
            yield name.removesuffix("_blocks"), stack
        elif leaf in ("weight", "weight_packed") and len(codes.shape) == 2:
            own = _Module(module, leaf, stored)
            is_words = leaf == "weight_packed" and codes.dtype == torch.int32
            if found := own.integers(int_bits) if is_words else own.mxfp4() or own.nvfp4():
                yield f"{module}.weight", found


def _stack(name: str, stored: Mapping[str, Stored]) -> Blocks | None:
    parts = (f"{name}_blocks", f"{name}_scales")
    codes, scales = stored[parts[0]], stored.get(parts[1])
    if not (scales and scales.dtype in _EXPONENTS and len(scales.shape) == 3):
        return None
    if (codes.dtype, codes.shape) != (torch.uint8, (*scales.shape, 16)):
        return None
    experts, rows, blocks = scales.shape
    flat = _bytes(codes, experts * rows, 16 * blocks), _bytes(scales, experts * rows, blocks)
    return Blocks((experts, 32 * blocks, rows), parts, 4, SCHEMES["mxfp4"], *flat)


class _Module:
    def __init__(self, name: str, codes: str, stored: Mapping[str, Stored]) -> None:
        self._name, self._leaf, self._stored = name, codes, stored
        self._codes = stored[f"{name}.{codes}"]
        self._rows, self._bytes = self._codes.shape[0], self._codes.shape[1] * self._codes.dtype.itemsize

    def _get(self, leaf: str) -> Stored | None:
        return self._stored.get(f"{self._name}.{leaf}")

    def _blocks(self, scheme: Scheme, leaves: Collection[str], scales: Lazy) -> Blocks:
        parts = tuple(f"{self._name}.{leaf}" for leaf in (self._leaf, *leaves) if self._get(leaf))
        shape, codes = (self._rows, self._bytes * 8 // scheme.bits), _bytes(self._codes, self._rows, self._bytes)
        return Blocks(shape, parts, scheme.bits, scheme, codes, scales)

    def _fits(self, scales: Stored, block: int) -> bool:
        """Whether there is one for each `block` codes of four bits."""
        return self._codes.dtype.itemsize == 1 and scales.shape == (self._rows, self._bytes * 2 / block)

    def mxfp4(self) -> Blocks | None:
        for leaf in ("weight_scale", "scale"):
            if (scales := self._get(leaf)) and scales.dtype in _EXPONENTS and self._fits(scales, 32):
                return self._blocks(SCHEMES["mxfp4"], [leaf], _bytes(scales, *scales.shape))
        return None

    def nvfp4(self) -> Blocks | None:
        # compressed-tensors stores the reciprocal of ModelOpt's tensor scale.
        leaf = "weight_scale_2" if self._get("weight_scale_2") else "weight_global_scale"
        stated, plain = self._get(leaf), self._get("weight_scale")
        fields = {field: one for field in csf.FIELDS if (one := self._get(_CSF + field))}
        if not stated or stated.shape not in ((), (1,)):
            return None
        scales: Lazy
        if plain and plain.dtype == torch.float8_e4m3fn and self._fits(plain, 16):
            scales = plain
        elif fields and self._codes.dtype == torch.uint8 and self._bytes % 8 == 0:
            shape = (self._rows, self._bytes // 8)
            scales = Computed(torch.float8_e4m3fn, shape, partial(_unpack_scales, self._name, fields, shape))
        else:
            return None
        found = self._blocks(SCHEMES["nvfp4_w4a16"], ["weight_scale", leaf, *(_CSF + one for one in fields)], scales)
        multiplier = partial(_tensor_scale, self._name, stated, leaf == "weight_global_scale")
        return replace(found, tensor_scale=Computed(torch.float32, (), multiplier))

    def integers(self, int_bits: Collection[int]) -> Blocks | None:
        scales, zeros, stated = map(self._get, ("weight_scale", "weight_zero_point", "weight_shape"))
        if not (scales and stated and stated.shape == (2,) and scales.dtype.is_floating_point):
            return None
        # Headers do not tell 8 bits in groups of 64 from 4 in groups of 128, so a mix of widths costs a read.
        bits = next(iter(int_bits)) if len(int_bits) == 1 else self._bytes * 8 // max(int(stated.read()[1]), 1)
        if len(scales.shape) != 2 or scales.shape[0] != self._rows or 0 in scales.shape or not 2 <= bits <= 8:
            return None
        group, rest = divmod(self._bytes * 8, bits * scales.shape[1])
        if rest or group % 8 or scales.dtype.itemsize not in (2, 4):
            return None
        scheme = SCHEMES["int"].with_options(bits=bits, group_size=group)
        found = self._blocks(scheme, ["weight_scale", "weight_zero_point", "weight_shape"], scales)
        return replace(found, stated_shape=stated, zero_points=zeros and self._zero_points(zeros, scales, bits))

    def _zero_points(self, zeros: Stored, scales: Stored, bits: int) -> Lazy:
        if (zeros.dtype, zeros.shape) == (torch.int8, scales.shape):
            return zeros
        if (zeros.dtype, zeros.shape) != (torch.int32, (-(-self._rows * bits // 32), scales.shape[1])):
            raise QuantizeError(
                f"{self._name}.weight_zero_point is {dtype_name(zeros.dtype)} {list(zeros.shape)}, which does not fit "
                f"scales of {list(scales.shape)}. Download the model again."
            )
        return Computed(torch.float32, scales.shape, partial(unpack_zero_points, zeros, self._rows, bits))


def _bytes(tensor: Stored, *shape: int) -> Stored:
    return replace(tensor, dtype=torch.uint8, shape=shape)


def _tensor_scale(module: str, stated: Stored, is_reciprocal: bool) -> Tensor:
    value = stated.read().float().reshape(())
    value = value.reciprocal() if is_reciprocal else value
    if not 0 <= value < torch.inf:
        raise QuantizeError(f"{module} has a tensor scale of {value}. The source is damaged: download it again.")
    return value


def _unpack_scales(module: str, fields: Mapping[str, Stored], shape: tuple[int, int]) -> Tensor:
    try:
        return csf.unpack({field: one.read() for field, one in fields.items()}, *shape).view(torch.float8_e4m3fn)
    except ValueError as error:
        raise QuantizeError(f"{module}: {error}. The source is damaged: download it again.") from error


def unpack_zero_points(zeros: Stored, rows: int, bits: int) -> Tensor:
    """They are packed down the columns."""
    stream = zeros.read().T.flatten().view(torch.uint8).view(zeros.shape[1], -1)
    whole = torch.nn.functional.pad(stream, (0, -stream.shape[1] % bits))
    return unpack_bits(whole, bits)[:, :rows].T.float() - (1 << bits - 1)
