"""Sends an MoE block's tokens to the ranks that run their experts, and sums what comes back.

Tokens and sums stay on the rank of their batch. On any number of ranks, each expert sees the same rows in the same
order, and a token's outputs are added in float32 in the order of their experts, so the result has the same bits.

Every pick adds to the sums, so they are the last thing to leave a GPU: layers' inputs, and then the tokens, go first.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from quantize.engine.model.experts import scattered
from quantize.engine.model.kinds import Routing
from quantize.engine.ranks import Communicator, Transfer
from quantize.engine.store.activations import ActivationStore
from quantize.engine.store.rows import Rows
from quantize.source.tensors import moved

_ROWS_AT_ONCE = 2048
_ROWS_PER_EXPERT = 256  # reading and encoding an expert take about as long as running it on this many tokens
_WAVE, _WAVE_BYTES = 8, 2**32  # a rank gets the tokens of about this many experts in one exchange, if they fit in this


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
        """Add the expert's output to its tokens' sums. `output` may be overwritten."""
        self._add(self.rows, output.float().mul_(self.weights))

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
        owners: Sequence[int] | None = None,
        at_once: int = 1,
    ) -> None:
        """`calls` has each batch's routing, in order. `empty` is [0, in]. `source` is the source stream's dispatch.

        `owners` gives each expert's rank. Without it, the work is shared evenly. A dispatch with a `source` sends each
        expert where that does, and `at_once` of those may be under way together.
        """
        self._ranks, self._empty, self._source, self._store = ranks, empty, source, store
        self.calls: dict[int, _Call] = {}
        index = empty.new_empty(0, dtype=torch.long)
        picks, counted = [(index, index, empty.new_empty(0, dtype=torch.float32))], [index]

        def parts() -> Iterator[Tensor]:
            start = 0
            for batch, routing in calls:
                self.calls[batch] = _Call(slice(start, start + len(routing.x)), routing.positions, routing.shape)
                experts = routing.experts.long()
                # bincount would wait for a GPU.
                counted.append(index.new_zeros(count).scatter_add_(0, experts, torch.ones_like(experts)))
                picks.append((routing.rows + start, experts, routing.weights.float()))
                start += len(routing.x)
                yield routing.x.to(empty.dtype)

        self._inputs = store.concatenate(parts(), empty, spare=torch.float32.itemsize)
        self._sums: Rows | None = store.zeros((len(self._inputs), empty.shape[1]), torch.float32, empty.device)
        self._key, self._following = object(), dict(pairwise(self.calls))
        counts = torch.cat(counted).cpu().view(-1, count)
        self.counts: dict[int, list[int]] = dict(zip(self.calls, counts.tolist(), strict=True))  # by batch, and expert
        rows, experts, weights = map(torch.cat, zip(*picks, strict=True))
        order, sizes = experts.argsort(stable=True), counts.sum(0).tolist()
        self._rows, self._weights = rows[order].split(sizes), weights[order, None].split(sizes)
        self._source_rows = None if source is None else self._rows_in(source)
        self._lacks_source_rows = self._source_rows is not None and bool((self._source_rows < 0).any())
        self._counts_by_rank: list[tuple[Tensor, Tensor]] = []  # its batches, and [batches, experts] counts
        for part in ranks.gather(self.counts):
            counts = torch.tensor([*part.values()], dtype=torch.long).view(-1, count)
            self._counts_by_rank.append((torch.tensor(list(part), dtype=torch.long), counts))
        totals = torch.cat([counts for _, counts in self._counts_by_rank]).sum(0).tolist()
        self._waves: list[list[list[int]]] = source._waves if source else self._plan_waves(totals, owners, at_once)
        self.local_experts = [index for wave in self._waves for index in wave[ranks.rank]]
        self.is_called = any(len(batches) for batches, _ in self._counts_by_rank)  # by any batch of any rank

    def inputs(self, batch: int) -> Tensor:
        return self._inputs.span(self.calls[batch].span, self._empty.dtype)

    def source_inputs(self, batch: int) -> Tensor:
        span = self.calls[batch].span
        return self._take_source(torch.arange(span.start, span.stop, device=self._empty.device))

    def output(self, batch: int) -> Tensor:
        """Return the block's output for a batch, after `waves` has been exhausted."""
        with self._store.borrow((self._key, batch)) as rows:
            self._store.prefetch((self._key, self._following.get(batch)))
            return scattered(rows.clone(), self.calls[batch].positions, self.calls[batch].shape)

    def waves(self) -> Iterator[Iterator[ExpertBatch]]:
        """Yield for each exchange the tokens of each of this rank's experts. Every rank must exhaust them all.

        What is added to them counts the first time only.
        """
        if self._ranks.size == 1:
            picks = enumerate(zip(self._rows, self._weights, strict=True))
            yield (ExpertBatch(index, *own, self._inputs.take, self._take_source, self._add) for index, own in picks)
        else:
            yield from self._exchanged()
        if (sums := self._sums) is not None:
            self._sums = None
            for batch, call in self.calls.items():
                self._store.put((self._key, batch), sums.span(call.span, self._empty.dtype))
                weakref.finalize(self, self._store.drop, (self._key, batch))

    def _add(self, rows: Tensor, values: Tensor) -> None:
        if self._sums is not None:
            self._sums.add(rows, values)

    def _plan_waves(self, totals: Sequence[int], given: Sequence[int] | None, at_once: int) -> list[list[list[int]]]:
        """Return each rank's experts for each exchange. A wave takes the next experts, so sums keep their order."""
        ranks, row_bytes = self._ranks, self._empty.shape[1] * self._empty.itemsize
        size = ranks.size * max(1, min(_WAVE, _WAVE_BYTES // (at_once * row_bytes * max(*totals, 1))))
        waves = []
        for start in range(0, len(totals), size):
            costs = [total + _ROWS_PER_EXPERT for total in totals[start : start + size]]
            owners = given[start : start + len(costs)] if given else ranks.owners(costs)
            waves.append([[i for i, owner in enumerate(owners, start) if owner == rank] for rank in range(ranks.size)])
        return waves

    def _exchanged(self) -> Iterator[Iterator[ExpertBatch]]:
        """Send each wave's tokens out, together with the outputs of the wave before."""
        back: list[Transfer] = []
        sent: list[int] = []
        for wave in self._waves:
            out = self._outgoing(wave)
            *returned, received = self._ranks.exchange([*back, out])
            for outputs in returned:
                self._add_returned(sent, outputs)
            outputs = received.new_zeros(len(received), self._empty.shape[1], dtype=torch.float32)
            back, sent = [Transfer(outputs, out.incoming, out.outgoing)], [i for of_rank in wave for i in of_rank]
            del out, returned
            yield self._received(wave[self._ranks.rank], received, outputs)
        self._add_returned(sent, self._ranks.exchange(back)[0])

    def _add_returned(self, experts: Sequence[int], outputs: Tensor) -> None:
        by_expert = dict(zip(experts, outputs.split([len(self._rows[index]) for index in experts]), strict=True))
        for index in sorted(experts):
            self._add(self._rows[index], by_expert[index])

    def _outgoing(self, wave: Sequence[Sequence[int]]) -> Transfer:
        """Build a wave's rows: each is a token, then the source's if there is one, then its routing weight's bits."""
        experts = [index for of_rank in wave for index in of_rank]
        rows = torch.cat([self._rows[index] for index in experts])
        weights = torch.cat([self._weights[index] for index in experts])
        columns = [self._inputs.take(rows), *([self._take_source(rows)] if self._source else [])]
        outgoing = [sum(len(self._rows[index]) for index in of_rank) for of_rank in wave]
        incoming = [int(counts[:, list(wave[self._ranks.rank])].sum()) for _, counts in self._counts_by_rank]
        return Transfer(torch.cat([*columns, weights.view(self._empty.dtype)], 1), outgoing, incoming)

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
            rows = moved(torch.cat(places[of_expert])[order.argsort(stable=True)], received.device)
            takes = partial(x.index_select, 0), partial(exact.index_select, 0)
            yield ExpertBatch(index, rows, weights[rows], *takes, partial(_put, outputs))

    def _take_source(self, rows: Tensor) -> Tensor:
        """Return these rows in the source stream. A token that it did not bring to the block stands for itself."""
        if self._source is None or self._source_rows is None or not len(self._source._inputs):
            return self._inputs.take(rows)
        theirs = self._source_rows[rows]
        exact = self._source._inputs.take(theirs.clamp(min=0))
        return torch.where(theirs[:, None] < 0, self._inputs.take(rows), exact) if self._lacks_source_rows else exact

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
