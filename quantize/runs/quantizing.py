"""The part of a run that all ranks share: from checked inputs to quantized tensors on disk."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import yaml

from quantize.config.recipe import Recipe
from quantize.engine.calibration import quantize_weights
from quantize.engine.following import Follower
from quantize.engine.layers.feeds import CachedStats
from quantize.engine.model.meta_model import MetaModel
from quantize.engine.ranks import ALONE, Communicator
from quantize.engine.record import Record
from quantize.engine.sensitivity import measure
from quantize.engine.store.checkpoint import CannotResumeError
from quantize.errors import QuantizeError, matrix_count
from quantize.formats.staging import StagingWriter
from quantize.jsonfile import Json, digest
from quantize.planning.budget import Budget
from quantize.planning.build import make_plan
from quantize.progress import log
from quantize.runs.preparing.inputs import Inputs
from quantize.runs.preparing.preparation import Job
from quantize.runs.workspace.folder import SOURCE_FILES, TOKENS_DRAWN, TUNING_TOKENS, RunFolder
from quantize.runs.workspace.ownership import RECIPE
from quantize.runs.workspace.shared_results import Shared, cached
from quantize.source.files import HubFiles
from quantize.source.identity import identity, require_as_hashed
from quantize.source.rolling import Rolling
from quantize.source.scan import check_adapter, check_ties


@dataclass(frozen=True)
class CheckedSource:
    """Checks the source's values: all before the work, or each shard as it comes if the source is not kept."""

    job: Job
    rolling: Rolling | None
    checked: dict[str, str]

    @staticmethod
    def open(job: Job, folder: RunFolder, sweep: Shared, ranks: Communicator) -> "CheckedSource":
        source, files = job.plan.source, job.plan.source.files
        if job.custom:
            return CheckedSource(job, None, {})
        adapter = ranks.from_main(lambda: check_adapter(files))
        if isinstance(hub := files.origins[-1], HubFiles) and not job.settings.keep_source:
            rolling = hub.window = Rolling(source, hub, folder.kept / "source", job.plan.unquantized_tensors)
            ranks.from_main(lambda: check_ties(source))
            return CheckedSource(job, rolling, adapter)
        return CheckedSource(job, None, job.check_shards(sweep, ranks) | adapter)

    def hashes(self) -> dict[str, str]:
        if self.job.custom:
            return {}
        shards = (self.rolling.hashes() if self.rolling else {}) | self.checked
        return {"config.json": self.job.plan.source.files.sha256("config.json")} | shards

    @contextmanager
    def read_in_order(self) -> Iterator[None]:
        """Wrap the last reading of the source, and then check the files that other libraries have read."""
        with self.rolling.in_order() if self.rolling else nullcontext():
            yield
        require_as_hashed(self.job.plan.source)


def spend_budget(job: Job, inputs: Inputs, folder: RunFolder, shared: Shared, ranks: Communicator) -> Job:
    """Turn a budget into an ordinary recipe, save that in the run's folder, and return its job."""
    settings, plan = job.settings, job.plan
    if not plan.recipe.has_budget:
        return job
    budget = Budget(plan, job.export)
    schemes = {matrix.name: budget.schemes(matrix) for unit in budget.units.values() for matrix in unit}

    def measured(ranks: Communicator) -> Json:
        return cached("sensitivity", basis, partial(measured_afresh, ranks), ranks)

    def measured_afresh(ranks: Communicator) -> Json:
        assert inputs.samples
        meta_model, scratch = MetaModel(plan.source, job.compute, settings.trust_remote_code), folder.scratch
        result = measure(meta_model, inputs.samples.batches, schemes, scratch / "sensitivity", settings.seed, ranks)
        require_as_hashed(plan.source)
        return result

    def choose(sensitivity: Json) -> Recipe:
        shared.put("sensitivity", basis, sensitivity)
        recipe = budget.spend(sensitivity)
        content = recipe.model_dump(mode="json", exclude_defaults=True)
        (folder.stage / RECIPE).write_text(yaml.safe_dump(content, sort_keys=False, allow_unicode=True), "utf-8")
        return recipe

    basis = [_source_pass(job, inputs), settings.seed, schemes]
    if (known := ranks.from_main(lambda: shared.get("sensitivity", basis))) is None:
        # Ranks sweep at their own pace here, so they would delete each other's shards of a source that is not kept.
        known = ranks.from_main(lambda: measured(ALONE)) if plan.source.is_rolling else measured(ranks)
    recipe = ranks.from_main(lambda: choose(known))
    chosen = make_plan(recipe, plan.source, job.export, settings.tp)
    counts = ", ".join(f"{matrix_count(len(rule.matrices))} {rule.scheme}" for rule in chosen.rules)
    log.info("%s chose: %s. The recipe will be in %s.", budget.asked, counts, folder.path / RECIPE)
    return replace(job, settings=settings.model_copy(update={"recipe": recipe}), plan=chosen)


