"""All that comes before the expensive work: the plan, the run's identity, the model's meta_model and the text."""

import re
import uuid
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch
from pydantic import ByteSize

from quantize import data
from quantize.config.settings import Settings
from quantize.data.builtin.text import BUILTIN_TOKENS
from quantize.engine.compute import CPU, Compute
from quantize.engine.cost.footprint import Footprint, estimate
from quantize.engine.cost.operations import count_operations
from quantize.engine.cost.timing import estimate_seconds
from quantize.engine.layers.feeds import BatchFeed, LayerFeed
from quantize.engine.layers.whole_model import ForwardLoops
from quantize.engine.methods.scales import check_images
from quantize.engine.ranks import ALONE, Communicator, launched_ranks
from quantize.engine.store.activations import ActivationStore
from quantize.errors import QuantizeError
from quantize.families.table import NOT_RUN_ON_TEXT
from quantize.formats.export import Export
from quantize.formats.registry import get_export
from quantize.formats.sources import open_source
from quantize.jsonfile import Json, digest
from quantize.planning.build import assignment_of, make_plan
from quantize.planning.ladder import for_hardware
from quantize.planning.plan import Plan
from quantize.progress import log
from quantize.runs.preparing import custom as customs
from quantize.runs.preparing import self_data as own_text
from quantize.runs.preparing.custom import Custom
from quantize.runs.preparing.memory_fit import check_memory, peak
from quantize.runs.preparing.preflight import check_model, require_decoder, without_meaningless_scores
from quantize.runs.scoring.evaluating import Evaluation, prepare_evaluation
from quantize.runs.workspace.batches import calibration_size, check_fit
from quantize.runs.workspace.folder import RunFolder
from quantize.runs.workspace.machine import activation_limit, free_for_rank, host_limit, pick_device
from quantize.runs.workspace.protected_inputs import input_files
from quantize.runs.workspace.shared_results import SHARD_HASHES, Shared
from quantize.serving.deployment import Fit, fit
from quantize.source.identity import outline
from quantize.source.matrices import family
from quantize.source.module import open_module
from quantize.source.scan import adopt_hashes, check_source, stamps
from quantize.source.weights import Weights
from quantize.tokens import tokenizer_warnings


@dataclass(frozen=True)
class Job:
    settings: Settings  # with the defaults that depend on the machine and the model filled in
    plan: Plan
    export: Export
    custom: Custom | None
    _shard_hashes: dict[str, str] = field(default_factory=dict)

    def check_shards(self, sweep: Shared, ranks: Communicator) -> dict[str, str]:
        """Each shard's SHA-256. The source is read for this once in a run, and once for all the runs of a sweep."""
        source = self.plan.source

        def basis() -> object:
            return [source.files.name, outline(source), stamps(source)]

        def shared() -> Json | None:
            is_here = sweep.folder and not source.files.missing_bytes(source.shards)
            return sweep.get(SHARD_HASHES, basis()) if is_here else None

        if not self._shard_hashes:
            if (hashes := ranks.from_main(shared)) is None:
                hashes = check_source(source, ranks)
                ranks.from_main(lambda: sweep.put(SHARD_HASHES, basis(), hashes))
            adopt_hashes(source, hashes, ranks)
            self._shard_hashes.update(hashes)
        return self._shard_hashes

    @property
    def compute(self) -> Compute:
        return Compute.named(self.settings.device, self.settings.compute_dtype)

    @cached_property
    def activation_limit(self) -> int:
        """The default leaves room for the rest of the run."""
        limit = activation_limit(self.settings, self.compute.device)
        if self.settings.memory_limit is not None:
            return limit
        return max(0, min(limit, self._free - peak(self.plan, self.settings, 0, launched_ranks())))

    @cached_property
    def _free(self) -> int:
        return free_for_rank(self.compute.device)

    def check_memory(self) -> list[str]:
        """Raises if the run cannot fit, and gives a warning if it may not. A custom model is already in memory."""
        return (
            []
            if self.custom
            else check_memory(self.plan, self.settings, self.activation_limit, launched_ranks(), self._free)
        )

    @cached_property
    def fit(self) -> Fit | None:
        """With a size to fill, the weights are taken to fill it."""
        weight_bytes = self.plan.recipe.size or self.plan.output_bytes
        return (
            fit(assignment_of(self.plan, self.plan.export), weight_bytes, self.settings)
            if self.settings.hardware
            else None
        )

    def check_hardware(self, refuse: bool = True) -> list[str]:
        """Raises if the hardware cannot serve the result, and gives a warning if it will not fit."""
        if self.fit is None:
            return []
        if self.fit.refusal and self.plan.recipe.serve != ():
            way_out = f"{self.fit.remedy}, or set recipe.serve=[] to write this one all the same."
            if refuse:
                raise QuantizeError(f"{self.fit.refusal} {way_out}")
            return [f"The run would be refused: {self.fit.refusal} {way_out}"]
        too_large = f"With {self.fit.context:,} tokens it will not fit {self.settings.hardware}. See `quantize advise`."
        return [too_large] * (not self.fit.fits)

    def estimate_seconds(self) -> dict[str, float]:
        """By stage. This times the device."""
        return estimate_seconds(count_operations(self.plan, self.settings), self.compute, launched_ranks())

    @property
    def needs(self) -> Footprint:
        return estimate(self.plan, self.settings, self.activation_limit, launched_ranks())


