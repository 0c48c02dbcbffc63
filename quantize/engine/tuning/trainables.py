"""What a tuning trains: each kind says how a *change* moves one tensor, and takes gradients back to that change.

Changes start at zero, and are relative. A tensor is always rounded as its file will store it, and gradients pass
straight through that rounding.
"""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from calibrators import Quantized
from calibrators.formats.trainable import Factored, multiplied, read_scales, scales_shape, with_scales
from quantize.engine.model.architecture import call_again
from quantize.engine.model.meta_model import MetaModel
from quantize.source.derived import moved_whole
from quantize.source.tensors import Computed, Lazy, moved
from quantize.source.weights import Packed

# A step moves a scale by this share at 2.3 bits a weight. Coarser grids have larger errors, and so need larger steps.
_RATE, _RATE_BITS, _HALVINGS_A_BIT = 0.004, 2.3, 0.8
_OFFSET_RATE = 0.4  # an offset is about 2.5 times as large as its block's weights
_ROUTER_RATE = 0.25  # each of its weights moves on its own, and their effects add up


@dataclass(frozen=True, eq=False)
class Trainable(ABC):
    name: str  # the tensor's, in the checkpoint
    dtype: torch.dtype  # that the model computes with
    rate: float  # what a change of 1 does, as a share

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of its change."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The size of what `load` gives."""

    @abstractmethod
    def load(self, device: torch.device) -> Any:
        """Read what training leaves as it is. `value` and `gradient` take that as `start`."""

    @abstractmethod
    def value(self, start: Any, change: Tensor) -> Tensor:
        """Return the tensor as the model is to see it."""

    @abstractmethod
    def gradient(self, start: Any, change: Tensor, at_value: Tensor) -> Tensor:
        """Take a gradient from `value` to the change, leaving out `rate`."""

    @abstractmethod
    def tuned(self, change: Callable[[], Tensor]) -> Lazy:
        """Return the tensor for a checkpoint."""


@dataclass(frozen=True, eq=False)
class Scales(Trainable):
    """The first term's change multiplies a whole block, and the second's moves its offset alone."""

    packed: Packed

    @property
    def shape(self) -> tuple[int, ...]:
        return scales_shape(self.packed.scheme.weights, self.packed.shape) or ()

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (self.packed.scheme.block * self.dtype.itemsize + torch.float32.itemsize)

    def load(self, device: torch.device) -> Factored:
        return Factored.of(moved_whole(self.packed.load(), device), self.dtype)

    def value(self, start: Factored, change: Tensor) -> Tensor:
        return start.weight(self._scales(start.scales, change))

    def gradient(self, start: Factored, change: Tensor, at_value: Tensor) -> Tensor:
        gradient = start.gradient(at_value).mul_(start.scales.float()).mul_(self._factors(change))
        gradient[0] = gradient.sum(0)
        gradient[1:] *= _OFFSET_RATE
        return gradient

    def tuned(self, change: Callable[[], Tensor]) -> Packed:
        def load() -> Quantized:
            quantized = self.packed.load()
            return with_scales(quantized, self._scales(read_scales(quantized), change()))

        return replace(self.packed, load=load, load_rows=None)

    def _factors(self, change: Tensor) -> Tensor:
        return torch.cat([change[:1], change[:1] + _OFFSET_RATE * change[1:]]).mul_(self.rate).exp_()

    def _scales(self, scales: Tensor, change: Tensor) -> Tensor:
        return multiplied(self.packed.scheme.weights, scales, self._factors(change))


@dataclass(frozen=True, eq=False)
class _Plain(Trainable):
    """Each value of an unquantized tensor moves by its change, in units that depend on its start."""

    tensor: Lazy

    @abstractmethod
    def _units(self, start: Tensor) -> Tensor: ...

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * torch.float32.itemsize

    def load(self, device: torch.device) -> Tensor:
        return moved(self.tensor.read(), device).float()

    def value(self, start: Tensor, change: Tensor) -> Tensor:
        return self._stored(start, change).to(self.dtype)

    def gradient(self, start: Tensor, change: Tensor, at_value: Tensor) -> Tensor:
        return at_value.float() * self._units(start)

    def tuned(self, change: Callable[[], Tensor]) -> Computed:
        return Computed(self.tensor.dtype, self.shape, lambda: self._stored(self.tensor.read().float(), change()))

    def _stored(self, start: Tensor, change: Tensor) -> Tensor:
        return start.addcmul(change, self._units(start), value=self.rate).to(self.tensor.dtype)


