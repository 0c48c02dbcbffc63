"""Forward passes with one layer in memory at a time, and one expert at a time within it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from quantize.data import Batch
from quantize.engine.architecture import model_errors
from quantize.engine.binding import Binding
from quantize.engine.experts import ExpertBlock, Routed, linear
from quantize.engine.lockstep import Call, Lockstep
from quantize.engine.skeleton import Skeleton
from quantize.engine.taps import Simulation, Taps
from quantize.source.matrices import Matrix
from quantize.source.weights import Weights

Read = Callable[[Matrix], torch.Tensor]
# Called when an expert has run, with a reader that still holds its weights.
OnExpert = Callable[[ExpertBlock, int, Read], None]


class Stream:
    """All batches' passes through one model. A *unit* is loaded at once: a layer, the embeddings or the head."""

    def __init__(self, skeleton: Skeleton, batches: Sequence[Batch], taps: Taps) -> None:
        self.skeleton, self.taps = skeleton, taps
        model = skeleton.model
        self.head: nn.Module = model.get_output_embeddings()
        units = [model.get_input_embeddings(), *skeleton.towers, *skeleton.layers, self.head]
        self._bindings = _by_unit(skeleton, units)
        skeleton.fill(self._bindings[None])
        jobs = {index: partial(_forward, model, batch, skeleton.device) for index, batch in enumerate(batches)}
        self.passes = Lockstep(jobs, units)

    def __iter__(self) -> Iterator[tuple[nn.Module, dict[int, Call]]]:
        """Each unit before the head, loaded while it is yielded, with the calls that wait for it."""
        for unit, calls in self.passes:
            if unit is self.head:
                return
            with self.loaded(unit):
                yield unit, calls

    @contextmanager
    def loaded(self, unit: nn.Module) -> Iterator[None]:
        self.skeleton.fill(self._bindings[unit])
        try:
            yield
        finally:
            self.skeleton.clear(self._bindings[unit])

    def run(self, unit: nn.Module, calls: dict[int, Call], on_expert: OnExpert | None = None) -> None:
        """Run a loaded unit on every call, and let the passes go on to the next."""
        blocks = self.skeleton.blocks
        with closing(Lockstep(calls, [module for module in unit.modules() if module in blocks])) as inner:
            for module, waiting in inner:
                outputs = self._run_experts(blocks[module], waiting, on_expert)
                for index, output in zip(waiting, outputs, strict=True):
                    inner.answer(index, output)
            self.advance(calls, inner)

    def rehearse(self, unit: nn.Module, calls: Mapping[int, Call]) -> None:
        """Run a loaded unit only for its taps' sake. Its experts put out zeros, and the passes stay where they are."""
        with closing(Lockstep(calls, [module for module in unit.modules() if module in self.skeleton.blocks])) as inner:
            for _, waiting in inner:
                for index, call in waiting.items():
                    inner.answer(index, torch.zeros_like(call.values[0]))

    def advance(self, calls: dict[int, Call], finished: Lockstep) -> None:
        """Answer the calls to a unit with what they gave in `finished`, letting go of each as it is answered."""
        for index in list(calls):
            del calls[index]
            self.passes.answer(index, finished.result(index))

    def logits(self) -> Iterator[torch.Tensor]:
        """Once every pass waits at the head: each batch's logits, computed as they are asked for."""
        with self.loaded(self.head):
            for _, calls in self.passes:
                for index, call in calls.items():
                    self.passes.answer(index, call())
                    yield self.passes.result(index)

    def close(self) -> None:
        self.passes.close()

    def _run_experts(
        self, block: ExpertBlock, calls: dict[int, Call], on_expert: OnExpert | None
    ) -> list[torch.Tensor]:
        routed = Routed([call.values for call in calls.values()], len(block.experts))
        self.taps.routing(block, dict(zip(calls, routed.counts(), strict=True)))
        for index in range(len(block.experts)):
            read = cache(self.skeleton.weights.read)
            block.apply(index, routed, linear(read, self.taps.input))
            if on_expert:
                on_expert(block, index, read)
        return routed.outputs()


def stream_logits(
    weights: Weights,
    batches: Sequence[Batch],
    device: torch.device,
    trust_remote_code: bool = False,
    on_layer: Callable[[], None] = lambda: None,
) -> Iterator[torch.Tensor]:
    """Each batch's logits, with activations and the KV cache quantized as the checkpoint says."""
    skeleton = Skeleton(weights, device, trust_remote_code)
    taps = Simulation(weights.packed, weights.kv_scales)
    skeleton.tap(taps, weights.packed, kv=bool(weights.kv_scales))
    with closing(Stream(skeleton, batches, taps)) as stream:
        for unit, calls in stream:
            stream.run(unit, calls)
            if unit in skeleton.layers:
                on_layer()
        yield from stream.logits()


def _forward(model: Any, batch: Batch, device: torch.device) -> torch.Tensor:
    with model_errors():
        return model(**{key: value.to(device) for key, value in batch.inputs.items()}, use_cache=False).logits


def _by_unit(skeleton: Skeleton, units: list[nn.Module]) -> Mapping[nn.Module | None, list[Binding]]:
    homes = {module: unit for unit in units for module in unit.modules()}
    bindings = defaultdict(list)
    for binding in skeleton.bindings:
        bindings[homes.get(skeleton.owner(binding.targets[0]))].append(binding)
    return bindings
