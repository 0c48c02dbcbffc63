"""Tunes what a run has fitted, and stages the result in the export's form."""

import math
from dataclasses import asdict, replace
from functools import partial

from calibrators.formats import KV_CACHE
from quantize.engine.ranks import Communicator
from quantize.engine.record import Record
from quantize.engine.store.activations import ActivationStore
from quantize.engine.tuning.amounts import tokens_asked
from quantize.engine.tuning.training import Tuning
from quantize.formats.export import source_config
from quantize.formats.staging import StagingWriter
from quantize.planning.plan import Plan
from quantize.runs.preparing.inputs import Inputs
from quantize.runs.preparing.preparation import Job
from quantize.runs.workspace.folder import RunFolder
from quantize.runs.workspace.machine import host_limit
from quantize.runs.workspace.shared_results import Shared
from quantize.source.identity import identity, require_as_hashed
from quantize.source.tensors import Lazy
from quantize.source.weights import Packed, Weights

NO_GAIN = "Tuning did not lower the KL on its held-out text, so the checkpoint is as the fit left it."
_STAGED = "tuned"  # a folder among the layers' files, which the next attempt removes


def tune(
    job: Job,
    inputs: Inputs,
    staging: StagingWriter,
    record: Record,
    folder: RunFolder,
    shared: Shared,
    ranks: Communicator,
) -> Record:
    """Tune the matrices that `staging` has held back, and return the whole record on every rank."""
    settings, plan, record = job.settings, job.plan, ranks.share(record)
    source, compute = identity(plan.source), [settings.device.partition(":")[0], settings.compute_dtype]
    teacher_folder = shared.path("distributions", [source, settings.trust_remote_code, compute])
    assert inputs.tuning and plan.recipe.tune and teacher_folder
    tuning = Tuning(
        plan.source,
        inputs.tuning,
        tokens_asked(settings),
        teacher_folder,
        job.compute,
        plan.recipe.tune.rate,
        settings.seed,
        settings.calib.batch_size,
        settings.trust_remote_code,
        partial(ActivationStore, job.activation_limit, folder.scratch, host_limit()),
        ranks,
    )
    fit = [source, sorted((name, asdict(module)) for name, module in record.modules.items())]
    fitted = _as_checkpoint(plan, staging, record)
    weights, record.tuning, warnings = tuning.run(fitted, folder.kept / "tuning", fit)
    require_as_hashed(plan.source)

    trained = set(record.tuning.tensors)
    for name in (name for name in plan.choices if f"{name}.weight" in trained):
        record.modules[name].tuned = True
    record.tuning.tensors = [name for name in record.tuning.tensors if not isinstance(weights.tensors[name], Packed)]
    record.warnings += warnings if trained else [*warnings, NO_GAIN]
    _stage(plan, weights, record.tuning.tensors, staging, folder, ranks)
    return record


def _as_checkpoint(plan: Plan, staging: StagingWriter, record: Record) -> Weights:
    """Return the fitted model as a format's reader will give it, but under the source's own names."""
    source, staged = plan.source, staging.tensors(plan)
    replaced = {source.matrices[name].tensor for name in plan.choices if not source.matrices[name].tied}
    replaced |= {matrix.tensor for matrix in plan.unstacked}
    replaced |= {f"{matrix.name}.weight" for matrix in source.matrices.values() if matrix.tied}
    tensors: dict[str, Lazy] = {name: tensor for name, tensor in source.tensors.items() if name not in replaced}
    tensors |= {name: staged[name] for name in (*record.rescaled, *(f"{m.name}.weight" for m in plan.unstacked))}
    for name, choice in plan.choices.items():
        matrix, amax = source.matrices[name], record.modules[name].input_amax
        input_scale = None if amax is None else float(choice.scheme.input_scale(amax))
        load = partial(staging.held_back, matrix, choice)
        tensors[f"{name}.weight"] = Packed(choice.scheme, matrix.shape, load, input_scale)
    fitted = replace(source, config=source_config(plan), tensors=tensors, kv_scales={})
    if plan.recipe.kv_cache == "none":
        return fitted
    kv_scales = dict.fromkeys(source.attention_blocks, (1.0, 1.0))
    for block, seen in record.kv_amax.items():
        keys, values = (float(KV_CACHE.scale(plan.recipe.kv_range(amax))) for amax in seen)
        kv_scales[block] = keys, values
    return replace(fitted, kv_scales=kv_scales, kv_format=plan.recipe.kv_format)


def _stage(
    plan: Plan, weights: Weights, plain: list[str], staging: StagingWriter, folder: RunFolder, ranks: Communicator
) -> None:
    """Write every quantized matrix in the export's form, and the `plain` tensors. Every rank's `staging` gets all."""
    (folder.layers / _STAGED).mkdir(exist_ok=True)
    staging.write_to(f"{_STAGED}/{ranks.rank}.bin")
    matrices = [plan.source.matrices[name] for name in plan.choices]
    for matrix in ranks.mine(matrices, lambda matrix: math.prod(matrix.shape)):
        staging.release(matrix, plan.choices[matrix.name], weights.packed[matrix.name].load())
    for name in plain if ranks.is_main else ():
        staging.tensor(name, weights.tensors[name].read())
    for index in ranks.gather(staging.take_index()):
        staging.adopt(index)
