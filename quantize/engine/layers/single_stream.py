"""A layer at which the source's forward passes wait, so that it can be run again on any batch."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantize.engine.layers.context import Calibration, Requirement, Target
from quantize.engine.layers.layer import Layer, Traceable
from quantize.engine.layers.stage import Group, InputBatch, Stage
from quantize.engine.model.experts import Product, Read, linear
from quantize.engine.passes.dispatch import ExpertBatch
from quantize.engine.passes.forwards import Forwards
from quantize.engine.passes.pause import Pass, Stream
from quantize.engine.passes.runner import Changes, LayerRunner, Stopped, hidden_states
from quantize.engine.passes.streams import StreamInUnit, block_of, experts_by_call, parts_beside_experts
from quantize.engine.ranks import ALONE
from quantize.source.matrices import Matrix


class SingleStreamLayer(Layer):
    """This layer has only the source stream. No stage depends on another, so it is passed through once."""

    has_activations = True

    def __init__(
        self,
        run: Calibration,
        target: Target,
        matrices: Iterable[Matrix],
        forwards: Forwards,
        unit: nn.Module,
        keys: Sequence[Pass],
        requirements: frozenset[Requirement],
    ) -> None:
        layers, modules = forwards.meta_model.layers, forwards.meta_model.modules
        super().__init__(run, target, matrices, layers.index(unit) if unit in layers else None)
        self.module, self.block, self.requirements = unit, block_of(forwards, unit), requirements
        self._forwards, self._meta_model, self._keys = forwards, forwards.meta_model, keys
        self._matrix_of = {modules[m.name][0]: m for group in self.groups.values() for m in group if m.name in modules}
        self._runner = LayerRunner(forwards, unit, self._parts(), spills=self.has_quantized_stream)
        self._source = self._stream(Stream.SOURCE, self._source_changes)
        self.batches = [key.batch for key in self._source.keys]  # this rank's
        self._pending = dict(self.groups)

    def traceables(self) -> Iterator[Traceable]:
        meta_model, waiting = self._meta_model, self._forwards.paused.waiting
        sizes = self.run.ranks.gather([(waiting[key].shape.numel(), key) for key in self._source.keys])
        _, smallest = min(size for part in sizes for size in part)
        prefix, tensors = meta_model.names[self.module], meta_model.parameter_sources()
        changeable = {name: tensors.get(f"{prefix}.{name}", "") for name, _ in self.module.named_parameters()}
        probes = [partial(self._probe, smallest)] if smallest in self._source.keys else []
        yield Traceable(self.module, probes, changeable, meta_model.linear_layers(), meta_model.blocks)

    def observe(self) -> Iterator[Stage]:
        if Requirement.OBSERVATION in self.requirements:
            for tokens, read in self._pass_source():
                yield self._expert_stage(tokens, read, [])
            self.run.observers.pool()

    def stages(self) -> Iterator[Stage]:
        if self._source.is_finished and self._source.dispatches:
            experts = self._source.experts(self._source.dispatches[0])
        else:
            experts = self._pass_source()  # so that each expert is read once
        for tokens, read in experts:
            assert self.block
            yield self._expert_stage(tokens, read, self._take(self.block.experts[tokens.index].values()))
        yield self._last_stage()

    def advance(self) -> None:
        self._runner.forget()
        self._source.advance()

    def forward(
        self, batch: int, stream: Stream = Stream.SOURCE, weights: Mapping[Matrix, Tensor] | None = None
    ) -> Tensor:
        """Return the layer's hidden states on one of `batches`, with gradients.

        `weights` stand in for those matrices, and are rescaled as `Layer.weight` gives them.
        """
        given = {matrix: self.rescaling.undo(matrix, weight) for matrix, weight in (weights or {}).items()}
        key = Pass(stream, batch)
        changes = self._with_experts(self._changes(key, given), stream, given)
        with torch.enable_grad():
            return hidden_states(self._runner.call(self._runner.detached(key), changes))

    def _stream(self, stream: Stream, changes: Callable[[Pass], Changes]) -> StreamInUnit:
        keys = [key for key in self._keys if key.stream == stream]
        return StreamInUnit(self._forwards, self._runner, self.block, keys, changes)

    def _changes(self, key: Pass, given: Mapping[Matrix, Tensor]) -> Changes:
        if key.stream != Stream.SOURCE:
            raise ValueError("there is no quantized stream: the method must require Requirement.QUANTIZED_STREAM")
        return Changes(weights=self._meta_model.as_parameters(self.module, given))

    def _product(self, stream: Stream, given: Mapping[Matrix, Tensor]) -> Product:
        return linear(lambda matrix: given[matrix] if matrix in given else self.run.read(matrix))

    def _with_experts(self, changes: Changes, stream: Stream, given: Mapping[Matrix, Tensor]) -> Changes:
        """Add a forward for the experts that runs them on this one batch, and reads each of them again."""
        product = partial(self._product, stream, given)
        return replace(changes, forwards=experts_by_call(self._forwards, self.block, product))

    def _parts(self) -> list[nn.Module]:
        return parts_beside_experts(self.module, self.block)

    def _source_changes(self, key: Pass) -> Changes:
        return Changes()

    def _probe(self, key: Pass, weights: Mapping[str, Tensor]) -> Any:
        return self._runner.call(self._runner.detached(key), Changes(weights=weights))

    def _pass_source(self) -> Iterator[tuple[ExpertBatch, Read]]:
        if self._source.is_finished:
            return
        yield from self._source.finish(self._forwards.hooks(None))
        for dispatch in self._source.dispatches:
            for batch, counts in dispatch.counts.items():
                assert self.block
                task = self._forwards.batches[Pass(Stream.SOURCE, batch)].task
                self.run.observers.count_routed(self.block, counts, task)

    def _take(self, matrices: Iterable[Matrix]) -> list[Group]:
        """Return those of the matrices' groups that no stage has had yet, and mark them as taken."""
        return [self._pending.pop(matrix.group) for matrix in matrices if matrix.group in self._pending]

    def _expert_stage(self, tokens: ExpertBatch, read: Read, groups: Sequence[Group]) -> Stage:
        block = self.block
        assert block
        expert = block.experts[tokens.index]

        def batches(group: Group) -> Iterator[InputBatch]:
            product = linear(read)
            for chunk in tokens.chunks():
                x = chunk.source_inputs()
                x = block.hidden(tokens.index, x, product) if group[0] == expert["down"] else x
                yield InputBatch(x, weight=chunk.weights)

        return Stage(groups, ALONE, read, batches, expert=expert, expert_tokens=len(tokens.rows))

    def _last_stage(self) -> Stage:
        """Return a stage with all the groups that are left, except the experts that other ranks have had."""
        if self.block and self._source.dispatches:
            self._take(matrix for expert in self.block.experts for matrix in expert.values())
        return Stage(list(self._pending.values()), self.run.ranks, self._meta_model.read, self._source_batches)

    def _modules_of(self, group: Group) -> list[nn.Module]:
        return [module for module, matrix in self._matrix_of.items() if matrix.group == group[0].group]

    def _source_batches(self, group: Group) -> Iterator[InputBatch]:
        for key in self._source.keys:
            if isinstance(result := self._source.run(key, self._modules_of(group)), Stopped):
                yield InputBatch(result.arguments[0])
