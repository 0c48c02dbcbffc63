"""The projectors that lie beside a GGUF model."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from quantize.errors import QuantizeError
from quantize.formats.base import Checkpoint
from quantize.formats.gguf.header import read_gguf
from quantize.formats.gguf.projector import loadability
from quantize.source.files import Files, is_projector
from quantize.source.tensors import Stored
from quantize.source.weights import Weights


def projectors_among(files: Iterable[str]) -> list[str]:
    return sorted(filter(is_projector, files))


def projector_tensors(files: Files) -> dict[str, Stored]:
    stored: dict[str, Stored] = {}
    for file in projectors_among(files.sizes):
        with suppress(QuantizeError):  # the language model works without it, and `audit` names the cause
            stored |= {f"{file}:{name}": each.stored for name, each in read_gguf(files, file).tensors.items()}
    return stored


def with_projectors(checkpoint: Checkpoint) -> Checkpoint:
    """Add their tensors to the stored ones, so that they are counted, hashed and searched for NaN."""
    weights = checkpoint.weights
    stored = projector_tensors(weights.files)
    dropped = {**weights.dropped, **dict.fromkeys(stored, "it is the projector's")}
    return replace(checkpoint, weights=replace(weights, stored={**weights.stored, **stored}, dropped=dropped))


def noting_projectors(source: Weights, files: Files) -> Weights:
    """Say of a GGUF model that is a run's source that the projectors among its `files` are left where they are."""
    names = projectors_among(files.sizes)
    notes = (f"{file} is not copied from the source. A run on the original model writes one." for file in names)
    return replace(source, notes=(*source.notes, *notes))


def audit(model: Weights) -> Iterator[str]:
    """Say why llama.cpp would reject or misread a projector beside the model."""
    for file in projectors_among(model.files.sizes):
        try:
            header = read_gguf(model.files, file)
        except QuantizeError as error:
            yield str(error)
            continue
        listed = {name: (tensor.shape, tensor.kind) for name, tensor in header.tensors.items()}
        faults = loadability.faults(header.metadata, header.types, listed, model.config.get("hidden_size"))
        yield from (f"llama.cpp cannot use {file}: {fault}" for fault in (*header.flaws, *faults))
