"""A LoRA folder over its base's files, seen as the one folder that a merged model would have."""

import json
import tempfile
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from quantize.jsonfile import Json
from quantize.source.files import Files
from quantize.source.side_files import is_side_file

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_VOCABULARY = ("tokenizer", "tekken", "vocab", "merges", "added_tokens", "special_tokens")


@dataclass(frozen=True, kw_only=True)
class AdapterFiles(Files):
    """It has the adapter's name and revision, and the base's shards."""

    adapter: Files
    base: Files
    changed_config: Json | None  # if the adapter grows the vocabulary or unties the head

    @staticmethod
    def over(adapter: Files, base: Files, changed_config: Json | None) -> "AdapterFiles":
        own = {file: size for file, size in adapter.sizes.items() if file in (CONFIG, WEIGHTS) or is_side_file(file)}
        # Half of one tokenizer and half of another would be neither.
        has_tokenizer = any(file.startswith(("tokenizer.", "tekken", "vocab")) for file in own)
        rest = {file: size for file, size in base.sizes.items() if not (has_tokenizer and file.startswith(_VOCABULARY))}
        sizes = rest | own
        return AdapterFiles(
            adapter.name, sizes, adapter.revision, adapter=adapter, base=base, changed_config=changed_config
        )

    @property
    def origins(self) -> tuple[Files, ...]:
        return self.adapter, self.base

    def _holder(self, file: str) -> Files:
        is_own = file in self.adapter.sizes and (file in (CONFIG, WEIGHTS) or is_side_file(file))
        return self.adapter if is_own else self.base

    def path(self, file: str) -> Path:
        return self._holder(file).path(file)

    def head(self, file: str, count: int) -> bytes:
        return self._holder(file).head(file, count)

    def take_used(self) -> set[str]:
        return self.base.take_used()

    def release(self, keep: Collection[str]) -> None:
        self.base.release(keep)

    def missing_bytes(self, files: Iterable[str]) -> int:
        return self.base.missing_bytes(files)

    def identity(self) -> object:
        return [origin.identity() for origin in self.origins]

    def folder(self) -> Path:
        return Path(self._links.name)

    @cached_property
    def _links(self) -> "tempfile.TemporaryDirectory[str]":
        base, links = super().folder(), tempfile.TemporaryDirectory(prefix="quantize-adapter-")
        for file in self.side_files():
            (link := Path(links.name) / file).parent.mkdir(exist_ok=True)
            link.symlink_to(self.path(file))
        if self.changed_config:
            (Path(links.name) / "config.json").write_text(json.dumps(self.changed_config), "utf-8")
        else:
            (Path(links.name) / "config.json").symlink_to(base / "config.json")
        return links
