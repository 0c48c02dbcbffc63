"""Carries out a plan: one sweep with the methods that it names, and then the scales that need all of the data."""

import math
from contextlib import closing
from pathlib import Path

from calibrators.kernels import gpu
from quantize.engine.compute import CPU, Compute
from quantize.engine.loop import sweep
from quantize.engine.methods import methods_of
from quantize.engine.methods.scales import write_given_input_scales, write_input_scales, write_kv_scales
from quantize.engine.model.architecture import model_errors
from quantize.engine.ranks import ALONE, Communicator
from quantize.engine.record import Record, TensorWriter
from quantize.engine.replay.layer import Calibration
from quantize.engine.replay.observers import Observers
from quantize.engine.replay.replays import CachedStats, Replay
from quantize.engine.store.journal import Journal
from quantize.planning.plan import Plan
from quantize.progress import log, progress


def quantize_weights(
    plan: Plan,
    writer: TensorWriter,
    compute: Compute = CPU,
    replay: Replay | None = None,
    ranks: Communicator = ALONE,
    folder: Path | None = None,
) -> Record:
    """`folder` is the writer's. Given one, finished layers are recorded there, and those that it holds are not redone.

    The writer is complete on every rank, and the record on the main one.
    """
    sizes = {name: math.prod(plan.source.matrices[name].shape) for name in plan.choices}
    observers, record = Observers(ranks), Record()
    with (
        progress("Calibrating and quantizing" if replay else "Quantizing", sum(sizes.values())) as advance,
        closing(Journal(folder, writer, observers, record, ranks)) as journal,
        model_errors(),
    ):
        if record.resumed_layers:
            log.info("Resuming: %s finished layers are reused.", record.resumed_layers)
            advance(-sum(sizes[name] for name in journal.finished_matrices()))
        run = Calibration(plan, compute, ranks, observers, writer, record, advance)
        methods = methods_of(run)
        needs = frozenset().union(*(method.needs for method in methods))
        with closing((replay or CachedStats()).layers(run, needs, journal)) as layers:
            sweep(layers, methods, journal)
    record.warnings += dict.fromkeys(warning for part in ranks.gather(gpu.fallbacks()) for warning in part)
    if replay and ranks.is_main:
        record.tasks, record.statistics = list(replay.tasks), observers.snapshot()
        write_input_scales(run)
        write_kv_scales(run)
    if ranks.is_main:
        write_given_input_scales(run)
    for index in ranks.gather(writer.take_index()):
        writer.adopt(index)
    return record
