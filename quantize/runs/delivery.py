"""Takes a verified checkpoint to a whole run folder: publishes it, scores it, and writes its reports."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from calibrators.kernels import gpu
from quantize.config.settings import Settings
from quantize.engine.ranks import Communicator
from quantize.errors import CheckError
from quantize.evaluation.verification import assignment_in
from quantize.formats.base import Checkpoint
from quantize.formats.registry import open_checkpoint
from quantize.jsonfile import Json
from quantize.progress import Stages, log
from quantize.records.files import CHECKPOINT, read_metrics, write_metrics
from quantize.records.metrics import HardwareFit, Scoring
from quantize.runs.preparing.preparation import Job
from quantize.runs.scoring.scorer import Scorer
from quantize.runs.workspace.folder import RunFolder
from quantize.runs.workspace.machine import peak_gpu_memory, peak_memory
from quantize.runs.workspace.reporting import SCORING_FAILED, refresh_card, save_scores, write_reports
from quantize.serving.deployment import deploy

_TITLES = {
    "prepare": "Preparing",
    "quantize": "Quantizing",
    "tune": "Tuning",
    "write": "Writing",
    "verify": "Verifying",
    "extras": "Verifying",
    "eval": "Scoring",
}


class Clock:
    """Sums the seconds that each stage takes, and names the stage in what is logged."""

    def __init__(self, is_scored: bool, is_tuned: bool = False) -> None:
        optional = {"eval": is_scored, "tune": is_tuned}
        self._stages = Stages({step: title for step, title in _TITLES.items() if optional.get(step, True)})
        self.seconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, stage: str, share: float = 1) -> Iterator[None]:
        """Time a stage. Of work that serves several runs, each counts its `share`."""
        started = time.monotonic()
        with self._stages.step(stage):
            yield
        self._add(stage, share * (time.monotonic() - started))

    def move(self, seconds: float, during: str, stage: str) -> None:
        """Count for `stage` the work that was done for it during another."""
        self._add(during, -min(seconds, self.seconds[during]))
        self._add(stage, seconds)

    def _add(self, stage: str, seconds: float) -> None:
        self.seconds[stage] = round(self.seconds.get(stage, 0) + seconds, 2)


def deliver(job: Job, scorer: Scorer | None, folder: RunFolder, clock: Clock, ranks: Communicator) -> None:
    """Publish the checkpoint and then score it, on rank 0. With eval.max_kl, it must pass that first."""
    max_kl, source = job.settings.eval.max_kl, job.plan.source.files
    if max_kl is not None:
        scoring = _score(scorer, folder.stage, clock, ranks)
        unscored = f"KL could not be measured, so it is not within eval.max_kl={max_kl}."
        if reason := scoring.failure if scoring else unscored:
            write_reports(folder.stage, source)
            staged, records = folder.stage / CHECKPOINT, folder.withhold()
            raise CheckError(f"{reason} The checkpoint is withheld, in {staged}. Its records are in {records}.")
    refresh_card(folder.stage, source)
    folder.publish()
    if max_kl is None:
        _score(scorer, folder.path, clock, ranks)
    write_reports(folder.path, source)
    folder.close()


def help_to_score(scorer: Scorer | None, ranks: Communicator) -> None:
    """Do the part that the other ranks have in `deliver`."""
    run: Path = ranks.from_main(Path)
    with suppress(Exception):  # rank 0 has been told, and reports it
        _score_together(scorer, run, ranks)


def hardware_fit(checkpoint: Checkpoint, settings: Settings) -> HardwareFit | None:
    weights = checkpoint.weights
    result = deploy(assignment_in(checkpoint), sum(weights.files.sizes[shard] for shard in weights.shards), settings)
    return HardwareFit(**result.as_json()) if result else None


def _score_together(scorer: Scorer | None, run: Path, ranks: Communicator) -> tuple[Scoring | None, Json]:
    with ranks.together():
        return scorer.run(open_checkpoint(run / CHECKPOINT).weights, ranks) if scorer else (None, {})


def _score(scorer: Scorer | None, run: Path, clock: Clock, ranks: Communicator) -> Scoring | None:
    """Score the checkpoint in `run`, a run's folder or its stage, and bring its metrics up to date."""
    scoring, notes = None, []
    ranks.from_main(lambda: run)
    with clock("eval"):
        try:
            scoring, generation = _score_together(scorer, run, ranks)
        except Exception as error:  # only eval.max_kl withholds a checkpoint
            outcome = "The same command, or `quantize eval`, tries again."
            if scorer and (max_kl := scorer.settings.eval.max_kl):
                outcome = f"So eval.max_kl={max_kl} is not met."
            notes.append(f"{SCORING_FAILED} ({type(error).__name__}: {error}). {outcome}")
            log.warning("%s", notes[0])
    if scoring:
        save_scores(run, scoring, generation)
    metrics = read_metrics(run)
    warnings = metrics.warnings + [note for note in (*notes, *gpu.fallbacks()) if note not in metrics.warnings]
    peak = max(peak_memory(), metrics.peak_memory_bytes)
    if scorer and (on_gpu := peak_gpu_memory(scorer.settings.device)) > metrics.peak_gpu_memory_bytes:
        metrics = metrics.replace(peak_gpu_memory_bytes=on_gpu)
    write_metrics(run, metrics.replace(warnings=warnings, seconds=clock.seconds, peak_memory_bytes=peak))
    return scoring
