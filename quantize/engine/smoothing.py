"""AWQ in a model: picks the factors of each fold, and rescales the tensors that it touches.

The running model is never changed. Matrices are rescaled on their way to the encoder, and the rest go to the sink.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from calibrators import awq
from quantize.engine.experts import ExpertBlock, Read
from quantize.engine.folding import Fold, Probe, find_folds, producer_factors
from quantize.engine.ranks import Team
from quantize.engine.record import Record, Sink
from quantize.engine.statistics import Seen, Statistics
from quantize.planning.plan import Plan
from quantize.source.matrices import Matrix

FEWEST_TOKENS = 32
_EXPERTS_SCORED = 4
_NO_FOLD = {"all": "nothing before it can absorb a rescaling", "norms": "no norm before it can absorb a rescaling"}
_NO_DATA = f"it saw fewer than {FEWEST_TOKENS} tokens"
_NOT_FINITE = "its inputs are too large to measure"
_NO_GAIN = "no rescaling did better than none"


@dataclass(frozen=True, eq=False)
class _Group:
    """A fold, in the checkpoint's names."""

    fold: Fold
    consumers: tuple[Matrix, ...]
    watched: str  # the consumer whose inputs are recorded
    weight: str | Matrix  # the producer's: a norm's tensor, or a matrix
    bias: str | None = None

    @property
    def is_within_an_expert(self) -> bool:
        """It is then the business of the rank that runs the expert alone."""
        return isinstance(self.weight, Matrix) and self.weight.expert is not None


