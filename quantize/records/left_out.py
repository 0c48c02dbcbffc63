"""What the source's folder holds and the checkpoint does not, for the run's metrics."""

from collections.abc import Iterator

from quantize.errors import some
from quantize.source.adapter_files import CONFIG, WEIGHTS
from quantize.source.files import Files
from quantize.source.headers import INDEX
from quantize.source.local_paths import file_without_paths, may_hold_paths
from quantize.source.weights import Weights

_CARD = "README.md"


def left_out_files(source: Weights) -> list[str]:
    """The source's files that are neither copied nor turned into the checkpoint's weights and config."""
    files = source.files
    used = {*files.side_files(), *source.shards, INDEX, "config.json"}
    used |= {CONFIG, WEIGHTS} if len(files.origins) > 1 else set()
    return sorted({file for origin in files.origins for file in origin.sizes} - used)


def left_out_notes(source: Weights) -> Iterator[str]:
    """Notes for the owner of a local folder. The other files of a repository on the hub are only listed."""
    local = [origin for origin in source.files.origins if not origin.revision]
    files = [file for file in left_out_files(source) if file != _CARD and any(file in origin.sizes for origin in local)]
    if files:
        yield f"No loader or licence needs {some(files)}, so the checkpoint lacks them. metrics.json lists all."
    if local and (edited := _files_with_paths(source.files)):
        yield f"The checkpoint's {some(edited)} lack the paths that the source's hold."


def _files_with_paths(files: Files) -> list[str]:
    candidates = (file for file in ("config.json", *files.side_files()) if file in files.sizes and may_hold_paths(file))
    contents = {file: files.path(file).read_bytes() for file in candidates}
    return [file for file, content in contents.items() if file_without_paths(file, content) != content]
