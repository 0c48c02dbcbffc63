"""A layer of a model whose passes wait for it, so that it can be run again on any batch."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantize.engine.model.experts import Product, Read, linear
from quantize.engine.ranks import ALONE
from quantize.engine.replay.dispatch import ExpertBatch
from quantize.engine.replay.forwards import Forwards
from quantize.engine.replay.layer import Calibration, Group, Layer, Need, Stage, Traceable
from quantize.engine.replay.pause import Pass, Stream
from quantize.engine.replay.rerun import Changes, Rerunner, Stopped, hidden_states
from quantize.engine.replay.stages import DenseStage, ExpertStage
from quantize.engine.replay.streams import StreamInUnit, beside_experts, block_of, index_of
from quantize.source.matrices import Matrix


class ReplayedLayer(Layer):
    """With the source stream alone. No stage depends on another, and the layer is passed through once."""

    can_rerun = True

    def __init__(
        self,
        run: Calibration,
        matrices: Iterable[Matrix],
        forwards: Forwards,
        unit: nn.Module,
        keys: Sequence[Pass],
        needs: frozenset[Need],
    ) -> None:
        super().__init__(run, matrices, index_of(forwards, unit))
        self.module, self.block, self.needs = unit, block_of(forwards, unit), needs
        self.batches = [key.batch for key in keys if key.stream == Stream.SOURCE]  # this rank's
        self._forwards, self._meta_model = forwards, forwards.meta_model
        modules = self._meta_model.modules
        self._sites = {modules[m.name][0]: m for group in self.groups.values() for m in group if m.name in modules}
        self._runs = Rerunner(forwards, unit, self._cached())
        own = [Pass(Stream.SOURCE, batch) for batch in self.batches]
        self._source = StreamInUnit(forwards, self._runs, self.block, own, self._source_changes)
        self._pending = dict(self.groups)

    def traceables(self) -> Iterator[Traceable]:
        meta_model, waiting = self._meta_model, self._forwards.paused.waiting
        sizes = self.run.ranks.gather([(waiting[key].shape.numel(), key) for key in self._source.keys])
        _, smallest = min(size for part in sizes for size in part)
        prefix, tensors = meta_model.names[self.module], meta_model.parameter_sources()
        own = {name: tensors.get(f"{prefix}.{name}", "") for name, _ in self.module.named_parameters()}
        probes = [partial(self._probe, smallest)] if smallest in self._source.keys else []
        yield Traceable(self.module, probes, own, meta_model.linear_layers(), meta_model.blocks)

    def observe(self) -> Iterator[Stage]:
        if Need.OBSERVATION in self.needs:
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
        self._runs.forget()
        self._source.advance()

    def forward(
        self, batch: int, stream: Stream = Stream.SOURCE, weights: Mapping[Matrix, Tensor] | None = None
    ) -> Tensor:
        """The layer's hidden states on one of `batches`, with gradients.

        `weights` stand in for those matrices as `Stage.weight` gives them.
        """
        given = {matrix: self.rescaling.undo(matrix, weight) for matrix, weight in (weights or {}).items()}
        key = Pass(stream, batch)
        changes = self._changes(key, given)
        with torch.enable_grad():
            return hidden_states(self._runs.call(self._runs.detached(key), self._with_experts(changes, stream, given)))

    def _changes(self, key: Pass, given: Mapping[Matrix, Tensor]) -> Changes:
        if key.stream != Stream.SOURCE:
            raise ValueError("there is no quantized stream: add Need.QUANTIZED_STREAM to the method's needs")
        return Changes(weights=self._meta_model.as_parameters(self.module, given))

    def _product(self, stream: Stream, given: Mapping[Matrix, Tensor]) -> Product:
        return linear(lambda matrix: given[matrix] if matrix in given else self.run.read(matrix))

    def _with_experts(self, changes: Changes, stream: Stream, given: Mapping[Matrix, Tensor]) -> Changes:
        """They are run for this one batch, and each is read again."""
        if (block := self.block) is None:
            return changes

        def experts(*args: Tensor, **kwargs: Tensor) -> Tensor:
            routing = self._meta_model.kind.routing((*args, *kwargs.values()), len(block.experts))
            return block.forward(routing, partial(self._product, stream, given))

        return replace(changes, forwards={block.module: experts})

    def _cached(self) -> list[nn.Module]:
        return beside_experts(self.module, self.block)

    def _source_changes(self, key: Pass) -> Changes:
        return Changes()

    def _probe(self, key: Pass, weights: Mapping[str, Tensor]) -> Any:
        return self._runs.call(self._runs.detached(key), Changes(weights=weights))

    def _pass_source(self) -> Iterator[tuple[ExpertBatch, Read]]:
        if self._source.is_finished:
            return
        yield from self._source.finish(self._forwards.hooks(None))
        for dispatch in self._source.dispatches:
            for batch, counts in dispatch.counts.items():
                assert self.block
                self.run.observers.count_routed(
                    self.block, counts, self._forwards.batches[Pass(Stream.SOURCE, batch)].task
                )

    def _take(self, matrices: Iterable[Matrix]) -> list[Group]:
        """Those of their groups that no stage has had."""
        return [self._pending.pop(matrix.group) for matrix in matrices if matrix.group in self._pending]

    def _expert_stage(self, tokens: ExpertBatch, read: Read, groups: Sequence[Group]) -> Stage:
        assert self.block
        return ExpertStage(self, groups, ALONE, read, self.block, tokens)

    def _last_stage(self) -> Stage:
        """Whatever is left, but for the experts that other ranks have had."""
        if self.block and self._source.dispatches:
            self._take(matrix for expert in self.block.experts for matrix in expert.values())
        return DenseStage(self, list(self._pending.values()), self.run.ranks, self.run.read, self._inputs)

    def _modules_of(self, group: Group) -> list[nn.Module]:
        return [module for module, matrix in self._sites.items() if matrix.group == group[0].group]

    def _inputs(self, group: Group) -> Iterator[Tensor]:
        for key in self._source.keys:
            if isinstance(result := self._source.run(key, self._modules_of(group)), Stopped):
                yield result.arguments[0]
