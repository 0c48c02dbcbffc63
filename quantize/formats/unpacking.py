"""Turns a checkpoint that was read back into a source, whose tensors read as plain weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from calibrators import Quantized
from quantize.formats.layouts.foreign import ForeignQuantized, ForeignWeights
from quantize.jsonfile import Json
from quantize.source.derived import Encoded, Fetched
from quantize.source.matrices import Matrix, text_config
from quantize.source.tensors import Stored
from quantize.source.weights import Packed, Weights, Wrapped


@dataclass(frozen=True, slots=True)
class _Unpacked(Encoded):
    """A checkpoint's quantized module, seen as a source's weight."""

    module: Packed
    is_transposed: bool  # the model has it as [in, out]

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


def _half_dtype(config: Json) -> torch.dtype:
    """Return the 16-bit dtype in which engines run the model."""
    stated = (part.get(key) for part in (config, text_config(config)) for key in ("dtype", "torch_dtype"))
    return torch.float16 if "float16" in stated else torch.bfloat16


def unpacked(weights: Weights, parts: Mapping[str, tuple[str, ...]]) -> Weights:
    """Return a checkpoint's weights as a source. `parts` names the stored tensors behind each one that has others."""
    tensors, former_names = dict(weights.tensors), {}
    dtype = _half_dtype(weights.config)
    transposed = {matrix.tensor for matrix in weights.matrices.values() if matrix.transposed and not matrix.stacked}
    for name, tensor in weights.tensors.items():
        sources = parts.get(name, (name,))
        if isinstance(tensor, Packed):
            scheme, is_transposed = tensor.scheme, name in transposed
            ours = None if isinstance(scheme.weights, ForeignWeights) else scheme
            shape = tensor.shape[::-1] if is_transposed else tensor.shape
            tensors[name] = _Unpacked(shape, sources, dtype, scheme.label, scheme.bits, ours, tensor, is_transposed)
        elif not isinstance(tensor, Stored):  # the format stores it reordered, shifted or in halves
            stored_dtype = weights.stored[sources[0]].dtype
            copy_dtype = stored_dtype if stored_dtype.is_floating_point else dtype
            copy_dtype = copy_dtype if tensor.dtype.is_floating_point else tensor.dtype
            tensors[name] = Wrapped(tensor.shape, sources, copy_dtype, "put back as transformers has it", tensor)
        elif sources != (name,):
            former_names[name] = sources[0]
    dropped = dict.fromkeys(weights.stored.keys() - tensors.keys(), "the model has no use for it")
    dropped |= {part: f"it goes into {name}" for name in tensors for part in parts.get(name, ()) if part in dropped}
    return replace(weights, tensors=tensors, former_names=former_names, dropped=dropped | dict(weights.dropped))
