"""What GPTQ's and AWQ's formats share: unsigned integers with a scale and a zero point for each group of columns."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from calibrators import Quantized
from calibrators.formats import get_scheme
from calibrators.formats.elements import unpack_bits
from quantize.engine.model.architecture import UnknownArchitectureError, build_on_meta
from quantize.engine.model.binding import bind
from quantize.errors import QuantizeError, brief
from quantize.formats.base import Checkpoint, Format
from quantize.formats.description import Description, Storage, quantization_section
from quantize.formats.layouts.foreign import ForeignQuantized
from quantize.formats.reading import ModuleTensors, read_modules, require
from quantize.jsonfile import Json, read_json
from quantize.source.files import Files
from quantize.source.weights import Packed, Weights

_LEAVES = ("qweight", "qzeros", "scales")


class GroupedIntegerFormat(Format):
    """Its `name` is the `quant_method` in config.json."""

    settings_file: ClassVar[str]  # where the tool kept its settings before config.json had them
    symmetry_advice: ClassVar[str]  # completes an error about zero points that contradict the config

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

    def read(self, files: Files, config: Json) -> Checkpoint:
        settings = self.settings(files, config)
        if setting := self.unread_setting(settings):
            raise QuantizeError(
                f"{files.name} is a {self.name} checkpoint with {brief(setting)}, which is not read. "
                "Give a release in the tool's default layout."
            )
        read_module = partial(self._read_module, settings, self.is_symmetric(settings))
        return read_modules(self, files, config, (*_LEAVES, "g_idx"), read_module)

    def read_source(self, files: Files, config: Json) -> Weights:
        """Leave out the biases that the model lacks. Earlier AutoGPTQ gave each module one, and loaders skip those."""
        source = super().read_source(files, config)
        biases = {name for name in source.tensors if name.removesuffix("bias") + "qweight" in source.stored}
        with suppress(UnknownArchitectureError):
            bindings = bind(build_on_meta(source), biases) if biases else []
            unused = biases.difference(*(binding.sources for binding in bindings))
            return source.without(sorted(unused), "the model has no such bias")
        return source

    @abstractmethod
    def unread_setting(self, settings: Json) -> str | None:
        """Name a setting that changes the layout to one that is not read, if there is one."""

    @abstractmethod
    def is_symmetric(self, settings: Json) -> bool:
        """Tell whether the settings put every zero point in the middle."""

    @abstractmethod
    def bits_and_columns(self, settings: Json, module: ModuleTensors) -> tuple[int, int]:
        """Return the bits of a code and the number of inputs, or raise ValueError if the tensors do not fit."""

    @abstractmethod
    def codes_and_zeros(self, settings: Json, module: ModuleTensors, bits: int) -> tuple[Tensor, Tensor]:
        """Read the codes as `[out, bytes]`, and the zero points as `[out, groups]`."""

    def _read_module(self, settings: Json, is_symmetric: bool, name: str, module: ModuleTensors) -> Packed:
        bits, columns = self.bits_and_columns(settings, module)
        (groups, rows), size = module["scales"].shape, settings.get("group_size", settings.get("q_group_size"))
        # Only the group size that the config declares may leave the last group short.
        if not (isinstance(size, int) and size > 0 and -(-columns // size) == groups):
            size, rest = divmod(columns, groups)
            if rest:
                raise ValueError(f"its {columns} columns do not divide into its {groups} groups")
        scheme = get_scheme("int", bits=bits, group_size=size, symmetric=is_symmetric)

        def load() -> Grouped:
            (codes, zeros), middle = self.codes_and_zeros(settings, module, bits), 2 ** (bits - 1)
            if is_symmetric and (zeros != middle).any():  # some kernels read them, and some assume them
                low, high = int(zeros.min()), int(zeros.max())
                values = str(low) if low == high else f"from {low} to {high}"
                raise ValueError(f"its zero points are {values}, not {middle}, though {self.symmetry_advice}")
            order = module["g_idx"].read().long() if "g_idx" in module else torch.arange(columns) // scheme.block
            return Grouped(scheme, (rows, columns), codes, module["scales"].read().T, offsets=zeros, groups=order)

        return Packed(scheme, (rows, columns), load)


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
        if not torch.equal(self.groups, torch.arange(self.shape[1]) // self.scheme.block):
            return None
        zeros = (self.tensors["offsets"].int() - 2 ** (self.scheme.bits - 1)).to(torch.int8).contiguous()
        zero_points = zeros if "zero_points" in self.scheme.weights.layout(self.shape) else None
        with suppress(ValueError):  # the last group is short
            if zero_points is not None or not zeros.any():
                return Quantized(self.scheme, self.shape, self.codes, self.scales.contiguous(), zero_points=zero_points)
        return None


def code_bits(tensors: ModuleTensors, what: str) -> int:
    """Return the bits of a code. The tensors tell them, since a config may set them module by module."""
    require(tensors, _LEAVES, what)
    codes, zeros, scales = matrices = [tensors[leaf] for leaf in _LEAVES]
    if any(len(matrix.shape) != 2 or 0 in matrix.shape for matrix in matrices) or not scales.dtype.is_floating_point:
        raise ValueError("its qweight, qzeros and scales are not all matrices of the right types")
    bits, rest = divmod(32 * zeros.shape[1], scales.shape[1])
    are_words = codes.dtype == zeros.dtype == torch.int32
    if not are_words or rest or bits not in (2, 3, 4, 8) or zeros.shape[0] != scales.shape[0]:
        raise ValueError("its qweight and qzeros are not int32 words of 2, 3, 4 or 8 bits that fit its scales")
    return bits


def as_bytes(words: Tensor) -> Tensor:
    """View int32 `[rows, n]` as uint8 `[rows, 4n]`."""
    return words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
