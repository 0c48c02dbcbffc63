"""Describes a model from SINQ's meta file alone, including methods that cannot be read."""

import math
from typing import Annotated

from pydantic import Field, PositiveInt

from quantize.config.base import validate
from quantize.formats.description import Description, FileSection, MatrixShape, Storage, fault_at
from quantize.formats.sinq.tensors import OTHER_GRIDS
from quantize.jsonfile import Json


class _SinqMeta(FileSection):
    nbits: PositiveInt
    group_size: PositiveInt
    shape: MatrixShape
    method: str
    axis: int = 1
    tiling_mode: str = "1D"
    scale_shape: Annotated[tuple[int, ...] | None, Field(alias="scale.shape")] = None

    @property
    def storage(self) -> Storage:
        method = self.method.lower()
        if "sinq" not in method or self.axis != 1 or any(grid in method for grid in OTHER_GRIDS):
            return Storage(f"SINQ's {self.method} of {self.nbits} bits on axis {self.axis}")
        return Storage("int", self.nbits, self.group_size, calibrator=("awq", "sinq") if "awq" in method else ("sinq",))

    @property
    def options(self) -> tuple[str, bool]:
        return "2D" if len(self.scale_shape or ()) == 3 else self.tiling_mode, "quantaux" in self.method.lower()

    @property
    def fits(self) -> bool:
        return self.scale_shape is None or math.prod(self.scale_shape) * self.group_size == math.prod(self.shape)


class _SinqEntry(FileSection):
    meta: _SinqMeta


def describe_meta(content: Json, origin: str) -> Description:
    entries = {name: validate(_SinqEntry, entry, f"{origin}, {name}").meta for name, entry in content.items()}
    options = {entry.options for entry in entries.values()}
    misfits = (name for name, entry in entries.items() if not entry.fits)
    return Description(
        origin,
        "SINQ meta file",
        "sinq",
        {name: entry.storage for name, entry in entries.items()},
        counts={"quantized weights": sum(math.prod(entry.shape) for entry in entries.values())},
        shapes={name: entry.shape for name, entry in entries.items()},
        recipe={"sinq": dict(zip(("tiling", "aux"), min(options, default=()), strict=False))},
        suspects=tuple(fault_at(misfits, "scale.shape does not fit its groups")),
        unsupported=("several tilings, or quantAux in only some modules",) if len(options) > 1 else (),
    )