@dataclass(frozen=True)
class Inputs:
    feed: LayerFeed | None = None
    samples: data.Samples | None = None
    evaluation: Evaluation | None = None
    calibration: Json | None = None  # for the manifest
    warnings: tuple[str, ...] = ()


def check_settings(settings: Settings) -> None:
    """Refuse what can be told wrong without the model."""
    if settings.eval.max_kl and not settings.eval.enabled:
        raise QuantizeError("eval.max_kl needs scores, which eval=none skips. Use eval=quick.")
    data.check(settings.data)


def prepare(settings: Settings, custom: Custom | None = None) -> Job:
    if custom or settings.custom:
        customs.check_settings(settings)
        custom = custom or customs.instantiate(settings.custom or {})
    get_export(customs.EXPORT if custom else settings.export_name, settings.export)  # before any download
    named = settings.source_name, settings.revision, settings.base_model
    source = open_module(custom.module) if custom else open_source(*named)
    require_decoder(source)
    return prepare_for(settings, source, custom)


def prepare_for(settings: Settings, source: Weights, custom: Custom | None = None) -> Job:
    settings, unscored = without_meaningless_scores(settings, source)
    settings, changes = for_hardware(settings)
    export = get_export(customs.EXPORT if custom else settings.export_name, settings.export)
    plan = make_plan(settings.recipe, source, export, settings.tp).noting(*changes, *unscored)
    device = customs.device_of(custom, settings.device) if custom else pick_device(settings.device)
    resolved = {"device": str(device), "calib": calibration_size(settings.calib, source, device)}
    resolved |= {} if custom else {"compute_dtype": _compute_dtype(settings.compute_dtype, device)}
    resolved |= (
        {"shard_size": ByteSize(export.shard_size)}
        if export.shard_size and "shard_size" not in settings.model_fields_set
        else {}
    )
    resolved |= {"base_model": source.files.origins[-1].name} if settings.base_model else {}
    return Job(settings.model_copy(update=resolved), plan, export, custom)


def rehearse(settings: Settings) -> Job:
    """For `plan`: the job, after the checks of the model that a run starts with."""
    job = prepare(settings)
    if job.custom:
        return job
    unscored = job.settings.model_copy(update={"eval": job.settings.eval.model_copy(update={"enabled": False})})
    meta_model, notes = check_model(job.plan, unscored, CPU)
    if job.settings.eval.enabled and (meta_model is None or family(job.plan.source.config) in NOT_RUN_ON_TEXT):
        notes += ("transformers cannot run this model on text, so it cannot be scored. The run needs eval=none.",)
    if job.plan.needs_data:
        own_text.check(job.settings, job.plan.source)
        notes += _builtin_shortfall(job.settings)
    return replace(job, plan=job.plan.noting(*notes, *job.check_hardware(refuse=False)))


def _builtin_shortfall(settings: Settings) -> tuple[str, ...]:
    """A run counts the tokens. This much is known without a tokenizer."""
    asked = (settings.calib.samples or 0) * (settings.calib.seq_len or 0)
    if asked <= BUILTIN_TOKENS or not all(task.builtin for task in settings.data.tasks.values()):
        return ()
    return (
        f"The built-in text has about {BUILTIN_TOKENS:,} tokens, not the {asked:,} that calibration asks for. "
        "Use data=production, data=self, or your own text with data=FILE.",
    )


def _compute_dtype(name: str, device: torch.device) -> str:
    if name == "tf32" and device.type != "cuda":
        raise QuantizeError("compute_dtype=tf32 is a mode of NVIDIA GPUs, and this run is on the CPU. Use float32.")
    return name if name != "auto" else "bfloat16" if device.type == "cuda" else "float32"


