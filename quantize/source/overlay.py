"""A model's files with some that exist only in memory, seen as one folder."""

import hashlib
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from quantize.jsonfile import Json, write_json
from quantize.source.files import Files


@dataclass(frozen=True, kw_only=True)
class Overlay(Files):
    """The files in `generated` are added to those of `base`, or replace them."""

    base: Files
    generated: Mapping[str, bytes]
    shown_config: Json | None = None  # what `folder` holds in place of config.json

    @staticmethod
    def adding(generated: Mapping[str, bytes], base: Files, shown_config: Json | None = None) -> "Overlay":
        sizes = base.sizes | {file: len(content) for file, content in generated.items()}
        return Overlay(base.name, sizes, base.revision, base=base, generated=generated, shown_config=shown_config)

    @property
    def origins(self) -> tuple[Files, ...]:
        return self.base.origins

    def _holder(self, file: str) -> Files:
        """Return the files that hold this one on disk."""
        return self.base

    def path(self, file: str) -> Path:
        return Path(self._written.name) / file if file in self.generated else self._holder(file).path(file)

    def read_into(self, file: str, start: int, skip: int, buffer: memoryview) -> int:
        return self._holder(file).read_into(file, start, skip, buffer)

    def head(self, file: str, count: int) -> bytes:
        return self.generated[file][:count] if file in self.generated else self._holder(file).head(file, count)

    def sha256(self, file: str) -> str:
        is_generated = file in self.generated
        return hashlib.sha256(self.generated[file]).hexdigest() if is_generated else self._holder(file).sha256(file)

    def record_sha256(self, file: str, sha: str) -> None:
        self._holder(file).record_sha256(file, sha)

    def content_id(self, file: str) -> str | None:
        return self.sha256(file) if file in self.generated else self._holder(file).content_id(file)

    def missing_bytes(self, files: Iterable[str]) -> int:
        return self.base.missing_bytes(files)

    def folder(self) -> Path:
        return self._linked

    @cached_property
    def _written(self) -> "tempfile.TemporaryDirectory[str]":
        """A folder that holds the generated files."""
        folder = tempfile.TemporaryDirectory(prefix="quantize-")
        for file, content in self.generated.items():
            (path := Path(folder.name) / file).parent.mkdir(exist_ok=True)
            path.write_bytes(content)
        return folder

    @cached_property
    def _linked(self) -> Path:
        """The same folder, once it also has links to config.json and the other side files."""
        super().folder()  # refuses a file that is nested too deeply
        folder = Path(self._written.name)
        if self.shown_config:
            write_json(folder / "config.json", self.shown_config)
        for file in (file for file in ("config.json", *self.side_files()) if not (folder / file).exists()):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).symlink_to(self.path(file))
        return folder
