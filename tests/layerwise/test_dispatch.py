"""Experts' outputs add up to the same bits on any number of ranks, here threads, and under any limit."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from quantize.engine.model.kinds import ModelKind
from quantize.engine.passes.dispatch import TokenDispatch
from quantize.engine.ranks import ALONE, Communicator
from quantize.engine.store.activations import ActivationStore

EXPERTS, PICKED, BATCHES, TOKENS, WIDTH = 40, 6, 4, 32, 64


class ThreadRank(Communicator):
    def __init__(self, rank, slots, barrier):
        self.rank, self.size, self._slots, self._barrier = rank, len(slots), slots, barrier

    def gather(self, value):
        self._slots[self.rank] = value
        self._barrier.wait()
        values = list(self._slots)
        self._barrier.wait()
        return values

    def exchange(self, transfers):
        sent = self.gather([transfer.rows.split(transfer.outgoing) for transfer in transfers])
        return [torch.cat([parts[self.rank] for parts in by_rank]) for by_rank in zip(*sent, strict=True)]


def call(batch):
    generator = torch.Generator().manual_seed(batch)
    weights, experts = torch.rand(TOKENS, EXPERTS, generator=generator).topk(PICKED)
    return torch.randn(TOKENS, WIDTH, generator=generator), experts, weights


def outputs(ranks, store):
    """Expert `i` multiplies by `i + 0.1`."""
    mine = range(BATCHES)[ranks.rank :: ranks.size]
    calls = [(batch, ModelKind().routing(call(batch), EXPERTS)) for batch in mine]
    dispatch = TokenDispatch(calls, EXPERTS, torch.empty(0, WIDTH), store, ranks)
    for tokens in (tokens for wave in dispatch.waves() for tokens in wave):
        tokens.add(tokens.inputs() * (tokens.index + 0.1))
    return {batch: dispatch.output(batch) for batch in mine}


@pytest.mark.parametrize(("size", "limit"), [(1, 0), (2, 2**30), (3, 0), (5, 2**30)])
def test_six_experts_for_each_token_give_the_same_sums(tmp_path, size, limit):
    def on_rank(rank):
        try:
            return outputs(ThreadRank(rank, slots, barrier), ActivationStore(limit, tmp_path))
        except BaseException:
            barrier.abort()
            raise

    slots, barrier, alone = [None] * size, threading.Barrier(size), outputs(ALONE, ActivationStore())
    with ThreadPoolExecutor(size) as pool:
        shared = {batch: output for part in pool.map(on_rank, range(size)) for batch, output in part.items()}
    for batch in range(BATCHES):
        x, experts, weights = call(batch)
        torch.testing.assert_close(alone[batch], x * ((experts + 0.1) * weights).sum(1, keepdim=True))
        assert torch.equal(shared[batch], alone[batch])
