"""Makes a GGUF model look like a Hugging Face folder, with a config.json and a tokenizer, so that a run can take it."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

from quantize.engine.model.architecture import build_on_meta
from quantize.formats.base import EmbeddedTokenizer
from quantize.formats.gguf.container import models_in
from quantize.source.licence_files import is_licence_file
from quantize.source.listed import listed_files
from quantize.source.overlay import Overlay
from quantize.source.tensors import dtype_name
from quantize.source.weights import Weights
from quantize.tokens import ModelTokens


def with_config_and_tokenizer(source: Weights, tokenizer: EmbeddedTokenizer) -> Weights:
    """Add the files that the model's keys stand for. The result is named by its first file, as the user names it."""
    table = next(matrix for matrix in source.matrices.values() if matrix.role == "embedding")
    dtype = source.tensors[table.tensor].dtype
    stated = {"architectures": [type(build_on_meta(source)).__name__], "dtype": dtype_name(dtype)}
    config, files = source.config | stated, source.files
    generated, hidden = {"config.json": json.dumps(config, indent=2).encode()}, []
    # Only a manifest shows that the tokenizer's files beside the model are its own, and not a neighbour's.
    if tokenizer.tokens and not listed_files(files):
        generated |= _tokenizer_files(tokenizer.tokens)
        hidden = [file for file in files.sizes if file not in source.shards and not is_licence_file(file, files.path)]
    overlay = Overlay.adding(generated, files, hidden)
    return replace(source, files=replace(overlay, name=f"{files.name}/{min(models_in(files))}"), config=config)


def _tokenizer_files(tokens: ModelTokens) -> dict[str, bytes]:
    templates = dict(tokens.templates)
    tokens.tokenizer.chat_template = templates if len(templates) > 1 else next(iter(templates.values()), None)
    with tempfile.TemporaryDirectory() as folder:
        tokens.tokenizer.save_pretrained(folder)
        paths = (path for path in Path(folder).rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    stops = {"bos_token_id": tokens.tokenizer.bos_token_id, "eos_token_id": list(tokens.stop_ids)}
    return files | {"generation_config.json": json.dumps(stops, indent=2).encode()}
