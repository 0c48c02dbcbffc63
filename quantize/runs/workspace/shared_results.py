"""Results that several runs of a sweep, or several attempts at one run, would each compute alike."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from quantize.engine.ranks import ALONE, Communicator
from quantize.jsonfile import Json, digest, read_sealed, write_sealed
from quantize.progress import log
from quantize.records.building import versions
from quantize.records.section import FORMAT_VERSION

FOLDER = ".quantize-shared"
SHARD_HASHES = "source"  # a kind of result that rests on files' stamps, and so is good for one command only


@dataclass(frozen=True)
class Shared:
    """Keeps results in a folder, each under all the `inputs` that it depends on. With no folder, nothing is kept."""

    folder: Path | None = None

    def path(self, kind: str, inputs: object) -> Path | None:
        if self.folder is None:
            return None
        self.folder.mkdir(parents=True, exist_ok=True)
        return self.folder / f"{kind}-{digest([inputs, versions(), FORMAT_VERSION])[:24]}"

    def get(self, kind: str, inputs: object) -> Json | None:
        stem = self.path(kind, inputs)
        if not stem or not (path := stem.with_suffix(".json")).exists():
            return None
        if (result := read_sealed(path)) is None:
            log.warning("%s is damaged, so that work is redone.", path)
        return result

    def put(self, kind: str, inputs: object, result: Json) -> None:
        if path := self.path(kind, inputs):
            with FileLock(path.with_name("lock")):  # a launcher may run jobs side by side
                write_sealed(path.with_suffix(".json"), result)

    def forget(self, kind: str) -> None:
        for path in self.folder.glob(f"{kind}-*.json") if self.folder else ():
            path.unlink(missing_ok=True)

    def once(self, kind: str, inputs: object, compute: Callable[[], Json]) -> Json:
        if (result := self.get(kind, inputs)) is None:
            self.put(kind, inputs, result := compute())
        return result


def cached(kind: str, inputs: object, compute: Callable[[], Json], ranks: Communicator = ALONE) -> Json:
    """Do `Shared.once` in the user's cache, where later runs find the result. All `ranks` compute together."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    cache, result = Shared(Path(os.environ.get("QUANTIZE_CACHE") or Path(home) / "quantize")), None
    with suppress(OSError):
        result = cache.get(kind, inputs) if ranks.is_main else None
    if (result := ranks.gather(result)[0]) is not None:
        log.info("Using the %s that an earlier run left in %s.", kind, cache.folder)
        return result
    result = compute()
    try:
        if ranks.is_main:
            cache.put(kind, inputs, result)
    except OSError as error:
        log.warning("The %s could not be kept for later runs (%s). QUANTIZE_CACHE names another folder.", kind, error)
    return result
