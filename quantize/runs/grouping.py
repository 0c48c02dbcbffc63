"""Decides which runs of a sweep are made together, and which of those share a pass over the layers."""

import shutil
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from quantize.config.settings import Settings
from quantize.engine.cost.footprint import bytes_beside_others, estimate
from quantize.engine.layers.feeds import BatchFeed
from quantize.engine.ranks import launched_ranks
from quantize.jsonfile import digest
from quantize.runs.passing import Ready
from quantize.runs.preparing.memory_fit import peak_bytes
from quantize.runs.preparing.preparation import Job
from quantize.runs.quantizing import source_pass
from quantize.runs.workspace.machine import bytes_in, free_for_rank

MOST_TOGETHER = 32  # each holds a plan, a lock and a log
_OF_SOURCE = {"revision", "base_model", "trust_remote_code", "keep_source", "device", "compute_dtype", "memory_limit"}
_OF_DATA = {"data", "calib", "seed"}


class Pass(NamedTuple):
    runs: list[int]
    activation_limit: int
    lacked: str | None = None  # what kept a run out that could have been in it


def batches_of(runs: Mapping[int, Settings]) -> Iterator[dict[int, Settings]]:
    """Yield the runs that have one source, one set of data and one machine. A custom model is made alone."""
    alike: dict[Hashable, list[tuple[int, Settings]]] = defaultdict(list)
    for number, settings in runs.items():
        key = number if settings.custom else (settings.source_name, _digest(settings, _OF_SOURCE | _OF_DATA))
        alike[key].append((number, settings))
    for members in alike.values():
        yield from (dict(members[start : start + MOST_TOGETHER]) for start in range(0, len(members), MOST_TOGETHER))


def with_like_batches(jobs: Mapping[int, Job]) -> dict[int, Job]:
    """Turn `calib.probe` on, unless the user has set it, for runs whose tokens another run needs a probe of."""
    traced = {_digest(job.settings, _OF_DATA) for job in jobs.values() if _traces(job)}

    def lacks_probe(job: Job) -> bool:
        is_open = job.plan.needs_data and job.settings.calib.probe is None and not _traces(job)
        return is_open and _digest(job.settings, _OF_DATA) in traced

    return {number: job.with_probe(True) if lacks_probe(job) else job for number, job in jobs.items()}


def passes_of(runs: Mapping[int, Ready]) -> list[Pass]:
    """Put the runs into as few passes as their batches, the memory and the disk allow."""
    by_batches: dict[str | None, list[int]] = defaultdict(list)
    for number, run in runs.items():
        has_probe = bool(run.job.settings.calib.probe) or _traces(run.job)
        key = digest([source_pass(run.job, run.inputs), has_probe]) if isinstance(run.feed, BatchFeed) else None
        by_batches[key].append(number)
    without_data = by_batches.pop(None, [])
    first, *others = by_batches.values() or [[]]
    passes: list[Pass] = []
    for number, *rest in filter(None, ([*first, *without_data], *others)):
        passes.append(Pass([number], runs[number].job.activation_limit))
        for number in rest:
            joined = _pass_of([*passes[-1].runs, number], runs)
            if joined.lacked:
                passes[-1] = passes[-1]._replace(lacked=joined.lacked)
                passes.append(Pass([number], runs[number].job.activation_limit))
            else:
                passes[-1] = joined
    return passes


def _pass_of(numbers: list[int], runs: Mapping[int, Ready]) -> Pass:
    """Return a pass of these runs. If it does not fit, `lacked` says why."""
    jobs, ranks = [runs[number].job for number in numbers], launched_ranks()
    given = jobs[0].settings.memory_limit
    needed = max(peak_bytes(job.plan, job.as_supplied, given or 0, ranks) for job in jobs) + _beside(jobs)
    if (spare := free_for_rank(jobs[0].compute.device) - needed) < 0:
        return Pass(numbers, 0, "memory")
    limit = min(spare, *(job.activation_limit for job in jobs)) if given is None else int(given)
    disk = sum(estimate(job.plan, job.as_supplied, limit // len(jobs), ranks).disk for job in jobs)
    disk -= sum(bytes_in(runs[number].folder.work) for number in numbers)
    return Pass(numbers, limit, "disk" if disk > shutil.disk_usage(runs[numbers[0]].folder.path).free else None)


def _beside(jobs: Sequence[Job]) -> int:
    """Count the bytes that a pass needs beyond those of its largest run."""
    own, kinds = zip(*(bytes_beside_others(job.plan, job.as_supplied) for job in jobs), strict=True)
    shared = {kind: size for of_job in kinds for kind, size in of_job.items()}
    return sum(own) - min(own) + sum(shared.values()) - min(sum(of_job.values()) for of_job in kinds)


def _digest(settings: Settings, keys: set[str]) -> str:
    return digest(settings.model_dump(mode="json", include=keys))


def _traces(job: Job) -> bool:
    return any(choice.chain.folds for choice in job.plan.distinct_choices)
