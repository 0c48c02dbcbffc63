"""Unsigned integers with a scale and a zero point for each group of columns, as GPTQ's and AWQ's tools store them."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from calibrators import Quantized
from calibrators.formats import Scheme, get_scheme
from calibrators.formats.elements import unpack_bits
from quantize.formats.reading import Own, require

LEAVES = ("qweight", "qzeros", "scales")


@dataclass(frozen=True, eq=False)
class Grouped(Quantized):
    """`codes` are [out, bytes]. `scales` and `offsets`, the zero points, are [out, groups]."""

    groups: Tensor = field(kw_only=True)  # [in]: each column's, in any order

    def __post_init__(self) -> None:
        if self.groups.shape != self.shape[1:] or self.groups.min() < 0 or self.groups.max() >= self.scales.shape[1]:
            raise ValueError("its g_idx does not give each column one of its groups")

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: one for name, one in vars(self).items() if isinstance(one, Tensor)}

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        levels, tensors = unpack_bits(self.codes, self.scheme.bits).float(), self.tensors
        zeros, scales = (tensors[name].float().index_select(1, self.groups) for name in ("offsets", "scales"))
        return levels.sub_(zeros).mul_(scales).to(dtype)


def width(own: Own, what: str) -> int:
    """The bits of a code. The tensors are asked, since a config may set them module by module."""
    require(own, LEAVES, what)
    codes, zeros, scales = (own[leaf] for leaf in LEAVES)
    if any(len(own[leaf].shape) != 2 or 0 in own[leaf].shape for leaf in LEAVES) or not scales.dtype.is_floating_point:
        raise ValueError("its qweight, qzeros and scales are not all matrices of the right types")
    bits, rest = divmod(32 * zeros.shape[1], scales.shape[1])
    if (
        {codes.dtype, zeros.dtype} != {torch.int32}
        or rest
        or bits not in (2, 3, 4, 8)
        or len({zeros.shape[0], scales.shape[0]}) > 1
    ):
        raise ValueError("its qweight and qzeros are not int32 words of 2, 3, 4 or 8 bits that fit its scales")
    return bits


def grouped_scheme(bits: int, columns: int, groups: int, declared_size: object) -> Scheme:
    """Only the declared size may leave the last group short."""
    if isinstance(declared_size, int) and declared_size > 0 and -(-columns // declared_size) == groups:
        return get_scheme("int", bits=bits, group_size=declared_size)
    if columns % groups:
        raise ValueError(f"its {columns} columns do not divide into its {groups} groups")
    return get_scheme("int", bits=bits, group_size=columns // groups)


def require_middle(zeros: Tensor, bits: int, claim: str, remedy: str) -> None:
    """Of a symmetric checkpoint, some kernels read the zero points and others assume them, so the two must agree."""
    if (zeros != 2 ** (bits - 1)).any():
        low, high = int(zeros.min()), int(zeros.max())
        values = str(low) if low == high else f"from {low} to {high}"
        raise ValueError(f"its zero points are {values}, not {2 ** (bits - 1)}, though {claim} in the config. {remedy}")


def in_order(scheme: Scheme, columns: int) -> Tensor:
    return torch.arange(columns) // scheme.block


def as_bytes(words: Tensor) -> Tensor:
    """int32 [rows, n] -> uint8 [rows, 4n]"""
    return words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
