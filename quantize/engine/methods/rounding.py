"""Gives each fused group to the calibrator that its rule names, with the moments of its input if that reads them."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from calibrators import Quantized
from calibrators.formats.carrying import Carried, carry, covered_range
from calibrators.registry import Chain
from calibrators.solvers.calibrator import Calibrator
from quantize.engine.layers.layer import Layer
from quantize.engine.layers.stage import Group, InputBatch, Stage
from quantize.engine.methods.method import Method
from quantize.engine.methods.solving import Measured, Rounded, solve_group
from quantize.engine.ranks import ALONE, Communicator
from quantize.engine.record import KEPT, NOT_KEPT, ModuleRecord
from quantize.engine.store.input_stats import InputStats
from quantize.source.matrices import Matrix
from quantize.source.tensors import peak

_ROWS_MEASURED, _GPU_ROWS_MEASURED = 256, 8192


class Rounding(Method):
    def watch(self, layer: Layer) -> None:
        """Record inputs in the source's pass. Experts' full moments would be too large: they wait for their stages."""
        for group in filter(self._readers, layer.groups.values()):
            if (is_diagonal := self._reads_diagonal(group)) or not (group[0].expert and layer.block):
                self.observers.watch(self, group[0].name, InputStats(not is_diagonal, diagonal=is_diagonal))

    def fit(self, layer: Layer, stage: Stage) -> None:
        due = [(g, self._measure(layer, stage, g) if self._readers(g) else Measured()) for g in stage.groups]
        for stats in (measured.stats for _, measured in due if measured.stats):
            stats.pool(stage.ranks, self.run.compute.device)
        # The quantized stream waits for a sequential stage, so its ranks solve each group together.
        ranks = stage.ranks if stage.is_sequential else ALONE
        if not stage.is_sequential:
            due = stage.ranks.mine(due, lambda item: sum(math.prod(matrix.shape) for matrix in item[0]))
        for group, measured in due:
            if not self._keep_codes(layer, stage, group, ranks):
                self._round(layer, stage, group, measured, ranks)

    def _readers(self, group: Group) -> list[Calibrator]:
        """List the group's calibrators that read the moments of its input."""
        chains = (self.plan.choices[matrix.name].chain for matrix in group)
        return [chain.last for chain in chains if chain.reads_moments]

    def _reads_diagonal(self, group: Group) -> bool:
        return all(last.reads_diagonal for last in self._readers(group))

    def _measure(self, layer: Layer, stage: Stage, group: Group) -> Measured:
        """Take what `watch` has had recorded, or else go through the stage's batches."""
        if not stage.is_sequential and (not stage.expert or self._reads_diagonal(group)):
            return Measured(self.observers.take(self, group[0].name))
        stats = InputStats(holds_out=True, by_sample=self.observers.by_sample)
        return Measured(add_batches(stats, stage.batches(group)))

    def _round(self, layer: Layer, stage: Stage, group: Group, measured: Measured, ranks: Communicator) -> None:
        """Round one fused group. Every rank in `ranks` holds its moments and solves a part of the rows."""
        weights = {matrix: self._as_stored(matrix, layer.weight(matrix, stage.read)) for matrix in group}
        factors = layer.rescaling.columns.get(group[0].name)
        for matrix, rounded in solve_group(self.plan, weights, measured, factors, ranks):
            if ranks.is_main:
                chain, skipped = self.plan.choices[matrix.name].chain, layer.skipped.get(matrix.name, {})
                layer.set(matrix, rounded.quantized, _record(rounded, weights[matrix], chain, skipped))

    def _keep_codes(self, layer: Layer, stage: Stage, group: Group, ranks: Communicator) -> bool:
        """Take over the codes of a group that the source has quantized already, if that can be done."""
        if not self.plan.may_keep_codes(group):
            return False
        try:
            kept = self._source_codes(layer, group)
        except ValueError as reason:
            for matrix in group:
                layer.skip(matrix, KEPT, f"{NOT_KEPT}{reason}")
            return False
        for matrix, (quantized, rounded_blocks) in zip(group, kept, strict=True) if ranks.is_main else ():
            error = 0.0
            if rounded_blocks:
                error = relative_error(quantized, layer.weight(matrix, stage.read).to(self.run.compute.device))
            amax = covered_range(quantized) or peak(quantized.dequantize())
            layer.set(matrix, quantized, ModuleRecord(KEPT, amax, error, rounded_blocks=rounded_blocks))
        return True

    def _source_codes(self, layer: Layer, group: Group) -> list[Carried]:
        """Carry the source's codes into the group's scheme, or raise ValueError with the reason why not."""
        if any(matrix.name in layer.rescaling.columns or matrix.name in layer.rescaling.rows for matrix in group):
            raise ValueError("they are rescaled first")
        sources = []
        for matrix in group:
            if not (encoded := self.run.source.encoded(matrix)) or not (quantized := encoded.quantized(matrix)):
                raise ValueError("the source has zero points, tiles or an order of columns that the scheme lacks")
            sources.append(quantized.to(self.run.compute.device))
        schemes = [self.plan.choices[matrix.name].scheme for matrix in group]
        if len(set(schemes)) > 1:  # they share no scale, or the plan would not have allowed it
            return [carry([source], scheme)[0] for source, scheme in zip(sources, schemes, strict=True)]
        return carry(sources, schemes[0], self.plan.recipe.share_fp8_scales)

    def _as_stored(self, matrix: Matrix, weight: Tensor) -> Tensor:
        """Convert a weight to the checkpoint's float dtype, if its scales take their dtype from it."""
        sets_dtype = self.plan.choices[matrix.name].scheme.weights.scales_in_weight_dtype
        dtype = self.run.source.tensors[matrix.tensor].dtype if sets_dtype else weight.dtype
        return weight.to(self.run.compute.device, torch.float32 if dtype == torch.float64 else dtype)


def add_batches(stats: InputStats, batches: Iterable[InputBatch]) -> InputStats:
    """Add the batches to `stats` with every token counting alike, and return it."""
    for batch in batches:
        stats.add(batch.served, batch.source, batch.output)
    return stats


def _record(rounded: Rounded, weight: Tensor, chain: Chain, skipped: Mapping[str, str]) -> ModuleRecord:
    left_out = {*skipped, *(chain.absorbed if rounded.refusal else ())}
    label = Chain(tuple(name for name in chain.methods if name not in left_out), rounded.calibrator).label
    fallback = "; ".join(filter(None, (*skipped.values(), rounded.refusal))) or None
    return ModuleRecord(label, rounded.amax, relative_error(rounded.quantized, weight), fallback=fallback)


def relative_error(quantized: Quantized, weight: Tensor) -> float:
    size = miss = 0.0
    rows = _ROWS_MEASURED if weight.is_cpu else _GPU_ROWS_MEASURED
    for ours, theirs in zip(quantized.dequantize().split(rows), weight.split(rows), strict=True):
        exact = theirs.float()
        size += torch.linalg.vector_norm(exact).item() ** 2
        miss += torch.linalg.vector_norm(ours.sub_(exact)).item() ** 2
    return round(math.sqrt(miss / size), 6) if size else 0.0
