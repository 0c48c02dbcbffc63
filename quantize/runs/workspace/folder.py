"""A run's folder: who may write there, and how finished work replaces what was there."""

import logging
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from quantize.engine.store.journal import has_layers
from quantize.errors import CheckError, QuantizeError, some
from quantize.jsonfile import Json, digest, file_sha256, read_json, write_json
from quantize.progress import log
from quantize.records.manifest import PRIVATE_FILE, versions
from quantize.report.card import CARD, is_unedited
from quantize.report.pages import REPORT, is_page
from quantize.runs.workspace.batches import TOKENS
from quantize.source.files import locate
from quantize.source.listed import listed_files

CHECKPOINT = "checkpoint"
METRICS = "metrics.json"
RECIPE = "recipe.yaml"
_RECORD = "run.json"
_LOG = "quantize.log"
_LOCK = ".lock"
WORK = ".quantize-work"
_STATE = "quantizer_state"
_FORMAT_VERSION = 1
# What a run's bytes rest on besides its key. Messages use these names too.
SOURCE_FILES, TOKENS_DRAWN = "source files", "calibration tokens"


class RunFolder:
    """Everything is made under `stage`, and moved into place only by `publish`."""

    def __init__(self, path: Path, key: str, saves_recipe: bool = False, inputs: Collection[Path] = ()) -> None:
        """`key` identifies the settings that decide the checkpoint's bytes, and what is cheap to tell of the inputs.

        `inputs` are the resolved paths of the files that the run reads. It removes none of them.
        """
        self.path, self.key, self._inputs = path, key, inputs
        self.contents: Json = {}  # hashes of the source and of the calibration tokens, once they are known
        self._replaces = {CHECKPOINT, METRICS, PRIVATE_FILE, TOKENS, _RECORD, _STATE}
        if saves_recipe:
            self._replaces.add(RECIPE)
        self.work = path / WORK
        self.stage = self.work / "stage"
        self.scratch = self.work / "scratch"
        self.kept = self.work / "kept"  # what a later attempt takes over
        self.layers = self.kept / "layers"
        self._attempt = self.work / "attempt.json"
        self._published = self.work / "published.json"  # the attempt's file, once only scores and the report are due

    @property
    def has_same_settings(self) -> bool:
        """The folder holds a checkpoint that was made under this run's key, perhaps from other content."""
        return self._record().get("key") == self.key and (self.path / CHECKPOINT).is_dir()

    @property
    def is_finished(self) -> bool:
        """The folder's checkpoint is this run's. Whether its files are intact is for its manifest to tell."""
        if not self.has_same_settings:
            return False
        record, listing = self._record(), _listing_hash(self.path / CHECKPOINT)
        return self.contents.items() <= record.get("contents", {}).items() and listing in (None, record.get("listing"))

    @contextmanager
    def claim(self, overwrite: bool) -> Iterator[None]:
        """Check that the folder may be used, and hold it against other runs."""
        self.check(overwrite)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / _LOCK).acquire(blocking=False)
        except Timeout:
            raise QuantizeError(f"Another run is writing to {self.path}. Wait for it, or choose another out.") from None
        with lock, logging_to(self.path):
            self.check(overwrite)  # another run may have finished in between
            yield

    @property
    def is_started(self) -> bool:
        """The work in the folder is of this run, and of this software."""
        return _read_note(self._attempt) == self._identity

    @property
    def was_cut_short(self) -> bool:
        """This run published its checkpoint here, and was stopped before its scores and report were done."""
        return _read_note(self._published) == self._identity

    @property
    def _identity(self) -> Json:
        return {"key": self.key, "versions": versions()}

    def start(self) -> None:
        if not self.is_started:
            if self._attempt.exists() and not _read_note(self._attempt):
                log.warning("%s is damaged, so the run starts again.", self._attempt)
            self.discard()
        for stale in (path for path in self.work.glob("*") if path.is_dir() and path != self.kept):
            shutil.rmtree(stale)
        for folder in (self.stage / CHECKPOINT, self.scratch, self.layers):
            folder.mkdir(parents=True, exist_ok=True)
        write_json(self._attempt, self._identity)

    def pin(self, inputs: Json, overwrite: bool) -> None:
        """What the finished layers rest on, beyond the key: the same settings may fetch other data another day."""
        path = self.kept / "inputs.json"
        if (earlier := _read_note(path)) != inputs:
            changed = [what for what in inputs if what in earlier and earlier[what] != inputs[what]]
            if has_layers(self.layers) and not changed:
                log.warning("%s is missing or damaged, so the finished layers are redone.", path)
            elif has_layers(self.layers) and not overwrite:
                raise QuantizeError(
                    f"{self.path} holds an unfinished run, and its {' and '.join(changed)} have changed since. "
                    "To finish it, restore them or pin the data's revision. To start again, set overwrite=true."
                )
            self.layers.rename(self.scratch / "stale")
            self.layers.mkdir()
            shutil.rmtree(self.scratch / "stale")
        write_json(path, inputs)
        self.contents = inputs

    def forget(self) -> None:
        """The next attempt starts afresh."""
        self._attempt.unlink(missing_ok=True)

    def discard(self) -> None:
        self.forget()  # first, so that half of the work is never taken for all of it
        shutil.rmtree(self.work, ignore_errors=True)

    def tidy(self) -> None:
        """Remove the work of a run whose checkpoint is in place. The sign that it was cut short stays."""
        if self.was_cut_short:
            for stale in (path for path in self.work.iterdir() if path.is_dir()):
                shutil.rmtree(stale)
        else:
            self.close()

    def close(self) -> None:
        """Remove all that is left of this run's work, but none of another's."""
        if self.is_started or not self._attempt.exists():
            self.discard()

    def publish(self) -> None:
        """The checkpoint comes last, by one rename. An earlier run's files go only now that their successors exist.

        What scoring needs of the work folder stays until `close`.
        """
        files, earlier = self._staged(), self._written()
        self._require_way_clear(self._foreign(), {file.partition("/")[0] for file in files} - {REPORT})
        if (self.path / CHECKPOINT).exists():
            (self.path / CHECKPOINT).rename(self.work / "replaced")
        self._place(files, earlier)
        (self.stage / CHECKPOINT).rename(self.path / CHECKPOINT)
        self._attempt.replace(self._published)
        for used in (self.layers, self.work / "replaced"):
            shutil.rmtree(used, ignore_errors=True)

    def withhold(self) -> Path:
        """Put the records in place without the checkpoint, unless that would cost an earlier run its own.

        Returns the folder that holds them.
        """
        if (self.path / CHECKPOINT).exists():
            return self.stage
        if METRICS in self._foreign():
            return self.stage
        self._place([file for file in self._staged() if file in (METRICS, REPORT)], self._written())
        return self.path

    def _staged(self) -> list[str]:
        return [path.relative_to(self.stage).as_posix() for path in sorted(self.stage.rglob("*")) if path.is_file()]

    def _place(self, files: list[str], earlier: list[str]) -> None:
        """Record `files` as this run's, and put those outside the checkpoint where `earlier` were."""
        for file in earlier:
            (self.path / file).unlink(missing_ok=True)
        for folder in {(self.path / file).parent for file in earlier} - {self.path}:
            if folder.is_dir() and not any(folder.iterdir()):
                folder.rmdir()
        if os.path.lexists(self.path / REPORT):  # it is the user's
            files = [file for file in files if file != REPORT]
        record = {"format_version": _FORMAT_VERSION, "key": self.key, "contents": self.contents, "files": files}
        record["listing"] = _listing_hash(self.stage / CHECKPOINT)
        if RECIPE in files:
            record["recipe_sha256"] = file_sha256(self.stage / RECIPE)
        write_json(self.path / _RECORD, record)
        for file in (file for file in files if not file.startswith(f"{CHECKPOINT}/")):
            (self.path / file).parent.mkdir(exist_ok=True)
            (self.stage / file).replace(self.path / file)

    def _record(self) -> Json:
        return read_json(self.path / _RECORD) if is_run_folder(self.path) else {}

    def _written(self) -> list[str]:
        """The files that an earlier run wrote and this one may remove."""
        record = self._record()
        return [file for file in record.get("files", []) if self._is_removable(file, record)]

    def _is_removable(self, file: str, record: Json) -> bool:
        path, real = self.path / file, (self.path / file).resolve()
        if real != self.path.resolve() / file or not real.is_relative_to(self.path.resolve()) or real in self._inputs:
            return False  # a run writes no links
        if not path.is_file():
            return not path.exists()
        if file == RECIPE:
            return file_sha256(path) == record.get("recipe_sha256")
        if file == REPORT:
            return is_page(path, "run")
        return file != f"{CHECKPOINT}/{CARD}" or is_unedited(path)

    def _foreign(self) -> list[str]:
        """The files and links that are not this run's to remove, and the empty folders in the checkpoint."""
        written = self._written()
        halves = (f"{file}.partial" for file in (*written, _RECORD, REPORT))  # of files that a kill left half written
        ours = {*written, *halves, _LOG, _LOCK} | ({_RECORD} if self._record() else set())
        foreign = []
        for path in sorted(self.path.rglob("*")):
            file = path.relative_to(self.path).as_posix()
            if file.startswith(f"{WORK}/"):
                continue
            if path.is_symlink() or (path.is_file() and file not in ours):
                foreign.append(file)
            elif file.startswith(f"{CHECKPOINT}/") and path.is_dir() and not any(path.iterdir()):
                foreign += [] if any(other.startswith(f"{file}/") for other in written) else [file]
        return foreign

    def _require_way_clear(self, foreign: list[str], replaced: Collection[str]) -> None:
        """`replaced` are the names, at the top of the folder, that the run will write."""
        in_the_way = [file for file in foreign if file.partition("/")[0] in replaced]
        if read := [file for file in in_the_way if (self.path / file).resolve() in self._inputs]:
            raise QuantizeError(
                f"The run reads {some(read)} in {self.path}, and would replace it. Read a copy, or choose another out."
            )
        if in_the_way:
            raise QuantizeError(
                f"{self.path} holds {some(in_the_way)}, which no run wrote as it is now and a run would replace. "
                "Move that away, or choose another out."
            )

    def check(self, overwrite: bool) -> None:
        """Raises if the run may not use the folder. Nothing is written."""
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise QuantizeError(f"out={self.path} is a file. Give a folder.")
        if self.work.is_symlink() or self.work.is_file():
            self._require_way_clear([WORK], [WORK])
        work = self.work.resolve()
        scratched = [f"{WORK}/{path.relative_to(work)}" for path in self._inputs if path.is_relative_to(work)]
        self._require_way_clear(scratched, [WORK])
        if self.is_finished and not overwrite:
            return
        foreign = self._foreign()
        self._require_way_clear(foreign, self._replaces)
        is_other_run = self.has_same_settings or self._record().get("key", self.key) != self.key
        if (foreign or is_other_run) and not overwrite:
            what = "a run with other settings or inputs" if is_other_run else f"other files ({some(foreign, 3)})"
            raise QuantizeError(
                f"{self.path} holds {what}. Choose another out, or set overwrite=true, "
                "which removes only what a run wrote."
            )
        attempt = _read_note(self._attempt)
        if attempt and not self.is_started and has_layers(self.layers) and not overwrite:
            same = attempt.get("key") == self.key
            what = "versions of the software" if same else "settings or inputs"
            raise QuantizeError(
                f"{self.path} holds an unfinished run with other {what}. "
                "Finish it as it was started, choose another out, or set overwrite=true to start again."
            )


