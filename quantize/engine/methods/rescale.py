"""Applies `awq` and `smooth` to a layer: picks the factors of each fold, and rescales the tensors that it touches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from calibrators.registry import AWQ, SMOOTH, Chain
from calibrators.solvers import awq, smooth
from quantize.engine.layers.context import Calibration, Requirement, Target
from quantize.engine.layers.layer import Layer, Probe, Traceable
from quantize.engine.layers.stage import Stage
from quantize.engine.methods.folding import Fold, find_folds, possible_consumers, producer_factors
from quantize.engine.methods.method import Method
from quantize.engine.model.experts import ExpertBlock, Read
from quantize.engine.store.input_stats import FEWEST_TOKENS, InputStats
from quantize.source.matrices import Matrix

EXPERTS_SCORED = 4  # on how many experts the factors of the input that they share are scored
_NO_FOLD = {"all": "nothing before it can absorb a rescaling", "norms": "no norm before it can absorb a rescaling"}
_NO_DATA = f"it saw fewer than {FEWEST_TOKENS} tokens"
_NOT_FINITE = "its inputs are too large to measure"
_NO_GAIN = "no rescaling did better than none"


@dataclass(frozen=True, eq=False)
class _Site:
    """A site is a fold, in the checkpoint's names."""

    fold: Fold
    consumers: tuple[Matrix, ...]
    watched: str  # the consumer whose inputs are recorded
    weight: str | Matrix  # the producer's: a norm's tensor, or a matrix
    bias: str | None = None

    @property
    def is_within_an_expert(self) -> bool:
        return isinstance(self.weight, Matrix) and self.weight.expert is not None


@dataclass(frozen=True)
class _Factors:
    factors: Tensor
    amax: float  # of the input, once it is divided by them


