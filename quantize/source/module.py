"""Opens a torch module in memory as a source."""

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
    """A module's tensors, whose layers' types settle the roles: any nn.Linear has one, and unknown layers none.

    The names of a tied tensor map to one object in `tensors`.
    """

    module: nn.Module

    @cached_property
    def matrices(self) -> dict[str, Matrix]:
        modules = dict(self.module.named_modules(remove_duplicate=False))
        tables = {id(self.tensors.get(f"{name}.weight")) for name, m in modules.items() if isinstance(m, nn.Embedding)}
        matrices = {}
        for name, matrix in find_matrices(self.tensors, self.config).items():
            if isinstance(modules.get(name), nn.Linear):
                is_head = id(self.tensors[matrix.tensor]) in tables
                matrices[name] = replace(matrix, role=matrix.role or ("lm_head" if is_head else "mlp"))
            elif not matrix.tied and not matrix.stacked:
                keeps_role = matrix.role in ("embedding", "router", "conv")
                matrices[name] = matrix if keeps_role else replace(matrix, role=None)
        return matrices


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
    distinct = {view_of(value): Computed(value.dtype, tuple(value.shape), value.cpu) for value in state.values()}
    tensors = {key: distinct[view_of(value)] for key, value in state.items()}
    floats = ((key, value) for key, value in state.items() if value.is_floating_point())
    if damaged := [key for key, value in floats if not math.isfinite(peak(value)) and not is_open_bound(key, value)]:
        raise QuantizeError(f"{some(damaged)} of {name} holds NaN or infinite values. Repair that tensor.")
    return ModuleWeights(Files(name, {}), {}, {}, tensors, module=module)


def view_of(tensor: torch.Tensor) -> object:
    """Return a key that is equal for views of the same values in the same memory. Empty tensors share none."""
    place = tensor.data_ptr() if tensor.numel() else id(tensor)
    return tensor.device, place, tensor.dtype, tensor.shape, tensor.stride()
