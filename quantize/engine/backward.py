"""The backward sweep: it takes a loss's gradient from the logits to the embeddings, one layer in memory at a time.

Gradients follow the hidden states alone. The model's code between layers, and its side state, are not differentiated.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quantize.data import Batch
from quantize.engine.model.architecture import forward_replaced, model_errors
from quantize.engine.model.hooks import Hooks, Switch
from quantize.engine.model.kinds import reads_in_out
from quantize.engine.model.meta_model import MetaModel
from quantize.engine.passes.forwards import Forwards
from quantize.engine.passes.pause import Call, Pass, Stream
from quantize.engine.passes.runner import Changes, LayerRunner, hidden_states
from quantize.engine.passes.streams import block_of, experts_by_call, run_unit
from quantize.engine.store.activations import ActivationStore
from quantize.engine.store.kept_outputs import KeptOutputs
from quantize.progress import progress
from quantize.source.matrices import Matrix

Loss = Callable[[int, Tensor], Tensor]  # takes a batch's index and its logits, and returns the gradient at the logits

_BACKWARD_COST = 4  # in forward passes: the layer again, the way back, and what the observer does with the gradients
PASSES = 1 + _BACKWARD_COST


class GradientObserver(Hooks):
    """An observer receives a backward sweep's gradients. Its hooks act on each layer as that is run again."""

    matrices: Collection[str]  # those whose gradients it wants
    reads_cache = False  # whether its hooks are to see the KV cache

    def add_product(self, matrix: Matrix, weight: Tensor, x: Tensor, gradient: Tensor) -> None:
        """Take in a matrix's input `x`, and the gradient at its output."""

    def add_lookups(self, matrix: Matrix, table: Tensor, ids: Tensor, embedded: Tensor, gradient: Tensor) -> None:
        """Take in the gradient at `embedded`: the first layer's input for `ids`, which some models scale."""

    def end_layer(self) -> None:
        """Finish the head, or a layer: all of its products have been given."""


def sweep_backward(
    title: str,
    meta_model: MetaModel,
    batches: Sequence[Batch],
    loss: Loss,
    observer: GradientObserver,
    tape: ActivationStore,
    known: KeptOutputs | None = None,
) -> None:
    """Run the batches forward, with each layer's input kept on `tape`, and then carry the loss's gradient back.

    If the layers' outputs are `known` from another pass, no layer is run on the way forward.
    """
    passes = {Pass(Stream.SOURCE, index): batch for index, batch in enumerate(batches)}
    matrices = meta_model.weights.matrices.values()
    ends = {m.role: m for m in matrices if m.name in observer.matrices and m.layer is None}
    table = ends.get("embedding")
    head = ends.get("lm_head", table if any(matrix.tied for matrix in matrices) else None)
    with (
        progress(title, PASSES * len(meta_model.layers)) as advance,
        torch.enable_grad(),
        closing(_TapedForwards(meta_model, passes, tape, observer)) as forwards,
        model_errors(),
    ):

        def skip_layers() -> None:
            for layer in range(known.layers) if known else ():
                for key in passes:
                    assert known
                    forwards.answer(key, known.take(key.batch, layer).to(meta_model.compute.dtype), {})
                advance(-1)

        for unit, keys in forwards.units(skip_layers):
            run_unit(forwards, unit, keys)
            advance(1 if unit in meta_model.layers else 0)
        gradients = forwards.back_through_head(loss, head)
        observer.end_layer()
        embedded = forwards.first_inputs() if table else {}
        for unit in reversed(meta_model.layers):
            with forwards.loaded(unit):
                forwards.back_through_layer(unit, gradients)
                observer.end_layer()
            advance(_BACKWARD_COST)
        for key, x in embedded.items():
            assert table
            ids = passes[key].inputs["input_ids"]
            observer.add_lookups(table, meta_model.weights.read(table), ids, x, gradients[key])


