"""Makes the runs of a sweep in one process, or on one set of ranks. Those over one source share a pass through it.

Each run has its own folder, journal and failure, so any of them can be resumed with or without the others.
"""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from calibrators.products import products_of
from quantize.config.settings import Settings
from quantize.engine.following import keep_for_all
from quantize.engine.layers.feeds import BatchFeed
from quantize.engine.ranks import join
from quantize.progress import log, quiet
from quantize.runs.grouping import Pass, batches_of, passes_of, with_like_batches
from quantize.runs.passing import Ready, quantize
from quantize.runs.preparing.preparation import Job, check_settings, prepare, prepare_for
from quantize.runs.reuse import choose_folder, is_made, revisit
from quantize.runs.running import Run, begin, claimed, execute, finish, finished_run
from quantize.runs.workspace.folder import RunFolder, logging_only_to
from quantize.runs.workspace.machine import host_limit, pick_device, release_memory, reset_peak_memory
from quantize.runs.workspace.shared_results import FOLDER, Shared
from quantize.source.files import HubFiles
from quantize.source.identity import outline
from quantize.source.rolling import Rolling

Failure = Exception | SystemExit  # a user's own code may exit
Report = Callable[[int, Run | Failure], None]
_KEPT_PART = 4  # tensors that every run reads may take one in this many of the bytes that activations may on the host


def execute_sweep(runs: Mapping[int, Settings], report: Report) -> None:
    """Make the runs, or reuse them, and `report` each under its number when it ends. Every rank calls this."""
    for together in batches_of(runs):
        while len(together) > 1:
            together = _make_together(together, report)
        for number, settings in together.items():
            report(number, attempt(settings))


def attempt(settings: Settings) -> Run | Failure:
    """Make one run of a sweep by itself."""
    try:
        return execute(settings, in_sweep=True)
    except (Exception, SystemExit) as error:
        return error


@products_of()
def _make_together(runs: Mapping[int, Settings], report: Report) -> dict[int, Settings]:
    """Make the runs, and return those that have to wait because another one of them has their folder."""
    try:
        company = _Company(runs, report)
    except Exception as error:  # the device is missing, or the ranks cannot be joined
        for number in runs:
            report(number, error)
        return {}
    reset_peak_memory()
    with company.cleanup, quiet(not company.ranks.is_main):
        return company.make()


