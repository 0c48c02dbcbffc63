"""Calibration against the source model's outputs, for calibrators that follow it.

Every batch goes through the model twice, in step: once as the source, and once through the matrices quantized so far.
Both pause before each matrix. It is fitted to what the two streams bring, and the second goes on through the result.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import torch
from torch import Tensor, nn

from calibrators.moments import Moments
from quantize.engine.architecture import reads_in_out, swapped
from quantize.engine.encoding import GroupEncoder
from quantize.engine.experts import ExpertBlock, Product, Read, linear, read_ahead
from quantize.engine.lockstep import Call
from quantize.engine.routing import Routed
from quantize.engine.statistics import Seen
from quantize.engine.stream import Stream
from quantize.source.matrices import Matrix
from quantize.source.tensors import peak

# An expert's own tokens are few and narrow, so its moments are blended with a prior that weighs this many tokens.
_PRIOR_TOKENS = 512
_FEWEST_EXPERT_TOKENS = 128


class Fitter:
    """Jobs below `count` are the source's. Job `count + n` is the quantized twin of job `n`."""

    def __init__(self, stream: Stream, encoder: GroupEncoder, count: int) -> None:
        self._stream, self._encoder, self._count = stream, encoder, count
        self._plan, self._skeleton = encoder.plan, stream.skeleton
        self._fitted: dict[str, Tensor] = {}  # decoded weights that the second stream has yet to go through

    def run(self, unit: nn.Module, calls: dict[int, Call], matrices: Iterable[Matrix]) -> None:
        """Like `Stream.run`. `matrices` are the unit's."""
        skeleton = self._skeleton
        sources = set(skeleton.parameter_sources().values())
        dense = (
            m for m in matrices if m.name in self._plan.choices and m.name in skeleton.modules and m.tensor in sources
        )
        sites = {skeleton.modules[matrix.name][0]: matrix for matrix in dense}
        stops = [module for module in unit.modules() if module in sites or module in skeleton.blocks]
        with closing(self._stream.within(calls, stops)) as inner:
            for module, waiting in inner:
                if module in sites:
                    inner.answer_all(waiting, self._dense(sites[module], module, waiting))
                else:
                    inner.answer_all(waiting, self._experts(skeleton.blocks[module], waiting))
            self._fitted.clear()
            self._stream.advance(calls, inner)

    def _pairs(self, waiting: dict[int, Call]) -> list[tuple[Call, Call]]:
        """Each call of the second stream, after its twin in the source's; after itself, if their paths have parted."""
        pairs = []
        for index, call in waiting.items():
            twin = waiting.get(index - self._count, call)
            if index >= self._count:
                pairs.append((twin if twin.shape == call.shape else call, call))
        return pairs

    def _dense(self, matrix: Matrix, module: nn.Module, waiting: dict[int, Call]) -> Iterator[tuple[int, Tensor]]:
        encoder = self._encoder
        encoder.smoother.settle(self._plan.groups[matrix.group])
        amax = encoder.statistics.input_amax.get(matrix.name)
        if encoder.is_due(matrix):
            seen = Seen(holds_out=True, by_sample=encoder.statistics.by_sample)
            for source, call in self._pairs(waiting) if encoder.reads_moments(matrix) else ():
                seen.add(self._as_served(matrix, call.values[0], amax), source.values[0])
            self._fitted |= encoder.fit_together(matrix, seen)
        weight = self._fitted.get(matrix.name)
        changes = [] if weight is None else [(module.weight, weight.T if reads_in_out(module) else weight)]
        for index in list(waiting):
            call = waiting[index]
            if index >= self._count:
                call = replace(call, args=(self._as_served(matrix, call.values[0], amax), *call.args[1:]))
            with swapped(changes if index >= self._count else []):
                output = call()
            yield index, output

    def _experts(self, block: ExpertBlock, waiting: dict[int, Call]) -> Iterator[tuple[int, Tensor]]:
        encoder, first = self._encoder, block.experts[0]["up"]
        source, fitted = (
            self._stream.route(block, {i: call for i, call in waiting.items() if (i >= self._count) == side})
            for side in (False, True)
        )
        encoder.statistics.routing(block, source.counts)
        encoder.enter_block(block)
        amax = max(self._peaks(source, encoder.smoother.factors(first)))

        def inputs(rows: Tensor) -> tuple[Tensor, Tensor]:
            """The tokens are those that the second stream routes, since they are what the expert will get.

            The source's inputs for them exist whatever it routed, except in Llama 4, which zeroes the rest.
            """
            x, exact = fitted.inputs.take(rows), source.inputs.take(rows)
            return self._as_served(first, x, amax), torch.where(exact.any(-1, keepdim=True), exact, x)

        prior = None
        if encoder.reads_moments(first):
            layer = Seen()
            for span in (fitted.spans[job] for job in fitted.counts):
                with fitted.inputs.part(span) as values:
                    rows = values.any(-1).nonzero()[:, 0] + span.start
                layer.add(*inputs(rows))
            layer.pool(encoder.team, self._skeleton.device)
            prior = layer.moments and replace(layer.moments, tokens=_PRIOR_TOKENS)
        for index, read in read_ahead(self._plan.source, block, fitted.own_experts()):
            block.apply(index, source, linear(read, encoder.statistics.input))
            share = fitted.shares[index]
            fitted.add(share, self._expert(block, index, *inputs(share.rows), share.weights, prior, read))
        source.total()
        fitted.total()
        yield from source.outputs()
        yield from fitted.outputs()

    def _peaks(self, routed: Routed, factors: Tensor | None) -> Iterator[float]:
        for span in routed.spans.values():
            with routed.inputs.part(span) as values:
                largest = peak(values if factors is None else values / factors)
            yield largest

    def _expert(
        self,
        block: ExpertBlock,
        index: int,
        x: Tensor,
        exact: Tensor,
        routing: Tensor,
        prior: Moments | None,
        read: Read,
    ) -> Tensor:
        """Fit one expert, and give its output in the second stream."""
        expert = block.experts[index]
        weights: dict[str, Tensor] = {}
        emphasis = routing / routing.square().mean().sqrt().clamp(min=1e-30)
        product: Product = linear(lambda matrix: weights.get(matrix.name, read(matrix)), lambda name, x: x)

        def fit(matrices: Sequence[Matrix], x: Tensor, source: Tensor | None, prior: Moments | None) -> None:
            seen = Seen(holds_out=True)
            if source is not None and len(x) >= _FEWEST_EXPERT_TOKENS:
                seen.add(x * emphasis, source * emphasis)
                assert seen.moments is not None
                seen.moments += prior or _isotropic(seen.moments)
            for matrix in matrices:
                weights.update(self._encoder.fit(matrix, read, seen))

        fit([matrix for side, matrix in expert.items() if side != "down"], x, exact if prior else None, prior)
        down = expert["down"]
        self._encoder.smoother.settle_expert(down, read)
        hidden = self._as_served(
            down, block.hidden(index, x, product), self._encoder.statistics.input_amax.get(down.name)
        )
        is_fitted = self._encoder.reads_moments(down)
        fit([down], hidden, block.hidden(index, exact, linear(read, lambda name, x: x)) if is_fitted else None, None)
        return block.output(index, hidden, product)

    def _as_served(self, matrix: Matrix, x: Tensor, amax: float | None) -> Tensor:
        """With the rounding that the matrix's input will get, so that the weights can make up for some of it."""
        choice, factors = self._plan.choices.get(matrix.name), self._encoder.smoother.factors(matrix)
        if choice is None or choice.scheme.activations == "none" or not 0 < (amax or 0) < torch.inf:
            return x
        scale = choice.scheme.input_scale(amax or 0).item() if choice.scheme.activations == "static" else None
        if factors is None:
            return choice.scheme.simulate_input(x, scale)
        return choice.scheme.simulate_input(x / factors, scale) * factors


def _isotropic(moments: Moments) -> Moments:
    """The prior before `down_proj`. Each expert's hidden channels are its own, so the layer has nothing to offer."""
    second = torch.eye(len(moments.second), device=moments.second.device) * moments.second.diagonal().mean()
    return Moments(_PRIOR_TOKENS, second, moments.mean_abs)
