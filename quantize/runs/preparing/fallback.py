"""Gathers a run's inputs with the built-in text, if `data=auto` took the hub's mix and that cannot be read."""

from dataclasses import replace

from quantize.data.readers.hub import HubDataError
from quantize.engine.ranks import Communicator
from quantize.errors import QuantizeError
from quantize.progress import log
from quantize.runs.preparing.default_data import with_builtin_text
from quantize.runs.preparing.inputs import Inputs, gather
from quantize.runs.preparing.preparation import Job
from quantize.runs.workspace.folder import RunFolder


def gather_with_fallback(job: Job, folder: RunFolder, ranks: Communicator) -> tuple[Job, Inputs]:
    """Return the job as it will run, and its inputs. Saved layers bind a run to the data that they were fitted to."""
    if request := job.data_request:
        log.info("Calibration asks for %s.", request["description"])
    if not job.settings.data.may_fall_back:
        return job, gather(job, folder.scratch, ranks)
    began = ranks.from_main(lambda: {} if job.settings.overwrite else folder.data_of_saved_layers)
    if cause := began.get("fallback"):
        log.info("The saved layers were calibrated on the built-in text, so the rest will be too.")
    else:
        try:
            return job, gather(job, folder.scratch, ranks)
        except HubDataError as error:
            cause = error.cause
        if began:
            raise QuantizeError(
                f"{folder.path} holds an unfinished run on the hub's `production` mix, which cannot be read now "
                f"({cause}). Run the same command when it can, or set overwrite=true to start again without it."
            )
    job = replace(job, settings=with_builtin_text(job.settings), fallback=cause)
    return job, gather(job, folder.scratch, ranks)
