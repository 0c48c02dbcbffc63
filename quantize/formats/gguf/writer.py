"""The file that a run writes: its tensors and keys, and a preview of it for the plan, for which no weight is read."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from gguf import GGML_QUANT_VERSION, GGUFValue, GGUFWriter, size_label
from torch import Tensor

from quantize.errors import QuantizeError
from quantize.formats.gguf import blocks, drafter, joining, keys, loadability, ngrams, rotary, settings
from quantize.formats.gguf.container import Typed, framing_bytes, listing, type_name
from quantize.formats.gguf.families import HEAD, LOOKUP_TABLE, MODEL_TYPE, RANKING_HEAD, GgufFamily
from quantize.formats.gguf.general import describe
from quantize.formats.gguf.header import byte_shape
from quantize.formats.gguf.mixes import mix_of
from quantize.formats.gguf.pooling import Pooling
from quantize.formats.gguf.traits import traits_of
from quantize.formats.gguf.transforms import Transforms, halves, is_convolution
from quantize.formats.gguf.type_codes import FILE_TYPES, TYPE_NAMES
from quantize.formats.gguf.vocabulary import Vocabulary
from quantize.planning.plan import Draft
from quantize.source.matrices import Matrix, natural
from quantize.source.tensors import Computed, Lazy, Stack, nbytes

TENSOR_SCALE = "scale"
_FP4_TYPES = ("nvfp4", "mxfp4")


def stored_dtype(name: str, tensor: Lazy) -> torch.dtype:
    """Return the dtype for a tensor that is not quantized. llama.cpp takes all but large matrices in float32."""
    if not tensor.dtype.is_floating_point:  # the experts of each token, in DeepSeek V4
        return torch.int32
    is_matrix = len(tensor.shape) > 1 and name.endswith(".weight")
    is_large = is_matrix and "gate_inp" not in name and not is_convolution(name)
    return tensor.dtype if is_large and tensor.dtype in (torch.float16, torch.bfloat16) else torch.float32


def _head_to_copy(transforms: Transforms, plan: Draft) -> Matrix | None:
    """Return a tied head that no rule takes, in an architecture that cannot do without a head."""
    tied = (matrix for matrix in plan.source.matrices.values() if matrix.tied and matrix.name not in plan.choices)
    return next(tied, None) if transforms.family.graph.needs_head else None


def arrange(transforms: Transforms, plan: Draft, tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
    """Return the tensors as the file holds them: renamed, reordered, and with each layer's experts stacked."""
    source, family, arranged = plan.source, transforms.family, dict[str, Lazy]()
    stacks: dict[str, list[Matrix]] = defaultdict(list)
    experts = (matrix for block in source.expert_blocks.values() for matrix in block)
    for matrix in (*experts, *(matrix for matrix in source.matrices.values() if matrix.is_lookup_table)):
        if name := family.to_gguf(f"{matrix.name}.weight"):
            stacks[name].append(matrix)
    for name, matrices in stacks.items():
        members = [tensors.get(f"{matrix.name}.weight") or source.lazy(matrix) for matrix in matrices]
        choice, whole = (
            plan.choices.get(matrices[0].name),
            (joining.EndToEnd if name == LOOKUP_TABLE else Stack)(members),
        )
        arranged[name] = Typed(whole, kind=choice.scheme.name) if choice else whole
    for ours, tensor in tensors.items():
        module, _, leaf = ours.rpartition(".")
        if leaf == TENSOR_SCALE and module in plan.choices:
            arranged[str(family.to_gguf(f"{module}.weight")).replace(".weight", ".scale")] = tensor
        elif (theirs := family.to_gguf(ours)) is None or theirs in stacks:
            continue  # it is in a stack, or in the keys
        elif leaf == "weight" and module in plan.choices:
            rows = _reordered(tensor, transforms.row_order(theirs, tensor.shape[0]))
            arranged[theirs] = Typed(rows, kind=plan.choices[module].scheme.name)
        else:
            arranged |= _unquantized(transforms, theirs, tensor)
    if head := _head_to_copy(transforms, plan):
        arranged.update(_unquantized(transforms, HEAD, source.tensors[head.tensor]))
    for name, factors in settings.rotary_tensors(family, transforms.config).items():
        arranged[name] = Computed(torch.float32, factors.shape, factors.clone)
    arranged = dict(joining.as_in_file(transforms, arranged))
    names = sorted(arranged, key=lambda name: (name.startswith("blk."), natural(name)))
    return {name: arranged[name] for name in names}


