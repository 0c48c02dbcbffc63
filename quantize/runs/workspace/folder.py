"""A run's folder: who may write there, and how finished work replaces what was there."""

import logging
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock, Timeout

from quantize.engine.store.journal import has_layers
from quantize.errors import CheckError, QuantizeError, some
from quantize.formats.gguf.container import IMATRIX
from quantize.jsonfile import Json, digest, file_sha256, read_json, write_json
from quantize.progress import log
from quantize.records.building import versions
from quantize.records.files import CHECKPOINT, METRICS, PRIVATE_MANIFEST, require_known_version
from quantize.records.section import FORMAT_VERSION
from quantize.report.pages import REPORT
from quantize.runs.workspace import ownership
from quantize.runs.workspace.batches import TOKENS
from quantize.runs.workspace.ownership import LOCK, LOG, RECIPE, RECORD, WORK, RunRecord, read_record
from quantize.source.files import locate
from quantize.source.listed import listed_files

# What a run's bytes rest on besides its key. Messages use these names too.
SOURCE_FILES, TOKENS_DRAWN, TUNING_TOKENS = "source files", "calibration tokens", "tuning tokens"

_logged_runs = ContextVar[Collection[Path] | None]("logged_runs", default=None)


class RunFolder:
    """A run makes everything under `stage`, and only `publish` moves it into place."""

    def __init__(self, path: Path, key: str, saves_recipe: bool, inputs: Collection[Path], contents: Json) -> None:
        """`key` identifies the settings that decide the checkpoint's bytes, and what is cheap to tell of the inputs.

        `inputs` are the resolved paths of the files that the run reads. It removes none of them.
        """
        self.path, self.key, self._inputs = path, key, inputs
        self.contents = contents  # hashes of the source and of the calibration tokens, as far as they are known
        self._identity = {"format_version": FORMAT_VERSION, "key": key, "versions": versions()}
        self._replaces = {CHECKPOINT, METRICS, PRIVATE_MANIFEST, TOKENS, IMATRIX, RECORD, "quantizer_state"}
        if saves_recipe:
            self._replaces.add(RECIPE)
        self.work = path / WORK
        self.stage = self.work / "stage"
        self.scratch = self.work / "scratch"
        self.kept = self.work / "kept"  # what a later attempt takes over
        self.layers = self.kept / "layers"
        self._data = self.kept / "data.json"
        self._attempt = self.work / "attempt.json"
        self._published = self.work / "published.json"  # the attempt's file, once only scores and the report are due

    @property
    def has_same_settings(self) -> bool:
        """The folder holds a checkpoint that was made under this run's key, perhaps from other content."""
        record = read_record(self.path)
        return record is not None and record.key == self.key and (self.path / CHECKPOINT).is_dir()

    @property
    def is_finished(self) -> bool:
        """The folder's checkpoint is this run's. Whether its files are intact is for its manifest to tell."""
        if not self.has_same_settings or not (record := read_record(self.path)):
            return False
        listing = _listing_hash(self.path / CHECKPOINT)
        return self.contents.items() <= record.contents.items() and listing in (None, record.listing)

    @contextmanager
    def claim(self, overwrite: bool) -> Iterator[None]:
        """Check that the folder may be used, and hold it against other runs."""
        self.check(overwrite)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / LOCK).acquire(blocking=False)
        except Timeout:
            raise QuantizeError(f"Another run is writing to {self.path}. Wait for it, or choose another out.") from None
        with lock, logging_to(self.path):
            self.check(overwrite)  # another run may have finished in between
            if self.has_same_settings:
                (self.path / f"{METRICS}.partial").unlink(missing_ok=True)  # left by a kill
            yield

    @property
    def is_started(self) -> bool:
        """The work in the folder is of this run, and of this software."""
        return _read_note(self._attempt) == self._identity

    @property
    def was_cut_short(self) -> bool:
        """This run published its checkpoint here, and was stopped before its scores and report were done."""
        return _read_note(self._published) == self._identity

    def start(self) -> None:
        """Set up the work folder. Only what this same run has finished before is kept."""
        if not self.is_started:
            if self._attempt.exists() and not _read_note(self._attempt):
                log.warning("%s is damaged, so the run starts again.", self._attempt)
            self.discard()
        for stale in (path for path in self.work.glob("*") if path.is_dir() and path != self.kept):
            shutil.rmtree(stale)
        for folder in (self.stage / CHECKPOINT, self.scratch, self.layers):
            folder.mkdir(parents=True, exist_ok=True)
        write_json(self._attempt, self._identity)

    @property
    def data_of_saved_layers(self) -> Json:
        """What `note_data` said when this run saved the layers that it will take over. Empty if there are none."""
        return _read_note(self._data) if self.is_started and has_layers(self.layers) else {}

    def note_data(self, fallback: str | None, probe: bool | None) -> None:
        """Record why the built-in text stands in for the hub's mix, if so, and `calib.probe`. Call it after `pin`."""
        write_json(self._data, {"fallback": fallback, "probe": probe})

    def pin(self, inputs: Json, overwrite: bool) -> None:
        """Record what the layers rest on beyond the key, since the same settings may fetch other data another day."""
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
        """Make the next attempt start afresh."""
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
        """Move the stage into place, the checkpoint last and by one rename, and remove an earlier run's files.

        What scoring needs of the work folder stays until `close`.
        """
        files, earlier = self._staged(), ownership.removable_files(self.path, self._inputs)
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
        if (self.path / CHECKPOINT).exists() or METRICS in self._foreign():
            return self.stage
        files = [file for file in self._staged() if file in (METRICS, REPORT)]
        self._place(files, ownership.removable_files(self.path, self._inputs))
        return self.path

    def _foreign(self) -> list[str]:
        return ownership.foreign_files(self.path, self._inputs)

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
        recipe = file_sha256(self.stage / RECIPE) if RECIPE in files else None
        record = RunRecord(format_version=FORMAT_VERSION, key=self.key, contents=self.contents, files=files)
        record = record.replace(listing=_listing_hash(self.stage / CHECKPOINT), recipe_sha256=recipe)
        write_json(self.path / RECORD, record.as_json())
        for file in (file for file in files if not file.startswith(f"{CHECKPOINT}/")):
            (self.path / file).parent.mkdir(exist_ok=True)
            (self.stage / file).replace(self.path / file)

    def _require_way_clear(self, foreign: list[str], replaced: Collection[str]) -> None:
        """Raise if a foreign file lies under one of `replaced`, the names at the folder's top that the run writes."""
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
        """Raise if the run may not use the folder. Nothing is written."""
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise QuantizeError(f"out={self.path} is a file. Give a folder.")
        if self.work.is_symlink() or self.work.is_file():
            self._require_way_clear([WORK], [WORK])
        work = self.work.resolve()
        scratched = [f"{WORK}/{path.relative_to(work)}" for path in self._inputs if path.is_relative_to(work)]
        self._require_way_clear(scratched, [WORK])
        if record := read_record(self.path):
            require_known_version(record.format_version, self.path / RECORD)
        if self.is_finished and not overwrite:
            return
        self._require_way_clear(foreign := self._foreign(), self._replaces)
        if overwrite:
            return
        remedy = "Choose another out, or set overwrite=true, which removes only what a run wrote."
        if record and record.format_version < FORMAT_VERSION:
            raise QuantizeError(
                f"{self.path} holds a run of an earlier release, which cannot be matched with this command. "
                f"`quantize eval` and the other commands still open it. {remedy}"
            )
        if record and (record.key != self.key or self.has_same_settings):
            raise QuantizeError(f"{self.path} holds a run with other settings or inputs. {remedy}")
        if foreign:
            raise QuantizeError(f"{self.path} holds other files ({some(foreign, 3)}). {remedy}")
        if (attempt := _read_note(self._attempt)) and not self.is_started and has_layers(self.layers):
            is_same_software = attempt | {"key": self.key} == self._identity
            what = "settings or inputs" if is_same_software else "versions of the software"
            raise QuantizeError(
                f"{self.path} holds an unfinished run with other {what}. "
                "Finish it as it was started, choose another out, or set overwrite=true to start again."
            )


