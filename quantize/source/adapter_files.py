"""Lays a LoRA folder over its base's files, to give the one folder that a merged model would have."""

import json
from dataclasses import dataclass

from quantize.jsonfile import Json, read_json
from quantize.source import stored_templates
from quantize.source.files import Files
from quantize.source.overlay import Overlay
from quantize.source.side_files import is_licence_file, is_tokenizer_file, vocabulary_files
from quantize.source.stored_templates import is_template_file, templates_as_files

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@dataclass(frozen=True, kw_only=True)
class AdapterFiles(Overlay):
    """The files of a merged model, with the adapter's name and revision and the base's shards."""

    adapter: Files
    from_adapter: frozenset[str]  # the files that the adapter's folder supplies

    @staticmethod
    def over(adapter: Files, base: Files, changed_config: Json | None) -> "AdapterFiles":
        """Lay the adapter over the base. `changed_config` is given if it grows the vocabulary or unties the head."""
        # The base's code goes with the base's config.json.
        taken = [file for file in adapter.side_files() if not (file.endswith(".py") and file in base.sizes)]
        holders = dict.fromkeys(base.sizes, base)
        if vocabulary_files(adapter.sizes):  # half of one tokenizer and half of another would be neither
            holders = {file: base for file in holders if not is_tokenizer_file(file)}
        holders |= {file: adapter for file in (CONFIG, WEIGHTS, *taken) if file in adapter.sizes}
        generated = _settle_templates(adapter, base, holders) | _hidden_licences(adapter, base, taken)
        sizes = {file: holder.sizes[file] for file, holder in holders.items()}
        return AdapterFiles(
            adapter.name,
            sizes | {file: len(content) for file, content in generated.items()},
            adapter.revision,
            adapter=adapter,
            base=base,
            shown_config=changed_config,
            from_adapter=frozenset(file for file, holder in holders.items() if holder is adapter),
            generated=generated,
        )

    @property
    def origins(self) -> tuple[Files, ...]:
        return self.adapter, *self.base.origins

    def _holder(self, file: str) -> Files:
        return self.adapter if file in self.from_adapter else self.base


def base_name(files: Files) -> str:
    """Return the name by which an adapter's base is opened again. That may be one file of a repository."""
    return files.base.name if isinstance(files, AdapterFiles) else files.name


def _settle_templates(adapter: Files, base: Files, holders: dict[str, Files]) -> dict[str, bytes]:
    """Return the files that make the adapter's chat templates the only ones, or keep the base's if it has none.

    The base's template files are taken out of `holders` if they lose.
    """
    templates = templates_as_files(adapter.sizes, adapter.path)
    configs = [file for file in stored_templates.CONFIGS_WITH_TEMPLATE if file in base.sizes]
    if not templates:
        is_config_replaced = any(holders.get(file) is not base for file in configs)
        return templates_as_files(base.sizes, base.path) if is_config_replaced else {}
    for file in [file for file, holder in holders.items() if holder is base and is_template_file(file)]:
        del holders[file]
    for file in (file for file in configs if holders.get(file) is base):
        config = read_json(base.path(file))
        if config.pop(stored_templates.KEY, None):
            templates[file] = json.dumps(config, indent=2).encode()
    return templates


def _hidden_licences(adapter: Files, base: Files, taken: list[str]) -> dict[str, bytes]:
    """Return under new names the base's licence files that the adapter's hide, since both licences apply."""
    clashing = [file for file in taken if file in base.sizes and is_licence_file(file, base.path)]
    contents = {file: base.path(file).read_bytes() for file in clashing}
    return {f"BASE_{file}": text for file, text in contents.items() if text != adapter.path(file).read_bytes()}