class Smoother:
    def __init__(
        self, plan: Plan, statistics: Statistics, sink: Sink, record: Record, device: torch.device, team: Team
    ) -> None:
        self._team = team
        self._plan, self._statistics, self._sink, self._record, self._device = plan, statistics, sink, record, device
        self._by_tensor = {m.tensor: m for m in plan.source.matrices.values() if not m.stacked and not m.tied}
        self._pending: dict[str, list[_Group]] = defaultdict(list)  # by each matrix that a group would change
        self._columns: dict[str, Tensor] = {}
        self._rows: dict[str, Tensor] = {}
        self._reasons: dict[str, str] = {}

    def wants(self, matrices: Iterable[Matrix]) -> bool:
        return any(
            matrix.name in self._plan.choices and self._plan.choices[matrix.name].chain.folds for matrix in matrices
        )

    def trace(
        self,
        layer: nn.Module,
        probes: Sequence[Probe],
        tensors: Mapping[str, str],
        blocks: Mapping[nn.Module, ExpertBlock],
        tapped: Collection[str],
    ) -> None:
        """Find a layer's folds, and have their inputs recorded. `tensors` maps its parameters to the checkpoint's.

        One rank has probes.
        """
        linear = self._plan.recipe.awq.folds == "all"
        with self._statistics.paused():
            found = find_folds(layer, probes, blocks, linear) if probes else []
        parts = self._team.gather([_moved(fold, "cpu") for fold in found])
        folds = [_moved(fold, self._device) for part in parts for fold in part]
        groups = [self._translate(fold, layer, tensors, blocks, tapped) for fold in folds]
        for block in (blocks[module] for module in layer.modules() if module in blocks and linear):
            groups += self._within_experts(block)
        for group in groups:
            if group and self.wants(group.consumers):
                self._statistics.watch(group.watched)
                for matrix in (*group.consumers, group.weight):
                    if isinstance(matrix, Matrix):
                        self._pending[matrix.name].append(group)

    def rescaled(self, matrix: Matrix, read: Read) -> Tensor:
        """The weight to quantize. Its folds must have been settled, but for those within an expert."""
        self.settle_expert(matrix, read)
        return self._apply(matrix, read(matrix))

    def undone(self, matrix: Matrix, weight: Tensor) -> Tensor:
        """The inverse of `rescaled`."""
        columns, rows = self._columns.get(matrix.name), self._rows.get(matrix.name)
        weight = weight if columns is None else weight / columns
        return weight if rows is None else weight * rows[:, None]

    def factors(self, matrix: Matrix) -> Tensor | None:
        """What the matrix's input is divided by."""
        return self._columns.get(matrix.name)

    def reason(self, matrix: Matrix) -> str:
        """Why a matrix that asked for AWQ was not rescaled."""
        return self._reasons.get(matrix.name, _NO_FOLD[self._plan.recipe.awq.folds])

    def flush(self) -> None:
        """Write the unquantized matrices that the folds so far have changed, and forget the factors."""
        source = self._plan.source
        for name in sorted((self._columns.keys() | self._rows.keys()) - self._plan.choices.keys()):
            matrix = source.matrices[name]
            values = self._apply(matrix, source.read(matrix))
            self._write(matrix.tensor, values.T if matrix.transposed else values)
        for state in (self._columns, self._rows, self._pending, self._reasons):
            state.clear()

    def _translate(
        self,
        fold: Fold,
        layer: nn.Module,
        tensors: Mapping[str, str],
        blocks: Mapping[nn.Module, ExpertBlock],
        tapped: Collection[str],
    ) -> _Group | None:
        """None if a tensor of the fold cannot be rewritten."""
        weight, bias = (tensors.get(f"{fold.producer}.{leaf}") for leaf in ("weight", "bias"))
        dense = [self._by_tensor.get(tensors.get(name, "")) for name in fold.consumers]
        experts = [expert for name in fold.experts for expert in blocks[layer.get_submodule(name)].experts]
        routed = [matrix for expert in experts for projection, matrix in expert.items() if projection != "down"]
        watched = next((matrix.name for matrix in dense if matrix and matrix.name in tapped), None)
        has_bias = getattr(layer.get_submodule(fold.producer), "bias", None) is not None
        if not (weight and watched and all(dense)) or has_bias != bool(bias):
            return None
        if any(matrix.name not in self._plan.choices for matrix in routed):
            return None
        consumers = (*filter(None, dense), *routed)
        if fold.rows is None:
            return _Group(fold, consumers, watched, weight, bias)
        producer = self._by_tensor.get(weight)
        # Rescaled values would spoil the one scale of a quantized KV cache.
        if not producer or (producer.role == "attention" and self._plan.recipe.kv_cache != "none"):
            return None
        return _Group(fold, consumers, watched, producer, bias)

    def _within_experts(self, block: ExpertBlock) -> list[_Group | None]:
        """Each expert's up_proj can take its down_proj's factors, if the gating is linear in it."""
        width = block.experts[0]["up"].shape[0]
        gate, up = torch.randn(2, 8, width, generator=torch.Generator().manual_seed(0)).to(self._device)

        def gated(scale: float) -> Tensor:
            return block.hidden(0, up, lambda matrix, x: x * scale if matrix is block.experts[0]["up"] else gate)

        if not torch.allclose(gated(1024.0), gated(1.0) * 1024.0):
            return []
        fold = Fold("", (), rows=torch.arange(width, device=self._device))
        whole = (expert for expert in block.experts if expert["up"].name in self._plan.choices)
        return [_Group(fold, (expert["down"],), expert["down"].name, expert["up"]) for expert in whole]

    def settle(self, matrices: Iterable[Matrix]) -> None:
        """With all ranks, pick the factors of the folds that involve these matrices. All the data has passed them."""
        self._statistics.pool()
        groups = (group for matrix in matrices for group in self._pending.get(matrix.name, ()))
        due = []
        for group in dict.fromkeys(group for group in groups if not group.is_within_an_expert):
            if seen := self._statistics.take(group.watched):
                seen.pool(self._team, self._device)
                due.append((group, seen))
        found = self._team.map(lambda one: self._search(*one, self._plan.source.read), due)
        for (group, seen), outcome in zip(due, found, strict=True):
            self._adopt(group, seen.peaks, outcome)

    def settle_expert(self, matrix: Matrix, read: Read) -> None:
        for group in self._pending.get(matrix.name, ()):
            if group.is_within_an_expert and (seen := self._statistics.take(group.watched)):
                self._adopt(group, seen.peaks, self._search(group, seen, read))

    def _search(self, group: _Group, seen: Seen, read: Read) -> Tensor | str:
        """The factors, or why there are none."""
        if not seen.moments or seen.moments.tokens < FEWEST_TOKENS:
            return _NO_DATA
        if not seen.moments.second.isfinite().all():
            return _NOT_FINITE
        last = next(self._plan.choices[m.name].chain.last for m in group.consumers if self.wants([m]))
        factors = awq.search(self._scored(group, read), seen.moments, last, self._storable(group))
        return _NO_GAIN if factors is None else factors.cpu()

    def _adopt(self, group: _Group, peaks: Tensor | None, outcome: Tensor | str) -> None:
        if isinstance(outcome, str):
            self._reasons |= {matrix.name: outcome for matrix in group.consumers}
            return
        assert peaks is not None
        factors = outcome.to(self._device)
        for matrix in group.consumers:
            self._columns[matrix.name] = factors
            self._statistics.fix_amax(matrix.name, (peaks / factors).max().item())
        if isinstance(group.weight, Matrix):
            divisors = self._rows[group.weight.name] = producer_factors(group.fold, factors, group.weight.shape[0])
        else:
            divisors = factors
            self._write(group.weight, (self._read(group.weight) + group.fold.offset) / factors - group.fold.offset)
        if group.bias:
            self._write(group.bias, self._read(group.bias) / divisors)

    def _scored(self, group: _Group, read: Read) -> list[awq.Consumer]:
        """The quantized consumers. The busiest few experts stand for all."""
        chosen = [matrix for matrix in group.consumers if matrix.name in self._plan.choices]
        tokens = {m.parent: self._statistics.tokens[m.name].total() for m in chosen if m.expert}
        busiest = sorted(tokens, key=lambda expert: -tokens[expert])[:_EXPERTS_SCORED]
        return [
            awq.Consumer(
                read(m).to(self._device), self._plan.choices[m.name].scheme, 1 / len(busiest) if m.expert else 1
            )
            for m in chosen
            if not m.expert or m.parent in busiest
        ]

    def _storable(self, group: _Group) -> Callable[[Tensor], Tensor]:
        if isinstance(group.weight, Matrix):
            assert group.fold.rows is not None
            return partial(_shared_by_row, group.fold.rows)
        dtype = self._plan.source.tensors[group.weight].dtype
        return partial(_exact_in_norm, self._read(group.weight), group.fold.offset, dtype)

    def _apply(self, matrix: Matrix, weight: Tensor) -> Tensor:
        columns, rows = self._columns.get(matrix.name), self._rows.get(matrix.name)
        if columns is None and rows is None:
            return weight
        values = weight.to(self._device, torch.float32)
        values = values if columns is None else values * columns
        return (values if rows is None else values / rows[:, None]).to(weight.dtype)

    def _read(self, name: str) -> Tensor:
        return self._plan.source.tensors[name].read().to(self._device, torch.float32)

    def _write(self, name: str, values: Tensor) -> None:
        if self._team.leads:
            self._sink.tensor(name, values.to(self._plan.source.tensors[name].dtype))
            self._record.rescaled.append(name)


def _moved(fold: Fold, device: torch.device | str) -> Fold:
    return fold if fold.rows is None else replace(fold, rows=fold.rows.to(device))


def _shared_by_row(rows: Tensor, factors: Tensor) -> Tensor:
    """Channels that one row of the producer makes get the geometric mean of their factors."""
    return (
        factors.new_zeros(int(rows.max()) + 1)
        .scatter_reduce_(0, rows, factors.log(), "mean", include_self=False)[rows]
        .exp()
    )


def _exact_in_norm(weight: Tensor, offset: float, dtype: torch.dtype, factors: Tensor) -> Tensor:
    """The nearest factors that the norm's own dtype can undo without rounding."""
    gain = weight + offset
    exact = gain / ((gain / factors - offset).to(dtype).float() + offset)
    return torch.where(exact.isfinite() & (exact > 0), exact, 1.0)
