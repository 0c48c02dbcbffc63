"""Gathers and checks a run's inputs, before any weight is read."""

from dataclasses import dataclass, replace
from pathlib import Path

from quantize import data
from quantize.config.settings import Settings
from quantize.data.readers.hub import HubDataError
from quantize.data.sampling.holding_out import TuningText, hold_out
from quantize.data.sampling.openings import openings_of
from quantize.engine.compute import CPU
from quantize.engine.layers.feeds import BatchFeed, LayerFeed
from quantize.engine.layers.whole_model import ForwardLoops
from quantize.engine.methods.scales import check_images
from quantize.engine.ranks import ALONE, Communicator
from quantize.engine.store.activations import ActivationStore
from quantize.engine.tuning.amounts import MOST_PASSES, held_out_samples, tokens_asked
from quantize.errors import WITHOUT_RUNNING, QuantizeError
from quantize.jsonfile import Json, digest
from quantize.runs.preparing import default_data, self_data, tuning_text
from quantize.runs.preparing.custom import Custom, check_custom_settings
from quantize.runs.preparing.destination import run_folder
from quantize.runs.preparing.preflight import check_model
from quantize.runs.preparing.preparation import Job, check_settings, prepare
from quantize.runs.scoring.scorer import Scorer, prepare_scorer
from quantize.runs.workspace.batches import check_fit
from quantize.runs.workspace.machine import host_limit
from quantize.runs.workspace.shared_results import Shared
from quantize.tokens import tokenizer_warnings


@dataclass(frozen=True)
class Inputs:
    feed: LayerFeed | None = None
    samples: data.Samples | None = None
    scorer: Scorer | None = None
    calibration: Json | None = None  # for the manifest
    warnings: tuple[str, ...] = ()
    tuning: TuningText | None = None

    @property
    def openings(self) -> int:
        """Count the samples of one token that the feed has beside `samples`."""
        return (self.calibration or {}).get("openings", 0)

    @property
    def seen(self) -> data.Samples | None:
        """All samples that the checkpoint is fitted or tuned to."""
        if not (self.samples and self.tuning):
            return self.samples
        return replace(self.samples, batches=self.samples.batches + self.tuning.samples.batches)


def draw_samples(job: Job, encoder: data.Encoder, ranks: Communicator) -> data.Samples:
    """Return the calibration samples, which are drawn only once, and raise if the model cannot take them."""
    settings, calib = job.settings, job.settings.calib
    key = digest([settings.data.model_dump(mode="json"), calib.samples, calib.seq_len, calib.batch_size, settings.seed])
    if key not in job.drawn:
        job.drawn[key] = _draw(job, encoder, ranks)
    if isinstance(samples := job.drawn[key], HubDataError):
        raise samples
    check_fit(job.plan.source, samples, "calib.seq_len")
    check_images(job.plan, samples.batches)
    return default_data.as_fallback(samples, job.fallback) if job.fallback else samples


def _draw(job: Job, encoder: data.Encoder, ranks: Communicator) -> data.Samples | HubDataError:
    """Draw on rank 0, and send the result to all."""
    settings, source = job.settings, job.plan.source
    self_data.check(settings, source)

    def author(tokens: int) -> list[Json]:
        if not source.files.origins[-1].revision:
            job.check_shards(Shared(), ranks)  # the text is kept under the source's hashes
        return self_data.write(settings, source, encoder, ranks, tokens)

    # The source writes its own text on all ranks. So rank 0 sends each such request, and then -1 for no more.
    drawn: data.Samples | HubDataError | None = None
    if ranks.is_main:
        try:
            drawn = data.calibration(
                settings.data, settings.calib, encoder, seed=settings.seed, author=lambda n: author(ranks.share(n))
            )
        except HubDataError as error:  # all ranks raise it, so that they can go on together with other data
            drawn = error
    while (tokens := ranks.share(-1)) >= 0:
        author(tokens)
    return ranks.share(drawn)