class _TapedForwards(Forwards):
    """Keeps every layer's calls, with their inputs on `tape`, and starts the graph at the last layer's output."""

    def __init__(
        self, meta_model: MetaModel, batches: Mapping[Pass, Batch], tape: ActivationStore, observer: GradientObserver
    ) -> None:
        meta_model.hook(switch := Switch(), (), observer.reads_cache)
        super().__init__(meta_model, batches, ActivationStore(), switch)
        self._tape, self._observer = tape, observer
        self._calls: dict[nn.Module, list[tuple[Pass, Call]]] = defaultdict(list)
        self._ends: dict[Pass, Tensor] = {}

    def answer(self, key: Pass, output: Any, side_state: Mapping[int, Any]) -> None:
        call, layers = self.paused.waiting[key], self.meta_model.layers
        if call.module in layers:
            self._tape.put((key, call.module, len(self._calls[call.module])), call.arguments[0].clone())
            self._calls[call.module].append((key, call.replacing({0: None})))
        if call.module is layers[-1]:
            end = self._ends[key] = hidden_states(output).detach().requires_grad_()
            output = end.clone() if isinstance(output, Tensor) else (end.clone(), *output[1:])
        super().answer(key, output, side_state)

    def first_inputs(self) -> dict[Pass, Tensor]:
        """Return copies of the first layer's inputs, which the way back drops from the tape."""
        first, inputs = self.meta_model.layers[0], dict[Pass, Tensor]()
        for position, (key, _) in enumerate(self._calls[first]):
            with self._tape.borrow((key, first, position)) as taped:
                inputs.setdefault(key, taped.clone())
        return inputs

    def back_through_head(self, loss: Loss, watched: Matrix | None) -> dict[Pass, Tensor]:
        """Return the loss's gradient at the last layer's output. `watched` is the head's matrix, if it is observed."""
        head, gradients = self.meta_model.head, {}

        def forward(x: Tensor, plain: Callable[[Tensor], Tensor] = head.forward) -> Tensor:
            assert watched
            (logits := plain(x)).register_hook(partial(self._observer.add_product, watched, head.weight, x.detach()))
            return logits

        with forward_replaced(head, forward) if watched else nullcontext():
            for key, logits in zip(self.batches, self.logits(), strict=True):
                whole = logits(slice(None), slice(None))  # type: ignore[arg-type]  # none were asked for in slices
                (gradients[key],) = torch.autograd.grad(whole, self._ends.pop(key), loss(key.batch, whole))
        return gradients

    def back_through_layer(self, unit: nn.Module, gradients: dict[Pass, Tensor]) -> None:
        """Run a loaded layer again, and replace the `gradients` at its output by those at its input."""
        meta_model, within, runner = self.meta_model, set(unit.modules()), LayerRunner(self, unit, ())
        experts = experts_by_call(self, block_of(self, unit), lambda: lambda matrix, x: _Linear.apply(x, matrix, self))
        starts: list[Tensor] = []
        with ExitStack() as undo:
            for name, (module, *_) in meta_model.modules.items():
                if module in within and name in self._observer.matrices:
                    hook = partial(self._on_output, meta_model.weights.matrices[name], starts)
                    undo.callback(module.register_forward_hook(hook).remove)
            for position, (key, call) in reversed(list(enumerate(self._calls.pop(unit, [])))):
                with self._tape.borrow((key, unit, position)) as taped:
                    x = taped.clone().requires_grad_()
                self._tape.drop((key, unit, position))
                output = runner.call(call.replacing({0: x.clone()}), Changes(self._observer, forwards=experts))
                gradient = torch.autograd.grad(hidden_states(output), [x, *starts], gradients[key], allow_unused=True)
                gradients[key] = gradient[0]
                starts.clear()

    def read(self, matrix: Matrix) -> Tensor:
        return self.meta_model.weights.read(matrix, self.meta_model.device).to(self.meta_model.compute.dtype)

    def report(self, matrix: Matrix, weight: Tensor, x: Tensor, gradient: Tensor) -> None:
        if matrix.name in self._observer.matrices and x.numel():
            self._observer.add_product(matrix, weight, x, gradient)

    def close(self) -> None:
        super().close()
        self._tape.close()

    def _on_output(self, matrix: Matrix, starts: list[Tensor], module: Any, args: Any, output: Any) -> Any:
        """Watch an output's gradient. One that owes nothing to the hidden states joins the graph's `starts`."""
        if not isinstance(output, Tensor) or not torch.is_grad_enabled():
            return output
        if not output.requires_grad:  # as where a matrix reads a lookup table's rows
            starts.append(output.detach().requires_grad_())
            output = starts[-1].clone()
        weight = module.weight.T if reads_in_out(module) else module.weight
        output.register_hook(partial(self.report, matrix, weight, args[0].detach()))
        return output


class _Linear(torch.autograd.Function):
    """Computes an expert's product. It reads the weight again on the way back, so that the graph holds none."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Matrix, forwards: _TapedForwards) -> Tensor:
        ctx.kept = x.detach(), matrix, forwards
        return F.linear(x, forwards.read(matrix))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        x, matrix, forwards = ctx.kept
        weight = forwards.read(matrix)
        forwards.report(matrix, weight, x, gradient)
        return gradient @ weight, None, None
