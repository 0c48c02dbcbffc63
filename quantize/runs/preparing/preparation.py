"""Turns settings into a job: the plan, with the defaults that depend on the machine and the model filled in."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from pydantic import ByteSize

from calibrators.products import fastest_dtype
from quantize import data
from quantize.config.settings import Settings
from quantize.data.readers.hub import HubDataError
from quantize.engine.compute import CPU, Compute
from quantize.engine.cost.footprint import Footprint, estimate
from quantize.engine.cost.operations import count_operations
from quantize.engine.cost.timing import estimate_seconds
from quantize.engine.model.attention import slow_attention_warnings
from quantize.engine.ranks import Communicator, launched_ranks
from quantize.errors import QuantizeError
from quantize.formats.export import Export
from quantize.formats.registry import get_export
from quantize.formats.sources import open_source
from quantize.jsonfile import Json
from quantize.planning.build import assignment_of, make_plan
from quantize.planning.ladder import for_hardware
from quantize.planning.plan import Plan
from quantize.runs.preparing import auto_tuning, default_data, self_data, tuning_text
from quantize.runs.preparing.custom import CUSTOM_EXPORT, Custom, check_custom_settings, device_of, instantiate
from quantize.runs.preparing.demand import calibration_size, demand_of
from quantize.runs.preparing.importance import for_imatrix, with_imatrix
from quantize.runs.preparing.memory_fit import check_memory, peak_bytes
from quantize.runs.preparing.preflight import check_model, require_decoder, unscored, without_meaningless_scores
from quantize.runs.preparing.supply import shortfall_note, tokens_supplied
from quantize.runs.workspace.machine import activation_limit, free_for_rank, pick_device
from quantize.runs.workspace.shared_results import SHARD_HASHES, Shared
from quantize.serving.deployment import Deployment, deploy
from quantize.source.adapter_files import base_name
from quantize.source.identity import outline
from quantize.source.matrices import model_family
from quantize.source.module import open_module
from quantize.source.scan import adopt_hashes, check_source, stamps
from quantize.source.weights import Weights


@dataclass(frozen=True)
class Job:
    settings: Settings  # with the defaults that depend on the machine and the model filled in
    plan: Plan
    export: Export
    custom: Custom | None
    fallback: str | None = None  # why the built-in text stands in for the hub's mix
    # Samples, or the hub's refusal of them, by all that they depend on. The runs of a sweep have one between them.
    drawn: dict[str, data.Samples | HubDataError] = field(default_factory=dict)
    _shard_hashes: dict[str, str] = field(default_factory=dict)

    def with_probe(self, probe: bool | None) -> "Job":
        """Return the job with that value of `calib.probe`. Its folder must have been chosen."""
        calib = self.settings.calib.model_copy(update={"probe": probe})
        return replace(self, settings=self.settings.model_copy(update={"calib": calib}))

    def check_shards(self, sweep: Shared, ranks: Communicator) -> dict[str, str]:
        """Return each shard's SHA-256. The source is read for this once in a run, and once in a whole sweep."""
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
    def calibration_tokens(self) -> int:
        """About how many tokens calibration will get: those that it asks for, unless the data has fewer."""
        return tokens_supplied(self.settings, self.plan.source.files)

    @cached_property
    def tuning_tokens(self) -> int:
        """About how many tokens tuning will train on."""
        return tuning_text.tokens_allowed(self.settings, self.plan.source.files)

    @property
    def data_request(self) -> Json | None:
        """What calibration will ask for, as figures and in words."""
        if self.plan.importance:
            return {"description": "the importance matrix in calib.imatrix, and no text"}
        if not self.plan.needs_data:
            return None
        if self.custom:
            return {"description": "what the model's own loops feed it"}
        calib, words = (
            self.settings.calib,
            default_data.describe(self.settings, demand_of(self.plan, self.compute.device)),
        )
        tasks = list(self.settings.data.tasks)
        return {"samples": calib.samples, "seq_len": calib.seq_len, "tasks": tasks, "description": words}

    @property
    def as_supplied(self) -> Settings:
        """The settings that costs are estimated from, with only as many calibration samples as the data can fill."""
        if self.custom or not self.plan.needs_data:
            return self.settings
        calib, tokens = self.settings.calib, max(self.calibration_tokens, 1)
        length = min(calib.seq_len or 1, tokens)
        filled = calib.model_copy(update={"samples": math.ceil(tokens / length), "seq_len": length})
        recipe = self.settings.recipe
        if recipe.tune:
            recipe = recipe.model_copy(update={"tune": recipe.tune.model_copy(update={"tokens": self.tuning_tokens})})
        return self.settings.model_copy(update={"calib": filled, "recipe": recipe})

    @cached_property
    def activation_limit(self) -> int:
        """The bytes that activations may take. The default leaves enough for the rest of the run."""
        limit = activation_limit(self.settings, self.compute.device)
        if self.settings.memory_limit is not None:
            return limit
        return max(0, min(limit, self._free - peak_bytes(self.plan, self.as_supplied, 0, launched_ranks())))

    @cached_property
    def _free(self) -> int:
        return free_for_rank(self.compute.device)

    def check_memory(self) -> list[str]:
        """Raise if the run cannot fit, and return a warning if it may not. A custom model is already in memory."""
        if self.custom:
            return []
        return check_memory(self.plan, self.as_supplied, self.activation_limit, launched_ranks(), self._free)

    @cached_property
    def deployment(self) -> Deployment | None:
        if not self.settings.hardware:
            return None
        weight_bytes = self.plan.recipe.size or self.plan.output_bytes  # a budget is taken to be spent
        return deploy(assignment_of(self.plan, self.plan.export), weight_bytes, self.settings)

    def check_hardware(self, refuse: bool = True) -> list[str]:
        """Raise if the hardware cannot serve the result, and return a warning if the result will not fit there."""
        if self.deployment is None:
            return []
        if self.deployment.refusal and self.plan.recipe.serve != ():
            way_out = f"{self.deployment.remedy}, or set recipe.serve=[] to write this one all the same."
            if refuse:
                raise QuantizeError(f"{self.deployment.refusal} {way_out}")
            return [f"The run would be refused: {self.deployment.refusal} {way_out}"]
        too_large = (
            f"With {self.deployment.context:,} tokens it will not fit {self.settings.hardware}. See `quantize advise`."
        )
        return [] if self.deployment.fits else [too_large]

    def estimate_seconds(self) -> dict[str, float]:
        """Time the device, and return the seconds that each stage will take."""
        stages = count_operations(self.plan, self.as_supplied, self.activation_limit, launched_ranks())
        return estimate_seconds(stages, self.compute, launched_ranks())

    @property
    def footprint(self) -> Footprint:
        return estimate(self.plan, self.as_supplied, self.activation_limit, launched_ranks())


