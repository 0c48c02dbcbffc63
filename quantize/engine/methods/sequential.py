"""Rounds against the source's outputs, for calibrators that follow the source, as `gptq` does.

Each group is fitted to what the quantized stream brings it, and to how far that has drifted from the source's. So a
matrix makes up for the errors of those before it.
"""

from dataclasses import replace

import torch

from calibrators.solvers.moments import Moments
from quantize.engine.layers.context import Requirement
from quantize.engine.layers.layer import Layer
from quantize.engine.layers.stage import Group, InputBatch, Stage
from quantize.engine.methods import guiding
from quantize.engine.methods.rounding import Rounding, add_batches
from quantize.engine.methods.solving import Measured
from quantize.engine.store.input_stats import InputStats

# An expert's own tokens are few and narrow, so its moments are blended with a prior that weighs this many tokens.
_PRIOR_TOKENS = 512
_FEWEST_EXPERT_TOKENS = 128


class SequentialRounding(Rounding):
    requirements = frozenset({Requirement.QUANTIZED_STREAM})
    _prior: Moments | None = None  # of all the tokens that reach the current block of experts

    def watch(self, layer: Layer) -> None:
        if not layer.has_quantized_stream:
            super().watch(layer)

    def fit(self, layer: Layer, stage: Stage) -> None:
        if stage.block and self._readers(group := self.plan.groups.get(stage.block.experts[0]["up"].group, ())):
            stats = add_batches(InputStats(), stage.batches(group))
            stats.pool(stage.ranks, self.run.compute.device)
            self._prior = stats.moments and replace(stats.moments, tokens=_PRIOR_TOKENS)
        super().fit(layer, stage)

    def refine(self, layer: Layer) -> None:
        self._prior = None

    def _measure(self, layer: Layer, stage: Stage, group: Group) -> Measured:
        if stage.probes and all(last.is_guided for last in self._readers(group)):
            return Measured(*guiding.measure(layer, group, stage.probes))
        if stage.expert and stage.is_sequential:
            return Measured(self._expert_stats(stage, group, is_down=group[0] == stage.expert["down"]))
        return super()._measure(layer, stage, group)

    def _expert_stats(self, stage: Stage, group: Group, is_down: bool) -> InputStats | None:
        """Measure an expert's inputs, with each token counting by its routing weight, and blend in the prior."""
        if stage.expert_tokens < _FEWEST_EXPERT_TOKENS or not (is_down or self._prior):
            return None
        stats = add_batches(InputStats(holds_out=True), map(_weighted, stage.batches(group)))
        assert stats.moments is not None
        stats.blend(self._prior if self._prior and not is_down else _isotropic(stats.moments))
        return stats


def _weighted(batch: InputBatch) -> InputBatch:
    served, source, weight, _ = batch
    assert source is not None and weight is not None
    emphasis = weight / weight.square().mean().sqrt().clamp(min=1e-30)
    return InputBatch(served * emphasis.to(served.dtype), source * emphasis.to(source.dtype))


def _isotropic(moments: Moments) -> Moments:
    """Return the prior for `down_proj`. Each expert's hidden channels are its own, so the block has none to offer."""
    second = torch.eye(len(moments.second), device=moments.second.device) * moments.second.diagonal().mean()
    return Moments(_PRIOR_TOKENS, second, moments.mean_abs)
