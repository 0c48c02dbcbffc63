"""A quantized module in SINQ's layout, which is its tensors and its entry in the meta file."""

import math
from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from calibrators import Quantized
from calibrators.formats import Scheme
from calibrators.formats.sinq import WORDS, SinqInt
from quantize.config.base import validate
from quantize.formats.description import Description, FileSection, MatrixShape, Storage, fault_at
from quantize.formats.reading import ModuleTensors, require
from quantize.jsonfile import Json
from quantize.source.weights import Packed

# The end of each tensor's name, by its field in `DualScaled`.
_PLAIN = {"codes": "W_q", "column_scales": "meta.scale2", "scales": "meta.scale", "offsets": "meta.zero"}
_AUX = _PLAIN | {
    "scales": "meta.scale.x",
    "scale_steps": "meta.scale.s",
    "scale_lows": "meta.scale.m",
    "offsets": "meta.zero.x",
    "offset_steps": "meta.zero.s",
    "offset_lows": "meta.zero.m",
}
LEAVES = tuple(dict.fromkeys([*_PLAIN.values(), *_AUX.values()]))
# In a method's name, these stand for codebooks and for a grid without zeros.
_OTHER_GRIDS = ("nf3", "nf4", "noz")


def store(quantized: Quantized) -> dict[str, Tensor]:
    """Return a module's tensors, by the ends of their names."""
    assert isinstance(quantized.scheme.weights, SinqInt)
    return {leaf: getattr(quantized, field) for field, leaf in _leaves(quantized.scheme.weights).items()}


def entry(scheme: SinqInt, shape: tuple[int, ...], awq: bool, compute_dtype: torch.dtype) -> Json:
    """Return a module's entry in the meta file: the keys that stock SINQ has ever written, in its order."""
    scale_shape = list(scheme.scale_shape(shape))
    meta: Json = {
        "nbits": scheme.bits,
        "group_size": scheme.block,
        "shape": list(shape),
        "scale.shape": scale_shape,
        "awq_scale": None,
        "zero.shape": scale_shape,
        "axis": 1,
        # Stock SINQ deletes the key where each code has a word to itself, and then fails to find it.
        "packing": None if scheme.bits == 8 else _packing(scheme.bits),
        "method": f"sinq{'_awq' if awq else ''}{'_quantAux' if scheme.aux else ''}",
        "compute_dtype": str(compute_dtype),
        "unpack_view_dtype": str(WORDS[scheme.bits][0]),
        "view_as_float": False,
        "quant_scale": False,
        "quant_zero": False,
    }
    if not scheme.aux:
        del meta["scale.shape"], meta["zero.shape"]
    if scheme.tiling == "2D":  # keeps stock SINQ from handing the module to GemLite, which knows only 1D
        meta["tiling_mode"] = "2D"
    return {"meta": meta}


def read_module(content: object, module: ModuleTensors) -> Packed:
    """Read a module from its entry and its tensors. What cannot be decoded raises ValueError, here or on loading."""
    meta = content.get("meta") if isinstance(content, dict) else None
    if not isinstance(meta, dict):
        raise ValueError("it has quantized tensors, but no entry in the meta file")
    method, shape = str(meta.get("method")).lower(), meta.get("shape")
    if any(grid in method for grid in _OTHER_GRIDS):
        raise ValueError(f"its method is {meta['method']}, and only SINQ's uniform grid with zeros is read")
    if meta.get("axis") != 1 or any(map(meta.get, ("view_as_float", "quant_scale", "quant_zero"))):
        raise ValueError("only axis 1, without view_as_float, quant_scale and quant_zero, is read")
    if not isinstance(shape, list) or any(type(size) is not int for size in shape):
        raise ValueError("its entry in the meta file has no valid shape")
    aux = "quantaux" in method
    require(module, (_AUX if aux else _PLAIN).values(), f"method {meta.get('method')}")
    if len(module["W_q"].shape) != 2:
        raise ValueError("its W_q is not two-dimensional")
    # Stock SINQ halves a group that does not divide the width, and records the size that was asked for.
    tiling = "2D" if len(module["meta.scale2"].shape) == 3 else "1D"
    scheme = SinqInt(meta.get("nbits", 0), module["W_q"].shape[1], tiling, aux)
    scheme.check_shape(tuple(shape))
    if meta.get("packing") != _packing(scheme.bits) and (meta.get("packing"), scheme.bits) != (None, 8):
        raise ValueError(f"its packing {meta.get('packing')} does not fit its {scheme.bits} bits")
    if aux and not meta.get("scale.shape") == meta.get("zero.shape") == list(scheme.scale_shape(tuple(shape))):
        raise ValueError("its scale.shape and zero.shape do not fit its shape")

    def load() -> Quantized:
        fields = {field: module[leaf].read() for field, leaf in _leaves(scheme).items()}
        return Quantized(Scheme("int", scheme), tuple(shape), **fields)

    return Packed(Scheme("int", scheme), tuple(shape), load)


def _leaves(scheme: SinqInt) -> dict[str, str]:
    return _AUX if scheme.aux else _PLAIN


def _packing(bits: int) -> str:
    return f"{bits}bit_{'u8' if WORDS[bits][0] == torch.uint8 else '32'}"


class _Meta(FileSection):
    """A module's entry in the meta file."""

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
        if "sinq" not in method or self.axis != 1 or any(grid in method for grid in _OTHER_GRIDS):
            return Storage(f"SINQ's {self.method} of {self.nbits} bits on axis {self.axis}")
        return Storage("int", self.nbits, self.group_size, calibrator=("awq", "sinq") if "awq" in method else ("sinq",))

    @property
    def options(self) -> tuple[str, bool]:
        return "2D" if len(self.scale_shape or ()) == 3 else self.tiling_mode, "quantaux" in self.method.lower()

    @property
    def fits(self) -> bool:
        return self.scale_shape is None or math.prod(self.scale_shape) * self.group_size == math.prod(self.shape)


class _Entry(FileSection):
    meta: _Meta


def describe_meta(content: Json, origin: str) -> Description:
    """Describe a model from its meta file alone, even if its methods cannot be read."""
    entries = {name: validate(_Entry, entry, f"{origin}, {name}").meta for name, entry in content.items()}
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
