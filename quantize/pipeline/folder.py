"""A run's folder: who may write there, and how finished work replaces what was there."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from quantize.engine.store.journal import has_layers
from quantize.errors import CheckError, QuantizeError, some
from quantize.jsonfile import Json, file_sha256, read_json, write_json
from quantize.pipeline.manifest import FILE as MANIFEST
from quantize.pipeline.manifest import versions
from quantize.progress import log
from quantize.report.pages import REPORT

CHECKPOINT = "checkpoint"
METRICS = "metrics.json"
RECIPE = "recipe.yaml"
_RECORD = "run.json"
_LOG = "quantize.log"
_LOCK = ".lock"
WORK = ".quantize-work"
_FORMAT_VERSION = 1


class RunFolder:
    """Everything is made under `stage`, and moved into place only by `publish`."""

    def __init__(self, path: Path, key: str, saves_recipe: bool = False) -> None:
        """`key` identifies the inputs and the settings that decide the checkpoint's bytes."""
        self.path, self.key = path, key
        self._replaces = (CHECKPOINT, METRICS, _RECORD, "quantizer_state", *[RECIPE] * saves_recipe)
        self.work = path / WORK
        self.stage = self.work / "stage"
        self.scratch = self.work / "scratch"
        self.kept = self.work / "kept"  # what a later attempt takes over
        self.layers = self.kept / "layers"
        self._attempt = self.work / "attempt.json"
        self._published = self.work / "published.json"  # the attempt's file, once only scores and the report are due

    @property
    def is_finished(self) -> bool:
        return self._record().get("key") == self.key and (self.path / CHECKPOINT).is_dir()

    @contextmanager
    def claim(self, overwrite: bool) -> Iterator[None]:
        """Check that the folder may be used, and hold it against other runs."""
        if self.path.exists() and not self.path.is_dir():
            raise QuantizeError(f"out={self.path} is a file. Give a folder.")
        self._check(overwrite)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / _LOCK).acquire(blocking=False)
        except Timeout:
            raise QuantizeError(f"Another run is writing to {self.path}. Wait for it, or choose another out.") from None
        with lock, logging_to(self.path):
            self._check(overwrite)  # another run may have finished in between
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
                    "Pin the data's revision to finish it, or set overwrite=true to start again."
                )
            self.layers.rename(self.scratch / "stale")
            self.layers.mkdir()
            shutil.rmtree(self.scratch / "stale")
        write_json(path, inputs)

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
        record = {"format_version": _FORMAT_VERSION, "key": self.key, "files": files}
        if RECIPE in files:
            record["recipe_sha256"] = file_sha256(self.stage / RECIPE)
        write_json(self.path / _RECORD, record)
        for file in (file for file in files if not file.startswith(f"{CHECKPOINT}/")):
            (self.path / file).parent.mkdir(exist_ok=True)
            (self.stage / file).replace(self.path / file)

    def _record(self) -> Json:
        return read_json(self.path / _RECORD) if is_run_folder(self.path) else {}

    def _written(self) -> list[str]:
        listed = [file for file in self._record().get("files", []) if file != RECIPE or not self._is_recipe_edited()]
        return [file for file in listed if (self.path / file).resolve().is_relative_to(self.path.resolve())]

    def _is_recipe_edited(self) -> bool:
        recipe, manifest = self.path / RECIPE, self.path / CHECKPOINT / MANIFEST
        if not recipe.exists():
            return False
        if recorded := self._record().get("recipe_sha256"):
            return file_sha256(recipe) != recorded
        return manifest.exists() and recipe.stat().st_mtime_ns > manifest.stat().st_mtime_ns  # a record with no hash

    def _check(self, overwrite: bool) -> None:
        if not self.path.exists() or (self.is_finished and not overwrite):
            return
        written = self._written()
        halves = (f"{file}.partial" for file in (*written, _RECORD, REPORT))  # of files that a kill left half written
        ours = {*written, *halves, _LOG, _LOCK} | ({_RECORD} if self._record() else set())
        found = (path.relative_to(self.path).as_posix() for path in sorted(self.path.rglob("*")) if not path.is_dir())
        foreign = [file for file in found if file not in ours and not file.startswith(f"{WORK}/")]
        in_the_way = [f for f in foreign if f.partition("/")[0] in self._replaces]
        if in_the_way:
            raise QuantizeError(
                f"{self.path} holds {some(in_the_way)}, which no run wrote and a run would replace. "
                "Move that away, or choose another out."
            )
        if (foreign or self._record().get("key", self.key) != self.key) and not overwrite:
            what = f"other files ({some(foreign, 3)})" if foreign else "a run with other settings or inputs"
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
