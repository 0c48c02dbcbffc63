"""Scores and fixtures for a checkpoint, in a run or after it."""

import errno
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from quantize import data
from quantize.config.settings import EvalSettings, ScoringSettings
from quantize.data.prompts import Prompt, read_prompts
from quantize.data.sampling.answers import choose_tokens, scored_tokens
from quantize.engine.cost.footprint import tracing_bytes
from quantize.engine.ranks import ALONE, Communicator, join
from quantize.engine.store.activations import ActivationStore
from quantize.errors import CheckError, QuantizeError
from quantize.evaluation.attribution import attribute
from quantize.evaluation.fixtures import answer_fixtures, judge_fixtures
from quantize.evaluation.generation import Speaker
from quantize.evaluation.kl_limit import judged
from quantize.evaluation.requantizing import requantizing_warnings
from quantize.evaluation.scores import score
from quantize.evaluation.tasks import Tasks
from quantize.evaluation.user_prompts import answer_prompts
from quantize.formats.registry import locate_checkpoint, open_checkpoint
from quantize.jsonfile import Json
from quantize.progress import log, quiet
from quantize.records.integrity import require_unchanged
from quantize.records.manifest import read_manifest
from quantize.report.facts import kl_verdict, scoring_text
from quantize.runs.scoring import tracing
from quantize.runs.scoring.counterparts import other_model_warning, require_same_tokens
from quantize.runs.scoring.subjects import find_source, is_recorded_source, require_same_vocabulary, run_around
from quantize.runs.workspace.batches import check_fit, check_prompts, load_tokens
from quantize.runs.workspace.folder import WORK, held, logging_to
from quantize.runs.workspace.machine import (
    activation_limit,
    bytes_to_hold,
    free_memory,
    pick_device,
    require_room_to_hold,
)
from quantize.runs.workspace.reporting import save_scores, write_reports
from quantize.runs.workspace.shared_results import Shared
from quantize.source.files import Files, HubFiles
from quantize.source.heads import require_next_token_head
from quantize.source.identity import identity
from quantize.source.rolling import Rolling
from quantize.source.weights import Weights

_TOO_MUCH_OVERLAP = 0.05