def draw_tuning_text(
    job: Job, encoder: data.Encoder, ranks: Communicator, calibration: data.Samples | None = None
) -> TuningText | None:
    """Draw the text of `recipe.tune`, if that is on."""
    if not (tokens := tokens_asked(settings := job.settings)):
        return None
    samples = draw_samples(replace(job, settings=tuning_text.drawing(settings)), encoder, ranks)
    return hold_out(samples, held_out_samples(tokens, settings.calib.seq_len or 1), calibration, settings.seed)


def gather(job: Job, scratch: Path, ranks: Communicator) -> Inputs:
    if job.custom:
        return _gather_custom(job, job.custom)
    settings, plan, source = job.settings, job.plan, job.plan.source
    warnings = []
    if not plan.needs_data and not settings.data.is_default:
        why = "calib.imatrix stands in for" if plan.importance else "The recipe needs no"
        warnings.append(f"{why} calibration data, so the data given was not used.")
    warnings += [*job.check_hardware(), *job.check_memory(), *tokenizer_warnings(source.files)]
    meta_model, notes = check_model(plan, settings, job.compute)
    warnings += notes
    if meta_model is None or not (plan.needs_data or settings.eval.enabled):
        return Inputs(warnings=tuple(warnings))
    encoder = _encoder(job)
    samples = feed = record = None
    scorer = prepare_scorer(settings, source, encoder, ranks) if settings.eval.enabled else None
    if plan.needs_data:
        samples = draw_samples(job, encoder, ranks)
        more = openings_of(samples.batches) if plan.takes_openings else ()
        store = ActivationStore(job.activation_limit, scratch, host_limit())
        feed = BatchFeed(meta_model, samples.batches + more, store)
        record = samples.record | ({"openings": sum(batch.tokens for batch in more)} if more else {})
        warnings += samples.warnings
    if text := draw_tuning_text(job, encoder, ranks, samples):
        warnings += tuning_text.shortfall_note(settings, MOST_PASSES * text.training.numel())
    inputs = Inputs(feed, samples, None, record, tuple(warnings), text)
    return replace(inputs, scorer=scorer and replace(scorer.after(inputs.seen), activation_limit=job.activation_limit))


def _encoder(job: Job) -> data.Encoder:
    try:
        return data.Encoder(job.plan.source.files.folder(), trust_remote_code=job.settings.trust_remote_code)
    except QuantizeError as error:
        raise QuantizeError(f"{error}\n{WITHOUT_RUNNING}") from error


def _gather_custom(job: Job, custom: Custom) -> Inputs:
    unscored = ("A custom model is not scored. Load it with quantize.load(..., into=model) and run your own checks.",)
    warnings = unscored if job.settings.eval.enabled else ()
    if not job.plan.needs_data:
        return Inputs(warnings=warnings)
    if not custom.tasks:
        raise QuantizeError(
            "The recipe needs data. Give tasks={name: loop}, where loop(model) runs the model on some, "
            "or set recipe.calibrator=mse, which needs none."
        )
    calibration = {"tasks": {name: {"source": "forward loop"} for name in custom.tasks}}
    return Inputs(ForwardLoops(custom.module, custom.tasks), calibration=calibration, warnings=warnings)


def check_sweep_run(settings: Settings, is_elsewhere: bool) -> None:
    """Raise what the run would raise before it reads a weight. Nothing is written.

    Memory and disk are left to the run, as are data from the hub and a custom model, which may be slow to get.
    A run that `is_elsewhere`, such as on a cluster's node, may have a GPU that this machine lacks.
    """
    check_settings(settings)
    if settings.custom:
        check_custom_settings(settings)
        return
    job = prepare(settings.model_copy(update={"device": "cpu", "compute_dtype": "auto"}) if is_elsewhere else settings)
    settings, plan, folder = job.settings, job.plan, run_folder(job, in_sweep=True)
    if not folder.has_same_settings:
        folder.check(settings.overwrite)
    job.check_hardware()
    meta_model, _ = check_model(plan, settings, CPU)
    if meta_model is None or not (plan.needs_data or settings.eval.enabled):
        return
    encoder = _encoder(job)
    if settings.eval.enabled:
        prepare_scorer(settings, plan.source, encoder)
    if plan.needs_data and not any(task.hub or task.written_by for task in settings.data.tasks.values()):
        draw_samples(job, encoder, ALONE)
        draw_tuning_text(job, encoder, ALONE)
