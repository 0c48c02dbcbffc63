"""The processes that share a run. One process is a communicator of one rank, so the engine has a single path.

Every method is collective: all ranks call it, in the same order.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from quantize.errors import CheckError, QuantizeError

T = TypeVar("T")
R = TypeVar("R")

# The others wait while rank 0 writes and scores. A rank that dies is noticed by its closed connection, not by this.
_PATIENCE = timedelta(days=7)


class Transfer(NamedTuple):
    """`rows` are for each rank in turn. The counts are of rows, by rank."""

    rows: Tensor
    outgoing: list[int]
    incoming: list[int]


class Communicator:
    rank, size = 0, 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, by rank. Tensors in it must be on the CPU."""
        return [value]

    def reduce(self, tensor: Tensor) -> None:
        """Sum in place, on every rank."""

    def exchange(self, transfers: Sequence[Transfer]) -> list[Tensor]:
        """For each transfer, the rows that the ranks have sent to this one, by rank."""
        return [transfer.rows for transfer in transfers]

    def broadcast(self, tensor: Tensor, origin: int) -> None:
        """Give every rank's tensor the values that it has on `origin`."""

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error on one rank is raised on all."""
        yield

    def from_main(self, compute: Callable[[], T]) -> T:
        results: list[Any] = self.gather(compute() if self.is_main else None)
        return results[0]

    def owners(self, costs: Sequence[float]) -> list[int]:
        """A rank for each piece of work, so that the ranks' loads come out near equal. It needs no messages."""
        loads, owners = [0.0] * self.size, [0] * len(costs)
        for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
            owners[index] = loads.index(min(loads))
            loads[owners[index]] += costs[index]
        return owners

    def mine(self, items: Sequence[T], cost: Callable[[T], float]) -> list[T]:
        owners = self.owners([cost(item) for item in items])
        return [item for item, owner in zip(items, owners, strict=True) if owner == self.rank]

    def map(self, compute: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Each rank computes some of the results, and gets all."""
        parts = self.gather([compute(item) for item in items[self.rank :: self.size]])
        return [parts[index % self.size][index // self.size] for index in range(len(items))]


ALONE = Communicator()


@dataclass(frozen=True)
class _Failure:
    """Sent in place of a rank's next value, whatever the others are gathering."""

    message: str
    is_a_check: bool


class _Distributed(Communicator):
    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        # Messages go by gloo on GPUs too: unlike NCCL, it fails at once when a peer is gone.
        self._messages = dist.new_group(backend="gloo", timeout=_PATIENCE)
        self._all_know = False

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        with self._connected():
            dist.all_gather_object(values, value, self._messages)
        for failure in (value for value in values if isinstance(value, _Failure)):
            self._all_know = True
            raise (CheckError if failure.is_a_check else QuantizeError)(failure.message)
        return values

    def reduce(self, tensor: Tensor) -> None:
        self.gather(None)  # where a rank that has failed can still say so
        with self._connected():
            dist.all_reduce(tensor)

    def exchange(self, transfers: Sequence[Transfer]) -> list[Tensor]:
        received = [one.rows.new_empty(sum(one.incoming), one.rows.shape[1]) for one in transfers]
        self.gather(None)
        with self._connected():
            for transfer, rows in zip(transfers, received, strict=True):
                dist.all_to_all_single(rows, transfer.rows, transfer.incoming, transfer.outgoing)
        return received

    def broadcast(self, tensor: Tensor, origin: int) -> None:
        self.gather(None)
        with self._connected():
            dist.broadcast(tensor, origin)

    @contextmanager
    def together(self) -> Iterator[None]:
        self._all_know = False
        try:
            yield
            self.gather(None)
        except Exception as error:
            if not self._all_know:
                with suppress(QuantizeError, CheckError):
                    self.gather(_Failure(f"Rank {self.rank} failed: {error}", isinstance(error, CheckError)))
            raise

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._all_know = True
            cause = str(error).strip().partition("\n")[0].rpartition("] ")[2].partition(". ")[0]
            raise QuantizeError(
                f"Rank {self.rank} lost another rank, which has died or cannot be reached ({cause[:200]}). "
                "Finished layers are kept: run the same command again, with any number of ranks."
            ) from error


def launched_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def launched_rank() -> int:
    """This process's rank, as torchrun and `accelerate launch` set it."""
    return int(os.environ.get("RANK", 0)) if launched_ranks() > 1 else 0


@contextmanager
def unseen_ranks() -> Iterator[None]:
    """For what one rank does by itself. A library that sees the others, as ModelOpt would, waits for them for ever."""
    if launched_ranks() == 1:
        yield
        return
    world, size = dist.group.WORLD, os.environ.pop("WORLD_SIZE")
    dist.group.WORLD = None
    try:
        yield
    finally:
        dist.group.WORLD, os.environ["WORLD_SIZE"] = world, size


def join(device: torch.device) -> Communicator:
    """The ranks that a launcher started beside this process. Each gets the GPU of its local rank."""
    return _join(device.type) if launched_ranks() > 1 else ALONE


@cache
def _join(device_type: str) -> Communicator:
    from accelerate import PartialState

    if device_type == "cuda" and int(os.environ.get("LOCAL_RANK", 0)) >= torch.cuda.device_count():
        raise QuantizeError(f"This node has more ranks than its {torch.cuda.device_count()} GPUs. Start fewer.")
    PartialState(cpu=device_type == "cpu", backend="gloo" if device_type == "cpu" else "nccl", timeout=_PATIENCE)
    if not dist.is_initialized():
        raise QuantizeError("WORLD_SIZE is set, but the ranks could not be joined. Start them with torchrun.")
    return _Distributed()
