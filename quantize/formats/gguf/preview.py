"""The file that a plan will write, known without reading a weight: what is wrong with it, and how large it is."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from quantize.errors import QuantizeError
from quantize.formats.gguf import blocks, keys, loadability, rotary, settings, writer
from quantize.formats.gguf.container import entries, framing_bytes, type_name
from quantize.formats.gguf.families import Family
from quantize.formats.gguf.graphs import HEAD
from quantize.formats.gguf.transforms import Transforms
from quantize.formats.gguf.vocabulary import Vocabulary
from quantize.planning.plan import Draft
from quantize.source.tensors import Computed, Lazy, nbytes


@dataclass(frozen=True)
class Preview:
    faults: tuple[str, ...]  # why llama.cpp would not load it
    overhead_bytes: int  # all but the source's own tensors, if the model is in one file


def setting_faults(family: Family, config: Any) -> list[str]:
    """Say why llama.cpp would not load a model with these settings of transformers, or would run another."""
    try:
        written = settings.write(family, config)
        types = {key: writer.value_type(value).name for key, value in written.items()}
        if faults := keys.faults(family.architecture, written, types):
            return [f"llama.cpp would not load it: {fault}" for fault in faults]
        return [f"llama.cpp would run another model: {why}" for why in settings.unhonoured(family, config)]
    except (KeyError, TypeError, ValueError, ArithmeticError) as error:  # transformers only warns of most such values
        raise QuantizeError(f"The rotary settings in config.json cannot be used ({error!r}). Correct them.") from error


def preview(transforms: Transforms, draft: Draft, dropped: Collection[str], vocabulary: Vocabulary) -> Preview:
    """The settings must have no fault. `dropped` are the source's tensors that are left out."""
    try:
        tensors = writer.arrange(transforms, draft, dict(_stand_ins(draft, dropped)))
    except RuntimeError:  # torch cannot divide some tensor's rows among the heads
        return Preview(("the shapes of its attention's tensors do not fit config.json",), 0)
    metadata = writer.metadata(transforms, draft, tensors, vocabulary)
    values = {key: entry.value for key, entry in metadata.items()}
    types = {key: type_name(entry) for key, entry in metadata.items()}
    family = transforms.family
    faults = loadability.network_faults(
        family.architecture, values, entries(tensors), lambda name: (family.to_hub(name) or name).format("*")
    )
    added = [rotary.FACTORS, HEAD] if writer.head_to_copy(transforms, draft) else [rotary.FACTORS]
    added_bytes = sum(nbytes(tensors[name]) for name in added if name in tensors)
    return Preview(
        (*faults, *loadability.vocabulary_faults(values, types)), framing_bytes(metadata, tensors) + added_bytes
    )


def _stand_ins(draft: Draft, dropped: Collection[str]) -> Iterator[tuple[str, Lazy]]:
    """Tensors with the names, shapes and types of those that a run hands to the writer."""
    source = draft.source
    replaced = {f"{matrix.name}.weight" for matrix in source.matrices.values() if matrix.tied}
    replaced |= {source.matrices[name].tensor for name in draft.choices if not source.matrices[name].tied}
    yield from (
        (name, tensor) for name, tensor in source.tensors.items() if name not in dropped and name not in replaced
    )
    for name, choice in draft.choices.items():
        rows, columns = source.matrices[name].shape
        block, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[choice.scheme.name.upper()]]
        yield f"{name}.weight", _unread(torch.uint8, (rows, columns // block * block_bytes))
        if choice.scheme == blocks.SCALED_NVFP4:
            yield f"{name}.{writer.TENSOR_SCALE}", _unread(torch.float32, (1,))


def _unread(dtype: torch.dtype, shape: tuple[int, ...]) -> Lazy:
    return Computed(dtype, shape, lambda: torch.empty(shape, dtype=dtype, device="meta"))
