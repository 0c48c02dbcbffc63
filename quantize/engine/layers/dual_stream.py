"""A layer with two streams: the source's, and the one through the matrices that have been quantized so far.

The source passes through first, and shows the order of the stages. For each, the quantized stream is run up to its
group, beside the source's input or output there.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from calibrators import Quantized
from quantize.engine.layers import probing
from quantize.engine.layers.context import Requirement
from quantize.engine.layers.single_stream import SingleStreamLayer
from quantize.engine.layers.stage import Expert, Group, InputBatch, LayerProbes, Stage
from quantize.engine.model.experts import ExpertBlock, Product, linear
from quantize.engine.model.hooks import Hooks
from quantize.engine.passes.dispatch import TokenDispatch
from quantize.engine.passes.pause import Pass, Stream
from quantize.engine.passes.runner import Changes, Stopped
from quantize.engine.passes.streams import parts_of
from quantize.engine.ranks import ALONE
from quantize.engine.record import NO_DRIFT, ModuleRecord
from quantize.source.matrices import Matrix
from quantize.source.tensors import larger


class DualStreamLayer(SingleStreamLayer):
    has_quantized_stream = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        stored = set(self._meta_model.parameter_sources().values())  # a converted tensor cannot be put back
        self._matrix_of = {module: matrix for module, matrix in self._matrix_of.items() if matrix.tensor in stored}
        self._quantized = self._shared.stream_of(Stream.QUANTIZED, self.target.number, self._changes)
        self._turns: Iterator[tuple[str, nn.Module]] = iter(())  # what is left of `_order`
        self._unfitted: set[nn.Module] = set()
        self._decoded: dict[Matrix, Tensor] = {}  # with the rescaling undone
        self._experts: dict[Matrix, Quantized] = {}
        self._block_amax = {False: 0.0, True: 0.0}  # by whether it is down's
        self._is_refining = self._is_stale = False

    @property
    def dispatches(self) -> Sequence[TokenDispatch]:
        return self._quantized.dispatches[:1]

    def stages_before_experts(self) -> Iterator[Stage]:
        order = self._order()
        self._unfitted = {module for module in self._matrix_of if self._matrix_of[module].group in order}
        self._turns = iter(order.items())
        for name, module in self._turns if self.block and self.block.module in order.values() else ():
            if self.block and module is self.block.module:
                yield from self._block_stage(self.block)
                return
            yield from self._dense_stage(self._pending.pop(name))

    def stages(self) -> Iterator[Stage]:
        if Requirement.GRADIENTS in self.requirements and self._quantized.dispatches:
            for part in self.run.ranks.gather({matrix: result.to("cpu") for matrix, result in self._experts.items()}):
                self._experts |= part
        for name, _ in self._turns:
            yield from self._dense_stage(self._pending.pop(name))
        yield from super().stages()
        self._is_refining = True

    def set(self, matrix: Matrix, quantized: Quantized, record: ModuleRecord) -> None:
        super().set(matrix, quantized, record)
        if matrix.expert and Requirement.GRADIENTS in self.requirements:
            self._experts[matrix] = quantized
        if matrix in self._matrix_of.values() or (matrix.expert and not self._is_refining):
            decoded = self.rescaling.undo(matrix, quantized.dequantize())
            self._decoded[matrix] = decoded.to(self.run.compute.dtype).contiguous()
        if self._is_refining and not self._is_stale:
            self._is_stale = True
            self._quantized.forget()

    def advance(self) -> None:
        if self._is_stale:  # the experts' sums are those of weights that have been replaced
            self._quantized = self._shared.stream_of(Stream.QUANTIZED, self.target.number, self._refined)
        self._quantized.pass_through(Hooks())
        self._decoded, self._experts = {}, {}

    def _solved_at_once(self, matrix: Matrix) -> int:
        return 1 if matrix in self._matrix_of.values() else self.run.ranks.size

    def _refined(self, key: Pass) -> Changes:
        return self._with_experts(self._changes(key), key.stream, {})

    def _order(self) -> dict[str, nn.Module]:
        """Return each group's first module, and the experts', in call order. If batches differ, the earlier leads."""
        modules = list(self.module.modules())
        places = {module: place for place, module in enumerate(modules)}
        ours = {*self._matrix_of, self.block and self.block.module}
        seen = {tuple(places[module] for module in called if module in ours) for called in self._shared.called.values()}
        paths = [list(path) for path in sorted({path for part in self.run.ranks.gather(seen) for path in part})]
        order: dict[str, nn.Module] = {}
        while paths := list(filter(None, paths)):
            first = modules[min(path[0] for path in paths)]
            order.setdefault(self._matrix_of[first].group if first in self._matrix_of else "", first)
            paths = [[place for place in path if place != places[first]] for path in paths]
        return order

    def _changes(self, key: Pass, given: Mapping[Matrix, Tensor] | None = None) -> Changes:
        if key.stream == Stream.SOURCE:
            return super()._changes(key, given or {})
        weights = self._meta_model.as_parameters(self.module, self._decoded | dict(given or {}))
        inputs = {module: partial(self._served, matrix) for module, matrix in self._matrix_of.items()}
        return Changes(weights=weights, inputs=inputs)

    def _product(self, stream: Stream, given: Mapping[Matrix, Tensor]) -> Product:
        if stream == Stream.SOURCE:
            return super()._product(stream, given)
        if Requirement.GRADIENTS not in self.requirements:
            raise ValueError("the quantized experts were not kept: the method must require Requirement.GRADIENTS")
        source, device = self.run.source, self.run.compute.device

        def weight(matrix: Matrix) -> Tensor:
            if matrix in given or matrix not in self._experts:
                return given[matrix] if matrix in given else self.run.read(matrix)
            return self.rescaling.undo(matrix, self._experts[matrix].to(device).dequantize())

        return linear(weight, lambda name, x: self._served(source.matrices[name], x))

    def _served(self, matrix: Matrix, x: Tensor) -> Tensor:
        """Round a matrix's input as it will be when served, so that the weights can make up for some of that."""
        choice, factors = self.target.plan.choices.get(matrix.name), self.rescaling.columns.get(matrix.name)
        amax = self._amax(matrix)
        if choice is None or (rounding := choice.scheme.inputs) is None or not 0 < amax < torch.inf:
            return x
        scale = rounding.scale(choice.input_amax or amax).item() if rounding.is_static else None
        if factors is None:
            return rounding.fake_quantize(x, scale)
        return (rounding.fake_quantize(x / factors, scale) * factors).to(x.dtype)

    def _amax(self, matrix: Matrix) -> float:
        """Return the range of a matrix's input. A block's experts share two: before gate and up, and before down."""
        if self.block and matrix.expert:
            return self._block_amax[matrix.expert.projection == "down"]
        return self.target.observers.input_amax.get(matrix.name, 0.0)

    def _dense_stage(self, group: Group) -> Iterator[Stage]:
        ranks, compute = self.run.ranks, self.run.compute
        probes = LayerProbes(
            partial(self._batches_with_errors, group), partial(self._gradients, group), self._shared.sensitivities
        )
        yield Stage([group], ranks, self._meta_model.read, self._batches, is_sequential=True, probes=probes)
        self._unfitted.difference_update(self._modules_of(group))
        for matrix in map(self._matrix_of.__getitem__, self._modules_of(group)):
            if not ranks.is_main:
                self._decoded[matrix] = torch.empty(matrix.shape, dtype=compute.dtype, device=compute.device)
            ranks.broadcast(self._decoded[matrix], 0)

    def _batches(self, group: Group, keys: Sequence[Pass] | None = None) -> Iterator[InputBatch]:
        modules = self._modules_of(group)
        for key in self._quantized.keys if keys is None else keys:
            ours = self._quantized.run(key, self._unfitted)
            if isinstance(ours, Stopped) and ours.module in modules:
                yield self._beside_source(group, key, ours.module, ours.arguments[0])

    def _beside_source(self, group: Group, key: Pass, module: Any, x: Tensor) -> InputBatch:
        """Pair a module's input with the source's, or with the source's output if that is no wider and may be kept."""
        matrix, theirs = self._matrix_of[module], Pass(Stream.SOURCE, key.batch)
        by_output = len(group) == 1 and matrix.shape[0] <= matrix.shape[1] and type(module) is nn.Linear
        has_same_tokens = self._has_same_tokens(key, matrix, x)
        output = self._runner.reuse.last_output(theirs, module) if by_output and has_same_tokens else None
        if output is not None and output.shape[:-1] == x.shape[:-1]:
            output = output if module.bias is None else output - module.bias
        else:
            if (exact := self._source_input(theirs, module, x) if has_same_tokens else None) is None:
                exact = x
                for member in group:
                    self.skip(member, "drift", NO_DRIFT)
            if not by_output:
                return InputBatch(self._served(matrix, x), exact)
            output = F.linear(exact, module.weight.to(exact.dtype))
        factors = self.rescaling.rows.get(matrix.name)
        return InputBatch(self._served(matrix, x), output=output if factors is None else output / factors)

    def _batches_with_errors(self, group: Group) -> Iterator[tuple[InputBatch, Tensor | None]]:
        module, rows, gain = self._modules_of(group)[0], group[0].shape[0], None
        is_last = self._unfitted == {module} and not (self.block and not self._quantized.dispatches)
        if is_last and self._source.keys:
            gain = probing.residual_gain(self._source, self._source.keys[0], module, rows)
        for key in self._quantized.keys:
            for batch in self._batches(group, [key]):
                runs = ((self._source, Pass(Stream.SOURCE, key.batch)), (self._quantized, key))
                exact, ours = (probing.output_without(*run, module, rows) if gain else None for run in runs)
                yield batch, None if exact is None or ours is None or not gain else (exact.float() - ours) / gain

    def _gradients(self, group: Group) -> Iterator[dict[Matrix, Tensor]]:
        modules, experts = self._modules_of(group), [self.block.module] if self.block else []
        for part in (part for part in parts_of(self.module) if modules[0] in list(part.modules())[1:]):
            for key in self._source.keys:
                by_module = probing.gradients(self._runner, key, part, modules, experts)
                yield {self._matrix_of[module]: gradient for module, gradient in by_module.items()}

    def _has_same_tokens(self, key: Pass, matrix: Matrix, x: Tensor) -> bool:
        """Tell whether a matrix gets the same tokens in both streams. Behind a router, equal shapes prove nothing."""
        is_selection = x.shape[:-1].numel() != self._forwards.paused.waiting[key].shape[:-1].numel()
        has_router = any(other.role == "router" for other in self.matrices)
        return matrix.role != "routed_expert" and not (is_selection and has_router)

    def _source_input(self, key: Pass, module: nn.Module, x: Tensor) -> Tensor | None:
        theirs = self._source.run(key, [module])
        return theirs.arguments[0] if isinstance(theirs, Stopped) and theirs.arguments[0].shape == x.shape else None

    def _block_stage(self, block: ExpertBlock) -> Iterator[Stage]:
        source, first = self._source.dispatches[0], block.experts[0]["up"]
        if (dispatch := self._quantized.dispatch(source)) is None:
            return
        for side, matrix in (item for expert in block.experts for item in expert.items()):
            amax = self.target.observers.input_amax.get(matrix.name, 0.0)
            self._block_amax[side == "down"] = larger(amax, self._block_amax[side == "down"])

        def batches(group: Group) -> Iterator[InputBatch]:
            for batch in dispatch.calls:
                yield InputBatch(self._served(first, dispatch.inputs(batch)), dispatch.source_inputs(batch))

        yield Stage([], self.run.ranks, self.run.read, batches, is_sequential=True, block=block)

    def expert_stages(self, expert: Expert) -> Iterator[Stage]:
        """Yield a stage for gate and up, and then one for down, on the tokens that the quantized stream routes here."""
        if not (block := self.block) or not self._quantized.dispatches:
            return
        tokens, read = expert.tokens[self._quantized.dispatches[0]], expert.read
        index, sides = tokens.index, block.experts[tokens.index]
        product = linear(lambda matrix: self._decoded.pop(matrix) if matrix in self._decoded else read(matrix))
        x, exact = self._served(block.experts[0]["up"], tokens.inputs()), tokens.source_inputs()

        def batches(group: Group) -> Iterator[InputBatch]:
            if group[0] == sides["down"]:
                yield InputBatch(hidden, block.hidden(index, exact, linear(read)), tokens.weights)
            else:
                yield InputBatch(x, exact, tokens.weights)

        stage = Stage([], ALONE, read, batches, is_sequential=True, expert=sides, expert_tokens=len(x))
        yield replace(stage, groups=self.take(matrix for side, matrix in sides.items() if side != "down"))
        hidden = self._served(sides["down"], block.hidden(index, x, product))
        yield replace(stage, groups=self.take([sides["down"]]))
        tokens.add(block.output(index, hidden, product))
