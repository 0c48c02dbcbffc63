"""Finds how many of the calibration tokens that the settings ask for are really there. Text is never repeated."""

from quantize.config.data import TaskSettings
from quantize.config.settings import Settings
from quantize.data.readers import local
from quantize.data.rows import Request
from quantize.data.sampling.scanning import MAX_CHARS_PER_TOKEN
from quantize.data.sampling.sources import pools
from quantize.errors import QuantizeError
from quantize.source.files import Files
from quantize.tokens.counting import estimate_tokens


def tokens_supplied(settings: Settings, model: Files) -> int:
    """Estimate the tokens that calibration will get. The hub, the source, images and long files give all that is asked.

    A task that runs out leaves its share to the others, so only the total counts.
    """
    request = Request("calibration", settings.calib.samples or 0, settings.calib.seq_len or 0, settings.seed)
    plenty, tasks = MAX_CHARS_PER_TOKEN * request.tokens, settings.data.tasks.values()
    try:
        if any(task.hub or task.written_by for task in tasks) or sum(map(_bytes_on_disk, tasks)) > plenty:
            return request.tokens
        rows = [row for pool in pools(settings.data, request).values() for row in pool.rows]
        text = "\n".join(row.content() for row in rows).encode(errors="replace").decode()
        if len(text) > plenty or any(row.images for row in rows):
            return request.tokens
        return min(request.tokens, estimate_tokens(model.folder(), text))
    except QuantizeError:  # A plan may be for a machine that has the data. A run reports the fault when it draws them.
        return request.tokens


def shortfall_note(settings: Settings, supplied: int) -> tuple[str, ...]:
    """Return a warning if calibration will get fewer tokens than it asks for."""
    asked = settings.calib.tokens
    if supplied >= asked:
        return ()
    is_builtin = all(task.builtin for task in settings.data.tasks.values())
    advice = "Use data=production, data=self, or your own text with data=FILE." if is_builtin else "Give it more text."
    return (
        f"The {'built-in text' if is_builtin else 'data'} has about {float(f'{supplied:.2g}'):,.0f} tokens, not the "
        f"{asked:,} that calibration asks for, and the estimates count only those. {advice}",
    )


def _bytes_on_disk(task: TaskSettings) -> int:
    return sum(path.stat().st_size for path in local.listing(task.path).files) if task.path else 0
