"""Reads and writes the records in a run's folder.

The checkpoint holds the public manifest. The full one, with the user's paths and names, lies beside the checkpoint.
"""

from pathlib import Path
from typing import NamedTuple, TypeVar

from pydantic import ValidationError

from quantize.errors import QuantizeError, brief
from quantize.jsonfile import Json, file_sha256, read_json, write_json
from quantize.progress import log
from quantize.records.manifest import Manifest
from quantize.records.metrics import Metrics
from quantize.records.section import FORMAT_VERSION
from quantize.records.upgrade import upgrade
from quantize.source.files import Files

CHECKPOINT, METRICS, PRIVATE_MANIFEST = "checkpoint", "metrics.json", "private_manifest.json"  # in a run's folder
MANIFEST, VALIDATION = "manifest.json", "validation.json"  # in its checkpoint
_PUBLIC_HASH = "public_manifest_sha256"
# Other tools write a manifest.json too. One that has two of these keys is ours, however damaged.
_OUR_KEYS = {"recipe_name", "serve", "modules", "machine", "kv_amax", "resumed_layers"}

R = TypeVar("R", Manifest, Metrics)


class Records(NamedTuple):
    manifest: Manifest
    metrics: Metrics


def parse(kind: type[R], content: Json, origin: object) -> R:
    """Return a stored record of this or an earlier version. Raise an error that names the first damaged key."""
    require_known_version(version := content.get("format_version"), origin)
    try:
        return kind.model_validate(upgrade(content, kind.__name__) if version == 1 and version is not True else content)
    except ValidationError as error:
        fault = error.errors()[0]
        key = brief(".".join(map(str, fault["loc"])))
        cause = "is missing" if fault["type"] == "missing" else "has a value that cannot be right"
        remedy = "Restore the file from its origin" + (", or delete it." if kind is Manifest else ".")
        raise QuantizeError(f"{origin} is damaged: {key} {cause}. {remedy}") from None


def require_known_version(version: object, origin: object) -> None:
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise QuantizeError(
            f"{origin} has format_version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade quantize."
        )


def read_metrics(run: Path) -> Metrics:
    return parse(Metrics, read_json(run / METRICS), run / METRICS)


def write_metrics(run: Path, metrics: Metrics) -> None:
    write_json(run / METRICS, metrics.as_json())


def write_manifests(run: Path, full: Manifest, public: Manifest) -> None:
    """Write both manifests. The full one gets a hash that ties it to the public one."""
    write_json(path := run / CHECKPOINT / MANIFEST, public.as_json())
    write_json(run / PRIVATE_MANIFEST, full.as_json() | {_PUBLIC_HASH: file_sha256(path)})


def read_manifest(files: Files) -> Manifest | None:
    """Return a checkpoint's manifest: the full one while it lies in its run, and None if another tool made it."""
    return _read_manifest(files.path(MANIFEST), f"{MANIFEST} in {files.name}") if MANIFEST in files.sizes else None


def read_records(run: Path) -> Records:
    path = run / CHECKPOINT / MANIFEST
    if (manifest := _read_manifest(path, str(path))) is None:
        raise QuantizeError(f"{path} is not the manifest of a run. Restore the file from its origin.")
    return Records(manifest, read_metrics(run))


def _read_manifest(path: Path, origin: str) -> Manifest | None:
    content, private = read_json(path), path.parent.parent / PRIVATE_MANIFEST
    is_in_run = path.parent.name == CHECKPOINT and private.is_file()
    if not is_in_run:
        return parse(Manifest, content, origin) if len(_OUR_KEYS & content.keys()) >= 2 else None
    public = parse(Manifest, content, origin)
    try:
        content = read_json(private)
        public_hash = content.pop(_PUBLIC_HASH, None)
        full = parse(Manifest, content, private)
    except QuantizeError as error:  # the checkpoint is whole without it
        log.warning("%s Until then, the run's local model and data are not known.", error)
        return public
    return full if public_hash == file_sha256(path) else public
