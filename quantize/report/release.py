"""A release: the sizes of one model that are published together, and what is printed of it."""

import math
import shlex
from dataclasses import dataclass
from pathlib import Path

from quantize.jsonfile import Json
from quantize.records.manifest import Manifest
from quantize.records.metrics import Metrics, Scoring
from quantize.report import facts, verdict
from quantize.report.terminal import figure, print_notes, say, size, table
from quantize.source.licence import Licence

PLOT = "sizes.png"
_USUAL_BITS = 4.8  # of Q4_K_M, which most people take


@dataclass(frozen=True)
class Item:
    """One size. Its records are the public ones."""

    label: str
    parts: tuple[str, ...]  # a GGUF model's files, or another export's folder
    projector: str | None
    drafter: str | None
    size: int
    memory: int  # of the weights, the projector, the drafter and one sequence's KV cache
    manifest: Manifest
    metrics: Metrics
    scoring: Scoring | None  # on the text of the release's other sizes

    @property
    def path(self) -> str:
        return self.parts[0]

    @property
    def is_gguf(self) -> bool:
        return self.manifest.export == "gguf"

    @property
    def kl(self) -> float:
        """The KL, which is infinite if it is not known."""
        return math.inf if self.scoring is None or self.scoring.scores.kl is None else self.scoring.scores.kl

    @property
    def grade(self) -> verdict.Grade | None:
        return verdict.grade(self.scoring) if self.scoring else None


@dataclass(frozen=True)
class Release:
    name: str
    repo: str | None
    items: tuple[Item, ...]  # the smallest first
    context: int
    licence: Licence
    has_imatrix: bool

    @property
    def ggufs(self) -> list[Item]:
        return [item for item in self.items if item.is_gguf]

    @property
    def scored(self) -> list[Item]:
        return [item for item in self.items if math.isfinite(item.kl)]

    @property
    def suggested(self) -> Item | None:
        """The GGUF model to try first."""
        return _first_choice(self.ggufs)

    @property
    def for_ollama(self) -> Item | None:
        """The same, among those in one file if there are any."""
        return _first_choice([item for item in self.ggufs if len(item.parts) == 1] or self.ggufs)

    def score_table(self) -> tuple[list[str], list[list[str]]]:
        """Return the header and a row for each size. A column in which no size has a figure is left out."""
        rows = list(map(_cells, self.items))
        header = [title for title in rows[0] if any(row[title] for row in rows)]
        return header, [[row[title] or "n/a" for title in header] for row in rows]


def _first_choice(items: list[Item]) -> Item | None:
    """Return the smallest that is graded good, else the closest to the source, else the one with the usual bits."""
    good = (item for item in items if item.grade in verdict.GRADES[:2])
    closest = min(items, key=lambda item: (item.kl, abs(item.metrics.bits_per_weight - _USUAL_BITS)), default=None)
    return next(good, closest)


def _cells(item: Item) -> dict[str, str | None]:
    scores = item.scoring.scores if item.scoring and math.isfinite(item.kl) else None
    long = item.scoring.long_answers if item.scoring else None
    return {
        "type": item.label,
        "grade": item.grade.word if item.grade else None,
        "size": size(item.size),
        "bits a weight": f"{item.metrics.bits_per_weight:.2f}",
        "memory": size(item.memory),
        facts.KL_COLUMNS[0]: facts.nats(item.kl) if scores else None,
        facts.AGREEMENT_COLUMN: figure(scores.top1_agreement, ".1%") if scores else None,
        "long answers lost": f"{long.lost('checkpoint')} of {len(long.answers)}" if long else None,
    }


@dataclass(frozen=True)
class Published:
    folder: Path
    release: Release
    notes: tuple[str, ...]

    @property
    def upload_command(self) -> str:
        """An id without an owner is one of the user's own repositories."""
        repo = self.release.repo or f"{self.release.name}-{'GGUF' if self.release.ggufs else 'quantized'}"
        return shlex.join(["hf", "upload", repo, self._where, "."])

    @property
    def _where(self) -> str:
        return str(self.folder.absolute() if str(self.folder).startswith("-") else self.folder)

    def as_json(self) -> Json:
        checkpoints = [
            {"type": item.label, "export": item.manifest.export, "paths": list(item.parts), "size_bytes": item.size}
            | {"projector": item.projector, "drafter": item.drafter}
            | {"kl": item.kl if math.isfinite(item.kl) else None}
            for item in self.release.items
        ]
        return {
            "folder": str(self.folder),
            "checkpoints": checkpoints,
            "notes": list(self.notes),
            "upload": self.upload_command,
        }

    def print(self) -> None:
        header, rows = self.release.score_table()
        paths = (item.path + ("" if item.is_gguf else "/") for item in self.release.items)
        table(["file", *header[1:]], ([path, *row[1:]] for path, row in zip(paths, rows, strict=True)))
        print_notes(self.notes)
        say(
            "",
            f"Card      {self.folder / 'README.md'}",
            f"Check     python -m quantize verify {shlex.quote(self._where)}",
        )
        say(f"Upload    {self.upload_command}")
