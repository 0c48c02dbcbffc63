"""A matrix in its stored form."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from calibrators.schemes.base import Scheme


@dataclass(frozen=True, eq=False)
class Quantized:
    """The codes and scales of one `[out, in]` matrix, laid out as `scheme.layout(shape)` says.

    Tensors that do not fit the layout raise ValueError, so a damaged file never reaches a kernel.
    """

    scheme: Scheme
    shape: tuple[int, ...]
    codes: Tensor
    scales: Tensor
    tensor_scale: Tensor | None = None
    offsets: Tensor | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        self.scheme.check_shape(self.shape)
        layout = self.scheme.layout(self.shape)
        for field in ("codes", "scales", "tensor_scale", "offsets"):
            tensor, slot = getattr(self, field), layout.get(field)
            if slot is None:
                if tensor is not None:
                    raise ValueError(f"{self.scheme.label} has no {field}")
            elif tensor is None or tensor.shape != slot.shape or tensor.dtype not in slot.dtypes:
                found = "none" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"
                wanted = f"{' or '.join(map(str, slot.dtypes))} {list(slot.shape)}"
                raise ValueError(f"{self.scheme.label} {list(self.shape)} needs {field} of {wanted}; got {found}")

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The `[out, in]` weights that the codes stand for: computed in float32, then rounded once to `dtype`."""
        return self.scheme.decode(self, dtype)
