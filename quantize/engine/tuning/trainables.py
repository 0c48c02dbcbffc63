"""What a tuning trains: each kind says how a *change* moves one tensor, and takes gradients back to that change.

Changes start at zero, and are relative. A tensor is always rounded as its file will store it, and gradients pass
straight through that rounding.
"""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from calibrators import Quantized
from calibrators.formats.nvfp4 import Nvfp4
from calibrators.formats.trainable import Factored, multiplied, read_scales, scales_shape, with_scales
from quantize.engine.model.architecture import call_again
from quantize.engine.model.meta_model import MetaModel
from quantize.source.derived import moved_whole
from quantize.source.tensors import Computed, Lazy, moved
from quantize.source.weights import Packed

# A step moves a scale by this share at 2.3 bits a weight. Coarser grids have larger errors, and so need larger steps.
_RATE, _RATE_BITS, _HALVINGS_A_BIT = 0.004, 2.3, 0.8
_OFFSET_RATE = 0.4  # an offset is about 2.5 times as large as its block's weights
_E4M3_RATE = 3.0  # such a scale stays as it is until its change reaches 3 to 6%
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
        rate = self.rate * (_E4M3_RATE if isinstance(self.packed.scheme.weights, Nvfp4) else 1)
        return torch.cat([change[:1], change[:1] + _OFFSET_RATE * change[1:]]).mul_(rate).exp_()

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
    layers = {module: index for index, layer in enumerate(meta_model.layers) for module in layer.modules()}
    found: dict[int | None, list[Trainable]] = {index: [] for index in (*range(len(meta_model.layers)), None)}
    for module, trainable in {each.name: (module, each) for module, each in _by_module(meta_model, rate)}.values():
        found[layers.get(module)].append(trainable)
    return {index: trainables for index, trainables in found.items() if trainables}


def _by_module(meta_model: MetaModel, rate: float) -> Iterator[tuple[nn.Module, Trainable]]:
    weights = meta_model.weights
    of_text = {m.tensor: weights.tensors[m.tensor] for m in weights.matrices.values() if m.part == "text"}
    packed = {name: tensor for name, tensor in of_text.items() if isinstance(tensor, Packed) and _has_scales(tensor)}
    rates = {name: rate * _rate(tensor) for name, tensor in packed.items()}
    # Norms and routers make up for the errors of all matrices, so they get the mean of those rates.
    sizes = {name: math.prod(tensor.shape) for name, tensor in packed.items()}
    usual = sum(rates[name] * size for name, size in sizes.items()) / max(sum(sizes.values()), 1)
    routers = {matrix.tensor for matrix in weights.matrices.values() if matrix.role == "router"}
    in_towers = {module for tower in meta_model.towers for module in tower.modules()}
    in_decoder = set(meta_model.model.get_decoder().modules()) - in_towers

    for target, name in meta_model.parameter_sources().items():
        module, tensor = meta_model.owner(target), weights.tensors[name]
        # A lookup gives most of a table's rows no gradient, so only one that is also the head is trained.
        if not target.endswith(".weight") or isinstance(module, nn.Embedding):
            continue
        if name in packed:
            yield module, Scales(name, module.weight.dtype, usual if name in routers else rates[name], packed[name])
        elif name in routers and not isinstance(tensor, Packed):
            yield module, Router(name, module.weight.dtype, usual, tensor)
        elif module in in_decoder and "norm" in type(module).__name__.lower() and len(tensor.shape) == 1:
            yield module, Norm(name, module.weight.dtype, usual, tensor, _shift(module))
    for module, block in meta_model.blocks.items():
        for name in (matrix.tensor for expert in block.experts for matrix in expert.values()):
            if name in packed:
                yield module, Scales(name, meta_model.compute.dtype, rates[name], packed[name])


def _has_scales(packed: Packed) -> bool:
    return scales_shape(packed.scheme.weights, packed.shape) is not None


def _rate(packed: Packed) -> float:
    bits = 8 * packed.scheme.weights.nbytes(packed.shape) / math.prod(packed.shape)
    return _RATE * 2 ** (_HALVINGS_A_BIT * (_RATE_BITS - bits))


def _shift(norm: Any) -> float:
    """Return 1 for a norm that multiplies by one plus its weights, as Gemma's do, and otherwise 0.

    A norm that cannot be tried on its own counts as a usual one. At worst its steps are then too small.
    """
    zeros = {name: values.new_zeros(values.shape) for name, values in norm.named_parameters()}
    x = torch.arange(len(norm.weight), device=norm.weight.device).to(norm.weight.dtype).view(1, 1, -1)
    inputs = [x, x] if "gate" in inspect.signature(norm.forward).parameters else [x]
    try:
        return float(call_again(norm, zeros, inputs, {}).any())
    except (TypeError, RuntimeError, ValueError, IndexError):
        return 0.0
