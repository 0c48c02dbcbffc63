"""A checkpoint that exists, and the source that it is judged against."""

from pathlib import Path

from quantize.config.settings import ScoringSettings
from quantize.errors import CheckError, QuantizeError
from quantize.formats.base import Checkpoint
from quantize.formats.registry import open_checkpoint
from quantize.formats.sources import open_source
from quantize.jsonfile import Json
from quantize.records.integrity import model_files, require_unchanged
from quantize.records.manifest import read_manifest
from quantize.records.public import PRIVATE
from quantize.runs.workspace.folder import CHECKPOINT, is_run_folder
from quantize.source.files import Files
from quantize.source.matrices import text_config
from quantize.source.weights import Weights


def open_intact(path: str) -> tuple[Checkpoint, Json | None]:
    """The checkpoint and its manifest, if it has one. Its weights and configs must be those that this lists."""
    checkpoint = open_checkpoint(path)
    if manifest := read_manifest(checkpoint.weights.files):
        require_unchanged(checkpoint.weights.files, manifest, model_files(manifest))
    if checkpoint.problems:
        raise CheckError("\n".join([f"{path} cannot be read:", *checkpoint.problems]))
    return checkpoint, manifest


def run_around(checkpoint: Files) -> Path | None:
    folder = Path(checkpoint.name)
    return folder.parent if folder.name == CHECKPOINT and is_run_folder(folder.parent) else None


def require_same_vocabulary(source: Weights, quantized: Weights, path: str) -> None:
    sizes = [text_config(weights.config).get("vocab_size") for weights in (source, quantized)]
    if sizes[0] != sizes[1]:
        raise QuantizeError(
            f"{source.files.name} has {sizes[0]} tokens and {path} has {sizes[1]}. Name its own source."
        )


def require_same_model(source: Weights, quantized: Weights, path: str) -> None:
    """As far as configs tell. Another fine-tune of the same model shows only in its scores."""
    require_same_vocabulary(source, quantized, path)
    sizes = [(one.layers, text_config(one.config).get("hidden_size")) for one in (source, quantized)]
    if sizes[0] != sizes[1]:
        theirs, ours = (f"{layers} layers of width {width}" for layers, width in sizes)
        raise QuantizeError(f"{source.files.name} has {theirs} and {path} has {ours}. Name its own source.")


def source_warnings(source: Weights, manifest: Json | None, path: str) -> list[str]:
    is_other = manifest is not None and not is_recorded_source(source, manifest)
    return [f"{source.files.name} is not the source that the manifest of {path} records."] * is_other


def find_source(path: str, settings: ScoringSettings, manifest: Json | None) -> Weights:
    if settings.model:
        return open_source(settings.model, settings.revision, settings.base_model)
    if manifest is None:
        raise QuantizeError(f"{path} has no manifest that names its source. Add model=ID_OR_DIR.")
    recorded, base = manifest["source"], settings.base_model or manifest["settings"].get("base_model")
    if PRIVATE in (recorded["model"], base):
        key = "model" if recorded["model"] == PRIVATE else "base_model"
        raise QuantizeError(
            f"{path} was made from a local model, whose place only its run's folder records. "
            f"Give that folder, or add {key}=ID_OR_DIR."
        )
    try:
        return open_source(recorded["model"], settings.revision or recorded["revision"], base)
    except QuantizeError as error:
        raise QuantizeError(
            f"{error} That is the source in the manifest; if it has moved, add model=ID_OR_DIR."
        ) from error


def is_recorded_source(source: Weights, manifest: Json) -> bool:
    files, recorded = source.files, manifest["source"]
    # Nothing is fetched of a repository that is at its recorded commit.
    records = (recorded, recorded.get("base") or {})
    same = [
        one.revision and one.revision == record.get("revision")
        for one, record in zip(files.origins, records, strict=False)
    ]
    pinned = files.origins[-1].sizes if same[-1] else {}
    for shard in source.shards:
        if same[-1] and not files.missing_bytes([shard]):
            files.sha256(shard)  # raises if the copy in the hub's cache is damaged
    if all(same):
        return True
    named = {file: sha for file, sha in recorded["files"].items() if not file.startswith(PRIVATE)}
    if not all(file in pinned or (file in files.sizes and files.sha256(file) == sha) for file, sha in named.items()):
        return False
    unnamed = {sha for file, sha in recorded["files"].items() if file not in named}
    return not unnamed or unnamed <= {files.sha256(shard) for shard in source.shards if shard not in named}
