"""The user's files that a run reads, and so must never remove."""

from contextlib import suppress
from pathlib import Path

from quantize.config.settings import Settings
from quantize.data.readers.local import listing
from quantize.data.sampling.mixing import scoring_settings
from quantize.errors import QuantizeError
from quantize.source.files import Files


def input_files(settings: Settings, source: Files) -> set[Path]:
    """Resolved paths, so that a file counts whichever link leads to it."""
    paths = [Path(file) for file in settings.recipe_files]
    paths += [Path(origin.name, file) for origin in source.origins if not origin.revision for file in origin.sizes]
    scored = [name for name in (settings.eval.data, settings.eval.prompts) if name]
    tasks = list(settings.data.tasks.values())
    for name in scored:
        with suppress(QuantizeError):  # what is wrong with an input is reported when it is read
            tasks += scoring_settings(name).tasks.values()
    for name in (*scored, *(task.path for task in tasks if task.path)):
        paths.append(Path(name).expanduser())
        with suppress(QuantizeError):
            files = listing(name)
            paths += [*files.files, *files.attached]
    return {path.resolve() for path in paths}
