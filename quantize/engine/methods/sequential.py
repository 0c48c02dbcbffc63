"""Rounding against the source's outputs, for calibrators that follow the source, as `gptq` does.

Each group is fitted to what the quantized stream brings it, and to how far that has drifted from the source's. So a
matrix makes up for the errors of those before it.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch

from calibrators.solvers.moments import Moments
from quantize.engine.methods import guiding
from quantize.engine.methods.rounding import Rounding, Seen
from quantize.engine.replay.input_stats import InputStats
from quantize.engine.replay.layer import Calibration, Group, Layer, Need, Stage
from quantize.engine.replay.stages import BlockStage, Pair, PairedExpertStage, PairedStage

# An expert's own tokens are few and narrow, so its moments are blended with a prior that weighs this many tokens.
_PRIOR_TOKENS = 512
_FEWEST_EXPERT_TOKENS = 128


class SequentialRounding(Rounding):
    needs = frozenset({Need.QUANTIZED_STREAM})

    def __init__(self, run: Calibration) -> None:
        super().__init__(run)
        self._prior: Moments | None = None  # of all the tokens that reach the block of experts

    def watch(self, layer: Layer) -> None:
        if not layer.has_quantized_stream:
            super().watch(layer)

    def fit(self, stage: Stage) -> None:
        if isinstance(stage, BlockStage):
            self._prior = self._block_moments(stage)
        super().fit(stage)

    def refine(self, layer: Layer) -> None:
        self._prior = None

    def _see(self, stage: Stage, group: Group) -> Seen:
        if isinstance(stage, PairedStage) and all(last.is_guided for last in self._readers(group)):
            return Seen(*guiding.measure(stage))
        if isinstance(stage, PairedStage):
            return Seen(_added(InputStats(holds_out=True, by_sample=self._run.observers.by_sample), stage.pairs()))
        if isinstance(stage, PairedExpertStage):
            return Seen(self._expert_stats(stage, is_down=group[0] == stage.block.experts[stage.tokens.index]["down"]))
        return super()._see(stage, group)

    def _block_moments(self, stage: BlockStage) -> Moments | None:
        if not self._reads_moments(self._run.plan.groups.get(stage.block.experts[0]["up"].group, ())):
            return None
        stats = _added(InputStats(), stage.pairs())
        stats.pool(stage.ranks, self._run.compute.device)
        return stats.moments and replace(stats.moments, tokens=_PRIOR_TOKENS)

    def _expert_stats(self, stage: PairedExpertStage, is_down: bool) -> InputStats | None:
        """A token counts by its routing weight."""
        weights = stage.tokens.weights
        if len(weights) < _FEWEST_EXPERT_TOKENS or not (is_down or self._prior):
            return None
        emphasis = weights / weights.square().mean().sqrt().clamp(min=1e-30)
        stats = _added(InputStats(holds_out=True), [Pair(*(x * emphasis.to(x.dtype) for x in stage.pair()))])
        assert stats.moments is not None
        stats.moments += self._prior if self._prior and not is_down else _isotropic(stats.moments)
        return stats


def _added(stats: InputStats, pairs: Iterable[Pair]) -> InputStats:
    for served, source in pairs:
        stats.add(served, source)
    return stats


def _isotropic(moments: Moments) -> Moments:
    """The prior before `down_proj`. Each expert's hidden channels are its own, so the layer has nothing to offer."""
    second = torch.eye(len(moments.second), device=moments.second.device) * moments.second.diagonal().mean()
    return Moments(_PRIOR_TOKENS, second, moments.mean_abs)