def _listing_hash(checkpoint: Path) -> str | None:
    """Hash the manifest's list of files, which tells this run's checkpoint from another that was put in its place."""
    listed = listed_files(locate(str(checkpoint.absolute()), depth=1))
    return digest(sorted(listed.items())) if listed else None


def _read_note(path: Path) -> Json:
    """Return a note, or {} if it is unreadable. It is only compared with what it should say, so it needs no hash."""
    try:
        return read_json(path)
    except QuantizeError:
        return {}


@contextmanager
def logging_only_to(runs: Collection[Path]) -> Iterator[None]:
    """Keep what is logged out of the other runs' folders that this process holds."""
    token = _logged_runs.set(runs)
    try:
        yield
    finally:
        _logged_runs.reset(token)


@contextmanager
def logging_to(run: Path) -> Iterator[None]:
    """Copy the log, and the error that ends the block, into the run's folder."""
    handler = logging.FileHandler(run / LOG, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    handler.addFilter(lambda _: (runs := _logged_runs.get()) is None or run in runs)
    log.addHandler(handler)
    try:
        yield
    except (CheckError, QuantizeError) as error:
        handler.handle(logging.makeLogRecord({"levelname": "ERROR", "msg": str(error)}))
        raise
    finally:
        log.removeHandler(handler)
        handler.close()
