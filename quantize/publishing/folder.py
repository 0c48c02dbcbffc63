"""Fills a release's folder, and replaces nothing that it did not write there."""

import hashlib
import os
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from quantize.config.publishing import PublishSettings
from quantize.errors import QuantizeError, is_full_disk, some
from quantize.formats.gguf.container import IMATRIX
from quantize.jsonfile import file_sha256, write_json
from quantize.progress import progress
from quantize.publishing import links
from quantize.records.release import RELEASE, ReleaseRecord, read_release
from quantize.records.section import FORMAT_VERSION
from quantize.report.terminal import size
from quantize.runs.scoring.finished import is_run
from quantize.source.files import WEIGHT_SUFFIXES

_STAGE = ".quantize-work"
_HUBS_OWN = (".git", ".gitattributes", ".cache")  # what a clone of a repository has, or `hf` keeps there
_NOT_LINKED = "This user could change a run through a hard link, even a read-only one. link=true links them anyway."


@dataclass(frozen=True)
class Entry:
    """One of a release's files: its content, or the file of a run that has it."""

    content: bytes | Path
    sha256: str
    is_weights: bool = False  # it is large, and may be the only copy once its run is deleted
    is_editable: bool = False  # the user's changes to it are kept

    @staticmethod
    def of(content: bytes, is_editable: bool = False) -> "Entry":
        return Entry(content, hashlib.sha256(content).hexdigest(), is_editable=is_editable)

    @staticmethod
    def at(path: Path, sha256: str) -> "Entry":
        return Entry(path, sha256, is_weights=path.name.endswith(WEIGHT_SUFFIXES))


def check_destination(out: Path) -> None:
    """Raise unless `out` is new, empty or an earlier release. All that it holds will be uploaded."""
    if out.exists() and not out.is_dir():
        raise QuantizeError(f"out={out} is a file. Give a folder.")
    if run := next(filter(is_run, (out.resolve(), *out.resolve().parents)), None):
        raise QuantizeError(f"out={out} is in the run {run}, which has private files. Choose another out.")
    if not read_release(out) and (present := _present(out)):
        raise QuantizeError(
            f"{out} holds other files ({some(present, 3)}), which would be uploaded. Choose another out."
        )


def fill(files: Mapping[str, Entry], checkpoints: list[str], settings: PublishSettings) -> list[str]:
    """Make the folder hold `files`, and return notes on how. It is changed only once every new file is ready."""
    out, earlier = settings.out, read_release(settings.out)
    written = earlier.files if earlier else {}
    present = _present(out)
    hashes = {file: _sha256(out / file, files.get(file)) for file in present if file in files or file in written}
    current = {file for file in hashes if file in files and hashes[file] == files[file].sha256}
    stale = [file for file in hashes if file not in current and hashes[file] == written.get(file, "")]
    users = [file for file in present if file not in current and file not in stale]
    edited = [file for file in users if file in files and files[file].is_editable]
    if blocked := [file for file in users if file not in edited and _is_in_the_way(file, files)]:
        raise QuantizeError(
            f"{out} holds {some(blocked)}, not as `publish` wrote it. Move that away, or choose another out."
        )
    staying = {entry.sha256 for entry in files.values()}  # perhaps under other names
    lost = [file for file in stale if file.endswith(WEIGHT_SUFFIXES) and hashes[file] not in staying]
    if (lost := [file for file in lost if file != IMATRIX or file not in files]) and not settings.overwrite:
        raise QuantizeError(
            f"{out} holds {some(lost)} from other runs. Name those runs too, or set overwrite=true to remove it."
        )
    due = {file: entry for file, entry in files.items() if file not in current and file not in edited}
    stage = out / _STAGE
    try:
        notes = _stage(due, stage, settings.link)
        for file in stale:
            _remove(out / file, out)
        for file in due:
            (out / file).parent.mkdir(parents=True, exist_ok=True)
            (stage / file).replace(out / file)
        listed = {file: entry.sha256 for file, entry in sorted(files.items())}
        write_json(
            out / RELEASE, ReleaseRecord(format_version=FORMAT_VERSION, checkpoints=checkpoints, files=listed).as_json()
        )
    except OSError as error:
        remedy = "Make room, or choose another out." if is_full_disk(error) else "Choose another out."
        raise QuantizeError(f"{out} cannot be written ({error.strerror}). {remedy}") from error
    finally:
        shutil.rmtree(stage, ignore_errors=True)
    notes += [f"{file} has your edits, so it is left alone. Delete it to get one for these runs." for file in edited]
    if others := [file for file in users if file not in edited]:
        notes.append(f"The folder also holds {some(others)}, which will be uploaded with the rest.")
    return notes


def _present(out: Path) -> list[str]:
    """List the files and links in the folder, but for the record and what is never uploaded."""
    paths = (path.relative_to(out) for path in sorted(out.rglob("*")) if path.is_symlink() or not path.is_dir())
    return [path.as_posix() for path in paths if path.parts[0] not in (*_HUBS_OWN, _STAGE, RELEASE)]


def _sha256(path: Path, entry: Entry | None) -> str | None:
    if path.is_symlink():
        return None
    is_link = entry and isinstance(entry.content, Path) and path.samefile(entry.content)
    return entry.sha256 if entry and is_link else file_sha256(path)


def _is_in_the_way(file: str, files: Collection[str]) -> bool:
    return any(Path(wanted).is_relative_to(file) or Path(file).is_relative_to(wanted) for wanted in files)


def _remove(path: Path, out: Path) -> None:
    path.unlink()
    while (path := path.parent) != out and not any(path.iterdir()):
        path.rmdir()


def _stage(files: Mapping[str, Entry], stage: Path, link: bool | None) -> list[str]:
    """Write the files under `stage`. Only weights are linked, since all else may be edited."""
    shutil.rmtree(stage, ignore_errors=True)
    stage.mkdir(parents=True)
    ways, copies = set[links.Way](), dict[str, Path]()
    for file, entry in files.items():
        (target := stage / file).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(entry.content, bytes):
            target.write_bytes(entry.content)
        elif not entry.is_weights:
            shutil.copyfile(entry.content, target)
        elif way := links.share(entry.content, target, link):
            ways.add(way)
        else:
            copies[file] = entry.content
    why = "" if link is not None else "They cannot be linked from there." if links.read_only_protects() else _NOT_LINKED
    needed = sum(map(os.path.getsize, copies.values()))
    if needed > (free := shutil.disk_usage(stage).free):
        raise QuantizeError(
            f"The weights need {size(needed)} in {stage.parent}, and {size(free)} are free. {why}".strip()
        )
    if copies:
        with progress("Copying the weights", needed) as advance:
            for file, source in copies.items():
                shutil.copyfile(source, stage / file)
                advance(source.stat().st_size)
    notes = [f"{size(needed)} of weights were copied. {why}".strip()] if copies else []
    if "linked" in ways:
        notes.append("The weights are the runs' own files, by read-only links. Copy one before you change it in place.")
    return notes
