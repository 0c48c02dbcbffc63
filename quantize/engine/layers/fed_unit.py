"""A unit at which forward passes wait. The source passes through it once, whatever the number of targets."""

from collections.abc import Iterator, Sequence

from torch import nn

from quantize.engine.layers.context import Calibration, Requirement, Target
from quantize.engine.layers.dual_stream import DualStreamLayer
from quantize.engine.layers.layer import Layer
from quantize.engine.layers.single_stream import SingleStreamLayer
from quantize.engine.layers.source_pass import SourcePass
from quantize.engine.layers.stage import Expert, Stage
from quantize.engine.layers.unit import Unit
from quantize.engine.passes.forwards import Forwards
from quantize.engine.passes.pause import Pass, Stream
from quantize.source.matrices import Matrix


class FedUnit(Unit):
    def __init__(
        self,
        run: Calibration,
        targets: Sequence[Target],
        matrices: Sequence[Matrix],
        forwards: Forwards,
        module: nn.Module,
        keys: Sequence[Pass],
    ) -> None:
        self._fed = [target for target in targets if target.is_fed]
        required = frozenset().union(*(target.requirements for target in self._fed))
        has_two_streams = Requirement.QUANTIZED_STREAM in required
        self._observes = has_two_streams or Requirement.OBSERVATION in required
        self._source = source = SourcePass(forwards, module, keys, matrices, has_two_streams)

        def layer_of(target: Target) -> Layer:
            if not target.is_fed:
                return Layer(run, target, matrices, source.index)
            is_dual = Requirement.QUANTIZED_STREAM in target.requirements
            return (DualStreamLayer if is_dual else SingleStreamLayer)(run, target, source)

        layers = (layer for layer in map(layer_of, targets) if layer.has_activations or layer.groups)
        super().__init__(run, layers, source.index)

    def observe(self) -> Iterator[Stage]:
        if self._observes:
            for expert in self._pass_source():
                yield self._source.expert_stage(expert, [])
            for target in self._fed:
                target.observers.pool()

    def experts(self) -> Iterator[Expert]:
        block, stream = self._source.block, self._source.stream
        if not stream.is_finished:
            yield from self._pass_source()  # so that each expert is read once
        elif stream.dispatches:
            assert block
            dispatches = list(dict.fromkeys(dispatch for layer in self.layers for dispatch in layer.dispatches))
            dispatches = dispatches or stream.dispatches[:1]
            for batches, read in stream.experts(dispatches):
                tokens = dict(zip(dispatches, batches, strict=True))
                yield Expert(list(block.experts[batches[0].index].values()), read, tokens)
        if block and stream.dispatches:
            self._leave_out(expert.values() for expert in block.experts)

    def advance(self) -> None:
        self._source.advance()

    def close(self) -> None:
        self._source.runner.forget()

    def _pass_source(self) -> Iterator[Expert]:
        forwards, block, stream = self._source.forwards, self._source.block, self._source.stream
        for tokens, read in stream.finish(forwards.hooks(None)):
            assert block
            yield Expert(list(block.experts[tokens.index].values()), read, {stream.dispatches[-1]: tokens})
        for batch, counts in (item for dispatch in stream.dispatches for item in dispatch.counts.items()):
            assert block
            for target in self._fed:
                target.observers.count_routed(block, counts, forwards.batches[Pass(Stream.SOURCE, batch)].task)
