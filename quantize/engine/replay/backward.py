"""The way back: a forward sweep that keeps each layer's input, and layers that pass gradients from last to first.

Gradients follow the hidden states alone. The model's code between layers, and its side state, are not differentiated.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quantize.data import Batch
from quantize.engine.model.hooks import Hooks, Switch
from quantize.engine.model.meta_model import MetaModel
from quantize.engine.replay.forwards import Forwards
from quantize.engine.replay.pause import Call, Pass
from quantize.engine.replay.rerun import Changes, Rerunner, hidden_states
from quantize.engine.replay.streams import block_of, index_of
from quantize.engine.store.activations import ActivationStore
from quantize.source.matrices import Matrix

OnGradient = Callable[[Matrix, Tensor, Tensor, Tensor], None]  # a matrix, its weight, its input, its output's gradient


class TapedForwards(Forwards):
    """Keeps every layer's calls, with their inputs on `tape`, and starts the graph at the last layer's output."""

    def __init__(self, meta_model: MetaModel, batches: Mapping[Pass, Batch], tape: ActivationStore, kv: bool) -> None:
        meta_model.hook(switch := Switch(), (), kv)
        super().__init__(meta_model, batches, ActivationStore(), switch)
        self.tape = tape
        self.calls: dict[nn.Module, list[tuple[Pass, Call]]] = defaultdict(list)
        self.ends: dict[Pass, Tensor] = {}

    def answer(self, key: Pass, output: Any, side_state: Mapping[int, Any]) -> None:
        call, layers = self.paused.waiting[key], self.meta_model.layers
        if call.module in layers:
            self.tape.put((key, call.module, len(self.calls[call.module])), call.arguments[0].clone())
            self.calls[call.module].append((key, call.replacing({0: None})))
        if call.module is layers[-1]:
            self.ends[key] = hidden_states(output).detach().requires_grad_()
            output = self.ends[key].clone() if isinstance(output, Tensor) else (self.ends[key].clone(), *output[1:])
        super().answer(key, output, side_state)

    def first_inputs(self) -> dict[Pass, Tensor]:
        """What the first layer got. The way back uses them up."""
        first, found = self.meta_model.layers[0], dict[Pass, Tensor]()
        for position, (key, _) in enumerate(self.calls[first]):
            with self.tape.borrow((key, first, position)) as taped:
                found.setdefault(key, taped.clone())
        return found

    def backward(self, gradients: dict[Pass, Tensor]) -> Iterator["BackwardLayer"]:
        """From the gradients at `ends`."""
        for unit in reversed(self.meta_model.layers):
            with self.loaded(unit):
                yield BackwardLayer(self, unit, gradients)

    def close(self) -> None:
        super().close()
        self.tape.close()


class BackwardLayer:
    def __init__(self, forwards: TapedForwards, unit: nn.Module, gradients: dict[Pass, Tensor]) -> None:
        self._forwards, self._unit, self._gradients = forwards, unit, gradients
        self._meta_model, self.index = forwards.meta_model, index_of(forwards, unit)
        self._watched: dict[str, OnGradient] = {}
        self.hooks = Hooks()  # they see what attention caches

    def watch_gradients(self, matrices: Mapping[str, OnGradient]) -> None:
        self._watched |= matrices

    def observe(self) -> Iterator[Any]:
        """Run the layer again, forth and back."""
        forwards, meta_model, within = self._forwards, self._meta_model, set(self._unit.modules())
        block, runs = block_of(forwards, self._unit), Rerunner(forwards, self._unit, ())

        def experts(*args: Tensor, **kwargs: Tensor) -> Tensor:
            assert block
            routing = meta_model.kind.routing((*args, *kwargs.values()), len(block.experts))
            return block.forward(routing, lambda: lambda matrix, x: _Linear.apply(x, matrix, self))

        with ExitStack() as undo, torch.enable_grad():
            for name in self._watched.keys() & meta_model.modules.keys():
                if (module := meta_model.modules[name][0]) in within:
                    hook = partial(self._on_output, meta_model.weights.matrices[name])
                    undo.callback(module.register_forward_hook(hook).remove)
            for position, (key, call) in reversed(list(enumerate(forwards.calls.pop(self._unit, [])))):
                with forwards.tape.borrow((key, self._unit, position)) as taped:
                    x = taped.clone().requires_grad_()
                forwards.tape.drop((key, self._unit, position))
                output = runs.call(
                    call.replacing({0: x.clone()}),
                    Changes(self.hooks, forwards={block.module: experts} if block else {}),
                )
                (self._gradients[key],) = torch.autograd.grad(hidden_states(output), x, self._gradients[key])
        return iter(())

    def stages(self) -> Iterator[Any]:
        return iter(())

    def advance(self) -> None:
        """`observe` has left the gradients at this layer's input."""

    def read(self, matrix: Matrix) -> Tensor:
        return self._meta_model.weights.read(matrix).to(self._meta_model.device, self._meta_model.compute.dtype)

    def report(self, matrix: Matrix, weight: Tensor, x: Tensor, gradient: Tensor) -> None:
        if matrix.name in self._watched and x.numel():
            self._watched[matrix.name](matrix, weight, x, gradient)

    def _on_output(self, matrix: Matrix, module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.requires_grad:
            x = args[0].detach()
            output.register_hook(lambda gradient: self.report(matrix, self.read(matrix), x, gradient))


class _Linear(torch.autograd.Function):
    """An expert's product. It reads the weight again on the way back, so that the graph holds none."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Matrix, layer: BackwardLayer) -> Tensor:
        ctx.kept = x.detach(), matrix, layer
        return F.linear(x, layer.read(matrix))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        x, matrix, layer = ctx.kept
        weight = layer.read(matrix)
        layer.report(matrix, weight, x, gradient)
        return gradient @ weight, None, None