class Rescale(Method):
    requirements = frozenset({Requirement.OBSERVATION, Requirement.PROBE})

    def __init__(self, run: Calibration, target: Target) -> None:
        super().__init__(run, target)
        self._ranks, self._device = run.ranks, run.compute.device
        self._folds_into_matrices = self.plan.recipe.awq.folds == "all"
        self._rescalers = {choice.chain.rescaler for choice in self.plan.choices.values()}
        self._by_tensor = {m.tensor: m for m in run.source.matrices.values() if not m.stacked and not m.tied}
        # Both are for the current layer, by the name of the matrix that is watched.
        self._sites: dict[str, _Site] = {}
        self._outcomes: dict[str, _Factors | str] = {}  # a string says why there are no factors

    def watch(self, layer: Layer) -> None:
        if layer.can_trace_early:
            self._trace(layer)
        else:
            layer.on_first_call = self._watch_candidates

    def observe(self, layer: Layer, stage: Stage) -> None:
        assert stage.expert
        site = self._sites.get(stage.expert["down"].name)
        if site and (stats := self.observers.take(self, site.watched)):
            self._outcomes[site.watched] = self._search(site, stats, stage.read)

    def prepare(self, layer: Layer) -> None:
        if not layer.can_trace_early:
            self._trace(layer)
        self.observers.pool()
        taken = [(site, self.observers.take(self, site.watched) or self._stats()) for site in self._sites.values()]
        shared = [(site, stats) for site, stats in taken if not site.is_within_an_expert]
        for _, stats in shared:
            stats.pool(self._ranks, self._device)
        for site, stats in shared[self._ranks.rank :: self._ranks.size]:
            self._outcomes[site.watched] = self._search(site, stats, layer.run.read)
        outcomes = {name: outcome for part in self._ranks.gather(self._outcomes) for name, outcome in part.items()}
        for matrix in self._wanting(layer):
            self._skip(layer, matrix, _NO_FOLD[self.plan.recipe.awq.folds])
        for name, site in self._sites.items():
            self._adopt(layer, site, outcomes.get(name, _NO_DATA))
        self._sites, self._outcomes = {}, {}

    def refine(self, layer: Layer) -> None:
        """Write the unquantized matrices that the folds have changed."""
        source, rescaling = self.plan.source, layer.rescaling
        for name in sorted((rescaling.columns.keys() | rescaling.rows.keys()) - self.plan.choices.keys()):
            matrix = source.matrices[name]
            values = rescaling.apply(matrix, source.read(matrix), self._device)
            layer.rewrite(matrix.tensor, values.T if matrix.transposed else values)

    def _wants(self, matrix: Matrix) -> bool:
        return matrix.name in self.plan.choices and self.plan.choices[matrix.name].chain.folds

    def _spoils_codes(self, site: _Site) -> bool:
        """Tell whether the fold would change a matrix that asks for none, and that can keep the source's codes."""
        touched = (m for m in (*site.consumers, site.weight) if isinstance(m, Matrix) and m.name in self.plan.choices)
        return any(not self._wants(m) and self.plan.may_keep_codes(self.plan.groups[m.group]) for m in touched)

    def _chain(self, site: _Site) -> Chain:
        """Return the chain of a site. Where its consumers' rules differ, the first decides."""
        return next(self.plan.choices[matrix.name].chain for matrix in site.consumers if self._wants(matrix))

    def _stats(self) -> InputStats:
        keeps = smooth.TOKENS_SCORED if SMOOTH in self._rescalers else 0
        return InputStats(diagonal=AWQ not in self._rescalers, keeps=keeps)

    def _skip(self, layer: Layer, matrix: Matrix, reason: str) -> None:
        layer.skip(matrix, str(self.plan.choices[matrix.name].chain.rescaler), reason)

    def _wanting(self, layer: Layer) -> list[Matrix]:
        return [matrix for group in layer.groups.values() for matrix in group if self._wants(matrix)]

    def _watch_candidates(self, prefix: str, module: nn.Module, probe: Probe) -> None:
        for name in possible_consumers(module, probe, self._folds_into_matrices):
            self.observers.watch(self, prefix + name.removesuffix(".weight"), self._stats())

    def _trace(self, layer: Layer) -> None:
        """Find the layer's folds, and have their inputs recorded."""
        for traced in layer.traceables() if self._wanting(layer) else ():
            folds = []
            if traced.probes:
                folds = find_folds(traced.module, traced.probes, traced.blocks, self._folds_into_matrices)
            parts = self._ranks.gather([_moved(fold, "cpu") for fold in folds])
            sites = [self._translate(_moved(fold, self._device), traced) for part in parts for fold in part]
            sites += self._within_experts(layer.block) if layer.block and self._folds_into_matrices else ()
            for site in sites:
                if site and any(map(self._wants, site.consumers)) and not self._spoils_codes(site):
                    self.observers.watch(self, site.watched, self._stats())
                    self._sites[site.watched] = site

    def _translate(self, fold: Fold, traced: Traceable) -> _Site | None:
        """Put a fold in the checkpoint's names. Return None if one of its tensors cannot be rewritten."""
        layer, tensors, blocks = traced.module, traced.tensors, traced.blocks
        weight, bias = (tensors.get(f"{fold.producer}.{leaf}") for leaf in ("weight", "bias"))
        dense = [self._by_tensor.get(tensors.get(name, "")) for name in fold.consumers]
        experts = [expert for name in fold.experts for expert in blocks[layer.get_submodule(name)].experts]
        routed = [matrix for expert in experts for projection, matrix in expert.items() if projection != "down"]
        watched = next((matrix.name for matrix in dense if matrix and matrix.name in traced.hooked), None)
        has_bias = getattr(layer.get_submodule(fold.producer), "bias", None) is not None
        if not (weight and watched and all(dense)) or has_bias != bool(bias):
            return None
        if any(matrix.name not in self.plan.choices for matrix in routed):
            return None
        consumers = (*filter(None, dense), *routed)
        if fold.rows is None:
            return _Site(fold, consumers, watched, weight, bias)
        producer = self._by_tensor.get(weight)
        # Rescaled values would spoil the one scale of a quantized KV cache.
        if not producer or (producer.role == "attention" and self.plan.recipe.kv_cache != "none"):
            return None
        return _Site(fold, consumers, watched, producer, bias)

    def _within_experts(self, block: ExpertBlock) -> Iterator[_Site]:
        """Yield a site for each expert: its up_proj can take its down_proj's factors, if the gating is linear in it."""
        width = block.experts[0]["up"].shape[0]
        gate, up = torch.randn(2, 8, width, generator=torch.Generator().manual_seed(0)).to(self._device)

        def gated(scale: float) -> Tensor:
            return block.hidden(0, up, lambda matrix, x: x * scale if matrix is block.experts[0]["up"] else gate)

        if not torch.allclose(gated(1024.0), gated(1.0) * 1024.0):
            return
        fold = Fold("", (), rows=torch.arange(width, device=self._device))
        whole = (expert for expert in block.experts if expert["up"].name in self.plan.choices)
        yield from (_Site(fold, (expert["down"],), expert["down"].name, expert["up"]) for expert in whole)

    def _search(self, site: _Site, stats: InputStats, read: Read) -> _Factors | str:
        if not stats.moments or stats.peaks is None or stats.moments.tokens < FEWEST_TOKENS:
            return _NO_DATA
        if not stats.moments.second.isfinite().all():
            return _NOT_FINITE
        chain, consumers = self._chain(site), self._scored(site, read)
        if chain.rescaler == AWQ:
            factors = awq.search(consumers, stats.moments, chain.last, self._storable(site))
        else:
            assert stats.kept
            factors = smooth.search(consumers, stats.kept[1], chain.last, self._storable(site))
        return _NO_GAIN if factors is None else _Factors(factors.cpu(), (stats.peaks / factors).max().item())

    def _adopt(self, layer: Layer, site: _Site, outcome: _Factors | str) -> None:
        if isinstance(outcome, str):
            for matrix in filter(self._wants, site.consumers):
                self._skip(layer, matrix, outcome)
            return
        divisors = factors = outcome.factors.to(self._device)
        method = str(self._chain(site).rescaler)
        for matrix in filter(self._wants, site.consumers):
            self._skip(layer, matrix, f"it shares its input with matrices whose factors {method} chose")
        for matrix in site.consumers:
            layer.rescaling.columns[matrix.name] = factors
            layer.skipped.get(matrix.name, {}).pop(method, None)
            self.observers.set_amax(matrix.name, outcome.amax)
        if isinstance(site.weight, Matrix):
            divisors = producer_factors(site.fold, factors, site.weight.shape[0])
            layer.rescaling.rows[site.weight.name] = divisors
        else:
            layer.rewrite(site.weight, (self._read(site.weight) + site.fold.offset) / factors - site.fold.offset)
        if site.bias:
            layer.rewrite(site.bias, self._read(site.bias) / divisors)

    def _scored(self, site: _Site, read: Read) -> list[awq.Consumer]:
        """Return the quantized consumers that factors are scored on. The busiest few experts stand for all."""
        chosen = [matrix for matrix in site.consumers if matrix.name in self.plan.choices]
        tokens = {m.parent: self.observers.tokens[m.name].total() for m in chosen if m.expert}
        busiest = sorted(tokens, key=lambda expert: -tokens[expert])[:EXPERTS_SCORED]
        importance = {m: 1 / len(busiest) if m.expert else 1 for m in chosen if not m.expert or m.parent in busiest}
        choices = self.plan.choices
        return [awq.Consumer(read(m).to(self._device), choices[m.name].scheme, importance[m]) for m in importance]

    def _storable(self, site: _Site) -> Callable[[Tensor], Tensor]:
        if isinstance(site.weight, Matrix):
            assert site.fold.rows is not None
            return partial(_shared_by_row, site.fold.rows)
        dtype = self.plan.source.tensors[site.weight].dtype
        return partial(_exact_in_norm, self._read(site.weight), site.fold.offset, dtype)

    def _read(self, name: str) -> Tensor:
        return self.plan.source.tensors[name].read().to(self._device, torch.float32)


def _moved(fold: Fold, device: torch.device | str) -> Fold:
    return fold if fold.rows is None else replace(fold, rows=fold.rows.to(device))


def _shared_by_row(rows: Tensor, factors: Tensor) -> Tensor:
    """Give the channels that one row of the producer makes the geometric mean of their factors."""
    means = factors.new_zeros(int(rows.max()) + 1).scatter_reduce_(0, rows, factors.log(), "mean", include_self=False)
    return means[rows].exp()


def _exact_in_norm(weight: Tensor, offset: float, dtype: torch.dtype, factors: Tensor) -> Tensor:
    """Return the nearest factors that the norm's own dtype can undo without rounding."""
    gain = weight + offset
    exact = gain / ((gain / factors - offset).to(dtype).float() + offset)
    return torch.where(exact.isfinite() & (exact > 0), exact, 1.0)
