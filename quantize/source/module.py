"""A torch module in memory, as a source."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import nn

from quantize.errors import QuantizeError, some
from quantize.source.files import Files
from quantize.source.matrices import Matrix, find_matrices
from quantize.source.tensors import DTYPE_CODES, Computed, is_open_bound, peak
from quantize.source.weights import Weights


@dataclass(frozen=True, kw_only=True)
class ModuleWeights(Weights):
    """Types settle what names leave open: any nn.Linear has a role, and unknown layers have none.

    The names of a tied tensor map to one object in `tensors`.
    """

    module: nn.Module

    @cached_property
    def matrices(self) -> dict[str, Matrix]:
        modules = dict(self.module.named_modules(remove_duplicate=False))
        tables = {id(self.tensors.get(f"{name}.weight")) for name, m in modules.items() if isinstance(m, nn.Embedding)}
        found = {}
        for name, matrix in find_matrices(self.tensors, self.config).items():
            if isinstance(modules.get(name), nn.Linear):
                is_head = id(self.tensors[matrix.tensor]) in tables
                found[name] = replace(matrix, role=matrix.role or ("lm_head" if is_head else "mlp"))
            elif not matrix.tied and not matrix.stacked:
                found[name] = matrix if matrix.role in ("embedding", "router", "conv") else replace(matrix, role=None)
        return found


def open_module(module: nn.Module) -> ModuleWeights:
    name, state = type(module).__name__, module.state_dict()
    unusable = [
        key
        for key, value in state.items()
        if not isinstance(value, torch.Tensor) or value.is_meta or value.dtype not in DTYPE_CODES
    ]
    if unusable:
        raise QuantizeError(
            f"{some(unusable)} of {name} has no values that safetensors can hold. Load its weights first."
        )
    distinct = {_view(value): Computed(value.dtype, tuple(value.shape), value.cpu) for value in state.values()}
    tensors = {key: distinct[_view(value)] for key, value in state.items()}
    floats = ((key, value) for key, value in state.items() if value.is_floating_point())
    if damaged := [key for key, value in floats if not math.isfinite(peak(value)) and not is_open_bound(key, value)]:
        raise QuantizeError(f"{some(damaged)} of {name} holds NaN or infinite values. Repair that tensor.")
    return ModuleWeights(Files(name, {}), {}, {}, tensors, module=module)


def _view(tensor: torch.Tensor) -> object:
    """Equal for tensors that are the same values in the same memory. Empty tensors have no memory to share."""
    place = tensor.data_ptr() if tensor.numel() else id(tensor)
    return tensor.device, place, tensor.dtype, tensor.shape, tensor.stride()
