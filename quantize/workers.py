"""Splits work among processes. `Workers` itself is one process, and the engine's subclass is the ranks of a run."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from quantize.progress import progress

T = TypeVar("T")
R = TypeVar("R")
Advance = Callable[[float], None]


class Workers:
    """The processes of a run. Every method that sends anything is collective: all ranks call it, in one order."""

    rank, size = 0, 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, by rank. Tensors in it must be on the CPU."""
        return [value]

    def from_main(self, compute: Callable[[], T]) -> T:
        results: list[Any] = self.gather(compute() if self.is_main else None)
        return results[0]

    def owners(self, costs: Sequence[float]) -> list[int]:
        """Assign a rank to each piece of work, so that the ranks' loads come out near equal. It sends nothing."""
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
        """Do this rank's share of `items`, and return all ranks' results. `work` reports progress in `cost`'s units."""
        indexes = self.mine(range(len(items)), lambda index: cost(items[index]))
        with progress(label, sum(cost(items[index]) for index in indexes)) as advance:
            parts = self.gather({index: work(items[index], advance) for index in indexes})
        results = {index: result for part in parts for index, result in part.items()}
        return [results[index] for index in range(len(items))]


ONE_PROCESS = Workers()
