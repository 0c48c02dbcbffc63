"""A GGUF model's files: picked out of a folder that may hold many, and completed so that they can be a run's source."""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath

from gguf import Keys

from quantize.config.text import user_path
from quantize.engine.model.architecture import build_on_meta
from quantize.errors import QuantizeError, some
from quantize.formats.gguf.container import drafter_beside, model_stem, models_in, read_model
from quantize.formats.gguf.stored_vocabulary import embedded_tokenizer
from quantize.jsonfile import Json
from quantize.progress import log
from quantize.source.files import WEIGHT_SUFFIXES, Files, locate
from quantize.source.listed import MANIFEST, listed_files
from quantize.source.matrices import Matrix
from quantize.source.overlay import Overlay
from quantize.source.side_files import is_licence_file, is_tokenizer_file
from quantize.source.tensors import dtype_name
from quantize.source.weights import Weights
from quantize.tokens import ModelTokens, has_tokenizer, read_tokens

_SHARED_CONFIGS = ("tokenizer_config.json", "generation_config.json")


def model_at(path: str, revision: str | None = None) -> Files:
    """Return the files of the model at a local path, or at `owner/name/file.gguf` on the hub."""
    files, file = _folder_around(user_path(path), revision)
    return _one_model(_with_own_manifest(files, file), file)


def manifest_beside(file: str) -> str:
    """Return the path of a model's manifest in a published folder, which has many models."""
    return f"manifests/{model_stem(file)}.json"


def _with_own_manifest(files: Files, file: str) -> Files:
    """Put a published model's manifest where a checkpoint has it."""
    own = manifest_beside(file)
    if own in files.sizes or (not files.revision and files.path(own).is_file()):  # subfolders may not be listed
        return Overlay.adding({MANIFEST: files.path(own).read_bytes()}, files)
    return files


def listed_model(files: Files) -> Files:
    """Leave out all models but the one that the manifest lists, if it lists a GGUF model."""
    listed = listed_files(files)
    model = next((file for file in models_in(files) if file in listed and file in files.sizes), None)
    return _one_model(files, model) if model else files


def _folder_around(file: Path, revision: str | None) -> tuple[Files, str]:
    """Return the files beside a GGUF file, and its name among them. A link into a checkpoint is followed."""
    if len(file.parts) > 2 and not file.is_absolute() and not Path(file.parts[0]).exists():
        repository, name = locate("/".join(file.parts[:2]), revision), PurePosixPath(*file.parts[2:])
        if f"{name.parent}/{MANIFEST}" in repository.sizes:
            return repository.within(str(name.parent)), name.name
        return repository, str(name)
    if file.is_symlink() and file.resolve().with_name(MANIFEST).is_file():
        file = file.resolve()
    files = locate(str(file.parent.absolute()), revision, depth=1)
    return locate(files.name) if listed_files(files) else files, file.name


def _one_model(files: Files, file: str) -> Files:
    """Leave out the other models. The manifest goes only if all that it describes is there, and is another model."""
    models, listed = models_in(files, with_drafters=True), listed_files(files)
    parts = next((parts for parts in models.values() if file in parts and file in files.sizes), None)
    if parts is None:
        raise QuantizeError(f"{files.name} has no model in {file}. It has {some(models) or 'no GGUF file'}.")
    hidden = {name for name in files.sizes if name.endswith((*WEIGHT_SUFFIXES, "config.json"))}
    hidden -= {*parts, drafter_beside(file), *_SHARED_CONFIGS}
    weights = [name for name in listed if name.endswith(WEIGHT_SUFFIXES)]
    if weights and file not in listed and all(name in files.sizes for name in weights):
        log.warning("The manifest in %s does not list %s, so no hash of that file can be checked.", files.name, file)
        hidden.add(MANIFEST)
    else:
        hidden -= listed.keys()
    return replace(files, sizes={name: size for name, size in files.sizes.items() if name not in hidden})


def as_folder(source: Weights) -> Weights:
    """Add the files that the model's keys stand for. The result is named by its first file, as the user names it."""
    files, dtype = source.files, next(source.tensors[m.tensor].dtype for m in source.matrices.values() if _is_table(m))
    name = f"{files.name}/{files.prefix}{min(models_in(files))}"
    model = build_on_meta(replace(source, files=Files(name, {})))  # from the keys alone
    config = source.config | {"architectures": [type(model).__name__], "dtype": dtype_name(dtype)}
    generated = {"config.json": json.dumps(config, indent=2).encode()}
    if not any(map(is_tokenizer_file, listed_files(files))):  # only a manifest shows that those beside it are its own
        keys = read_model(files).metadata
        tokenizer = embedded_tokenizer(keys, name)
        generated |= _card(keys) | (_tokenizer_files(tokenizer.tokens) if tokenizer.tokens else {})
        kept = {*source.shards, *(f for f in files.sizes if f == "README.md" or is_licence_file(f, files.path))}
        if not tokenizer.tokens and _has_tokens(files, tokenizer.names):
            kept.update(files.side_files())
        files = replace(files, sizes={file: files.sizes[file] for file in sorted(kept) if file not in generated})
        files = replace(files, name=name, root=files.name)  # the folder is the user's, and a run may write in it
    base = source.files if files.revision else files  # a repository stays the object that its tensors are read from
    return replace(source, files=replace(Overlay.adding(generated, files), name=name, base=base), config=config)


def _is_table(matrix: Matrix) -> bool:
    return matrix.role == "embedding" and matrix.part == "text"


def _has_tokens(files: Files, names: Mapping[int, str]) -> bool:
    """Tell whether the tokenizer's files beside a model give each id the text that the model gives it."""
    vocabulary = read_tokens(files.folder()).tokenizer.get_vocab() if has_tokenizer(files) else {}
    return all(vocabulary.get(text) == index for index, text in names.items())


def _card(keys: Json) -> dict[str, bytes]:
    """Return a model card that states the file's licence, if it has one."""
    if not isinstance(ids := keys.get(Keys.General.LICENSE), str):
        return {}
    details = {"license_name": keys.get(Keys.General.LICENSE_NAME), "license_link": keys.get(Keys.General.LICENSE_LINK)}
    return {"README.md": f"---\n{json.dumps({'license': ids.split(',')} | details)}\n---\n".encode()}


def _tokenizer_files(tokens: ModelTokens) -> dict[str, bytes]:
    templates = dict(tokens.templates)
    tokens.tokenizer.chat_template = templates if len(templates) > 1 else next(iter(templates.values()), None)
    with tempfile.TemporaryDirectory() as folder:
        tokens.tokenizer.save_pretrained(folder)
        paths = (path for path in Path(folder).rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    stops = {"bos_token_id": tokens.tokenizer.bos_token_id, "eos_token_id": list(tokens.stop_ids)}
    return files | {"generation_config.json": json.dumps(stops, indent=2).encode()}