def quantize(
    job: Job, inputs: Inputs, folder: RunFolder, sweep: Shared, ranks: Communicator, follower: Follower | None
) -> tuple[StagingWriter, Record]:
    """Calibrate and quantize every layer, going on from an earlier attempt on the same inputs."""
    plan, feed = job.plan, inputs.feed
    after_weight = follower.after_weight if follower else lambda _: None
    staging = StagingWriter(job.export, folder.layers, after_weight, holds_back=bool(plan.recipe.tune))
    require_as_hashed(plan.source)
    basis = {
        SOURCE_FILES: None if job.custom else identity(plan.source),
        TOKENS_DRAWN: inputs.samples and inputs.samples.record["sha256"],
        "chosen schemes": digest([(name, choice.scheme.label) for name, choice in plan.choices.items()]),
    }
    bases = ranks.gather(basis)
    if any(other[SOURCE_FILES] != basis[SOURCE_FILES] for other in bases):
        raise QuantizeError(f"The ranks see different files in {plan.source.files.name}. Give all the same copy.")
    ranks.from_main(lambda: folder.pin(basis, job.settings.overwrite))
    if inputs.tuning:  # the layers do not rest on its text
        folder.contents = folder.contents | {TUNING_TOKENS: inputs.tuning.sha256}
    ranks.from_main(lambda: folder.note_data(job.fallback))
    # Ranges and token counts do not depend on the recipe. Moments are too large to keep, and AWQ changes the ranges.
    can_share = inputs.samples and not any(choice.chain.needs_data for choice in set(plan.choices.values()))
    has_kv = plan.recipe.calibrates_kv
    roleless = [name for name in plan.choices if not plan.source.matrices[name].role]  # hooked only when chosen
    if can_share and feed:
        kept = (sweep.get("statistics", [_source_pass(job, inputs), roleless, kv]) for kv in (True, has_kv))
        if snapshot := ranks.from_main(lambda: next(filter(None, kept), None)):
            log.info("Using the calibration statistics of an earlier run of the sweep.")
            feed, can_share = CachedStats(list(feed.tasks), snapshot), False
    after_layer = follower.after_layer if follower else lambda _: None
    try:
        record = quantize_weights(plan, staging, job.compute, feed, ranks, folder.layers, after_layer)
    except CannotResumeError as error:
        raise QuantizeError(f"The run cannot be resumed ({error}). Delete {folder.work} to start again.") from error
    if can_share and record.statistics:
        sweep.put("statistics", [_source_pass(job, inputs), roleless, has_kv], record.statistics)
    return staging, record


def _source_pass(job: Job, inputs: Inputs) -> object:
    """Return all that a pass through the source depends on."""
    assert inputs.samples
    settings, tokens = job.settings, inputs.samples.record["sha256"]
    batches = [(batch.task, batch.tokens) for batch in inputs.samples.batches]
    source = identity(job.plan.source)
    return [source, settings.trust_remote_code, tokens, batches, settings.device, settings.compute_dtype]
