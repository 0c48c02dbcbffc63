"""What a run settles before its layers are quantized: the source's values, its budget and its feed."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import yaml

from quantize.config.recipe import Recipe
from quantize.engine.layers.feeds import CachedStats, LayerFeed
from quantize.engine.model.meta_model import MetaModel
from quantize.engine.ranks import ALONE, Communicator
from quantize.engine.record import Record
from quantize.engine.sensitivity import measure, with_rounded_layers
from quantize.errors import QuantizeError, matrix_count
from quantize.formats.gguf.container import IMATRIX
from quantize.formats.gguf.imatrix.writer import write_imatrix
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
            if not isinstance(rolling := hub.window, Rolling):  # a sweep has one for all its runs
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
        rounded = with_rounded_layers(plan.source, [*schemes], budget.neighbour_bits)
        meta_model, scratch = (
            MetaModel(rounded, job.compute, settings.trust_remote_code),
            folder.scratch / "sensitivity",
        )
        batches = inputs.samples.batches
        result = measure(meta_model, plan.source, batches, schemes, budget.is_fitted, scratch, settings.seed, ranks)
        require_as_hashed(plan.source)
        return result

    def choose(sensitivity: Json) -> Recipe:
        shared.put("sensitivity", basis, sensitivity)
        recipe = budget.spend(sensitivity)
        content = recipe.model_dump(mode="json", exclude_defaults=True)
        (folder.stage / RECIPE).write_text(yaml.safe_dump(content, sort_keys=False, allow_unicode=True), "utf-8")
        return recipe

    basis = [source_pass(job, inputs), settings.seed, schemes, budget.is_fitted, budget.neighbour_bits]
    if (known := ranks.from_main(lambda: shared.get("sensitivity", basis))) is None:
        # Ranks sweep at their own pace here, so they would delete each other's shards of a source that is not kept.
        known = ranks.from_main(lambda: measured(ALONE)) if plan.source.is_rolling else measured(ranks)
    recipe = ranks.from_main(lambda: choose(known))
    chosen = make_plan(recipe, plan.source, job.export, settings.tp)
    counts = ", ".join(f"{matrix_count(len(rule.matrices))} {rule.scheme}" for rule in chosen.rules if rule.matrices)
    log.info("%s chose: %s. The recipe will be in %s.", budget.asked, counts, folder.path / RECIPE)
    return replace(job, settings=settings.model_copy(update={"recipe": recipe}), plan=chosen)


def pin_inputs(job: Job, inputs: Inputs, folder: RunFolder, ranks: Communicator) -> None:
    """Record what the layers will rest on, and raise if those that the folder holds rest on something else."""
    plan = job.plan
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
    ranks.from_main(lambda: folder.note_data(job.fallback, job.settings.calib.probe))


def choose_feed(job: Job, inputs: Inputs, sweep: Shared, ranks: Communicator) -> LayerFeed | None:
    """Return the run's feed, or in its place the statistics of an earlier run of the sweep, if those are enough."""
    if inputs.feed and _needs_only_ranges(job, inputs):
        bases = (_of_statistics(job, inputs, has_kv) for has_kv in (True, job.plan.recipe.calibrates_kv))
        kept = (sweep.get("statistics", basis) for basis in bases)
        if snapshot := ranks.from_main(lambda: next(filter(None, kept), None)):
            log.info("Using the calibration statistics of an earlier run of the sweep.")
            return CachedStats(list(inputs.feed.tasks), snapshot)
    return inputs.feed


def keep_statistics(job: Job, inputs: Inputs, record: Record, sweep: Shared) -> None:
    if record.statistics and _needs_only_ranges(job, inputs):
        sweep.put("statistics", _of_statistics(job, inputs, job.plan.recipe.calibrates_kv), record.statistics)


def keep_imatrix(job: Job, inputs: Inputs, staging: StagingWriter, folder: RunFolder) -> None:
    if inputs.samples and (energies := staging.energies()):
        shapes = [batch.inputs["input_ids"].shape for batch in inputs.samples.batches]
        length, samples = max(shape[1] for shape in shapes), sum(shape[0] for shape in shapes)
        write_imatrix(folder.stage / IMATRIX, job.plan.source, energies, length, samples)


def _needs_only_ranges(job: Job, inputs: Inputs) -> bool:
    """Ranges and token counts do not depend on the recipe. Moments are too large to keep, and AWQ changes ranges."""
    return bool(inputs.samples) and not any(choice.chain.needs_data for choice in job.plan.distinct_choices)


def _of_statistics(job: Job, inputs: Inputs, has_kv: bool) -> object:
    roleless = [name for name in job.plan.choices if not job.plan.source.matrices[name].role]  # hooked only if chosen
    return [source_pass(job, inputs), roleless, has_kv, bool(job.settings.calib.probe)]


def source_pass(job: Job, inputs: Inputs) -> object:
    """Return all that a pass through the source depends on."""
    assert inputs.samples
    settings, tokens = job.settings, inputs.samples.record["sha256"]
    batches = [(batch.task, batch.tokens) for batch in inputs.samples.batches]
    source = identity(job.plan.source)
    return [
        source,
        settings.trust_remote_code,
        tokens,
        batches,
        inputs.openings,
        settings.device,
        settings.compute_dtype,
    ]
