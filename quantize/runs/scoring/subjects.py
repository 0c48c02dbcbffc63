"""Finds the source that a checkpoint is scored against, and checks that the two belong together."""

from pathlib import Path

from quantize.config.settings import ScoringSettings
from quantize.errors import QuantizeError, some
from quantize.evaluation.lineage import foreign_tensors
from quantize.formats.sources import open_source
from quantize.formats.tokenizers import tokenizer_difference
from quantize.module_names import condense
from quantize.records.files import CHECKPOINT
from quantize.records.manifest import Manifest
from quantize.records.public import PRIVATE
from quantize.runs.workspace.ownership import read_record
from quantize.source.files import Files
from quantize.source.matrices import text_config
from quantize.source.weights import Weights


def run_around(checkpoint: Files) -> Path | None:
    """Return the run's folder, if the checkpoint lies in one."""
    folder = Path(checkpoint.name)
    return folder.parent if folder.name == CHECKPOINT and read_record(folder.parent) else None


def find_source(path: str, settings: ScoringSettings, manifest: Manifest | None) -> Weights:
    if settings.model:
        return open_source(settings.model, settings.revision, settings.base_model)
    if manifest is None:
        raise QuantizeError(f"{path} has no manifest that names its source. Add model=ID_OR_DIR.")
    recorded, base = manifest.source, settings.base_model or manifest.settings.base_model
    if PRIVATE in (recorded.model, base):
        key = "model" if recorded.model == PRIVATE else "base_model"
        raise QuantizeError(
            f"{path} was made from a local model, whose place only its run's folder records. "
            f"Give that folder, or add {key}=ID_OR_DIR."
        )
    try:
        return open_source(recorded.model, settings.revision or recorded.revision, base)
    except QuantizeError as error:
        remedy = "That is the source in the manifest; if it has moved, add model=ID_OR_DIR."
        raise QuantizeError(f"{error} {remedy}") from error


def require_same_tokens(source: Weights, quantized: Weights, path: str, trust_remote_code: bool) -> None:
    """Both are scored on the source's token ids, which says nothing of a checkpoint that is served with others."""
    theirs, ours = (text_config(weights.config).get("vocab_size") for weights in (source, quantized))
    if theirs != ours:
        raise QuantizeError(f"{source.files.name} has {theirs} tokens and {path} has {ours}. Name its own source.")
    if difference := tokenizer_difference(source.files, quantized.files, trust_remote_code):
        raise QuantizeError(
            f"{source.files.name} and {path} do not tokenize alike: {difference}. Name its own source, "
            "or give it the source's tokenizer."
        )


def require_same_model(source: Weights, quantized: Weights, path: str, trust_remote_code: bool) -> None:
    """Raise if the tokens or the sizes differ. Another fine-tune of the same model passes."""
    require_same_tokens(source, quantized, path, trust_remote_code)
    theirs, ours = (
        f"{weights.layers} layers of width {text_config(weights.config).get('hidden_size')}"
        for weights in (source, quantized)
    )
    if theirs != ours:
        raise QuantizeError(f"{source.files.name} has {theirs} and {path} has {ours}. Name its own source.")


def other_model_warning(source: Weights, quantized: Weights, path: str, manifest: Manifest | None = None) -> str | None:
    """Say so if the checkpoint's unquantized tensors show that it was made from other weights than the source's."""
    tuned = manifest.tuned_tensors if manifest else ()
    if not (tensors := [name for name in foreign_tensors(source, quantized) if name not in tuned]):
        return None
    return (
        f"{path} is another model: its unquantized {some(condense(tensors), 3)} differ from those of "
        f"{source.files.name}. Its KL measures that difference too, and not quantization alone."
    )


def source_warnings(source: Weights, manifest: Manifest | None, path: str) -> list[str]:
    if manifest is None or is_recorded_source(source, manifest):
        return []
    return [f"{source.files.name} is not the source that the manifest of {path} records."]


def is_recorded_source(source: Weights, manifest: Manifest) -> bool:
    """Compare the source with the manifest's hashes. Nothing is fetched of a repository at its recorded commit."""
    files, recorded = source.files, manifest.source
    commits = (recorded.revision, recorded.base and recorded.base.revision)
    same = [
        origin.revision and origin.revision == commit for origin, commit in zip(files.origins, commits, strict=False)
    ]
    pinned = files.origins[-1].sizes if same[-1] else {}
    for shard in source.shards:
        if same[-1] and not files.missing_bytes([shard]):
            files.sha256(shard)  # raises if the copy in the hub's cache is damaged
    if all(same):
        return True
    named = {file: sha for file, sha in recorded.files.items() if not file.startswith(PRIVATE)}
    if not all(file in pinned or (file in files.sizes and files.sha256(file) == sha) for file, sha in named.items()):
        return False
    unnamed = {sha for file, sha in recorded.files.items() if file not in named}
    return not unnamed or unnamed <= {files.sha256(shard) for shard in source.shards if shard not in named}
