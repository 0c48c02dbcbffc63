"""Finds what is wrong with one run of a sweep, before any run has begun."""

from quantize import data
from quantize.config.settings import Settings
from quantize.engine.compute import CPU
from quantize.engine.ranks import ALONE
from quantize.runs.preparing.custom import check_custom_settings
from quantize.runs.preparing.destination import run_folder
from quantize.runs.preparing.inputs import draw_samples
from quantize.runs.preparing.preflight import check_model
from quantize.runs.preparing.preparation import check_settings, prepare
from quantize.runs.scoring.scorer import prepare_scorer


def check_run(settings: Settings, is_elsewhere: bool) -> None:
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
    encoder = data.Encoder(plan.source.files.folder(), trust_remote_code=settings.trust_remote_code)
    if settings.eval.enabled:
        prepare_scorer(settings, plan.source, encoder)
    if plan.needs_data and not any(task.hub or task.written_by for task in settings.data.tasks.values()):
        draw_samples(job, encoder, ALONE)
