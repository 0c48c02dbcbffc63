"""What GPTQ's and AWQ's formats share: unsigned integers with a scale and a zero point for each group of columns."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from calibrators import Quantized
from calibrators.formats import Scheme, get_scheme
from calibrators.formats.elements import unpack_bits
from quantize.errors import QuantizeError, brief
from quantize.formats.base import Format
from quantize.formats.config_keys import quantization_section
from quantize.formats.description import Description, Storage
from quantize.formats.layouts.foreign import ForeignQuantized
from quantize.formats.reading import ModuleTensors, require
from quantize.jsonfile import Json, read_json
from quantize.source.files import Files

LEAVES = ("qweight", "qzeros", "scales")


class GroupedIntegerFormat(Format):
    """Its `name` is the `quant_method` in config.json."""

    settings_file: ClassVar[str]  # where the tool kept its settings before config.json had them

    @classmethod
    def settings(cls, files: Files, config: Json) -> Json:
        if not (section := quantization_section(config)) and cls.settings_file in files.sizes:
            return {"quant_method": cls.name} | read_json(files.path(cls.settings_file))
        return section

    @classmethod
    def recognises(cls, files: Files, config: Json) -> bool:
        return str(cls.settings(files, config).get("quant_method")).lower() == cls.name

    def declared(self, files: Files, config: Json, quantized: Sequence[str]) -> Description:
        try:
            return super().declared(files, config, quantized)
        except QuantizeError:  # `inspect` also takes the layouts that are not read
            return Description(files.name, "", None, {}, default=Storage(f"quant_method {self.name}"))

    def unread(self, files: Files, setting: str) -> QuantizeError:
        """Return the error for a setting that changes the layout."""
        return QuantizeError(
            f"{files.name} is a {self.name} checkpoint with {brief(setting)}, which is not read. "
            "Give a release in the tool's default layout."
        )


@dataclass(frozen=True, eq=False)
class Grouped(ForeignQuantized):
    """`codes` are [out, bytes]. `scales` and `offsets`, the zero points, are [out, groups]."""

    groups: Tensor = field(kw_only=True)  # [in]: the group of each column

    def __post_init__(self) -> None:
        if self.groups.shape != self.shape[1:] or self.groups.min() < 0 or self.groups.max() >= self.scales.shape[1]:
            raise ValueError("its g_idx does not give each column one of its groups")

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        levels, tensors = unpack_bits(self.codes, self.scheme.bits).float(), self.tensors
        zeros, scales = (tensors[name].float().index_select(1, self.groups) for name in ("offsets", "scales"))
        return levels.sub_(zeros).mul_(scales).to(dtype)

    def in_scheme_layout(self) -> Quantized | None:
        if not torch.equal(self.groups, in_order(self.scheme, self.shape[1])):
            return None
        zeros = (self.tensors["offsets"].int() - 2 ** (self.scheme.bits - 1)).to(torch.int8).contiguous()
        zero_points = zeros if "zero_points" in self.scheme.weights.layout(self.shape) else None
        with suppress(ValueError):  # the last group is short
            if zero_points is not None or not zeros.any():
                return Quantized(self.scheme, self.shape, self.codes, self.scales.contiguous(), zero_points=zero_points)
        return None


def code_bits(tensors: ModuleTensors, what: str) -> int:
    """Return the bits of a code. The tensors tell them, since a config may set them module by module."""
    require(tensors, LEAVES, what)
    codes, zeros, scales = matrices = [tensors[leaf] for leaf in LEAVES]
    if any(len(matrix.shape) != 2 or 0 in matrix.shape for matrix in matrices) or not scales.dtype.is_floating_point:
        raise ValueError("its qweight, qzeros and scales are not all matrices of the right types")
    bits, rest = divmod(32 * zeros.shape[1], scales.shape[1])
    are_words = codes.dtype == zeros.dtype == torch.int32
    if not are_words or rest or bits not in (2, 3, 4, 8) or zeros.shape[0] != scales.shape[0]:
        raise ValueError("its qweight and qzeros are not int32 words of 2, 3, 4 or 8 bits that fit its scales")
    return bits


def grouped_scheme(bits: int, columns: int, groups: int, declared_size: object, is_symmetric: bool) -> Scheme:
    """Return the scheme of a module. Only the group size that the config declares may leave the last group short."""
    size = columns // groups
    if isinstance(declared_size, int) and declared_size > 0 and -(-columns // declared_size) == groups:
        size = declared_size
    elif columns % groups:
        raise ValueError(f"its {columns} columns do not divide into its {groups} groups")
    return get_scheme("int", bits=bits, group_size=size, symmetric=is_symmetric)


def require_middle(zeros: Tensor, bits: int, claim: str, remedy: str) -> None:
    """Refuse a symmetric module with other zero points than the middle: some kernels read them, some assume them."""
    if (zeros != 2 ** (bits - 1)).any():
        low, high = int(zeros.min()), int(zeros.max())
        values = str(low) if low == high else f"from {low} to {high}"
        raise ValueError(f"its zero points are {values}, not {2 ** (bits - 1)}, though {claim} in the config. {remedy}")


def in_order(scheme: Scheme, columns: int) -> Tensor:
    """Return the group of each column, where groups are runs of neighbours."""
    return torch.arange(columns) // scheme.block


def as_bytes(words: Tensor) -> Tensor:
    """View int32 `[rows, n]` as uint8 `[rows, 4n]`."""
    return words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
