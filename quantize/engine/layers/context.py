"""Holds what the layers and methods of a calibration share: one pass through the source, and a list of targets."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto

from torch import Tensor

from quantize.engine.compute import Compute
from quantize.engine.model.architecture import model_errors
from quantize.engine.ranks import Communicator
from quantize.engine.record import Record, TensorWriter
from quantize.engine.store.journal import Journal
from quantize.engine.store.observers import Observers
from quantize.engine.store.schedule import SaveSchedule
from quantize.engine.store.watches import Watches
from quantize.errors import QuantizeError
from quantize.planning.plan import Plan
from quantize.progress import log
from quantize.source.matrices import Matrix
from quantize.source.weights import Weights


class Requirement(Enum):
    """A requirement is something that a method asks of a calibration. Each costs time or memory."""

    OBSERVATION = auto()  # the source passes through the whole layer before `prepare`. Experts are then read twice
    QUANTIZED_STREAM = auto()  # each batch also goes through what is quantized so far, and stages come one by one
    PROBE = auto()  # one batch is a single sample, to trace layers with
    GRADIENTS = auto()  # `forward` passes through the quantized experts, which are kept until the layer ends


@dataclass(eq=False)
class Target:
    """A target is one quantized model that a calibration makes."""

    number: int
    plan: Plan
    writer: TensorWriter
    record: Record
    observers: Observers
    journal: Journal
    advance: Callable[[float], None]  # reports progress, in weights
    is_fed: bool  # it takes the calibration's data. Otherwise it needs none, or its statistics are known
    requirements: frozenset[Requirement] = frozenset()
    failure: Exception | None = None
    on_failure: ExitStack = field(default_factory=ExitStack)  # frees what it holds, for the other targets


@dataclass(frozen=True)
class Calibration:
    source: Weights
    compute: Compute
    ranks: Communicator
    watches: Watches = field(default_factory=Watches)
    schedule: SaveSchedule = field(default_factory=SaveSchedule)  # all journals save at once
    targets: list[Target] = field(default_factory=list)

    @property
    def live(self) -> Sequence[Target]:
        """The targets that have not failed."""
        return [target for target in self.targets if target.failure is None]

    def read(self, matrix: Matrix) -> Tensor:
        return self.source.read(matrix, self.compute.device)

    @contextmanager
    def apart(self, target: Target, ranks: Communicator | None = None) -> Iterator[None]:
        """Wrap work for one target, whose failure then ends only that target. The last one's ends the calibration.

        `ranks` do the work together. If those are not all the ranks, call `agree` before they next meet.
        """
        if self.live == [target]:
            yield
            return
        try:
            with (ranks or self.ranks).together(), model_errors():
                yield
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold its tensors
            self._fail(target, error)

    def agree(self) -> None:
        """Tell every rank of the targets that have failed on any."""
        if len(self.targets) == 1:
            return
        failed = {target.number: str(target.failure) for target in self.targets if target.failure}
        for rank, messages in enumerate(self.ranks.gather(failed)):
            for target in (target for target in self.live if target.number in messages):
                self._fail(target, QuantizeError(f"Rank {rank} failed: {messages[target.number]}"))

    def _fail(self, target: Target, error: Exception) -> None:
        log.warning("One of the %s runs has failed, and the others go on (%r).", len(self.targets), error)
        target.failure = error
        target.observers.forget_watches()
        target.on_failure.close()