def _reordered(tensor: Lazy, order: Tensor | None) -> Lazy:
    return tensor if order is None else Computed(torch.uint8, tensor.shape, lambda: tensor.read()[order])


def _unquantized(transforms: Transforms, name: str, tensor: Lazy) -> Iterator[tuple[str, Lazy]]:
    dtype, stored_shape = stored_dtype(name, tensor), transforms.stored_shape(name, tensor.shape)
    if both := halves(name):
        shapes = (part.shape for part in transforms.split(name, torch.empty(tensor.shape, device="meta")))
        for index, (half, shape) in enumerate(zip(both, shapes, strict=True)):
            yield half, Computed(dtype, tuple(shape), lambda i=index: transforms.split(name, tensor.read())[i])  # type: ignore[misc]
    elif transforms.is_plain(name, tensor.shape[0]) and stored_shape == tensor.shape:
        yield name, Typed(tensor, dtype)
    else:
        yield name, Computed(dtype, stored_shape, lambda: transforms.to_gguf(name, tensor.read()))


def metadata(
    transforms: Transforms,
    plan: Draft,
    tensors: Mapping[str, Lazy],
    vocabulary: Vocabulary,
    pooling: Pooling,
    is_preview: bool = False,
) -> dict[str, GGUFValue]:
    """Return the keys of a file that holds these of the tensors from `arrange`."""
    family = transforms.family
    writer = GGUFWriter(None, family.architecture)
    writer.add_type("model")
    size = size_label(*listing(tensors).get_total_parameter_count())
    description = describe(plan.source.files, family.model_type, size)
    replace(description, name=vocabulary.harmless_name(str(description.name))).set_gguf_meta_model(writer)
    writer.add_file_type(_file_type(plan))
    writer.add_quantization_version(GGML_QUANT_VERSION)
    # On Blackwell, llama.cpp rounds the inputs of FP4 weights to 4 bits unless it is told not to. We fit weights alone.
    fp4 = [name for name, tensor in tensors.items() if isinstance(tensor, Typed) and tensor.kind in _FP4_TYPES]
    writer.add_array("general.tensor_extra.name", fp4)
    writer.add_array("general.tensor_extra.prec_a4", [False] * len(fp4))
    if family.graph.names_itself:
        writer.add_string(MODEL_TYPE, family.model_type)
    own = settings.write(family, transforms.config) | ngrams.keys(plan.source, reads_values=not is_preview)
    for trait in traits_of(family.graph):
        own |= trait.write_outer(plan.source.config)
    if family.graph.mtp and any(name.startswith(f"blk.{family.layers}.") for name in tensors):
        own = keys.with_mtp_layer(family.graph, own)
    typed = {f"{family.architecture}.{key}": keys.typed(key, value) for key, value in own.items()}
    return writer.kv_data[0] | typed | pooling.keys(family.architecture, vocabulary) | vocabulary.keys


# The label of a file that is mostly in one type, where that is not the type's name.
_LABELS = {"mxfp4": "mxfp4_moe", "iq2_s": "iq2_m"} | {kind: f"{kind}_m" for kind in ("q3_k", "q4_k", "q5_k")}


def _file_type(plan: Draft) -> int:
    """Return the file's label for people: the mix that was asked for, or else the type that most weights have."""
    weights = Counter[str]()
    for name, choice in plan.choices.items():
        rule, (rows, columns) = plan.recipe.rules[choice.rule], plan.source.matrices[name].shape
        weights[mix_of(rule) or _LABELS.get(choice.scheme.name, choice.scheme.name)] += rows * columns
    ((kind, _),) = weights.most_common(1)
    return FILE_TYPES[kind]


