"""Finds the runs that a release is made of, and refuses those that cannot be in one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from quantize.errors import QuantizeError
from quantize.formats.base import Checkpoint
from quantize.formats.gguf.container import IMATRIX, models_in, read_model
from quantize.formats.gguf.imatrix.writer import is_ours
from quantize.formats.registry import open_checkpoint
from quantize.jsonfile import Json, read_json
from quantize.records.files import CHECKPOINT, MANIFEST, PRIVATE_MANIFEST, parse, read_records
from quantize.records.integrity import require_unchanged
from quantize.records.manifest import Manifest
from quantize.records.metrics import Metrics
from quantize.records.public import public_metrics
from quantize.report.comparison import source_id
from quantize.runs.scoring.finished import finished_runs
from quantize.source.files import Files, locate


@dataclass(frozen=True)
class Finished:
    """A finished run. Its records are the public ones, so that nothing which is made from them is private."""

    folder: Path
    manifest: Manifest
    metrics: Metrics

    @property
    def is_gguf(self) -> bool:
        return self.manifest.export == "gguf"

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return open_checkpoint(self.folder / CHECKPOINT)

    @property
    def files(self) -> Files:
        return self.checkpoint.weights.files

    @property
    def gguf_parts(self) -> list[str]:
        return next(iter(models_in(self.files).values()))

    @cached_property
    def gguf_keys(self) -> Json:
        return read_model(self.files).metadata

    @cached_property
    def imatrix(self) -> Path | None:
        """The importance matrix that the run wrote, unless the user has put another in its place."""
        path = self.folder / IMATRIX
        return path if self.is_gguf and self.manifest.calibration and is_ours(path) else None

    def require_intact(self) -> None:
        require_unchanged(
            locate(str(self.folder / CHECKPOINT)), self.manifest, remedy="Restore it, or leave that run out."
        )


def select(folders: Sequence[Path]) -> tuple[list[Finished], list[str]]:
    """Return the runs to publish, the smallest first, and a sentence on each that is left out."""
    found, left_out = finished_runs(folders, other_checkpoints="")
    runs: list[Finished] = []
    sources: dict[str, Path] = {}
    for folder in found:
        manifest, metrics = read_records(folder)
        if manifest.upgraded_from and not (folder / PRIVATE_MANIFEST).exists():
            raise QuantizeError(
                f"{folder} is from an earlier release, whose checkpoints hold your paths and names. "
                "Make it again, as `quantize reproduce` does, or leave it out."
            )
        if metrics.failure:
            left_out.append(f"{folder} is left out. {metrics.failure}")
        elif twin := next((run for run in runs if run.manifest.files == manifest.files), None):
            left_out.append(f"{folder} is left out, since it has the same files as {twin.folder}.")
        else:
            path = folder / CHECKPOINT / MANIFEST
            runs.append(Finished(folder, parse(Manifest, read_json(path), path), public_metrics(metrics)))
            sources.setdefault(source_id(manifest), folder)
    if not runs:
        raise QuantizeError("\n".join(["No run is fit to publish.", *left_out]))
    if len(sources) > 1:
        first, second, *_ = sources.values()
        raise QuantizeError(f"{first} and {second} were made from different models. Publish each model's runs apart.")
    return sorted(runs, key=lambda run: run.metrics.output_bytes), left_out
