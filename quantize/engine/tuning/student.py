"""Runs the quantized model with gradients, in its own `forward`, and hands those to the optimizer.

A layer gets its weights when it is called, and loses them when it returns. What they are made from stays in memory as
far as the limit allows, and is otherwise read again. Layers keep their graphs for the way back while there is room.
The others keep only their inputs, and are run again. Experts come one at a time, and no graph holds their weights.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from calibrators.products import tf32
from quantize.engine.model.architecture import model_errors
from quantize.engine.model.binding import Binding
from quantize.engine.model.hooks import FakeQuantHooks
from quantize.engine.model.meta_model import MetaModel
from quantize.engine.store.activations import ActivationStore
from quantize.engine.tuning.optimizer import Layer, Optimizer
from quantize.engine.tuning.teacher import Distributions
from quantize.engine.tuning.trainables import Trainable
from quantize.source.matrices import Matrix
from quantize.source.tensors import moved


class Student:
    def __init__(self, meta_model: MetaModel, optimizer: Optimizer, store: ActivationStore, tokens: int) -> None:
        """Take over a checkpoint's model, for batches of so many `tokens`. Graphs get a part of the store's limit."""
        self._meta_model, self._optimizer, self._store = meta_model, optimizer, store
        weights, layers = meta_model.weights, meta_model.layers
        self._hooks = FakeQuantHooks(weights.packed, weights.kv_scales, weights.kv_format)
        meta_model.hook(self._hooks, weights.packed, kv=bool(weights.kv_scales))
        by_unit = meta_model.bindings_by_unit([*meta_model.towers, *layers])
        self._bindings: dict[Layer, list[Binding]] = dict(enumerate(by_unit[layer] for layer in layers))
        self._bindings[None] = by_unit[None]
        self._outside = self._read_frozen(None)
        # Each use of a trainable takes its layer's anchor, whose gradient thus comes when all of theirs have.
        self._anchors = {
            layer: torch.zeros((), device=meta_model.device, requires_grad=True) for layer in self._bindings
        }
        for index, layer in enumerate(layers):
            self._anchors[index].register_hook(partial(self._after_layer, index))
            layer.forward = partial(self._through_layer, index, layer.forward)
        for module, block in meta_model.blocks.items():
            module.forward = partial(block.forward, meta_model.kind, lambda: self._expert_product)

        self._room = max(store.limit - self._bytes_to_store(tokens), 0)  # for graphs
        store.limit -= self._room if self._room < math.inf else 0
        self._graphs: dict[int, int] = {}  # the bytes of each storage that this step's graphs hold
        self._largest_graph = self._dense_bytes(0)  # of a layer; at first only its weights are known
        self._taped = count()

    def kl(self, ids: Tensor, wanted: Distributions) -> Tensor:
        """Return the summed KL of a `[samples, length]` batch."""
        with torch.no_grad():
            return wanted.kl(self._logits(ids))

    def train(self, ids: Tensor, wanted: Distributions) -> None:
        """Do the step that the optimizer has begun."""
        self._graphs = {}
        with torch.enable_grad():
            logits = self._logits(ids)
        wanted.kl(logits.detach(), gradient := torch.empty_like(logits))
        with model_errors(), tf32(self._meta_model.compute.tf32):
            logits.backward(gradient)
        self._optimizer.step_down_to(None)

    def close(self) -> None:
        """Free the table and the head now. The model refers back to this, so the collector would be late."""
        self._outside = {}

    def value(self, trainable: Trainable) -> Tensor:
        return trainable.value(self._start_of(trainable), self._optimizer.change(trainable))

    def add_gradient(self, trainable: Trainable, at_value: Tensor) -> None:
        gradient = trainable.gradient(self._start_of(trainable), self._optimizer.change(trainable), at_value)
        self._optimizer.add_gradient(trainable, gradient)

    def expert_weight(self, matrix: Matrix) -> Tensor:
        if trainable := self._optimizer.trainables.get(matrix.tensor):
            return self.value(trainable)
        weights, compute = self._meta_model.weights, self._meta_model.compute
        return self._cached(matrix.name, lambda: weights.read(matrix, compute.device).to(compute.dtype))

    def _logits(self, ids: Tensor) -> Tensor:
        meta_model = self._meta_model
        with self._loaded(None, self._outside), model_errors(), tf32(meta_model.compute.tf32):
            return meta_model.model(input_ids=moved(ids, meta_model.device), use_cache=False).logits.flatten(0, 1)

    def _after_layer(self, index: int, gradient: Tensor) -> None:
        self._optimizer.step_down_to(index)

    # Weights

    def _cached(self, key: Hashable, read: Callable[[], Any]) -> Any:
        if (value := self._store.cached(key)) is None:
            self._store.cache(key, value := read())
        return value

    def _start_of(self, trainable: Trainable) -> Any:
        return self._cached(trainable, partial(trainable.load, self._meta_model.device))

    def _trainable(self, binding: Binding) -> Trainable | None:
        return None if binding.converter else self._optimizer.trainables.get(binding.source)

    def _read_frozen(self, layer: Layer) -> dict[str, Tensor]:
        """Read what is not trained, by its names in the model. A table and the head that is tied to it share one."""
        meta_model, by_source, frozen = self._meta_model, dict[str, Tensor](), dict[str, Tensor]()
        for binding in (binding for binding in self._bindings[layer] if not self._trainable(binding)):
            if not binding.converter and binding.source in by_source:
                frozen[binding.targets[0]] = by_source[binding.source]
                continue
            meta_model.fill([binding])
            frozen |= {name: getattr(meta_model.owner(name), name.rpartition(".")[2]) for name in binding.targets}
            by_source[binding.source] = frozen[binding.targets[0]]
            meta_model.clear([binding])
        return frozen

    @contextmanager
    def _loaded(self, layer: Layer, frozen: Mapping[str, Tensor]) -> Iterator[None]:
        meta_model, tensors, values = self._meta_model, dict(frozen), dict[Trainable, Tensor]()
        for binding in self._bindings[layer]:
            if trainable := self._trainable(binding):
                if trainable not in values:
                    values[trainable] = _Value.apply(self._anchor_of(trainable), trainable, self)
                value = values[trainable]
                tensors[binding.targets[0]] = value.T if meta_model.is_transposed(binding) else value
        blanks = _exchange(meta_model, tensors.items())
        try:
            yield
        finally:
            _exchange(meta_model, blanks)

    def _anchor_of(self, trainable: Trainable) -> Tensor:
        return self._anchors[self._optimizer.layer_of(trainable)]

    def _expert_product(self, matrix: Matrix, x: Tensor) -> Tensor:
        trainable = self._optimizer.trainables.get(matrix.tensor)
        anchor = self._anchor_of(trainable) if trainable else None
        return _ExpertProduct.apply(self._hooks.input(matrix.name, x), anchor, matrix, trainable, self)

    # Memory

    def _dense_bytes(self, layer: int) -> int:
        tensors, element = self._meta_model.weights.tensors, self._meta_model.compute.dtype.itemsize
        return element * sum(math.prod(tensors[name].shape) for each in self._bindings[layer] for name in each.sources)

    def _bytes_to_store(self, tokens: int) -> int:
        """Count what the store is to hold before any graph gets room: weights, the optimizer, and layers' inputs."""
        meta_model, trainables = self._meta_model, self._optimizer.trainables
        layers, tensors = meta_model.layers, meta_model.weights.tensors
        names = {name for index in range(len(layers)) for each in self._bindings[index] for name in each.sources}
        names |= {matrix.tensor for matrix in meta_model.expert_matrices()}
        frozen = sum(math.prod(tensors[name].shape) for name in names - trainables.keys())
        inputs = len(layers) * tokens * meta_model.table.weight.shape[1]
        starts = sum(trainable.nbytes for trainable in trainables.values())
        return (frozen + inputs) * meta_model.compute.dtype.itemsize + starts + self._optimizer.nbytes

    def _through_layer(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        positional, keys = len(args), list(kwargs)  # `run` must not hold on to the layer's input

        def run(*arguments: Any) -> Any:
            with self._loaded(index, self._cached(index, partial(self._read_frozen, index))):
                return forward(*arguments[:positional], **dict(zip(keys, arguments[positional:], strict=True)))

        arguments, held = (*args, *kwargs.values()), sum(self._graphs.values())
        if not torch.is_grad_enabled():
            return run(*arguments)
        if held + self._largest_graph > self._room:
            return self._without_graph(run, arguments)
        with saved_tensors_hooks(self._counted, lambda tensor: tensor):
            output = run(*arguments)
        self._largest_graph = max(self._largest_graph, sum(self._graphs.values()) - held)
        return output

    def _counted(self, tensor: Tensor) -> Tensor:
        self._graphs[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    def _without_graph(self, run: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """Run a layer now, and again on the way back. Meanwhile its input lies in the store."""
        # What a layer writes into its other arguments, for later layers, it must write only once.
        others = dict(enumerate(arguments[1:]))
        turns = iter([others, others | self._meta_model.kind.side_state(arguments[1:])])

        def again(x: Tensor) -> Any:
            return run(x.clone(), *next(turns).values())  # a layer may change its input in place

        with saved_tensors_hooks(self._to_tape, self._from_tape):
            return checkpoint(again, arguments[0], use_reentrant=False, preserve_rng_state=False)

    def _to_tape(self, tensor: Tensor) -> Hashable:
        self._store.put(key := ("tape", next(self._taped)), tensor.detach().clone())
        return key

    def _from_tape(self, key: Hashable) -> Tensor:
        with self._store.borrow(key) as taped:
            tensor = taped.clone()
        self._store.drop(key)
        return tensor


def _exchange(meta_model: MetaModel, tensors: Iterable[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
    """Put tensors in the places of parameters and buffers, with their graphs, and return those that were there."""
    earlier = []
    for name, tensor in tensors:
        owner: nn.Module = meta_model.owner(name)
        leaf = name.rpartition(".")[2]
        table: dict[str, Any] = owner._buffers if leaf in owner._buffers else owner._parameters
        earlier.append((name, table[leaf]))
        table[leaf] = tensor
    return earlier


class _Value(torch.autograd.Function):
    """Gives a trainable's value, and sends its gradient to the optimizer."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, trainable: Trainable, student: Student) -> Tensor:
        ctx.trainable, ctx.student = trainable, student
        return student.value(trainable)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        ctx.student.add_gradient(ctx.trainable, gradient)
        return gradient.new_zeros((), dtype=torch.float32), None, None


class _ExpertProduct(torch.autograd.Function):
    """Multiplies by an expert's matrix, which it makes again on the way back."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, anchor: Tensor | None, matrix: Matrix, trainable: Trainable | None, student: Student
    ) -> Tensor:
        ctx.matrix, ctx.trainable, ctx.student = matrix, trainable, student
        ctx.save_for_backward(x)
        return F.linear(x, student.expert_weight(matrix))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x,), at_anchor = ctx.saved_tensors, None
        if ctx.trainable:
            ctx.student.add_gradient(ctx.trainable, gradient.T @ x)
            at_anchor = gradient.new_zeros((), dtype=torch.float32)
        return gradient @ ctx.student.expert_weight(ctx.matrix), at_anchor, None, None, None
