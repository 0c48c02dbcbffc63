"""Where a model's files are: a folder, or a repository on the Hugging Face Hub."""

import re
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

from quantize.config.text import user_path
from quantize.errors import QuantizeError, suggest
from quantize.jsonfile import check_depth
from quantize.lending import borrow, is_lent, was_lent
from quantize.progress import log
from quantize.source import hub
from quantize.source.held import HeldReads
from quantize.source.side_files import side_files
from quantize.source.watch import Stamp, Watch

# A file with this suffix holds a whole model. Engines load it by its path, so it may have any name.
STANDALONE_SUFFIX = ".gguf"
DRAFTER_PREFIX = "mtp-"
WEIGHT_SUFFIXES = (".safetensors", STANDALONE_SUFFIX)
_SETTINGS_FILES = ("config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.json")


def is_projector(file: str) -> bool:
    """Tell a vision projector from a model by its name, as llama.cpp does."""
    return file.endswith(STANDALONE_SUFFIX) and "mmproj" in file.lower()


def is_drafter(file: str) -> bool:
    """Tell an MTP layer's own file from a model by its name, as llama.cpp does."""
    return file.endswith(STANDALONE_SUFFIX) and file.rpartition("/")[2].startswith(DRAFTER_PREFIX)


class Window(Protocol):
    """Holds a few of a repository's shards at a time."""

    used: set[str]
    watch: Watch

    def locate(self, file: str, offset: int) -> tuple[Path, int]: ...

    def release(self, keep: Collection[str]) -> None: ...


@dataclass(frozen=True)
class Files:
    """A local folder. A file that has changed since the folder was listed is refused."""

    name: str  # the absolute path, or the hub id
    sizes: dict[str, int]  # by path relative to the root
    revision: str | None = None
    prefix: str = field(default="", kw_only=True)  # of a repository: the subfolder that is taken for its root
    root: str = field(default="", kw_only=True)  # the folder, if `name` is that of a model's one file in it
    notes: tuple[str, ...] = field(default=(), kw_only=True)  # on how they came about, for the plan's warnings
    watch: Watch = field(default_factory=Watch, compare=False, repr=False, kw_only=True)
    held: HeldReads = field(default_factory=HeldReads, compare=False, repr=False, kw_only=True)

    @property
    def origins(self) -> tuple["Files", ...]:
        """The folders and repositories that its files come from. The last holds the shards."""
        return (self,)

    def path(self, file: str) -> Path:
        """Return the file's path on this machine."""
        self.watch.check(path := Path(self.root or self.name) / file)
        return path

    def read_into(self, file: str, start: int, skip: int, buffer: memoryview) -> int:
        """Read from `skip` bytes into the tensor that begins at `start`, and return the number of bytes read."""
        return self.held.read_into(file, start, skip, buffer, self._read_file)

    def _read_file(self, file: str, start: int, skip: int, buffer: memoryview) -> int:
        return self.watch.read_into(self.path(file), start + skip, buffer)

    def sha256(self, file: str) -> str:
        """Return the file's SHA-256. The file is read only if that is not known yet."""
        return self.watch.sha256(self.path(file))

    def record_sha256(self, file: str, sha: str) -> None:
        """Keep a hash that was taken in passing."""
        self.watch.record(self.path(file), sha)

    def stamp(self, file: str) -> Stamp:
        """Return a mark that changes whenever the file does."""
        return self.watch.stamp(self.path(file))

    def content_id(self, file: str) -> str | None:
        """Return the file's SHA-256, or None if the revision already says what it holds."""
        return self.sha256(file)

    def within(self, subfolder: str) -> "Files":
        return locate(str(Path(self.name) / subfolder))

    def take_used(self) -> set[str]:
        """Return the shards read since the last call, if the source is fetched shard by shard."""
        if not (window := getattr(self.origins[-1], "window", None)):
            return set()
        used, window.used = window.used, set()
        return used

    def release(self, keep: Collection[str]) -> None:
        """Delete the downloaded shards outside `keep`, if the source is fetched shard by shard."""
        if window := getattr(self.origins[-1], "window", None):
            window.release(keep)

    def missing_bytes(self, files: Iterable[str]) -> int:
        """Count the bytes of these files that have yet to be downloaded."""
        return 0

    def head(self, file: str, count: int) -> bytes:
        """Return the file's first `count` bytes, without fetching the rest."""
        path, buffer = self.path(file), memoryview(bytearray(count))
        return bytes(buffer[: self.watch.read_into(path, 0, buffer)])

    def side_files(self) -> list[str]:
        return side_files(self.sizes, self.path)

    def folder(self) -> Path:
        """Return a local folder that holds at least config.json and the side files."""
        for file in self.side_files():
            path = self.path(file)
            if file.endswith(_SETTINGS_FILES):
                check_depth(path)
        present = (file for file in ("config.json", *self.side_files()) if file in self.sizes)
        return self.path(next(present, "config.json")).parent


