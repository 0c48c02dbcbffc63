"""Copies between the host and a GPU while the GPU computes. All that the engine knows of CUDA's streams is here.

Each copy runs on a *lane*: a stream of its own, beside the one that computes. An event orders the two, and
`record_stream` keeps torch from reusing a tensor's memory while the other stream still needs it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor


@dataclass(frozen=True)
class Arriving:
    """A tensor on a GPU that a lane may still be filling."""

    _values: Tensor
    _filled: torch.cuda.Event

    def take(self) -> Tensor:
        """Return the tensor. The GPU's later work waits until it is filled, and the host does not."""
        computing = torch.cuda.current_stream(self._values.device)
        computing.wait_event(self._filled)
        self._values.record_stream(computing)
        return self._values


class Lane:
    """A lane does its copies in the order in which they are given."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)

    def bring(self, copy: Callable[[], Tensor]) -> Arriving:
        """Start `copy`, which makes a tensor on the GPU from the host's memory alone. Any thread may call this."""
        with torch.cuda.stream(self._stream):
            return Arriving(copy(), self._stream.record_event())

    def send(self, values: Tensor, copy: Callable[[Tensor], Any]) -> torch.cuda.Event:
        """Start `copy` once `values` have been computed, and return the event of its end. They must not change."""
        self._stream.wait_stream(torch.cuda.current_stream(values.device))
        values.record_stream(self._stream)
        with torch.cuda.stream(self._stream):
            copy(values)
        return self._stream.record_event()


def lane(device: torch.device, cargo: Literal["weights", "activations"]) -> Lane:
    """Return a GPU's lane. There are two, so that a batch never queues behind a whole layer."""
    # Plain "cuda" means another GPU in each thread, so it is resolved in the caller's.
    return _lane(torch.cuda.current_stream(device).device, cargo)


@cache
def _lane(device: torch.device, cargo: str) -> Lane:
    return Lane(device)