class _Company:
    def __init__(self, runs: Mapping[int, Settings], report: Report) -> None:
        self._runs, self._report = runs, report
        self.ranks, self.cleanup = join(pick_device(next(iter(runs.values())).device)), ExitStack()
        self._folders: dict[int, RunFolder] = {}
        self._claims = {number: self.cleanup.enter_context(ExitStack()) for number in runs}

    def make(self) -> dict[int, Settings]:
        jobs, waiting = self._prepare()
        if not jobs:
            return {}
        sweep = Shared(self._folders[next(iter(jobs))].path.parent / FOLDER)
        with self._one_download(list(jobs.values()), sweep):
            ready: dict[int, Ready] = {}
            for number, job in with_like_batches(jobs).items():
                self._begin(number, job, sweep, ready)
            if plans := [run.job.plan for run in ready.values()]:
                self.cleanup.enter_context(keep_for_all(plans, host_limit() // _KEPT_PART))
            for one in self.ranks.from_main(lambda: passes_of(ready)):
                self._pass(one, {number: ready.pop(number) for number in one.runs}, is_last=not ready)
        return waiting

    def _prepare(self) -> tuple[dict[int, Job], dict[int, Settings]]:
        """Return the jobs, which all have one source, and the settings of the runs whose folder is taken."""
        jobs: dict[int, Job] = {}
        waiting = {}
        for number, settings in self._runs.items():
            with self._step(number):
                check_settings(settings)
                if first := next(iter(jobs.values()), None):
                    job = replace(prepare_for(settings, first.plan.source), drawn=first.drawn)
                else:
                    job = prepare(settings)
                folder = choose_folder(job, True, self.ranks)
                self.ranks.gather(None)  # no rank takes the job unless all can
                if any(folder.path == other.path for other in self._folders.values()):
                    waiting[number] = settings
                else:
                    jobs[number], self._folders[number] = job, folder
        return jobs, waiting

    def _begin(self, number: int, job: Job, sweep: Shared, ready: dict[int, Ready]) -> None:
        """Add the run to `ready`, unless it fails or its checkpoint is there already."""
        folder, ranks, outcome = self._folders[number], self.ranks, list[Ready | Run]()
        with self._step(number, outcome.clear):
            self._claims[number].enter_context(claimed(folder, job.settings.overwrite, ranks))
            if ranks.from_main(lambda: is_made(folder, job.settings.overwrite)):
                revisit(job, folder, sweep, ranks)
                outcome.append(finished_run(folder, ranks))
            else:
                outcome.append(begin(job, folder, sweep, ranks))
        for result in outcome:
            if isinstance(result, Ready):
                ready[number] = result
            else:
                self._end(number, result)

    def _pass(self, one: Pass, runs: dict[int, Ready], is_last: bool) -> None:
        for run in runs.values():
            if isinstance(run.feed, BatchFeed):
                run.feed.store.limit = one.activation_limit
        with ExitStack() as cleanup:
            with logging_only_to([run.folder.path for run in runs.values()]):
                _announce(one, list(runs.values()), is_last)
                try:
                    with self.ranks.together():
                        outcomes = quantize(list(runs.values()), self.ranks, cleanup)
                except Exception as error:
                    outcomes = [error] * len(runs)
            for number in list(runs):
                run, passed, made = runs.pop(number), outcomes.pop(0), list[Run]()
                release_memory()
                with self._step(number, made.clear):
                    if isinstance(passed, Exception):
                        raise passed
                    log.info("Finishing %s in %s", run.job.settings.recipe_name, run.folder.path)
                    finish(run, passed, self.ranks)
                    made.append(finished_run(run.folder, self.ranks))
                for result in made:
                    self._end(number, result)

    @contextmanager
    def _step(self, number: int, on_failure: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Wrap work for one run on all ranks. A failure ends that run, and gives up its folder."""
        folders = [self._folders[number].path] if number in self._folders else []
        try:
            with logging_only_to(folders), ExitStack() as failing:
                failing.push(self._claims[number])  # which logs the error, and explains a full disk
                with self.ranks.together():
                    yield
                failing.pop_all()
        except (Exception, SystemExit) as error:
            on_failure()
            self._end(number, error)

    def _end(self, number: int, outcome: Run | Failure) -> None:
        self._claims[number].close()
        self._report(number, outcome)

    @contextmanager
    def _one_download(self, jobs: Sequence[Job], sweep: Shared) -> Iterator[None]:
        """Have a hub source that is not kept fetched for all the runs at once. An interrupted sweep keeps its state."""
        source, folder = jobs[0].plan.source, None
        if isinstance(hub := source.files.origins[-1], HubFiles) and not jobs[0].settings.keep_source:
            folder = sweep.path("download", outline(source))
            assert folder
            hub.window = Rolling(source, hub, folder, {name for job in jobs for name in job.plan.unquantized_tensors})
        yield
        if folder:
            self.ranks.from_main(lambda: shutil.rmtree(folder, ignore_errors=True))


def _announce(one: Pass, runs: Sequence[Ready], is_last: bool) -> None:
    counts = Counter(run.job.settings.recipe_name for run in runs)
    names = ", ".join(name if count == 1 else f"{count} of {name}" for name, count in counts.items())
    log.info("One pass over the layers makes %s.", names)
    if one.lacked:
        log.info("The %s has no room for more runs, so others get a later pass.", one.lacked)
    elif not is_last:
        log.info("Runs with other calibration batches get a later pass. One calib.samples for all may spare it.")
