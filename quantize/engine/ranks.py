"""The processes that share a run. One process is a communicator of one rank, so the engine has a single path."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from quantize.errors import CheckError, QuantizeError, brief, full_gpu_explained, is_full_gpu
from quantize.workers import Workers

T = TypeVar("T")

# The others wait while rank 0 works alone. A rank that dies is noticed by its closed connection, not by this.
_PATIENCE = timedelta(days=7)
# For joining, and for sending tensors, which starts only when every rank has said that it is there.
_PROMPTLY = timedelta(minutes=30)
_THREADS = "OMP_NUM_THREADS"


class Transfer(NamedTuple):
    """`rows` holds the rows for each rank in turn. The lists count the rows that go to and come from each rank."""

    rows: Tensor
    outgoing: list[int]
    incoming: list[int]


class Communicator(Workers):
    def reduce(self, tensor: Tensor) -> None:
        """Sum in place, on every rank."""

    def exchange(self, transfers: Sequence[Transfer]) -> list[Tensor]:
        """Return for each transfer the rows that the ranks have sent to this one, in the order of ranks."""
        return [transfer.rows for transfer in transfers]

    def broadcast(self, tensor: Tensor, origin: int) -> None:
        """Give every rank's tensor the values that it has on `origin`."""

    def share(self, value: T | None) -> T:
        """Return rank 0's value. It may be large: `from_main` would make room for it once for each rank."""
        assert value is not None
        return value

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise an error of one rank on all ranks. A GPU that runs out of memory is explained."""
        with full_gpu_explained():
            yield


ALONE = Communicator()


@dataclass(frozen=True)
class _Failure:
    """A rank sends this in place of its next value, whatever the others are gathering."""

    message: str
    is_a_check: bool


class _Distributed(Communicator):
    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        # Messages go by gloo on GPUs too: unlike NCCL, it fails at once when a peer is gone.
        with _reachable():
            dist.new_group(backend="gloo", timeout=_PROMPTLY)  # a trial, since the next would try for days
            self._messages = dist.new_group(backend="gloo", timeout=_PATIENCE)
        self._all_know = False

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        self._all_know = False
        with self._connected():
            dist.all_gather_object(values, value, self._messages)
        for failure in (value for value in values if isinstance(value, _Failure)):
            self._all_know = True
            raise (CheckError if failure.is_a_check else QuantizeError)(failure.message)
        return values

    def reduce(self, tensor: Tensor) -> None:
        self.gather(None)  # where a rank that has failed can still say so
        with self._connected(tensor.is_cuda):
            dist.all_reduce(tensor)

    def exchange(self, transfers: Sequence[Transfer]) -> list[Tensor]:
        received = [sent.rows.new_empty(sum(sent.incoming), sent.rows.shape[1]) for sent in transfers]
        self.gather(None)
        with self._connected(any(rows.is_cuda for rows in received)):
            for transfer, rows in zip(transfers, received, strict=True):
                dist.all_to_all_single(rows, transfer.rows, transfer.incoming, transfer.outgoing)
        return received

    def broadcast(self, tensor: Tensor, origin: int) -> None:
        self.gather(None)
        with self._connected(tensor.is_cuda):
            dist.broadcast(tensor, origin)

    def share(self, value: T | None) -> T:
        values: list[Any] = [value]
        self.gather(None)
        with self._connected():
            dist.broadcast_object_list(values, 0, self._messages)
        return values[0]

    @contextmanager
    def together(self) -> Iterator[None]:
        self._all_know = False
        try:
            with super().together():
                yield
            self.gather(None)
        except Exception as error:
            if not self._all_know:
                with suppress(QuantizeError, CheckError):
                    self.gather(_Failure(f"Rank {self.rank} failed: {error}", isinstance(error, CheckError)))
            raise

    @contextmanager
    def _connected(self, by_nccl: bool = False) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._all_know = True  # or they will, when this rank's connections close
            if is_full_gpu(error):
                raise
            if by_nccl:
                fault = f"NCCL failed on rank {self.rank} ({_in_one_line(error)}). NCCL_DEBUG=INFO shows more."
            else:
                cause = str(error).strip().partition("\n")[0].rpartition("] ")[2].partition(". ")[0]
                fault = f"Rank {self.rank} lost another rank, which has died or cannot be reached ({cause[:200]})."
            raise QuantizeError(
                f"{fault} Saved layers are kept: run the same command again, with any number of ranks."
            ) from error


@contextmanager
def _reachable() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise QuantizeError(
            f"Rank {launched_rank()} could not join the others ({_in_one_line(error)}). Their messages go by gloo, "
            "even on GPUs: set GLOO_SOCKET_IFNAME to a network interface on which all nodes reach each other."
        ) from error


def _in_one_line(error: Exception) -> str:
    """Return the message without torch's C++ traceback. NCCL gives the cause in its last lines."""
    return brief(" ".join(str(error).partition("Exception raised from")[0].split()), 600)


def launched_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def launched_rank() -> int:
    """Return this process's rank, as torchrun and `accelerate launch` set it."""
    return int(os.environ.get("RANK", 0)) if launched_ranks() > 1 else 0


@contextmanager
def unseen_ranks() -> Iterator[None]:
    """Hide the other ranks while one acts alone. A library that sees them, as ModelOpt would, waits for ever."""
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
    """Join the ranks that a launcher started beside this process. Each gets the GPU of its local rank."""
    if launched_ranks() == 1:
        return ALONE
    if device.type == "cuda" and device.index is not None:
        raise QuantizeError(
            f"device={device} would put all of a node's ranks on one GPU. Use device=cuda, which gives each its own, "
            "and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    return _join(device.type)


@cache
def _join(device_type: str) -> Communicator:
    from accelerate import PartialState

    if device_type == "cuda" and int(os.environ.get("LOCAL_RANK", 0)) >= torch.cuda.device_count():
        raise QuantizeError(f"This node has more ranks than its {torch.cuda.device_count()} GPUs. Start fewer.")
    with _reachable():
        PartialState(cpu=device_type == "cpu", backend="gloo" if device_type == "cpu" else "nccl", timeout=_PROMPTLY)
    if not dist.is_initialized():
        raise QuantizeError("WORLD_SIZE is set, but the ranks could not be joined. Start them with torchrun.")
    if not _has_chosen_threads():
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        torch.set_num_threads(max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", launched_ranks()))))
    return _Distributed()


def _has_chosen_threads() -> bool:
    """Tell whether the user set OMP_NUM_THREADS. A launcher sets it to 1 if not, so its own environment is read."""
    if os.environ.get(_THREADS) != "1" or "TORCHELASTIC_RUN_ID" not in os.environ:
        return _THREADS in os.environ
    try:
        return _THREADS in psutil.Process(os.getppid()).environ()
    except psutil.Error:
        return True
