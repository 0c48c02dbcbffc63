"""The source's stream in one unit of the model, which the layers of all targets share."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from torch import Tensor, nn

from quantize.engine.layers.stage import Expert, Group, InputBatch, Sensitivities, Stage
from quantize.engine.model.experts import linear
from quantize.engine.passes.forwards import Forwards
from quantize.engine.passes.pause import Pass, Stream
from quantize.engine.passes.runner import Changes, LayerRunner
from quantize.engine.passes.streams import StreamInUnit, block_of, parts_beside_experts, parts_of
from quantize.engine.ranks import ALONE
from quantize.source.matrices import Matrix


class SourcePass:
    def __init__(
        self, forwards: Forwards, module: nn.Module, keys: Sequence[Pass], matrices: Sequence[Matrix], is_followed: bool
    ) -> None:
        """`keys` are the passes of all streams that wait at `module`. `is_followed` says that some are quantized."""
        layers, modules = forwards.meta_model.layers, forwards.meta_model.modules
        self.forwards, self.module, self.matrices, self.block = forwards, module, matrices, block_of(forwards, module)
        self.index = layers.index(module) if module in layers else None
        self.sensitivities: Sensitivities = {}
        self.called: dict[Pass, dict[nn.Module, None]] = defaultdict(dict)  # in order, if it is followed
        self._keys, self._noted = keys, [modules[m.name][0] for m in matrices if m.name in modules and is_followed]
        parts = self._all_parts() if is_followed else parts_beside_experts(module, self.block)
        self.runner = LayerRunner(forwards, module, parts, spills=is_followed)
        self.stream = self.stream_of(Stream.SOURCE, 0, self._changes)

    def stream_of(self, stream: Stream, target: int, changes: Callable[[Pass], Changes]) -> StreamInUnit:
        keys = [key for key in self._keys if (key.stream, key.target) == (stream, target)]
        return StreamInUnit(self.forwards, self.runner, self.block, keys, changes)

    def expert_stage(self, expert: Expert, groups: Sequence[Group]) -> Stage:
        """Return a stage of an expert, with the tokens that the source routes to it."""
        block = self.block
        tokens = next(own for dispatch, own in expert.tokens.items() if dispatch in self.stream.dispatches)
        assert block
        projections = block.experts[tokens.index]

        def batches(group: Group) -> Iterator[InputBatch]:
            product = linear(expert.read)
            for chunk in tokens.chunks():
                x = chunk.source_inputs()
                x = block.hidden(tokens.index, x, product) if group[0] == projections["down"] else x
                yield InputBatch(x, weight=chunk.weights)

        return Stage(groups, ALONE, expert.read, batches, expert=projections, expert_tokens=len(tokens.rows))

    def advance(self) -> None:
        self.stream.forget()
        self.stream.advance()

    def _all_parts(self) -> list[nn.Module]:
        """List the unit's parts. The one that holds the experts is taken apart, since it may hold a shared expert."""
        parts, holders = [], [self.module]
        while holders and (holder := holders.pop()) is not (self.block and self.block.module):
            parts += (beside := parts_of(holder, without=self.block))
            holders = [child for child in parts_of(holder) if child not in beside]
        return parts

    def _changes(self, key: Pass) -> Changes:
        """Have the first pass note the order in which the matrices are called."""
        if self.stream.is_finished:
            return Changes()
        if self.block and self.stream.dispatches:
            self.called[key][self.block.module] = None
        return Changes(inputs={module: partial(self._note, key, module) for module in self._noted})

    def _note(self, key: Pass, module: nn.Module, x: Tensor) -> Tensor:
        self.called[key][module] = None
        return x
