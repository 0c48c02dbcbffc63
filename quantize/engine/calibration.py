"""Carries out a plan: one sweep with the methods that it names, and then the scales that need all of the data."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path

from calibrators.kernels import gpu
from quantize.engine.compute import CPU, Compute
from quantize.engine.layers.context import Calibration, Target
from quantize.engine.layers.feeds import CachedStats, LayerFeed
from quantize.engine.layers.layer import Layer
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


def quantize_weights(
    plan: Plan,
    writer: TensorWriter,
    compute: Compute = CPU,
    feed: LayerFeed | None = None,
    ranks: Communicator = ALONE,
    folder: Path | None = None,
    after_layer: Callable[[int], None] = lambda index: None,
) -> Record:
    """Quantize the plan's matrices into `writer`, which ends complete on every rank. The main rank's record is too.

    `folder` is the writer's. If it is given, finished layers are recorded there, and those that it holds are not
    redone. `after_layer` gets the index of each decoder layer that is done.
    """
    sizes = {name: math.prod(plan.source.matrices[name].shape) for name in plan.choices}
    observers, record = Observers(ranks), Record()
    with (
        progress("Calibrating and quantizing" if feed else "Quantizing", sum(sizes.values())) as advance,
        closing(Journal(folder, writer, observers, record, ranks)) as journal,
        model_errors(),
    ):
        if record.resumed_layers:
            log.info("Resuming: %s finished layers are reused.", record.resumed_layers)
            advance(-sum(sizes[name] for name in journal.finished_matrices()))
        target = Target(plan, writer, record, advance)
        run = Calibration(plan.source, compute, ranks, observers, [target])
        methods = methods_of(run, target)
        required = frozenset().union(*(method.requirements for method in methods))
        with closing((feed or CachedStats()).layers(run, required, journal)) as layers:
            sweep(_announced(layers, plan.source.layers, after_layer), methods, journal)
    record.warnings += dict.fromkeys(warning for part in ranks.gather(gpu.fallbacks()) for warning in part)
    if feed and ranks.is_main:
        record.tasks, record.statistics = list(feed.tasks), observers.snapshot()
        write_input_scales(target, observers)
        write_kv_scales(target, observers)
    if ranks.is_main:
        write_given_input_scales(target)
    for index in ranks.gather(writer.take_index()):
        writer.adopt(index)
    return record


def _announced(layers: Iterable[Layer], count: int, after_layer: Callable[[int], None]) -> Iterator[Layer]:
    for layer in layers:
        at_layer(layer.index, count)
        yield layer
        if layer.index is not None:
            after_layer(layer.index)
