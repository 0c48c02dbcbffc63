"""How the runs of one sweep ended. Hydra returns nothing, and a run may be on another machine, so this is on disk."""

import re
import shutil
import uuid
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from quantize.jsonfile import read_json, write_json

if TYPE_CHECKING:
    from quantize.report.comparison import Entry


@dataclass(frozen=True)
class Outcome:
    number: int
    overrides: list[str]
    status: int  # the exit status that the run would have had alone
    error: str | None = None
    entry: "Entry | None" = None


class Ledger:
    def __init__(self, sweep: Path) -> None:
        self._folder = sweep.absolute() / f".sweep-{uuid.uuid4().hex[:12]}"

    def note(self, outcome: Outcome) -> None:
        """A later note on a run replaces an earlier one."""
        self._folder.mkdir(parents=True, exist_ok=True)
        write_json(self._folder / f"{outcome.number}.json", asdict(outcome))

    def close(self) -> list[Outcome]:
        from quantize.report.comparison import Entry  # it imports torch

        notes = sorted(map(read_json, self._folder.glob("*.json")), key=lambda note: note["number"])
        shutil.rmtree(self._folder, ignore_errors=True)
        return [replace(Outcome(**note), entry=note["entry"] and Entry(**note["entry"])) for note in notes]


def failures(outcomes: list[Outcome], verb: str) -> list[str]:
    """Return a sentence for each run that has an error, named by the overrides that set it apart."""
    common = set.intersection(*(set(outcome.overrides) for outcome in outcomes)) if outcomes else set()
    sentences = []
    for outcome in (outcome for outcome in outcomes if outcome.status):
        swept = [re.sub(r"^\+\+|_[0-9a-f]{6}_$", "", word) for word in outcome.overrides if word not in common]
        sentences.append(f"{' '.join(swept) or 'The run'} {verb}: {' '.join(str(outcome.error).split())}")
    return sentences
