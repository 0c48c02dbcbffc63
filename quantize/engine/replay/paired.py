"""A layer with both streams: the source, and the one through the matrices that have been quantized so far.

The source passes through first, and shows the order of the stages. For each, both streams are run up to its group.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from calibrators import Quantized
from quantize.engine.model.experts import ExpertBlock, Product, Read, linear
from quantize.engine.model.hooks import Hooks
from quantize.engine.ranks import ALONE
from quantize.engine.record import NO_DRIFT, ModuleRecord
from quantize.engine.replay import probing
from quantize.engine.replay.dispatch import ExpertBatch, TokenDispatch
from quantize.engine.replay.forwards import Forwards
from quantize.engine.replay.layer import Calibration, Group, Need, Stage
from quantize.engine.replay.pause import Pass, Stream
from quantize.engine.replay.replayed import ReplayedLayer
from quantize.engine.replay.rerun import Changes, Stopped
from quantize.engine.replay.stages import BlockStage, Pair, PairedExpertStage, PairedStage
from quantize.engine.replay.streams import StreamInUnit, parts_of
from quantize.source.matrices import Matrix
from quantize.source.tensors import larger


class PairedLayer(ReplayedLayer):
    has_quantized_stream = True

    def __init__(
        self,
        run: Calibration,
        matrices: Iterable[Matrix],
        forwards: Forwards,
        unit: nn.Module,
        keys: Sequence[Pass],
        needs: frozenset[Need],
    ) -> None:
        super().__init__(run, matrices, forwards, unit, keys, needs | {Need.OBSERVATION})
        stored = set(self._meta_model.parameter_sources().values())  # a converted tensor cannot be put back
        self._sites = {module: matrix for module, matrix in self._sites.items() if matrix.tensor in stored}
        self._own = [key for key in keys if key.stream == Stream.QUANTIZED]
        self._quantized = StreamInUnit(forwards, self._runs, self.block, self._own, self._changes)
        self._called: dict[Pass, dict[nn.Module, None]] = defaultdict(dict)
        self._unfitted: set[nn.Module] = set()
        self._decoded: dict[Matrix, Tensor] = {}  # with the rescaling undone
        self._experts: dict[Matrix, Quantized] = {}
        self._block_amax = {False: 0.0, True: 0.0}  # by whether it is down's
        self._is_refining = self._is_stale = False

    def stages(self) -> Iterator[Stage]:
        order = self._order()
        self._unfitted = {module for module in self._sites if self._sites[module].group in order}
        for name, module in order.items():
            if self.block and module is self.block.module:
                yield from self._expert_stages(self.block)
            else:
                yield from self._dense_stage(self._pending.pop(name))
        yield self._last_stage()
        self._is_refining = True

    def set(self, matrix: Matrix, quantized: Quantized, record: ModuleRecord) -> None:
        super().set(matrix, quantized, record)
        if matrix.expert and Need.GRADIENTS in self.needs:
            self._experts[matrix] = quantized
        if matrix in self._sites.values() or (matrix.expert and not self._is_refining):
            self._decoded[matrix] = (
                self.rescaling.undo(matrix, quantized.dequantize()).to(self.run.compute.dtype).contiguous()
            )
        if self._is_refining and not self._is_stale:
            self._is_stale = True
            self._runs.forget(lambda key: key.stream == Stream.QUANTIZED)

    def advance(self) -> None:
        self._runs.forget(lambda key: key.stream == Stream.SOURCE)
        self._source.advance()
        if self._is_stale:  # the experts' sums are those of weights that have been replaced
            self._quantized = StreamInUnit(self._forwards, self._runs, self.block, self._own, self._refined)
        for _ in self._quantized.finish(Hooks()):
            pass
        self._runs.forget()
        self._quantized.advance()

    def _sharers(self, matrix: Matrix) -> int:
        return 1 if matrix in self._sites.values() else self.run.ranks.size

    def _refined(self, key: Pass) -> Changes:
        return self._with_experts(self._changes(key), key.stream, {})

    def _cached(self) -> list[nn.Module]:
        parts = [
            part for part in parts_of(self.module) if not self.block or self.block.module not in set(part.modules())
        ]
        return [*parts, *self._sites]

    def _source_changes(self, key: Pass) -> Changes:
        """The first pass notes the order in which the matrices are called."""
        if self._source.is_finished:
            return Changes()
        if self.block and self._source.dispatches:
            self._called[key][self.block.module] = None
        return Changes(inputs={module: partial(self._note, key, module) for module in self._sites})

    def _note(self, key: Pass, module: nn.Module, x: Tensor) -> Tensor:
        self._called[key][module] = None
        return x

    def _order(self) -> dict[str, nn.Module]:
        """Each group, and the experts, with its first module. Where batches differ, earlier modules go first."""
        modules = list(self.module.modules())
        places = {module: place for place, module in enumerate(modules)}
        own = {tuple(places[module] for module in called) for called in self._called.values()}
        paths = [list(path) for path in sorted({path for part in self.run.ranks.gather(own) for path in part})]
        order: dict[str, nn.Module] = {}
        while paths := list(filter(None, paths)):
            first = modules[min(path[0] for path in paths)]
            order.setdefault(self._sites[first].group if first in self._sites else "", first)
            paths = [[place for place in path if place != places[first]] for path in paths]
        return order

    def _changes(self, key: Pass, given: Mapping[Matrix, Tensor] | None = None) -> Changes:
        if key.stream == Stream.SOURCE:
            return super()._changes(key, given or {})
        weights = self._meta_model.as_parameters(self.module, self._decoded | dict(given or {}))
        return Changes(weights=weights, inputs={module: partial(self._served, m) for module, m in self._sites.items()})

    def _product(self, stream: Stream, given: Mapping[Matrix, Tensor]) -> Product:
        if stream == Stream.SOURCE:
            return super()._product(stream, given)
        if Need.GRADIENTS not in self.needs:
            raise ValueError("the quantized experts were not kept: add Need.GRADIENTS to the method's needs")
        source, device = self.run.plan.source, self.run.compute.device

        def weight(matrix: Matrix) -> Tensor:
            if matrix in given or matrix not in self._experts:
                return given[matrix] if matrix in given else self.run.read(matrix)
            return self.rescaling.undo(matrix, self._experts[matrix].to(device).dequantize())

        return linear(weight, lambda name, x: self._served(source.matrices[name], x))

    def _served(self, matrix: Matrix, x: Tensor) -> Tensor:
        """With the rounding that the matrix's input will get, so that the weights can make up for some of it."""
        choice, factors = self.run.plan.choices.get(matrix.name), self.rescaling.columns.get(matrix.name)
        amax = self._amax(matrix)
        if choice is None or (rounding := choice.scheme.inputs) is None or not 0 < amax < torch.inf:
            return x
        scale = rounding.scale(choice.input_amax or amax).item() if rounding.is_static else None
        if factors is None:
            return rounding.fake_quantize(x, scale)
        return (rounding.fake_quantize(x / factors, scale) * factors).to(x.dtype)

    def _amax(self, matrix: Matrix) -> float:
        """A block's experts are served with two input scales: one before gate and up, and one before down."""
        if self.block and matrix.expert:
            return self._block_amax[matrix.expert.projection == "down"]
        return self.run.observers.input_amax.get(matrix.name, 0.0)

    def _dense_stage(self, group: Group) -> Iterator[Stage]:
        ranks, read = self.run.ranks, self.run.read
        views = partial(self._pairs, group), partial(self._pairs_and_errors, group), partial(self._gradients, group)
        yield PairedStage(self, [group], ranks, read, self._inputs, *views)
        self._unfitted.difference_update(self._modules_of(group))
        for matrix in map(self._sites.__getitem__, self._modules_of(group)):
            if not ranks.is_main:
                self._decoded[matrix] = torch.empty(
                    matrix.shape, dtype=self.run.compute.dtype, device=self.run.compute.device
                )
            ranks.broadcast(self._decoded[matrix], 0)

    def _pairs(self, group: Group, keys: Sequence[Pass] | None = None) -> Iterator[Pair]:
        modules = self._modules_of(group)
        for key in self._own if keys is None else keys:
            ours = self._quantized.run(key, self._unfitted)
            if isinstance(ours, Stopped) and ours.module in modules:
                x, matrix = ours.arguments[0], self._sites[ours.module]
                if (exact := self._in_source(key, ours.module, x)) is None:
                    for member in group:
                        self.skip(member, "drift", NO_DRIFT)
                yield Pair(self._served(matrix, x), x if exact is None else exact)

    def _pairs_and_errors(self, group: Group) -> Iterator[tuple[Pair, Tensor | None]]:
        module, rows, gain = self._modules_of(group)[0], group[0].shape[0], None
        is_last = self._unfitted == {module} and not (self.block and not self._quantized.dispatches)
        if is_last and self._source.keys:
            gain = probing.residual_gain(self._source, self._source.keys[0], module, rows)
        for key in self._own:
            for pair in self._pairs(group, [key]):
                runs = ((self._source, Pass(Stream.SOURCE, key.batch)), (self._quantized, key))
                exact, ours = (probing.output_without(*run, module, rows) if gain else None for run in runs)
                yield pair, None if exact is None or ours is None or not gain else (exact.float() - ours) / gain

    def _gradients(self, group: Group) -> Iterator[dict[Matrix, Tensor]]:
        modules, experts = self._modules_of(group), [self.block.module] if self.block else []
        for part in (part for part in parts_of(self.module) if modules[0] in list(part.modules())[1:]):
            for key in self._source.keys:
                found = probing.gradients(self._runs, key, part, modules, experts)
                yield {self._sites[module]: gradient for module, gradient in found.items()}

    def _in_source(self, key: Pass, module: nn.Module, x: Tensor) -> Tensor | None:
        """The source's input for the same tokens. Behind a router, equal shapes do not mean that."""
        is_selection = x.shape[:-1].numel() != self._forwards.paused.waiting[key].shape[:-1].numel()
        has_router = any(matrix.role == "router" for matrix in self.matrices)
        if self._sites[module].role == "routed_expert" or (is_selection and has_router):
            return None
        theirs = self._source.run(Pass(Stream.SOURCE, key.batch), [module])
        return theirs.arguments[0] if isinstance(theirs, Stopped) and theirs.arguments[0].shape == x.shape else None

    def _expert_stages(self, block: ExpertBlock) -> Iterator[Stage]:
        source, ranks, first = self._source.dispatches[0], self.run.ranks, block.experts[0]["up"]
        if (dispatch := self._quantized.dispatch(source)) is None:
            return
        for side, matrix in (item for expert in block.experts for item in expert.items()):
            amax = self.run.observers.input_amax.get(matrix.name, 0.0)
            self._block_amax[side == "down"] = larger(amax, self._block_amax[side == "down"])
        yield BlockStage(self, [], ranks, self.run.read, block, partial(self._block_pairs, first, dispatch))
        for tokens, read in self._quantized.experts(dispatch):
            yield from self._one_expert(block, tokens, read)
        if Need.GRADIENTS in self.needs:
            for part in ranks.gather({matrix: one.to("cpu") for matrix, one in self._experts.items()}):
                self._experts |= part

    def _block_pairs(self, first: Matrix, dispatch: TokenDispatch) -> Iterator[Pair]:
        for batch in dispatch.calls:
            yield Pair(self._served(first, dispatch.inputs(batch)), dispatch.source_inputs(batch))

    def _one_expert(self, block: ExpertBlock, tokens: ExpertBatch, read: Read) -> Iterator[Stage]:
        index, expert = tokens.index, block.experts[tokens.index]
        stage = partial(PairedExpertStage, self, ranks=ALONE, read=read, block=block, tokens=tokens)
        product = linear(lambda matrix: self._decoded.pop(matrix) if matrix in self._decoded else read(matrix))
        x, exact = self._served(block.experts[0]["up"], tokens.inputs()), tokens.source_inputs()
        before = self._take(matrix for side, matrix in expert.items() if side != "down")
        yield stage(groups=before, pair=lambda: Pair(x, exact))
        hidden = self._served(expert["down"], block.hidden(index, x, product))
        yield stage(
            groups=self._take([expert["down"]]), pair=lambda: Pair(hidden, block.hidden(index, exact, linear(read)))
        )
        tokens.add(block.output(index, hidden, product))
