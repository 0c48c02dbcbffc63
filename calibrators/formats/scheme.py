"""A scheme, which pairs a weight format with an activation format, and a matrix that is stored in one."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import torch
from torch import Tensor

from calibrators.formats.activations import ActivationFormat
from calibrators.formats.weights import Tensors, WeightFormat


@dataclass(frozen=True)
class Scheme:
    name: str
    weights: WeightFormat
    inputs: ActivationFormat | None = None

    @property
    def label(self) -> str:
        return self.weights.label if self.name == self.weights.name else self.name

    @property
    def bits(self) -> int:
        return self.weights.bits

    @property
    def block(self) -> int:
        return self.weights.block

    @property
    def activations(self) -> Literal["none", "static", "dynamic"]:
        return "none" if self.inputs is None else "static" if self.inputs.is_static else "dynamic"

    def with_options(self, **options: Any) -> "Scheme":
        """Return the scheme with these options of its weight format. An unknown option raises ValueError."""
        known = [field.name for field in fields(self.weights)]
        if unknown := sorted(options.keys() - known):
            raise ValueError(
                f"scheme {self.name} has no option {', '.join(unknown)}; it takes {', '.join(known) or 'none'}"
            )
        return replace(self, weights=replace(self.weights, **options))

    def plain(self, weight: Tensor, amax: float) -> "Quantized":
        """Quantize as the format's own tool does, in a tensor or fused group whose largest magnitude is `amax`."""
        return Quantized(self, weight.shape, **self.weights.plain(weight, amax))

    def pack(self, weight: Tensor, scales: Tensor, tensor_scale: Tensor | None) -> "Quantized":
        """Round `weight` to the nearest codes under the given stored scales."""
        return Quantized(self, weight.shape, **self.weights.pack(weight, scales, tensor_scale))

    def input_scale(self, amax: float) -> Tensor:
        if self.inputs is None:
            raise ValueError(f"{self.label} has no static input scale")
        return self.inputs.scale(amax)

    def simulate_input(self, x: Tensor, input_scale: float | None = None) -> Tensor:
        return x if self.inputs is None else self.inputs.fake_quantize(x, input_scale)


@dataclass(frozen=True, eq=False)
class Quantized:
    """The codes and scales of one `[out, in]` matrix. Tensors that do not fit its format's layout raise ValueError."""

    scheme: Scheme
    shape: tuple[int, ...]
    codes: Tensor
    scales: Tensor
    tensor_scale: Tensor | None = None
    offsets: Tensor | None = None
    # SINQ's
    column_scales: Tensor | None = None
    scale_steps: Tensor | None = None
    scale_lows: Tensor | None = None
    offset_steps: Tensor | None = None
    offset_lows: Tensor | None = None
    zero_points: Tensor | None = None  # of integers that are not symmetric

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        self.scheme.weights.check(self.shape, self.tensors)

    @property
    def tensors(self) -> Tensors:
        stored = {field.name: getattr(self, field.name) for field in fields(Quantized)[2:]}
        return {name: tensor for name, tensor in stored.items() if tensor is not None}

    def to(self, device: torch.device | str) -> "Quantized":
        moved: dict[str, Any] = {name: tensor.to(device) for name, tensor in self.tensors.items()}
        return replace(self, **moved)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the `[out, in]` weights that the codes stand for, computed in float32 and rounded once to `dtype`."""
        return self.scheme.weights.decode(self.tensors, self.shape, dtype)
