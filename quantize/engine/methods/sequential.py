"""Rounds against the source's outputs, for calibrators that follow the source, as `gptq` does.

Each group is fitted to what the quantized stream brings it, and to how far that has drifted from the source's. So a
matrix makes up for the errors of those before it.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

from calibrators.solvers.moments import Moments
from quantize.engine.layers.context import Requirement
from quantize.engine.layers.layer import Layer
from quantize.engine.layers.stage import Group, InputBatch, Stage
from quantize.engine.methods import guiding
from quantize.engine.methods.rounding import Rounding, add_batches
from quantize.engine.methods.sharing import PullStats, takes_source_moments
from quantize.engine.methods.solving import Measured
from quantize.engine.store.input_stats import FEWEST_TOKENS, InputStats

# An expert's own tokens are few and narrow, so its moments are blended with a prior that weighs this many tokens.
_PRIOR_TOKENS = 512
_FEWEST_EXPERT_TOKENS = 128


class SequentialRounding(Rounding):
    requirements = frozenset({Requirement.QUANTIZED_STREAM})
    _prior: Moments | None = None  # of all the tokens that reach the current block of experts
    _shares = False  # whether the current layer takes the source's second moments

    def watch(self, layer: Layer) -> None:
        if not layer.has_quantized_stream:
            super().watch(layer)

    def prepare(self, layer: Layer) -> None:
        self._shares = takes_source_moments(layer)

    def fit(self, layer: Layer, stage: Stage) -> None:
        if stage.block and self._readers(group := self.plan.groups.get(stage.block.experts[0]["up"].group, ())):
            source = self._in_source(stage, group, "prior", lambda batches: add_batches(InputStats(), batches))
            stats = self._whole(
                add_batches(PullStats() if source else InputStats(), stage.batches(group)), source, stage
            )
            self._prior = stats.moments and replace(stats.moments, tokens=_PRIOR_TOKENS)
        super().fit(layer, stage)

    def refine(self, layer: Layer) -> None:
        self._prior = None

    def _measure(self, layer: Layer, stage: Stage, group: Group) -> Measured:
        if not stage.is_sequential:
            return super()._measure(layer, stage, group)
        if stage.expert:
            return Measured(self._expert_stats(stage, group, is_down=group[0] == stage.expert["down"]))
        assert stage.probes
        is_guided = all(last.is_guided for last in self._readers(group))
        by_sample = self.observers.by_sample and not is_guided

        def of_source(batches: Iterable[InputBatch]) -> InputStats:
            stats = InputStats(holds_out=True, by_sample=by_sample)
            return add_batches(stats, (guiding.levelled(batch)[0] for batch in batches) if is_guided else batches)

        stats = InputStats(holds_out=True, by_sample=by_sample)
        if source := self._in_source(stage, group, "levelled" if is_guided else "plain", of_source):
            weight = stage.read(group[0]).to(self.run.compute.device) if len(group) == 1 else None
            stats = PullStats(holds_out=True, by_sample=by_sample, weight=weight)
        if not is_guided:
            return Measured(self._whole(add_batches(stats, stage.batches(group)), source, stage))
        guides = guiding.measure(layer, group, stage, stats)
        return Measured(self._whole(stats, source, stage), guides)

    def _expert_stats(self, stage: Stage, group: Group, is_down: bool) -> InputStats | None:
        """Measure an expert's inputs, with each token counting by its routing weight, and blend in the prior."""
        if stage.expert_tokens < _FEWEST_EXPERT_TOKENS or not (is_down or self._prior):
            return None

        def blended(stats: InputStats, batches: Iterable[InputBatch], prior: Moments | None) -> InputStats:
            if moments := add_batches(stats, map(_weighted, batches)).moments:
                prior = prior if prior and not is_down else _isotropic(moments)
                stats.blend(replace(prior, second=prior.energy) if stats.diagonal else prior)
            return stats

        def of_source(batches: Iterable[InputBatch]) -> InputStats:
            return blended(InputStats(holds_out=True), batches, self._prior and replace(self._prior, drift=None))

        source = self._in_source(stage, group, "weighted", of_source, _PRIOR_TOKENS + _FEWEST_EXPERT_TOKENS)
        stats = (PullStats if source else InputStats)(holds_out=True)
        return self._whole(blended(stats, stage.batches(group), self._prior), source, stage)

    def _in_source(
        self,
        stage: Stage,
        group: Group,
        kind: str,
        measure: Callable[[Iterable[InputBatch]], InputStats],
        fewest: int = FEWEST_TOKENS,
    ) -> InputStats | None:
        """Return the source's statistics, which the first target to ask measures, or None if they cannot be used."""
        if not (self._shares and stage.source_batches):
            return None
        if (key := (group[0].group, kind)) not in stage.known:
            stats = measure(stage.source_batches(group))
            stats.pool(stage.ranks, self.run.compute.device)
            stage.known[key] = stats
        stats = stage.known[key]
        return stats if stats.moments and stats.moments.tokens >= fewest else None

    def _whole(self, stats: InputStats, source: InputStats | None, stage: Stage) -> InputStats:
        stats.pool(stage.ranks, self.run.compute.device)
        return stats.beside(source) if source and isinstance(stats, PullStats) else stats


def _weighted(batch: InputBatch) -> InputBatch:
    served, source, weight, _ = batch
    assert weight is not None
    emphasis = weight / weight.square().mean().sqrt().clamp(min=1e-30)
    return InputBatch(
        served * emphasis.to(served.dtype), None if source is None else source * emphasis.to(source.dtype)
    )


def _isotropic(moments: Moments) -> Moments:
    """Return the prior for `down_proj`. Each expert's hidden channels are its own, so the block has none to offer."""
    energy = moments.energy.mean().expand(len(moments.second))
    return Moments(_PRIOR_TOKENS, energy.diag() if moments.second.ndim == 2 else energy, moments.mean_abs)
