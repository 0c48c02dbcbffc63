"""Carries out plans: one sweep with the methods that they name, and then the scales that need all of the data."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from calibrators.kernels import gpu
from quantize.engine.compute import CPU, Compute
from quantize.engine.layers.context import Calibration, Requirement, Target
from quantize.engine.layers.feeds import CachedStats, LayerFeed
from quantize.engine.layers.unit import Unit
from quantize.engine.loop import sweep
from quantize.engine.methods import methods_of
from quantize.engine.methods.scales import write_given_input_scales, write_input_scales, write_kv_scales
from quantize.engine.model.architecture import model_errors
from quantize.engine.ranks import ALONE, Communicator
from quantize.engine.record import Record, TensorWriter
from quantize.engine.store.journal import Journal
from quantize.engine.store.observers import Observers
from quantize.planning.plan import Plan
from quantize.progress import at_layer, log, progress


@dataclass(frozen=True)
class Order:
    """An order asks a calibration for one quantized model."""

    plan: Plan
    writer: TensorWriter  # it ends complete on every rank
    feed: LayerFeed | None = None
    folder: Path | None = None  # the writer's. Finished layers are recorded there, and those that it holds not redone
    has_probe: bool = False  # as `Requirement.PROBE`, whether or not a method requires it

    @property
    def is_fed(self) -> bool:
        """Tell whether the model has to be run for it."""
        return self.feed is not None and not isinstance(self.feed, CachedStats)


def quantize_weights(
    plan: Plan,
    writer: TensorWriter,
    compute: Compute = CPU,
    feed: LayerFeed | None = None,
    ranks: Communicator = ALONE,
    folder: Path | None = None,
) -> Record:
    """Carry out one `Order`."""
    (outcome,) = quantize_together([Order(plan, writer, feed, folder)], compute, ranks)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def quantize_together(
    orders: Sequence[Order], compute: Compute, ranks: Communicator, after_layer: Callable[[int], None] = lambda _: None
) -> list[Record | Exception]:
    """Carry out orders for one source in one pass. Return each one's record, whole on the main rank, or its error.

    The feeds that run the model must be alike, since the first serves all. `after_layer` gets the index of each decoder
    layer that is done.
    """
    run = Calibration(orders[0].plan.source, compute, ranks)
    label = "Calibrating and quantizing" if any(order.feed for order in orders) else "Quantizing"
    total = sum(_weights(order.plan, order.plan.choices) for order in orders)
    try:
        with ranks.together(), progress(label, total) as advance, ExitStack() as journals, model_errors():
            for order in orders:
                journals.callback(_close, _add_target(run, order, advance))
            methods = {target: methods_of(run, target) for target in run.targets}
            for target, own in methods.items():
                asked = frozenset([Requirement.PROBE] if orders[target.number].has_probe else [])
                target.requirements = asked.union(*(method.requirements for method in own))
            feed = next((order.feed for order in orders if order.is_fed), None) or CachedStats()
            with closing(feed.units(run)) as units:
                sweep(_announced(units, run.source.layers, after_layer), methods)
            for target in run.live:
                with run.apart(target):
                    _complete(target, orders[target.number].feed, ranks)
    except Exception as error:
        failures = [target.failure or error for target in run.targets]
        return [*failures, *[error] * (len(orders) - len(failures))]
    return [target.failure or target.record for target in run.targets]


def _weights(plan: Plan, names: Iterable[str]) -> int:
    return sum(math.prod(plan.source.matrices[name].shape) for name in names)


def _add_target(run: Calibration, order: Order, advance: Callable[[float], None]) -> Target:
    observers, record, plan, writer = Observers(run.ranks, run.watches), Record(), order.plan, order.writer
    journal = Journal(order.folder, writer, observers, record, run.ranks, run.schedule)
    target = Target(len(run.targets), plan, writer, record, observers, journal, advance, order.is_fed)
    run.targets.append(target)
    if record.resumed_layers:
        log.info("Resuming: %s finished layers are reused.", record.resumed_layers)
        advance(-_weights(plan, journal.finished_matrices()))
    if not order.is_fed:
        journal.restore(statistics=False)
    if isinstance(order.feed, CachedStats) and order.feed.snapshot:
        observers.restore(order.feed.snapshot)
    return target


def _complete(target: Target, feed: LayerFeed | None, ranks: Communicator) -> None:
    record, observers = target.record, target.observers
    target.journal.close()
    record.warnings += dict.fromkeys(warning for part in ranks.gather(gpu.fallbacks()) for warning in part)
    if feed and ranks.is_main:
        record.tasks, record.statistics = list(feed.tasks), observers.snapshot()
        write_input_scales(target, observers)
        write_kv_scales(target, observers)
    if ranks.is_main:
        write_given_input_scales(target)
    for index in ranks.gather(target.writer.take_index()):
        target.writer.adopt(index)


def _close(target: Target) -> None:
    with suppress(*[OSError] if target.failure else []):  # it has its error, and the others have none
        target.journal.close()


def _announced(units: Iterable[Unit], count: int, after_layer: Callable[[int], None]) -> Iterator[Unit]:
    for unit in units:
        at_layer(unit.index, count)
        yield unit
        if unit.index is not None:
            after_layer(unit.index)
