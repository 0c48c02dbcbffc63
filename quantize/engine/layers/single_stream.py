"""A layer at which the source's forward passes wait, so that it can be run again on any batch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantize.engine.layers.context import Calibration, Target
from quantize.engine.layers.layer import Layer, Traceable
from quantize.engine.layers.source_pass import SourcePass
from quantize.engine.layers.stage import Expert, Group, InputBatch, Stage
from quantize.engine.model.experts import Product, linear
from quantize.engine.passes.dispatch import TokenDispatch
from quantize.engine.passes.pause import Pass, Stream
from quantize.engine.passes.runner import Changes, Stopped, hidden_states
from quantize.engine.passes.streams import experts_by_call
from quantize.source.matrices import Matrix


class SingleStreamLayer(Layer):
    """This layer has only the source stream. No stage depends on another, so it is passed through once."""

    has_activations = True

    def __init__(self, run: Calibration, target: Target, source: SourcePass) -> None:
        super().__init__(run, target, source.matrices, source.index)
        self.module, self.block, self.requirements = source.module, source.block, target.requirements
        self._shared, self._source, self._runner = source, source.stream, source.runner
        self._forwards, self._meta_model = source.forwards, source.forwards.meta_model
        modules = self._meta_model.modules
        self._matrix_of = {modules[m.name][0]: m for group in self.groups.values() for m in group if m.name in modules}
        self.batches = [key.batch for key in self._source.keys]  # this rank's

    @property
    def dispatches(self) -> Sequence[TokenDispatch]:
        return self._source.dispatches[:1]

    def traceables(self) -> Iterator[Traceable]:
        meta_model, waiting = self._meta_model, self._forwards.paused.waiting
        sizes = self.run.ranks.gather([(waiting[key].shape.numel(), key) for key in self._source.keys])
        _, smallest = min(size for part in sizes for size in part)
        prefix, tensors = meta_model.names[self.module], meta_model.parameter_sources()
        changeable = {name: tensors.get(f"{prefix}.{name}", "") for name, _ in self.module.named_parameters()}
        probes = [partial(self._probe, smallest)] if smallest in self._source.keys else []
        yield Traceable(self.module, probes, changeable, meta_model.linear_layers(), meta_model.blocks)

    def expert_stages(self, expert: Expert) -> Iterator[Stage]:
        yield self._shared.expert_stage(expert, self.take(expert.matrices))

    def stages(self) -> Iterator[Stage]:
        yield Stage(list(self._pending.values()), self.run.ranks, self._meta_model.read, self._source_batches)

    def forward(
        self, batch: int, stream: Stream = Stream.SOURCE, weights: Mapping[Matrix, Tensor] | None = None
    ) -> Tensor:
        """Return the layer's hidden states on one of `batches`, with gradients.

        `weights` stand in for those matrices, and are rescaled as `Layer.weight` gives them.
        """
        given = {matrix: self.rescaling.undo(matrix, weight) for matrix, weight in (weights or {}).items()}
        key = Pass(stream, batch, 0 if stream == Stream.SOURCE else self.target.number)
        changes = self._with_experts(self._changes(key, given), stream, given)
        with torch.enable_grad():
            return hidden_states(self._runner.call(self._runner.detached(key), changes))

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

    def _probe(self, key: Pass, weights: Mapping[str, Tensor]) -> Any:
        return self._runner.call(self._runner.detached(key), Changes(weights=weights))

    def _modules_of(self, group: Group) -> list[nn.Module]:
        return [module for module, matrix in self._matrix_of.items() if matrix.group == group[0].group]

    def _source_batches(self, group: Group) -> Iterator[InputBatch]:
        for key in self._source.keys:
            if isinstance(result := self._source.run(key, self._modules_of(group)), Stopped):
                yield InputBatch(result.arguments[0])