class HubFiles(Files):
    """A hub repository at one commit. A file is downloaded when its path is first asked for."""

    window: Window | None = None  # if set, tensors are read through it, and not from the hub's cache

    def path(self, file: str) -> Path:
        if (path := self.fetch(file)) in self.watch:
            self.watch.check(path)
        else:
            self.watch.add(path)
            if not file.endswith(WEIGHT_SUFFIXES):  # those are checked when they are hashed
                self.sha256(file)
        return path

    @cached_property
    def _found(self) -> dict[str, Path]:
        """The shards that have been read. Looking one up in the hub's cache takes longer than a small read."""
        return {}

    def fetch(self, file: str, folder: Path | None = None) -> Path:
        """Return the file's path in the hub's cache, or else download it into `folder` or into that cache."""
        return self._cached(file) or hub.download(self.name, self.prefix + file, self.revision, folder)

    def _read_file(self, file: str, start: int, skip: int, buffer: memoryview) -> int:
        if not self.window:
            if (path := self._found.get(file)) is None:
                path = self._found[file] = self.path(file)
            self.watch.check(path)
            return self.watch.read_into(path, start + skip, buffer)
        path, offset = self.window.locate(file, start)
        return self.window.watch.read_into(path, offset + skip, buffer)

    def sha256(self, file: str) -> str:
        self.record_sha256(file, sha := super().sha256(file))
        return sha

    def record_sha256(self, file: str, sha: str) -> None:
        super().record_sha256(file, sha)
        hub.require_as_published(self.path(file), sha)

    def content_id(self, file: str) -> str | None:
        cached = self._cached(file)
        return self.sha256(file) if cached and not hub.published_hash(cached) else None

    def within(self, subfolder: str) -> "HubFiles":
        start = f"{subfolder}/"
        sizes = {file.removeprefix(start): size for file, size in self.sizes.items() if file.startswith(start)}
        return replace(self, sizes=sizes, prefix=self.prefix + start)

    def missing_bytes(self, files: Iterable[str]) -> int:
        return sum(self.sizes[file] for file in files if not self._cached(file))

    def head(self, file: str, count: int) -> bytes:
        if self._cached(file):
            return super().head(file, count)
        return hub.head(self.name, self.prefix + file, self.revision, count)

    def _cached(self, file: str) -> Path | None:
        return hub.cached(self.name, self.prefix + file, self.revision)


def locate(model: str, revision: str | None = None, depth: int | None = None) -> Files:
    """List the files of a folder or a hub repository. With a `depth` of 1, a folder's subfolders are left out."""
    folder = user_path(model)
    if is_lent(model) or (was_lent(model) and not folder.exists()):
        return borrow(model)
    if folder.is_dir():
        if revision:
            raise QuantizeError(f"revision={revision} applies to a hub model, but {model} is a folder. Leave it out.")
        watch = Watch()
        return Files(str(folder.resolve()), listing(folder.resolve(), watch, depth), watch=watch)
    if folder.exists():
        raise QuantizeError(f"{model} is a file. Give the folder that holds config.json and the safetensors files.")
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model, re.ASCII):
        raise QuantizeError(f"There is no folder {model}, and that is no hub id (owner/name) either.")
    try:
        return _on_hub(model, revision)
    except QuantizeError as error:
        is_beside = "/" in model and folder.parent.is_dir()
        near = suggest(folder.name, (path.name for path in folder.parent.iterdir())) if is_beside else ""
        raise QuantizeError(f"There is no folder {model}.{near} {error}") from error


def listing(folder: Path, watch: Watch, depth: int | None = None) -> dict[str, int]:
    files = {
        path.relative_to(folder).as_posix(): path
        for path in sorted(folder.glob("*" if depth else "**/*"))
        if path.is_file()
    }
    return {name: watch.add(path) for name, path in files.items() if "/." not in f"/{name}"}


def _on_hub(model: str, revision: str | None) -> HubFiles:
    config = hub.cached(model, "config.json", revision)
    try:
        commit, sizes = hub.listing(model, revision)
    except QuantizeError as error:
        if config is None:
            raise
        log.warning("Using what the cache holds of %s, at revision %s. %s", model, config.parent.name, error)
        return HubFiles(model, listing(config.parent, Watch()), config.parent.name)
    if "config.json" in sizes and (config is None or config.parent.name != commit):
        # Only a download by a branch's name tells the cache its commit, which a later run without the hub needs.
        with suppress(QuantizeError):  # reading the file reports what is wrong
            hub.download(model, "config.json", revision)
    unsized = [file for file, size in sizes.items() if not size and file.endswith(WEIGHT_SUFFIXES)]
    with ThreadPoolExecutor(8) as pool:
        measured = pool.map(lambda file: hub.size(model, file, commit), unsized)
        return HubFiles(model, sizes | dict(zip(unsized, measured, strict=True)), commit)