def check_settings(settings: Settings) -> None:
    """Refuse what can be told wrong without the model."""
    if settings.eval.max_kl and not settings.eval.enabled:
        raise QuantizeError("eval.max_kl needs scores, which eval=none skips. Use eval=quick.")
    data.check(settings.data)


def prepare(settings: Settings, custom: Custom | None = None) -> Job:
    if custom or settings.custom:
        check_custom_settings(settings)
        custom = custom or instantiate(settings.custom or {})
    get_export(CUSTOM_EXPORT if custom else settings.export_name, settings.export)  # before any download
    named = settings.source_name, settings.revision, settings.base_model
    source = open_module(custom.module) if custom else open_source(*named)
    require_decoder(source)
    return prepare_for(settings, source, custom)


def prepare_for(settings: Settings, source: Weights, custom: Custom | None = None) -> Job:
    if not (options := settings.recipe.tune) or not options.auto:
        return _prepare_as_given(settings, source, custom)
    job = _prepare_as_given(auto_tuning.with_tuning(settings, None), source, custom)
    if not auto_tuning.would_gain(job.plan):
        return job
    options = options.model_copy(update={"auto": False})
    if obstacle := auto_tuning.obstacle(job.plan, auto_tuning.with_tuning(job.settings, options)):
        return replace(job, plan=job.plan.noting(obstacle))
    return _prepare_as_given(auto_tuning.with_tuning(settings, options), source, custom)


def _prepare_as_given(settings: Settings, source: Weights, custom: Custom | None) -> Job:
    settings, notes = without_meaningless_scores(settings, source)
    settings, changes = for_hardware(settings)
    settings, stand_ins = for_imatrix(settings)
    export = get_export(CUSTOM_EXPORT if custom else settings.export_name, settings.export)
    plan = make_plan(settings.recipe, source, export, settings.tp).noting(*settings.recipe_notes, *changes, *notes)
    plan = with_imatrix(plan.noting(*stand_ins), settings)
    device = device_of(custom, settings.device) if custom else pick_device(settings.device)
    if plan.needs_data or settings.eval.enabled:
        plan = plan.noting(*slow_attention_warnings(source.config, device))
    calib = calibration_size(settings.calib, source, device, demand_of(plan, device))
    resolved: Json = {"device": str(device), "calib": calib}
    if not custom:
        resolved["compute_dtype"] = _compute_dtype(settings.compute_dtype, device)
    if export.shard_size and "shard_size" not in settings.model_fields_set:
        resolved["shard_size"] = ByteSize(export.shard_size)
    if settings.base_model:
        resolved["base_model"] = base_name(source.files)
    settings = settings.model_copy(update=resolved)
    if plan.needs_data and not custom:
        settings = default_data.with_enough_data(settings, source.files)
    return Job(settings, plan, export, custom)


def rehearse(settings: Settings) -> Job:
    """Return the job for `quantize plan`, after the checks of the model that a run starts with."""
    job = prepare(settings)
    if job.custom:
        return job
    meta_model, notes = check_model(job.plan, unscored(job.settings), CPU)
    if job.settings.eval.enabled and (meta_model is None or not model_family(job.plan.source.config).runs_on_text):
        notes += ("transformers cannot run this model on text, so it cannot be scored. The run needs eval=none.",)
    if job.plan.needs_data:
        self_data.check(job.settings, job.plan.source)
        notes += shortfall_note(job.settings, job.calibration_tokens)
        notes += tuning_text.shortfall_note(job.settings, job.tuning_tokens)
    if job.settings.data.may_fall_back:
        notes += (default_data.WITHOUT_NETWORK,)
    return replace(job, plan=job.plan.noting(*notes, *job.check_hardware(refuse=False)))


def _compute_dtype(name: str, device: torch.device) -> str:
    if name == "tf32" and device.type != "cuda":
        raise QuantizeError("compute_dtype=tf32 is a mode of NVIDIA GPUs, and this run is on the CPU. Use float32.")
    return name if name != "auto" else str(fastest_dtype(device)).removeprefix("torch.")