@dataclass(frozen=True)
class Evaluation:
    """Everything needed to score, gathered before any expensive work."""

    settings: EvalSettings
    source: Weights
    encoder: data.Encoder
    samples: data.Samples
    warnings: tuple[str, ...]
    device: torch.device
    trust_remote_code: bool
    activation_limit: int
    shared: Shared = field(default_factory=Shared)
    scratch: Path | None = None
    prompts: tuple[Prompt, ...] = ()
    tasks: Tasks | None = None

    def after(self, calibration: data.Samples | None) -> "Evaluation":
        return replace(self, warnings=(*self.warnings, *overlap_warnings(calibration, self.samples)))

    def run(self, quantized: Weights, ranks: Communicator = ALONE) -> tuple[Json, Json]:
        """What metrics.json gets under "eval", and what validation.json gets. Rank 0 answers the fixtures."""
        warnings, generation = [*self.warnings, *requantizing_warnings(quantized)], {}
        model = [identity(self.source), self.device.type, self.trust_remote_code] if self.shared.folder else None
        memo = self.shared.path("reference", [model, self.samples.record["sha256"], [*self.samples.record["tasks"]]])
        store = partial(ActivationStore, self.activation_limit // 2, self.scratch)  # for each of the two models
        scores = score(self.source, quantized, self.samples, self.device, self.trust_remote_code, store, memo, ranks)
        if scores["kl"] is None:
            warnings.append("The scores are not finite: the checkpoint or its source gives NaN or infinite logits.")
        needed = bytes_to_hold(self.source)
        if self.settings.fixtures and needed > free_memory(self.device):
            warnings.append(
                f"The fixtures were skipped: they hold the whole source in memory ({needed / 1e9:,.0f} GB)."
            )
        elif self.settings.fixtures and ranks.is_main:
            ask = partial(
                answer_fixtures, encoder=self.encoder, device=self.device, trust_remote_code=self.trust_remote_code
            )
            theirs = self.shared.once("fixtures", model, partial(ask, "Asking the source the fixtures", self.source))
            generation = judge_fixtures(ask("Answering the fixtures", quantized), theirs)
        verdicts = {entry["id"]: entry["verdict"] for entry in generation.get("generation", ())}
        result = {
            "settings": self.settings.model_dump(mode="json", exclude={"max_kl"}),
            "data": self.samples.record,
            "scored": scored_tokens(self.samples),
            "scores": scores,
            "fixtures": verdicts,
            "warnings": warnings,
        }
        if self.settings.losses and scores["kl"] and ranks.is_main:
            try:
                result |= self._losses(quantized, store())
            except Exception as error:  # not every model's code has gradients, and the scores stand without
                warnings.append(f"The KL was not traced to its groups ({type(error).__name__}: {error}).")
        return judged(result | (self._asked_for(quantized) if ranks.is_main else {}), self.settings.max_kl), generation

    def _losses(self, quantized: Weights, tape: ActivationStore) -> Json:
        """Only of our own checkpoints, whose recipes are known."""
        if (manifest := read_manifest(quantized.files)) is None:
            return {}
        if isinstance(hub := self.source.files.origins[-1], HubFiles) and hub.window:
            raise QuantizeError("with keep_source=false it would fetch the source twice more")
        plan, export = tracing.plan_of(self.source, manifest)
        if (needed := tracing_bytes(plan, self.settings)) > free_memory(self.device):
            raise QuantizeError(f"it needs {needed / 1e9:,.1f} GB of memory, which is not free")
        rescaled = tracing.is_rescaled(manifest)
        found = attribute(self.source, quantized, self.samples, rescaled, self.device, self.trust_remote_code, tape)
        return {"losses": tracing.describe(found, plan, export, manifest["settings"].get("tp"))}

    def _asked_for(self, quantized: Weights) -> Json:
        """The user's prompts go into the result alone, which stays outside the checkpoint."""
        found: Json = {}
        if self.prompts:
            load = partial(Speaker, encoder=self.encoder, device=self.device, trust_remote_code=self.trust_remote_code)
            most = self.settings.new_tokens
            found["prompts"] = answer_prompts(self.source, quantized, self.prompts, self.encoder, most, load)
        if self.tasks:
            found["task_scores"] = self.tasks.run(
                self.source, quantized, self.encoder, self.device, self.trust_remote_code
            )
        return found


def prepare_evaluation(settings: ScoringSettings, source: Weights, encoder: data.Encoder) -> Evaluation:
    options = settings.eval
    require_next_token_head(source, "Scoring")
    _require_data(options)
    samples = data.scoring(options.data, encoder, samples=options.samples, seq_len=options.seq_len)
    samples = choose_tokens(samples, options.tokens)
    check_fit(source, samples, "eval.seq_len")
    device = pick_device(settings.device)
    limit = activation_limit(settings, device)
    warnings = list(samples.warnings)
    prompts = tuple(read_prompts(options.prompts, encoder, warnings)) if options.prompts else ()
    check_prompts(source, prompts, options.new_tokens, "eval.new_tokens")
    if prompts or options.tasks:
        require_room_to_hold(source, device, "eval.tasks" if options.tasks else "eval.prompts")
    tasks = Tasks(options.tasks, options.limit) if options.tasks else None
    whole = Evaluation(options, source, encoder, samples, tuple(warnings), device, settings.trust_remote_code, limit)
    return replace(whole, prompts=prompts, tasks=tasks)


def overlap_warnings(calibration: data.Samples | None, scoring: data.Samples) -> Iterator[str]:
    if calibration and (share := data.overlap(calibration, scoring)) > _TOO_MUCH_OVERLAP:
        yield f"{share:.0%} of the scoring text is also calibration text, so the scores flatter the result."


def is_due(saved: Json | None, options: EvalSettings) -> bool:
    """Whether a run that has the result `saved` must be scored again. A file may have changed under the same name."""
    before = saved and EvalSettings().model_dump(mode="json", exclude={"max_kl"}) | saved["settings"]
    is_other = before != options.model_dump(mode="json", exclude={"max_kl"})
    return options.enabled and (is_other or bool(options.data or options.prompts))


def evaluate(path: str, settings: ScoringSettings) -> Json:
    """Score a checkpoint that exists. If it lies in its run's folder, the run's records are brought up to date."""
    if not settings.eval.enabled:
        raise QuantizeError("eval=none leaves `quantize eval` nothing to do. Use eval=quick.")
    _require_data(settings.eval)
    ranks = join(pick_device(settings.device))
    with ranks.together(), quiet(not ranks.is_main):
        files = locate_checkpoint(path)
        manifest = read_manifest(files)
        ranks.from_main(lambda: require_unchanged(files, manifest))
        scored = rescore(path, settings, ranks)
        ranks.from_main(files.watch.check_hashed)
        return ranks.from_main(lambda: _saved(files, manifest, *scored))


def _saved(files: Files, manifest: Json | None, result: Json, generation: Json, source: Files | None) -> Json:
    run = run_around(files)
    if source and run and not _is_writable(run):
        result["warnings"].append(f"{run} is read-only, so these scores were not saved there.")
    elif source and run:
        with held(run), logging_to(run):
            if read_manifest(files) != manifest:
                raise CheckError(f"Another run replaced {files.name} while it was being scored. Nothing was saved.")
            save_scores(run, result, generation)
            log_scores(result)
            write_reports(run, source)
    return result


def rescore(path: str, settings: ScoringSettings, ranks: Communicator = ALONE) -> tuple[Json, Json, Files | None]:
    """What `Evaluation.run` gives, and the source's files, unless the manifest records others."""
    checkpoint = open_checkpoint(path)
    if checkpoint.problems:
        raise CheckError("\n".join(checkpoint.problems))
    manifest = read_manifest(checkpoint.weights.files)
    source = find_source(path, settings, manifest)
    require_same_vocabulary(source, checkpoint.weights, path)
    require_same_tokens(source, checkpoint.weights, path, settings.trust_remote_code)
    run = run_around(checkpoint.weights.files)
    encoder = data.Encoder(source.files.folder(), trust_remote_code=settings.trust_remote_code)
    evaluation = prepare_evaluation(settings, source, encoder).after(load_tokens(run) if run else None)
    with _scratch(run) if ranks.is_main else nullcontext() as own:
        scratch: Path = ranks.gather(own)[0] or Path()
        scratch.mkdir(parents=True, exist_ok=True)  # on another node
        if isinstance(hub := source.files.origins[-1], HubFiles) and not settings.keep_source:
            hub.window = Rolling(source, hub, scratch, kept=())
        result, generation = replace(evaluation, scratch=scratch).run(checkpoint.weights, ranks)
        if not manifest and ranks.is_main and (warning := other_model_warning(source, checkpoint.weights, path)):
            result["warnings"].append(warning)
    if manifest and ranks.is_main and not is_recorded_source(source, manifest):
        result["warnings"].append(
            f"{source.files.name} is not the source that the manifest records. Nothing was saved."
        )
        return result, generation, None
    return result, generation, source.files


def _require_data(options: EvalSettings) -> None:
    if options.data and not Path(options.data).expanduser().exists():
        raise QuantizeError(f"eval.data={options.data} does not exist. Give a file, a folder or a data .yaml.")
    if options.prompts and not Path(options.prompts).expanduser().exists():
        raise QuantizeError(f"eval.prompts={options.prompts} does not exist. Give a file with a prompt in each row.")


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


def log_scores(result: Json) -> None:
    log.info("Scored on %s. %s", scoring_text(result), kl_verdict(result))