def run_folder(job: Job, in_sweep: bool, contents: Json | None = None) -> RunFolder:
    """In a sweep, `out` is the parent of the run's folder. With `contents`, a folder's name depends on them too."""
    settings, plan, files = job.settings, job.plan, job.plan.source.files
    deciding = [
        uuid.uuid4().hex if job.custom else outline(plan.source),  # nothing tells if a user's code is what it was
        settings.recipe.model_dump(mode="json", exclude={"description", "demo_model", "export"}, exclude_defaults=True),
        settings.export.model_dump(exclude={"name"}, exclude_defaults=True),
        [plan.export, settings.shard_size],
    ]
    if plan.needs_data:
        calib = settings.calib.model_dump(exclude_defaults=True)
        deciding.append([data.fingerprint(settings.data), calib, settings.seed, settings.device.partition(":")[0]])
        deciding += [settings.compute_dtype] * (settings.compute_dtype != "float32")
    key = digest(deciding)
    mark = digest([key, [origin.name for origin in files.origins], contents])
    name = re.sub(r"[^\w.-]+", "_", f"{Path(files.name).name}-{settings.recipe_name}-{mark[:8]}")
    out = Path(settings.out or "outputs").expanduser()
    path = out / name if in_sweep or not settings.out else out
    for ours, source in ((path.resolve(), Path(origin.name)) for origin in files.origins):
        if source.is_absolute() and (ours.is_relative_to(source) or source.is_relative_to(ours)):
            raise QuantizeError(f"The run's folder {path} and the source {source} overlap. Choose an out elsewhere.")
    folder = RunFolder(path, key, settings.recipe.has_budget, input_files(settings, files))
    folder.contents = contents or {}
    return folder


def draw_samples(job: Job, encoder: data.Encoder, ranks: Communicator) -> data.Samples:
    """The calibration samples. Raises if the model cannot take them."""
    settings, source = job.settings, job.plan.source
    own_text.check(settings, source)

    def author(tokens: int) -> list[Json]:
        if not source.files.origins[-1].revision:
            job.check_shards(Shared(), ranks)  # the text is kept under the source's hashes
        return own_text.write(settings, source, encoder, ranks, tokens)

    samples = data.calibration(settings.data, settings.calib, encoder, seed=settings.seed, author=author)
    check_fit(source, samples, "calib.seq_len")
    check_images(job.plan, samples.batches)
    return samples


def gather(job: Job, scratch: Path, ranks: Communicator = ALONE) -> Inputs:
    """Whatever is wrong with the model or the text is found here, before any weight is read."""
    if job.custom:
        return _gather_custom(job, job.custom)
    settings, plan, source = job.settings, job.plan, job.plan.source
    is_unused = not plan.needs_data and settings.data != type(settings.data)()
    warnings = ["The recipe needs no calibration data, so the data given was not used."] * is_unused
    warnings += job.check_hardware() + job.check_memory()
    warnings += tokenizer_warnings(source.files)
    meta_model, notes = check_model(plan, settings, job.compute)
    warnings += notes
    if meta_model is None or not (plan.needs_data or settings.eval.enabled):
        return Inputs(warnings=tuple(warnings))
    encoder = data.Encoder(source.files.folder(), trust_remote_code=settings.trust_remote_code)
    samples = feed = None
    evaluation = prepare_evaluation(settings, source, encoder) if settings.eval.enabled else None
    if plan.needs_data:
        samples = draw_samples(job, encoder, ranks)
        log.info("Calibration: %s samples of up to %s tokens", samples.record["samples"], settings.calib.seq_len)
        feed = BatchFeed(meta_model, samples.batches, ActivationStore(job.activation_limit, scratch, host_limit()))
        warnings += samples.warnings
    evaluation = evaluation and replace(evaluation.after(samples), activation_limit=job.activation_limit)
    return Inputs(feed, samples, evaluation, samples.record if samples else None, tuple(warnings))


def _gather_custom(job: Job, custom: Custom) -> Inputs:
    unscored = ("A custom model is not scored. Load it with quantize.load(..., into=model) and run your own checks.",)
    warnings = unscored if job.settings.eval.enabled else ()
    if not job.plan.needs_data:
        return Inputs(warnings=warnings)
    if not custom.tasks:
        raise QuantizeError("The recipe needs data. Give tasks={name: loop}, where loop(model) runs the model on some.")
    calibration = {"tasks": {name: {"source": "forward loop"} for name in custom.tasks}}
    return Inputs(ForwardLoops(custom.module, custom.tasks), calibration=calibration, warnings=warnings)
