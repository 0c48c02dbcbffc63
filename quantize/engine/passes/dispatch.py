"""Sends an MoE block's tokens to the ranks that run their experts, and sums what comes back.

Tokens and sums stay on the rank of their batch. Each expert sees the same rows in the same order on any number of
ranks, so its products have the same bits, and sums are in float64, where their order makes no difference.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from quantize.engine.model.experts import scattered
from quantize.engine.model.kinds import Routing
from quantize.engine.ranks import Communicator, Transfer
from quantize.engine.store.activations import ActivationStore

_ROWS_AT_ONCE = 2048
_ROWS_PER_EXPERT = 256  # reading and encoding an expert take about as long as running it on this many tokens
_WAVE, _WAVE_BYTES = 8, 2**32  # a rank gets the tokens of this many experts in one exchange, if they fit in this


@dataclass(frozen=True)
class ExpertBatch:
    """The tokens that are routed to one expert."""

    index: int
    rows: Tensor
    weights: Tensor  # [rows, 1]
    _take: Callable[[Tensor], Tensor]
    _take_source: Callable[[Tensor], Tensor]
    _add: Callable[[Tensor, Tensor], None]

    def inputs(self) -> Tensor:
        return self._take(self.rows)

    def source_inputs(self) -> Tensor:
        """Return the same tokens in the source stream, wherever that routed them."""
        return self._take_source(self.rows)

    def add(self, output: Tensor) -> None:
        self._add(self.rows, output * self.weights)

    def chunks(self) -> Iterator["ExpertBatch"]:
        for start in range(0, len(self.rows), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            yield replace(self, rows=self.rows[part], weights=self.weights[part])


class _Call(NamedTuple):
    span: slice  # among this rank's rows
    positions: Tensor
    shape: torch.Size


class TokenDispatch:
    """A dispatch holds the inputs and summed outputs of one call to a block of experts, for all batches."""

    def __init__(
        self,
        calls: Iterable[tuple[int, Routing]],
        count: int,
        empty: Tensor,
        store: ActivationStore,
        ranks: Communicator,
        source: "TokenDispatch | None" = None,
    ) -> None:
        """`calls` has each batch's routing, in order. `empty` is [0, in]. `source` is the source stream's dispatch."""
        self._ranks, self._empty, self._source = ranks, empty, source
        self.calls: dict[int, _Call] = {}
        self.counts: dict[int, list[int]] = {}  # by batch of this rank, and expert
        index = empty.new_empty(0, dtype=torch.long)
        picks = [(index, index, empty.new_empty(0, dtype=torch.float32))]

        def parts() -> Iterator[Tensor]:
            start = 0
            for batch, routing in calls:
                self.calls[batch] = _Call(slice(start, start + len(routing.x)), routing.positions, routing.shape)
                self.counts[batch] = torch.bincount(routing.experts, minlength=count).tolist()
                picks.append((routing.rows + start, routing.experts, routing.weights.float()))
                start += len(routing.x)
                yield routing.x.to(empty.dtype)

        self._inputs = store.concatenate(parts(), empty)
        self._sums = store.zeros((len(self._inputs), empty.shape[1]), torch.float64, empty.device)
        rows, experts, weights = map(torch.cat, zip(*picks, strict=True))
        order, sizes = experts.argsort(stable=True), torch.bincount(experts, minlength=count).tolist()
        self._rows, self._weights = rows[order].split(sizes), weights[order, None].split(sizes)
        self._source_rows = None if source is None else self._rows_in(source)
        self._counts_by_rank: list[tuple[Tensor, Tensor]] = []  # its batches, and [batches, experts] counts
        for part in ranks.gather(self.counts):
            counts = torch.tensor([*part.values()], dtype=torch.long).view(-1, count)
            self._counts_by_rank.append((torch.tensor(list(part), dtype=torch.long), counts))
        self._totals = torch.cat([counts for _, counts in self._counts_by_rank]).sum(0).tolist()
        owners = ranks.owners([total + _ROWS_PER_EXPERT for total in self._totals])
        self._experts = [[index for index in range(count) if owners[index] == rank] for rank in range(ranks.size)]
        self.local_experts = self._experts[ranks.rank]
        self.is_called = any(len(batches) for batches, _ in self._counts_by_rank)  # by any batch of any rank

    def inputs(self, batch: int) -> Tensor:
        return self._inputs.span(self.calls[batch].span, self._empty.dtype)

    def source_inputs(self, batch: int) -> Tensor:
        span = self.calls[batch].span
        return self._take_source(torch.arange(span.start, span.stop, device=self._empty.device))

    def output(self, batch: int) -> Tensor:
        """Return the block's output for a batch, after `experts` has been exhausted."""
        span, positions, shape = self.calls[batch]
        return scattered(self._sums.span(span, self._empty.dtype), positions, shape)

    def experts(self) -> Iterator[ExpertBatch]:
        """Yield the tokens of each of this rank's experts. Every rank must exhaust it."""
        if self._ranks.size == 1:
            for index, (rows, weights) in enumerate(zip(self._rows, self._weights, strict=True)):
                yield ExpertBatch(index, rows, weights, self._inputs.take, self._take_source, self._sums.add)
            return
        row_bytes = self._empty.shape[1] * self._empty.itemsize
        size = max(1, min(_WAVE, _WAVE_BYTES // (row_bytes * max(*self._totals, 1))))
        back: list[Transfer] = []
        sent = self._rows[0][:0]
        for start in range(0, max(map(len, self._experts)), size):
            wave = [experts[start : start + size] for experts in self._experts]
            out, rows = self._outgoing(wave)
            *returned, received = self._ranks.exchange([*back, out])
            for outputs in returned:
                self._sums.add(sent, outputs)
            outputs = received.new_zeros(len(received), self._empty.shape[1], dtype=torch.float32)
            back, sent = [Transfer(outputs, out.incoming, out.outgoing)], rows
            del out, returned
            yield from self._received(wave[self._ranks.rank], received, outputs)
        self._sums.add(sent, self._ranks.exchange(back)[0])

    def _outgoing(self, wave: Sequence[Sequence[int]]) -> tuple[Transfer, Tensor]:
        """Build a wave's rows: each is a token, then the source's if there is one, then its routing weight's bits."""
        experts = [index for of_rank in wave for index in of_rank]
        rows = torch.cat([self._rows[index] for index in experts])
        weights = torch.cat([self._weights[index] for index in experts])
        columns = [self._inputs.take(rows), *([self._take_source(rows)] if self._source else [])]
        outgoing = [sum(len(self._rows[index]) for index in of_rank) for of_rank in wave]
        incoming = [int(counts[:, list(wave[self._ranks.rank])].sum()) for _, counts in self._counts_by_rank]
        return Transfer(torch.cat([*columns, weights.view(self._empty.dtype)], 1), outgoing, incoming), rows

    def _received(self, experts: Sequence[int], received: Tensor, outputs: Tensor) -> Iterator[ExpertBatch]:
        """Yield each expert's rows in the order of batches. They arrive by rank, then by expert, then by batch."""
        pieces = [(index, batches, counts[:, index]) for batches, counts in self._counts_by_rank for index in experts]
        places = torch.arange(len(received)).split([int(counts.sum()) for _, _, counts in pieces])
        width, streams = self._empty.shape[1], 2 if self._source else 1
        x, exact = received[:, :width], received[:, (streams - 1) * width : streams * width]
        weights = received[:, streams * width :].clone(memory_format=torch.contiguous_format).view(torch.float32)
        for position, index in enumerate(experts):
            of_expert = slice(position, None, len(experts))
            order = torch.cat([batches.repeat_interleave(counts) for _, batches, counts in pieces[of_expert]])
            rows = torch.cat(places[of_expert])[order.argsort(stable=True)].to(received.device)
            takes = partial(x.index_select, 0), partial(exact.index_select, 0)
            yield ExpertBatch(index, rows, weights[rows], *takes, partial(_put, outputs))

    def _take_source(self, rows: Tensor) -> Tensor:
        """Return these rows in the source stream. A token that it did not bring to the block stands for itself."""
        if self._source is None or self._source_rows is None or not len(self._source._inputs):
            return self._inputs.take(rows)
        theirs = self._source_rows[rows]
        exact = self._source._inputs.take(theirs.clamp(min=0))
        if (missing := theirs < 0).any():
            exact[missing] = self._inputs.take(rows[missing])
        return exact

    def _rows_in(self, source: "TokenDispatch") -> Tensor:
        """Return for each row here the row of the same token in `source`, or -1."""
        rows = self._empty.new_full((len(self._inputs),), -1, dtype=torch.long)
        for batch, ours in self.calls.items():
            if (theirs := source.calls.get(batch)) and theirs.shape == ours.shape:
                table = rows.new_full((ours.shape[:-1].numel(),), -1)
                table[theirs.positions] = torch.arange(theirs.span.start, theirs.span.stop, device=rows.device)
                rows[ours.span] = table[ours.positions]
        return rows


def _put(outputs: Tensor, rows: Tensor, values: Tensor) -> None:
    outputs.index_copy_(0, rows, values.to(outputs.dtype))