@dataclass(frozen=True, eq=False)
class Norm(_Plain):
    shift: float  # that the model adds to the weights, to get the gains

    def _units(self, start: Tensor) -> Tensor:
        return start + self.shift


class Router(_Plain):
    def _units(self, start: Tensor) -> Tensor:
        return _ROUTER_RATE * start.square().mean().sqrt()


def find_trainables(meta_model: MetaModel, rate: float) -> dict[int | None, list[Trainable]]:
    """List what can be trained by decoder layer, and under None what lies outside those. `rate` scales all rates."""
    weights, dtype = meta_model.weights, meta_model.compute.dtype
    packed = {
        m.tensor: p
        for m in weights.matrices.values()
        if m.part == "text" and (p := _trainable(weights.tensors[m.tensor]))
    }
    rates = {name: rate * _rate(tensor) for name, tensor in packed.items()}
    sizes = {name: math.prod(tensor.shape) for name, tensor in packed.items()}
    usual = sum(rates[name] * size for name, size in sizes.items()) / max(sum(sizes.values()), 1)
    routers = {matrix.tensor for matrix in weights.matrices.values() if matrix.role == "router"}
    layers = {module: index for index, layer in enumerate(meta_model.layers) for module in layer.modules()}
    in_towers = {module for tower in meta_model.towers for module in tower.modules()}
    in_decoder = set(meta_model.model.get_decoder().modules()) - in_towers

    found: dict[int | None, dict[str, Trainable]] = {index: {} for index in (*range(len(meta_model.layers)), None)}
    for target, name in meta_model.parameter_sources().items():
        module, tensor = meta_model.owner(target), weights.tensors[name]
        trainable: Trainable | None = None
        # A lookup gives most of a table's rows no gradient, so only one that is also the head is trained.
        if not target.endswith(".weight") or isinstance(module, nn.Embedding) or module in in_towers:
            continue
        if name in packed:
            # A router makes up for the errors of the matrices before it, however many bits it has.
            trainable = Scales(name, module.weight.dtype, usual if name in routers else rates[name], packed[name])
        elif name in routers and not isinstance(tensor, Packed):
            trainable = Router(name, module.weight.dtype, usual, tensor)
        elif module in in_decoder and "norm" in type(module).__name__.lower() and len(tensor.shape) == 1:
            trainable = Norm(name, module.weight.dtype, usual, tensor, _shift(module))
        if trainable and not any(name in others for others in found.values()):
            found[layers.get(module)][name] = trainable
    for module, block in meta_model.blocks.items():
        for name in (
            matrix.tensor for expert in block.experts for matrix in expert.values() if matrix.tensor in packed
        ):
            found[layers[module]][name] = Scales(name, dtype, rates[name], packed[name])
    return {index: list(by_name.values()) for index, by_name in found.items() if by_name}


def _trainable(tensor: Lazy) -> Packed | None:
    return tensor if isinstance(tensor, Packed) and scales_shape(tensor.scheme.weights, tensor.shape) else None


def _rate(packed: Packed) -> float:
    bits = 8 * packed.scheme.weights.nbytes(packed.shape) / math.prod(packed.shape)
    return _RATE * 2 ** (_HALVINGS_A_BIT * (_RATE_BITS - bits))


def _shift(norm: Any) -> float:
    """Return 1 for a norm that multiplies by one plus its weights, as Gemma's do, and otherwise 0."""
    zeros = {
        name: torch.zeros(values.shape, dtype=values.dtype, device=values.device)
        for name, values in norm.named_parameters()
    }
    x = torch.linspace(-1, 1, len(norm.weight), dtype=norm.weight.dtype, device=norm.weight.device).view(1, 1, -1)
    inputs = [x] * (1 + ("gate" in inspect.signature(norm.forward).parameters))
    try:
        return float(call_again(norm, zeros, inputs, {}).any())
    except (
        TypeError,
        RuntimeError,
        ValueError,
        IndexError,
    ):  # it takes other inputs; only the size of its steps is at stake
        return 0.0
