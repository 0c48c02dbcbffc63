"""The files that a checkpoint's manifest lists, and how its folder differs from that list."""

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase

from quantize.errors import QuantizeError
from quantize.jsonfile import read_json
from quantize.source.files import STANDALONE_SUFFIX, Files, is_drafter, is_projector
from quantize.source.side_files import TOKENIZER_SETTINGS

MANIFEST = "manifest.json"
# Loaders find these by name, so one that was added changes the model as much as one that was edited.
_MODEL_NAMES = (
    "model*.safetensors",
    f"model*{STANDALONE_SUFFIX}",
    "model.safetensors.index.json",
    "config.json",
    "adapter_config.json",
    "hf_quant_config.json",
    "tied_weights.json",
)
_TOKENIZER_NAMES = ("tokenizer.json", "tokenizer.model", "generation_config.json", *TOKENIZER_SETTINGS)
_TEMPLATE_NAMES = ("chat_template.json", "chat_template.jinja", "additional_chat_templates/*")


def listed_files(files: Files) -> dict[str, str]:
    """Return each listed file's SHA-256, or nothing if there is no readable manifest of ours."""
    try:
        manifest = read_json(files.path(MANIFEST)) if MANIFEST in files.sizes else {}
    except QuantizeError:
        return {}
    return manifest["files"] if "recipe_name" in manifest and isinstance(manifest.get("files"), dict) else {}


def differing_files(
    files: Files, listed: Mapping[str, str], among: Iterable[str] | None, sha256: Callable[[str], str]
) -> list[str]:
    """Return the files that were added, and those of `among` (by default all) that are missing or have changed."""
    new_names = renamed(files, listed)
    names = _MODEL_NAMES + _TOKENIZER_NAMES + _TEMPLATE_NAMES if among is None else _MODEL_NAMES
    unlisted = (file for file in files.sizes if file not in listed and file not in new_names.values())
    differing = [file for file in unlisted if any(fnmatchcase(file, name) for name in names)]
    for file in sorted(listed if among is None else among):
        present = new_names.get(file, file)
        if present not in files.sizes or sha256(present) != listed[file]:
            differing.append(present)
    return differing


def renamed(files: Files, listed: Mapping[str, str]) -> dict[str, str]:
    """Return the name that each missing model, projector or drafter in GGUF has now, since it may be renamed."""
    missing = sorted(file for file in listed if file.endswith(STANDALONE_SUFFIX) and file not in files.sizes)
    unlisted = sorted(file for file in files.sizes if file.endswith(STANDALONE_SUFFIX) and file not in listed)
    names: dict[str, str] = {}
    for kind in set(map(_kind, missing)):
        old, new = ([file for file in side if _kind(file) == kind] for side in (missing, unlisted))
        names |= zip(old, new, strict=True) if len(old) == len(new) else ()
    return names


def _kind(file: str) -> str:
    return "projector" if is_projector(file) else "drafter" if is_drafter(file) else "model"
