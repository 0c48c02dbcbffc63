"""One pass over the source's layers, which quantizes any number of runs and scores the source beside them."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

from quantize.engine.calibration import Order, quantize_together
from quantize.engine.following import Follower
from quantize.engine.layers.feeds import LayerFeed
from quantize.engine.ranks import Communicator
from quantize.engine.record import Record
from quantize.engine.store.checkpoint import CannotResumeError
from quantize.errors import QuantizeError
from quantize.formats.staging import StagingWriter
from quantize.runs.delivery import Clock
from quantize.runs.preparing.inputs import Inputs
from quantize.runs.preparing.preparation import Job
from quantize.runs.quantizing import CheckedSource
from quantize.runs.scoring.scorer import Scorer
from quantize.runs.workspace.folder import RunFolder
from quantize.runs.workspace.shared_results import Shared


@dataclass(frozen=True)
class Ready:
    """A run whose inputs are checked and whose budget is spent."""

    job: Job
    inputs: Inputs
    feed: LayerFeed | None  # that of `inputs`, unless the sweep has the statistics
    scorer: Scorer | None
    source: CheckedSource
    folder: RunFolder
    sweep: Shared
    clock: Clock


class Passed(NamedTuple):
    """What the pass has made of one run."""

    staging: StagingWriter
    record: Record
    scorer: Scorer | None


def quantize(runs: Sequence[Ready], ranks: Communicator, cleanup: ExitStack) -> list[Passed | Exception]:
    """Calibrate and quantize every layer of runs that have one source, and one set of batches if they need any.

    Each goes on from an earlier attempt on the same inputs. `cleanup` must stay open until a lone run is scored.
    """
    first, is_alone = runs[0], len(runs) == 1
    followers = (run.scorer.follower(ranks) for run in runs if run.scorer)
    follower = next(filter(None, followers), None if is_alone else Follower(first.job.plan.source, None, ranks, 0))
    if follower:
        cleanup.callback(follower.close)
    writers = [
        StagingWriter(
            run.job.export,
            run.folder.layers,
            follower.after_weight if follower else lambda _: None,
            holds_back=bool(run.job.plan.recipe.tune),
        )
        for run in runs
    ]
    orders = [
        Order(run.job.plan, writer, run.feed, run.folder.layers, bool(run.job.settings.calib.probe))
        for run, writer in zip(runs, writers, strict=True)
    ]
    with ExitStack() as timing:
        for run in runs:
            timing.enter_context(run.clock("quantize", share=1 / len(runs)))
        after_layer = follower.after_layer if follower else lambda _: None
        outcomes = quantize_together(orders, first.job.compute, ranks, after_layer)
        if follower and not is_alone and any(isinstance(outcome, Record) for outcome in outcomes):
            follower.finish()  # each run's scoring finds the outputs among the sweep's results
    if follower:
        follower.stop()

    def passed(run: Ready, writer: StagingWriter, outcome: Record | Exception) -> Passed | Exception:
        if isinstance(outcome, CannotResumeError):
            return QuantizeError(f"The run cannot be resumed ({outcome}). Delete {run.folder.work} to start again.")
        if isinstance(outcome, Exception):
            return outcome
        if not (run.scorer and follower):
            return Passed(writer, outcome, run.scorer)
        run.clock.move(follower.seconds / len(runs), "quantize", "eval")
        return Passed(writer, outcome, replace(run.scorer, reference=follower.reference))

    return list(map(passed, runs, writers, outcomes))
