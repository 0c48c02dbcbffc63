"""Holds the changes, and takes Adam's steps on them, a layer at a time.

A layer's step is taken as soon as the backward pass has left it, so only one layer has gradients at a time. Every rank
has all changes, and one owns each layer's moments. All of that lies in a store, which offloads what does not fit.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from quantize.engine.ranks import Communicator
from quantize.engine.store.activations import ActivationStore
from quantize.engine.store.checkpoint import flushed
from quantize.engine.tuning.trainables import Trainable
from quantize.source.tensors import Lazy, moved

Layer = int | None  # a decoder layer's index, or None for all else

_MOMENTUM, _MEMORY, _EPSILON = 0.9, 0.99, 1e-12
_CHANGES, _MOMENTS = "changes", "moments"


class Optimizer:
    def __init__(
        self,
        trainables: Mapping[Layer, Sequence[Trainable]],
        device: torch.device,
        store: ActivationStore,
        ranks: Communicator,
    ) -> None:
        """`trainables` are in the order of the layers, with None last."""
        self._device, self._store, self._ranks = device, store, ranks
        self.trainables = {each.name: each for of_layer in trainables.values() for each in of_layer}
        self._places: dict[str, tuple[Layer, slice]] = {}  # within the layer's one vector
        self._sizes: dict[Layer, int] = {}
        for layer, of_layer in trainables.items():
            bounds = [0, *accumulate(math.prod(each.shape) for each in of_layer)]
            self._places |= {each.name: (layer, slice(*bounds[i : i + 2])) for i, each in enumerate(of_layer)}
            self._sizes[layer] = bounds[-1]
        self._owners = dict(zip(self._sizes, ranks.owners(list(self._sizes.values())), strict=True))
        self._gradients: dict[Layer, Tensor] = {}
        self._due: list[Layer] = []  # in the step that is under way; the backward pass ends at the first
        self._steps, self._rate = 0, 0.0
        self._borrowed, self._at_hand = ExitStack(), dict[Layer, Tensor]()

    @property
    def nbytes(self) -> int:
        """The size of this rank's changes and moments."""
        copies = {layer: 3 if owner == self._ranks.rank else 1 for layer, owner in self._owners.items()}
        return torch.float32.itemsize * sum(copies[layer] * size for layer, size in self._sizes.items())

    def layer_of(self, trainable: Trainable) -> Layer:
        return self._places[trainable.name][0]

    def change(self, trainable: Trainable) -> Tensor:
        """Return a view that is good until another layer's is asked for."""
        layer, place = self._places[trainable.name]
        return self._changes(layer)[place].view(trainable.shape)

    def begin_step(self, number: int, rate: float) -> None:
        """Begin a step, counting from 1."""
        self._steps, self._rate = number, rate
        self._due = sorted(self._sizes, key=lambda layer: -1 if layer is None else layer)

    def add_gradient(self, trainable: Trainable, gradient: Tensor) -> None:
        layer, place = self._places[trainable.name]
        if layer not in self._gradients:
            self._gradients[layer] = self._zeros(layer)
        self._gradients[layer][place] += gradient.flatten()

    def step_down_to(self, layer: Layer) -> None:
        """Update a layer and all after it, or with None all that is left. Ranks meet in the same order for each."""
        while self._due and (layer is None or layer in self._due):
            self._update(self._due.pop())

    def start(self, folder: Path | None) -> None:
        """Take over what `save` wrote into a folder, or else start from no changes."""
        for layer, owner in self._owners.items():
            for kind in (_CHANGES, _MOMENTS) if owner == self._ranks.rank else (_CHANGES,):
                if folder:
                    values = moved(_read(folder / _file(layer), kind, slice(None)), self._device)
                else:
                    values = self._zeros(layer) if kind == _CHANGES else self._zeros(layer).repeat(2, 1)
                self._store.put((kind, layer), values)

    def save(self, folder: Path) -> dict[str, str]:
        """Write the layers that this rank owns, and return the files' hashes."""
        folder.mkdir(parents=True, exist_ok=True)
        hashes = {}
        for layer in (layer for layer, owner in self._owners.items() if owner == self._ranks.rank):
            with self._store.borrow((_MOMENTS, layer)) as moments:
                save_file({_CHANGES: self._changes(layer).cpu(), _MOMENTS: moments.cpu()}, folder / _file(layer))
            hashes[_file(layer)] = flushed(folder / _file(layer))
        return hashes

    def tuned(self, folder: Path) -> Iterator[tuple[str, Lazy]]:
        """Yield each tensor as a saved state has it. That is read when the tensor is."""
        for name, (layer, place) in self._places.items():
            trainable = self.trainables[name]
            yield name, trainable.tuned(partial(_read_change, folder / _file(layer), place, trainable.shape))

    def close(self) -> None:
        self._borrowed.close()
        self._at_hand = {}

    def _zeros(self, layer: Layer) -> Tensor:
        return torch.zeros(self._sizes[layer], dtype=torch.float32, device=self._device)

    def _changes(self, layer: Layer) -> Tensor:
        if layer not in self._at_hand:
            self.close()
            self._at_hand = {layer: self._borrowed.enter_context(self._store.borrow((_CHANGES, layer)))}
        return self._at_hand[layer]

    def _update(self, layer: Layer) -> None:
        vector = self._gradients.pop(layer) if layer in self._gradients else self._zeros(layer)
        self._ranks.reduce(vector)
        if self._owners[layer] == self._ranks.rank:
            with self._store.borrow((_MOMENTS, layer)) as moments:
                _to_direction(vector.nan_to_num_(0.0, 0.0, 0.0), moments, self._steps)
        self._ranks.broadcast(vector, self._owners[layer])
        self._changes(layer).sub_(vector, alpha=self._rate)


def _to_direction(gradient: Tensor, moments: Tensor, steps: int) -> None:
    """Add a gradient to Adam's moments, and put Adam's direction in its place."""
    mean, square = moments[0].lerp_(gradient, 1 - _MOMENTUM), moments[1].lerp_(gradient.square_(), 1 - _MEMORY)
    spread = torch.div(square, 1 - _MEMORY**steps, out=gradient).sqrt_().add_(_EPSILON)
    torch.div(mean, spread, out=gradient).div_(1 - _MOMENTUM**steps)


def _file(layer: Layer) -> str:
    return f"{'rest' if layer is None else layer}.safetensors"


def _read(path: Path, kind: str, place: slice) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_slice(kind)[place].clone()


def _read_change(path: Path, place: slice, shape: tuple[int, ...]) -> Tensor:
    return _read(path, _CHANGES, place).view(shape)
