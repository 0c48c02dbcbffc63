"""An MoE block's tokens, gathered from every batch and rank, and the sum of what its experts make of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from quantize.engine.lockstep import Call
from quantize.engine.ranks import ALONE, Team
from quantize.engine.shelf import Shelf

_ROWS_AT_ONCE = 2048
_ROWS_PER_EXPERT = 256  # reading and encoding an expert take about as long as running it on this many tokens


@dataclass(frozen=True)
class Share:
    """The tokens routed to one expert: their rows among all tokens, and their routing weights [rows, 1]."""

    rows: Tensor
    weights: Tensor

    def chunks(self) -> Iterator["Share"]:
        for start in range(0, len(self.rows), _ROWS_AT_ONCE):
            yield Share(self.rows[start : start + _ROWS_AT_ONCE], self.weights[start : start + _ROWS_AT_ONCE])


@dataclass(frozen=True)
class _Picks:
    """One call's routing: for each pick, its row, its expert and its weight."""

    rank: int
    shape: torch.Size
    rows: Tensor
    experts: Tensor
    weights: Tensor


class Routed:
    """Each expert sees the same rows in the same order on any number of ranks, so its products have the same bits."""

    def __init__(
        self, calls: Mapping[int, Call], count: int, shelf: Shelf, like: Tensor, team: Team = ALONE, exact: bool = True
    ) -> None:
        """`like` has the inputs' dtype and device. An `exact` sum is in float64, where order makes no difference."""
        self._team, self._dtype = team, like.dtype
        own = {job: _picks(call.values, count, team.rank) for job, call in calls.items()}
        self.counts = {job: torch.bincount(one.experts, minlength=count).tolist() for job, one in own.items()}
        self._picks = dict(sorted((job, one) for part in team.gather(own) for job, one in part.items()))
        picks = list(self._picks.values())
        bounds = [0, *accumulate(one.shape[:-1].numel() for one in picks)]
        self.spans = dict(zip(self._picks, map(slice, bounds, bounds[1:]), strict=True))

        shape = (bounds[-1], picks[0].shape[-1])
        self.inputs = shelf.rows(shape, like.dtype, like.device)
        self._sums = shelf.rows(shape, torch.float64 if exact else like.dtype, like.device)
        for job, span in self.spans.items():
            with self.inputs.part(span) as values:
                if job in calls:
                    values.copy_(calls[job].values[0].flatten(0, -2))
                team.copy(values, self._picks[job].rank)

        experts = torch.cat([one.experts for one in picks])
        order, sizes = experts.argsort(stable=True), torch.bincount(experts, minlength=count).tolist()
        rows = torch.cat([one.rows + start for one, start in zip(picks, bounds, strict=False)])[order]
        weights = torch.cat([one.weights for one in picks])[order, None]
        self.shares = list(map(Share, rows.to(like.device).split(sizes), weights.to(like.device).split(sizes)))

    def own_experts(self) -> list[int]:
        """Those that this rank runs."""
        return self._team.mine(range(len(self.shares)), lambda index: len(self.shares[index].rows) + _ROWS_PER_EXPERT)

    def add(self, share: Share, output: Tensor) -> None:
        self._sums.add(share.rows, output * share.weights)

    def total(self) -> None:
        """Once every rank has run its experts: bring each call's sums to the rank that it waits on."""
        for job, span in self.spans.items() if self._team.size > 1 else ():
            with self._sums.part(span) as values:
                self._team.add(values, self._picks[job].rank)

    def outputs(self) -> Iterator[tuple[int, Tensor]]:
        """This rank's calls, each with the block's output."""
        for job in self.counts:
            with self._sums.part(self.spans[job]) as values:
                output = values.to(self._dtype, copy=True).view(self._picks[job].shape)
            yield job, output


def _picks(values: Sequence[Tensor], count: int, rank: int) -> _Picks:
    inputs = values[0]
    if len(values) == 1:
        # Llama 4 gives every expert a scaled copy of every token, which is zero where it is not routed.
        rows = inputs.any(dim=-1).nonzero()[:, 0].cpu()
        return _Picks(
            rank, inputs.shape, rows, rows // (len(inputs) // count), torch.ones(len(rows), dtype=inputs.dtype)
        )
    experts, weights = (values[index].flatten().to("cpu", copy=True) for index in (1, 2))
    return _Picks(rank, inputs.shape, torch.arange(len(experts)) // values[1].shape[-1], experts, weights)
