"""Carries out a plan: feeds the model its data if the plan needs any, and quantizes each matrix."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path

import torch

from calibrators import gpu
from quantize.data import Batch
from quantize.engine.encoding import GroupEncoder, no_data
from quantize.engine.feeds import Feed, Recalled
from quantize.engine.journal import Journal
from quantize.engine.ranks import ALONE, Team
from quantize.engine.record import Record, Sink
from quantize.engine.skeleton import Skeleton
from quantize.engine.statistics import Statistics
from quantize.errors import QuantizeError
from quantize.planning.names import condense
from quantize.planning.plan import Plan
from quantize.progress import log, progress
from quantize.source.matrices import Matrix, is_latent

_CAST_AMAX = 448.0  # gives a KV scale of 1, which is what engines assume when there is none


def check_reach(plan: Plan, skeleton: Skeleton, batches: Sequence[Batch]) -> None:
    """Refuse at the start what is sure to see no data."""
    static = [name for name, choice in plan.choices.items() if choice.scheme.activations == "static"]
    reachable = skeleton.reachable()
    has_images = any("pixel_values" in batch.inputs for batch in batches)
    if unbuilt := [name for name in static if name not in reachable]:
        raise no_data(unbuilt, "the model that transformers builds does not use them")
    if blind := [name for name in static if plan.source.matrices[name].part == "vision" and not has_images]:
        raise no_data(blind, "the data has no images")


def quantize_weights(
    plan: Plan,
    sink: Sink,
    device: torch.device,
    feed: Feed | None = None,
    team: Team = ALONE,
    folder: Path | None = None,
) -> Record:
    """`folder` is the sink's. Given one, finished layers are recorded there, and those that it holds are not redone.

    The sink and the record are complete on the leading rank.
    """
    chosen = [plan.source.matrices[name] for name in plan.choices]
    statistics = Statistics((feed or Recalled()).task_of, team)
    label = "Calibrating and quantizing" if feed else "Quantizing"
    with progress(label, sum(math.prod(matrix.shape) for matrix in chosen)) as advance:
        encoder = GroupEncoder(plan, statistics, sink, device, team, advance)
        record = encoder.record
        with closing(Journal(folder, sink, statistics, record, team)) as journal:
            if record.resumed_layers:
                log.info("Resuming: %s finished layers are reused.", record.resumed_layers)
                advance(-sum(math.prod(plan.source.matrices[name].shape) for name in journal.finished_matrices()))
            (feed or Recalled()).run(encoder, journal)
            with journal.step(None):
                encoder.finish(chosen)
    record.warnings += dict.fromkeys(warning for part in team.gather(gpu.fallbacks()) for warning in part)
    if feed and team.leads:
        record.tasks, record.statistics = list(feed.tasks), statistics.snapshot()
        _settle_inputs(plan, chosen, statistics, sink, record)
        _settle_kv(plan, statistics, sink, record)
    return record


def _settle_inputs(plan: Plan, chosen: list[Matrix], statistics: Statistics, sink: Sink, record: Record) -> None:
    """One input scale for each fused group. A block's experts share two: one before gate and up, one before down."""
    sharing = defaultdict(list)
    for matrix in chosen:
        record.modules[matrix.name].tokens = dict(statistics.tokens[matrix.name])
        if plan.choices[matrix.name].scheme.activations == "static":
            expert = matrix.expert
            sharing[(expert.block, expert.projection == "down") if expert else matrix.group].append(matrix)
    for matrices in sharing.values():
        seen = [statistics.input_amax[matrix.name] for matrix in matrices if matrix.name in statistics.input_amax]
        if not seen:
            raise no_data([matrix.name for matrix in matrices], "no calibration sample reached them")
        amax = _finite(seen, f"The input of {matrices[0].name}")
        for matrix in matrices:
            module = record.modules[matrix.name]
            module.input_amax = amax
            if matrix.name not in statistics.input_amax:
                borrowed = "it saw no tokens, so its input scale is that of the other experts of its layer"
                module.fallback = "; ".join(filter(None, (module.fallback, borrowed)))
            sink.input_amax(matrix, plan.choices[matrix.name], amax)


def _settle_kv(plan: Plan, statistics: Statistics, sink: Sink, record: Record) -> None:
    if plan.recipe.kv_cache != "fp8":
        return
    for block, matrices in plan.source.attention_blocks.items():
        seen = statistics.kv_amax.get(block, (_CAST_AMAX, _CAST_AMAX))
        largest = _finite(seen, f"The KV cache of {block}")
        # Latent attention caches one vector, of which transformers calls one end keys and the other values.
        record.kv_amax[block] = (largest, largest) if is_latent(matrices) else seen
        is_seen = block in statistics.kv_amax
        sink.kv_amax(block, *(map(plan.recipe.kv_range, record.kv_amax[block]) if is_seen else seen))
    if unseen := [block for block in plan.source.attention_blocks if block not in statistics.kv_amax]:
        record.warnings.append(f"KV scales of 1, because they cached nothing: {', '.join(condense(unseen))}")


def _finite(values: Iterable[float], what: str) -> float:
    values = list(values)
    if not all(map(math.isfinite, values)):
        raise QuantizeError(f"{what} is not finite on the calibration data. Check that the source model runs.")
    return max(values)
