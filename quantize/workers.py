"""Work that can be split among processes. This is one process; the engine's communicator is the ranks of a run."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from quantize.progress import progress

T = TypeVar("T")
R = TypeVar("R")
Advance = Callable[[float], None]


class Workers:
    """Every method that sends anything is collective: all ranks call it, in the same order."""

    rank, size = 0, 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, by rank. Tensors in it must be on the CPU."""
        return [value]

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

    def map(
        self, label: str, work: Callable[[T, Advance], R], items: Sequence[T], cost: Callable[[T], float]
    ) -> list[R]:
        """Each rank does its share, and gets all the results. `work` reports its progress in the units of `cost`."""
        own = self.mine(range(len(items)), lambda index: cost(items[index]))
        with progress(label, sum(cost(items[index]) for index in own)) as advance:
            parts = self.gather({index: work(items[index], advance) for index in own})
        results = {index: result for part in parts for index, result in part.items()}
        return [results[index] for index in range(len(items))]


ONE_PROCESS = Workers()
