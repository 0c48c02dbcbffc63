"""`quantize eval`: scores a checkpoint that exists, and updates the records of its run."""

import errno
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from calibrators.products import products_of
from quantize import data
from quantize.config.settings import ScoringSettings
from quantize.engine.ranks import Communicator, join
from quantize.errors import CheckError, QuantizeError
from quantize.formats.registry import locate_checkpoint, open_checkpoint
from quantize.jsonfile import Json
from quantize.progress import quiet
from quantize.records.files import read_manifest
from quantize.records.integrity import require_unchanged
from quantize.records.manifest import Manifest
from quantize.records.metrics import Scoring
from quantize.runs.scoring import subjects
from quantize.runs.scoring.scorer import prepare_scorer, require_scoring_files
from quantize.runs.workspace.batches import load_tokens
from quantize.runs.workspace.folder import logging_to
from quantize.runs.workspace.machine import pick_device
from quantize.runs.workspace.ownership import LOCK, WORK
from quantize.runs.workspace.reporting import save_scores, write_reports
from quantize.runs.workspace.shared_results import Shared
from quantize.source.files import Files, HubFiles
from quantize.source.rolling import Rolling


def evaluate(path: str, settings: ScoringSettings) -> Scoring:
    if not settings.eval.enabled:
        raise QuantizeError("eval=none leaves `quantize eval` nothing to do. Use eval=quick.")
    require_scoring_files(settings.eval)
    ranks = join(pick_device(settings.device))
    with ranks.together(), quiet(not ranks.is_main):
        files = locate_checkpoint(path)
        manifest = read_manifest(files)
        ranks.from_main(lambda: require_unchanged(files, manifest))
        scored = rescore(path, settings, ranks, Shared())
        ranks.from_main(files.watch.check_hashed)
        return ranks.from_main(lambda: _save(files, manifest, *scored))


@products_of()
def rescore(
    path: str, settings: ScoringSettings, ranks: Communicator, sweep: Shared
) -> tuple[Scoring, Json, Files | None]:
    """Return what `Scorer.run` does, and the source's files, or None if the manifest records another source."""
    checkpoint = open_checkpoint(path)
    if checkpoint.problems:
        raise CheckError("\n".join(checkpoint.problems))
    quantized = checkpoint.weights
    manifest, run = read_manifest(quantized.files), subjects.run_around(quantized.files)
    source = subjects.find_source(path, settings, manifest)
    subjects.require_same_tokens(source, quantized, path, settings.trust_remote_code)
    encoder = data.Encoder(source.files.folder(), trust_remote_code=settings.trust_remote_code)
    scorer = prepare_scorer(settings, source, encoder, ranks).after(load_tokens(run) if run else None)
    with _scratch(run) if ranks.is_main else nullcontext() as folder:
        scratch: Path = ranks.gather(folder)[0] or Path()
        scratch.mkdir(parents=True, exist_ok=True)  # on another node
        if isinstance(hub := source.files.origins[-1], HubFiles) and not settings.keep_source:
            hub.window = Rolling(source, hub, scratch, kept=())
        scoring, generation = replace(scorer, scratch=scratch, shared=sweep).run(quantized, ranks)
        if not manifest and ranks.is_main and (warning := subjects.other_model_warning(source, quantized, path)):
            scoring = scoring.noting(warning)
    if manifest and ranks.is_main and not subjects.is_recorded_source(source, manifest):
        warning = f"{source.files.name} is not the source that the manifest records. Nothing was saved."
        return scoring.noting(warning), generation, None
    return scoring, generation, source.files


def _save(files: Files, manifest: Manifest | None, scoring: Scoring, generation: Json, source: Files | None) -> Scoring:
    if not source or not (run := subjects.run_around(files)):
        return scoring
    if not _is_writable(run):
        return scoring.noting(f"{run} is read-only, so these scores were not saved there.")
    with FileLock(run / LOCK), logging_to(run):  # waits until no other process is writing there
        if read_manifest(files) != manifest:
            raise CheckError(f"Another run replaced {files.name} while it was being scored. Nothing was saved.")
        save_scores(run, scoring, generation)
        write_reports(run, source)
    return scoring


def _is_writable(run: Path) -> bool:
    """Only a real attempt tells, on a read-only mount or a network file system."""
    try:
        with tempfile.TemporaryFile(dir=run):
            return True
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            return False
        raise


@contextmanager
def _scratch(run: Path | None) -> Iterator[Path]:
    """In the run's folder, if there is one that can be written: the system's temporary folder may be small."""
    work = run / WORK if run and _is_writable(run) else None
    if work:
        work.mkdir(exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix="eval-", dir=work) as folder:
            yield Path(folder)
    finally:
        if work and not any(work.iterdir()):
            work.rmdir()