class Preview(NamedTuple):
    faults: list[str]  # why llama.cpp would not load the file
    overhead_bytes: int  # all but the source's own tensors, if the model is not split


def setting_faults(family: GgufFamily, config: Any) -> list[str]:
    """Say why llama.cpp would not load a model with these settings of transformers, or would run another."""
    try:
        written = settings.write(family, config)
        types = {key: type_name(keys.typed(key, value)) for key, value in written.items()}
        if faults := keys.faults(family.graph, written, types):
            return [f"llama.cpp would not load it: {fault}" for fault in faults]
        return [f"llama.cpp would run another model: {why}" for why in settings.unhonoured(family, config)]
    except (KeyError, TypeError, ValueError, ArithmeticError) as error:  # transformers only warns of most such values
        raise QuantizeError(f"The rotary settings in config.json cannot be used ({error!r}). Correct them.") from error


def preview(
    transforms: Transforms, draft: Draft, dropped: Collection[str], vocabulary: Vocabulary, pooling: Pooling
) -> Preview:
    """Work out the file without the `dropped` tensors. The settings must have no fault."""
    try:
        tensors = arrange(transforms, draft, {**dict(_stand_ins(draft, dropped)), **pooling.tensors})
    except RuntimeError:  # torch cannot divide some tensor's rows among the heads
        return Preview(["the shapes of its attention's tensors do not fit config.json"], 0)
    keys_of = partial(metadata, transforms, draft, vocabulary=vocabulary, pooling=pooling, is_preview=True)
    entries = keys_of(tensors)
    values = {key: entry.value for key, entry in entries.items()}
    types = {key: type_name(entry) for key, entry in entries.items()}
    family = transforms.family
    listed = {name: (tuple(info.shape), TYPE_NAMES[info.dtype]) for name, info in listing(tensors).tensors[0].items()}

    def shown(name: str) -> str:
        return (family.to_hub(family.whole_of(name)) or name).format("*")

    faults = [
        *loadability.network_faults(family, values, listed, shown),
        *loadability.vocabulary_faults(values, types),
    ]
    added = (*rotary.TENSORS, HEAD) if _head_to_copy(transforms, draft) else rotary.TENSORS
    added_bytes = sum(nbytes(tensors[name]) for name in (*added, RANKING_HEAD) if name in tensors)
    if not family.has_drafter:
        return Preview(faults, framing_bytes(entries, tensors) + added_bytes)
    added_bytes += sum(nbytes(tensors[name]) for name in drafter.COPIED if name in tensors)
    files = drafter.apart(family, tensors)
    return Preview(faults, added_bytes + sum(framing_bytes(keys_of(held), held) for held in files))


def _stand_ins(draft: Draft, dropped: Collection[str]) -> Iterator[tuple[str, Lazy]]:
    """Yield tensors with the names, shapes and types of those that a run hands to the writer."""
    source = draft.source
    replaced = {f"{matrix.name}.weight" for matrix in source.matrices.values() if matrix.tied}
    replaced |= {source.matrices[name].tensor for name in draft.choices if not source.matrices[name].tied}
    replaced.update(dropped)
    yield from ((name, tensor) for name, tensor in source.tensors.items() if name not in replaced)
    for name, choice in draft.choices.items():
        yield f"{name}.weight", _unread(torch.uint8, byte_shape(choice.scheme.name, source.matrices[name].shape))
        if choice.scheme == blocks.SCALED_NVFP4:
            yield f"{name}.{TENSOR_SCALE}", _unread(torch.float32, (1,))


def _unread(dtype: torch.dtype, shape: tuple[int, ...]) -> Lazy:
    return Computed(dtype, shape, lambda: torch.empty(shape, dtype=dtype, device="meta"))