def _listing_hash(checkpoint: Path) -> str | None:
    """Tells one run's checkpoint from another's that was put in its place. None if it has no readable manifest."""
    listed = listed_files(locate(str(checkpoint.absolute()), depth=1))
    return digest(sorted(listed.items())) if listed else None


def _read_note(path: Path) -> Json:
    """Empty if it is absent or unreadable. A note is only ever compared with what it should say, so needs no hash."""
    try:
        return read_json(path)
    except QuantizeError:
        return {}


@contextmanager
def logging_to(run: Path) -> Iterator[None]:
    """The run's log also gets the error that ends the block."""
    handler = logging.FileHandler(run / _LOG, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    log.addHandler(handler)
    try:
        yield
    except (CheckError, QuantizeError) as error:
        handler.handle(logging.makeLogRecord({"levelname": "ERROR", "msg": str(error)}))
        raise
    finally:
        log.removeHandler(handler)
        handler.close()


@contextmanager
def held(run: Path) -> Iterator[None]:
    """Wait until no other process is writing to a run's folder, and keep it so."""
    with FileLock(run / _LOCK):
        yield


def is_run_folder(path: Path) -> bool:
    try:
        return {"format_version", "key", "files"} <= read_json(path / _RECORD).keys()
    except QuantizeError:
        return False


def adopt(path: Path, file: str) -> None:
    """Count `file` among those that the finished run in `path` wrote, which overwrite=true may remove."""
    if is_run_folder(path) and file not in (record := read_json(path / _RECORD))["files"]:
        write_json(path / _RECORD, record | {"files": [*record["files"], file]})
