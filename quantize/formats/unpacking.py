"""Turns a checkpoint that was read back into a source, whose tensors read as plain weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from calibrators import Quantized
from quantize.formats.layouts.foreign import ForeignQuantized, ForeignWeights
from quantize.jsonfile import Json
from quantize.source.derived import Derived, Encoded, Fetched
from quantize.source.matrices import Matrix, text_config
from quantize.source.tensors import Lazy, Stored
from quantize.source.weights import Packed, Weights, fetch


@dataclass(frozen=True, slots=True)
class _Unpacked(Encoded):
    module: Packed
    copy_dtype: torch.dtype
    is_transposed: bool  # the model has it as [in, out]

    @property
    def dtype(self) -> torch.dtype:
        return self.copy_dtype

    @property
    def origin(self) -> str:
        return self.module.scheme.label

    @property
    def is_read_whole(self) -> bool:
        return self.is_transposed or self.module.is_read_whole

    def fetch(self, rows: slice | None = None) -> Fetched:
        if not self.is_transposed:
            return self.module.fetch(rows)
        decode = self.module.fetch()
        return lambda device: decode(device).T[rows or slice(None)]

    def quantized(self, matrix: Matrix) -> Quantized | None:
        quantized = self.module.load()
        return quantized.in_scheme_layout() if isinstance(quantized, ForeignQuantized) else quantized


@dataclass(frozen=True, slots=True)
class _Restored(Derived):
    """A tensor that is not quantized, but that the format stores reordered, shifted or in halves."""

    tensor: Lazy
    copy_dtype: torch.dtype
    is_read_whole = True

    @property
    def dtype(self) -> torch.dtype:
        return self.copy_dtype

    @property
    def origin(self) -> str:
        return "put back as transformers has it"

    def fetch(self, rows: slice | None = None) -> Fetched:
        return fetch(self.tensor, rows)


def half_dtype(config: Json) -> torch.dtype:
    """Return the 16-bit dtype in which engines run the model."""
    stated = (part.get(key) for part in (config, text_config(config)) for key in ("dtype", "torch_dtype"))
    return torch.float16 if "float16" in stated else torch.bfloat16


def unpacked(weights: Weights, parts: Mapping[str, tuple[str, ...]]) -> Weights:
    """Return a checkpoint's weights as a source. `parts` names the stored tensors behind each one that has others."""
    tensors, former_names = dict(weights.tensors), {}
    dtype = half_dtype(weights.config)
    transposed = {matrix.tensor for matrix in weights.matrices.values() if matrix.transposed and not matrix.stacked}
    for name, tensor in weights.tensors.items():
        stored_names = parts.get(name, (name,))
        if isinstance(tensor, Packed):
            scheme = None if isinstance(tensor.scheme.weights, ForeignWeights) else tensor.scheme
            shape = tensor.shape[::-1] if name in transposed else tensor.shape
            tensors[name] = _Unpacked(
                shape, stored_names, tensor.scheme.bits, scheme, tensor, dtype, name in transposed
            )
        elif not isinstance(tensor, Stored):
            stored_dtype = weights.stored[stored_names[0]].dtype
            copy_dtype = stored_dtype if stored_dtype.is_floating_point else dtype
            tensors[name] = _Restored(tensor.shape, stored_names, tensor, copy_dtype)
        elif stored_names != (name,):
            former_names[name] = stored_names[0]
    dropped = dict.fromkeys(weights.stored.keys() - tensors.keys(), "the model has no use for it")
    dropped |= {part: f"it goes into {name}" for name in tensors for part in parts.get(name, ()) if part in dropped}
    return replace(weights, tensors=tensors, former_names=former_names, dropped=dropped | dict(weights.dropped))
