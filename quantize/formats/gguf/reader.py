"""Shows a GGUF file, ours or anyone's, as the weights of a transformers model."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sized
from dataclasses import replace
from functools import partial

import torch
from gguf import GGMLQuantizationType, dequantize
from torch import Tensor

from calibrators import Quantized
from calibrators.formats import Scheme
from calibrators.formats.ggml import Ggml
from quantize.engine.model.architecture import decoder_settings
from quantize.errors import QuantizeError, some
from quantize.formats.gguf import blocks, loadability, rotary, settings
from quantize.formats.gguf.container import read_model
from quantize.formats.gguf.families import FAMILIES, Family, family_in, is_stack
from quantize.formats.gguf.graphs import EMBEDDINGS
from quantize.formats.gguf.keys import own_keys
from quantize.formats.gguf.transforms import Transforms, halves, whole
from quantize.jsonfile import Json
from quantize.module_names import condense
from quantize.source.files import Files
from quantize.source.gguf_header import FLOAT_TYPES, GgufTensor, Header
from quantize.source.tensors import Computed, Lazy, nbytes
from quantize.source.weights import Packed, Weights, check_counts

# The loader takes these, but transformers has no place for them. Ones change nothing.
_UNUSED = (".input_scale",)
_NOT_LOADED = "llama.cpp would not load it: "


def family_for(header: Header) -> Family | None:
    architecture, has_experts = header.metadata.get("general.architecture"), any(map(is_stack, header.tensors))
    return family_in(architecture, has_experts) or family_in(architecture, not has_experts)


def without_mtp(header: Header) -> Header:
    """llama.cpp's converter counts the layers that predict further tokens among the blocks. No score needs them."""
    prefix = f"{header.metadata.get('general.architecture')}."
    blocks, extra = (header.metadata.get(prefix + key) for key in ("block_count", "nextn_predict_layers"))
    if not (isinstance(blocks, int) and isinstance(extra, int) and 0 < extra < blocks <= len(header.tensors)):
        return header
    late = tuple(f"blk.{index}." for index in range(blocks - extra, blocks))
    tensors = {name: one for name, one in header.tensors.items() if not name.startswith(late)}
    return replace(header, metadata={**header.metadata, f"{prefix}block_count": blocks - extra}, tensors=tensors)


def read(files: Files) -> tuple[Weights, tuple[str, ...]]:
    header = without_mtp(whole_file := read_model(files))
    if (family := family_for(header)) is None:
        known = ", ".join(dict.fromkeys(one.architecture for one in FAMILIES.values()))
        raise QuantizeError(
            f"{files.name} is a GGUF model of architecture {header.metadata.get('general.architecture')}. "
            f"Only these can be read: {known}."
        )
    stored = {name: tensor.stored for name, tensor in whole_file.tensors.items()}
    key_faults = loadability.key_faults(family.architecture, header.metadata, header.types)
    if key_faults or EMBEDDINGS not in header.tensors:
        problems = tuple(_NOT_LOADED + fault for fault in key_faults or [f"it lacks {EMBEDDINGS}"])
        return Weights(files, {"model_type": family.model_type}, stored, {}), problems
    config = _config(family, header, files.name)
    transforms, tensors, faults = Transforms(family, decoder_settings(config)), dict[str, Lazy](), defaultdict(list)
    for name in header.tensors:
        try:
            tensors |= dict(_as_on_hub(transforms, name, header.tensors))
        except (ValueError, RuntimeError, KeyError) as error:
            faults[str(error) if isinstance(error, ValueError) else "its shape does not fit the file's keys"].append(
                name
            )
    problems = (*(f"{some(condense(names))}: {fault}" for fault, names in faults.items()), *_tokenizer(header, config))
    return Weights(
        files, config, stored, tensors, dict.fromkeys(stored.keys() - header.tensors.keys(), "an MTP layer")
    ), problems


def audit(files: Files) -> Iterator[str]:
    """Say why llama.cpp would reject or misread a model that `read` has found no problem in."""
    header = without_mtp(read_model(files))
    architecture = header.metadata["general.architecture"]
    faults = (
        *header.flaws,
        *loadability.network_faults(architecture, header.metadata, header.tensors),
        *loadability.vocabulary_faults(header.metadata, header.types),
    )
    yield from (_NOT_LOADED + fault for fault in faults)
    yield from loadability.misreadings(architecture, header.metadata)


def _config(family: Family, header: Header, origin: str) -> Json:
    keys, tokens = own_keys(family.architecture, header.metadata), header.tensors[EMBEDDINGS].shape[0]
    divisors = header.tensors.get(rotary.FACTORS)
    try:
        config = settings.read(
            family, keys, header.tensors, tokens, divisors.stored.read().float() if divisors else None
        )
    except (KeyError, ValueError, TypeError, ZeroDivisionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise QuantizeError(f"The GGUF model in {origin} cannot be read: {cause}.") from error
    check_counts(config, f"The GGUF model in {origin}")
    return config | {f"{end}_token_id": header.metadata.get(f"tokenizer.ggml.{end}_token_id") for end in ("bos", "eos")}


def _tokenizer(header: Header, config: Json) -> Iterator[str]:
    keys = header.metadata
    tokens = keys.get("tokenizer.ggml.tokens")
    if (count := len(tokens) if isinstance(tokens, Sized) else 0) != config["vocab_size"]:
        yield f"It has {count:,} tokens, and an embedding table of {config['vocab_size']:,} rows"
    if keys.get("tokenizer.ggml.model") == "gpt2" and "tokenizer.ggml.pre" not in keys:
        yield "It names no pre-tokenizer, so llama.cpp would split its text wrongly"


def _as_on_hub(transforms: Transforms, name: str, all_tensors: Mapping[str, GgufTensor]) -> Iterator[tuple[str, Lazy]]:
    tensor, scale = all_tensors[name], all_tensors.get(name.removesuffix(".weight") + ".scale")
    if name == rotary.FACTORS or name.endswith((".scale", *_UNUSED)):
        return
    joined = whole(name)
    if (ours := transforms.family.to_hub(joined or name)) is None:
        raise ValueError(f"{transforms.family.model_type} has no place for it")
    if joined:
        parts = [all_tensors[half] for half in halves(joined)]
        shape = transforms.join(joined, *(torch.empty(part.shape, device="meta") for part in parts)).shape
        yield ours, Computed(torch.float32, tuple(shape), lambda: transforms.join(joined, *map(_values, parts)))
    elif is_stack(name):
        for index in range(tensor.shape[0]):
            yield ours.format(index), _tensor(transforms, name, _member(tensor, index), scale and _member(scale, index))
    else:
        yield ours, _tensor(transforms, name, tensor, scale if name.endswith(".weight") else None)


def _member(stack: GgufTensor, index: int) -> GgufTensor:
    one = replace(stack.stored, shape=stack.stored.shape[1:])
    return GgufTensor(stack.kind, stack.shape[1:], replace(one, offset=one.offset + index * nbytes(one)))


def _tensor(transforms: Transforms, name: str, tensor: GgufTensor, scale: GgufTensor | None) -> Lazy:
    order, heads = transforms.row_order(name, tensor.shape[0]), transforms.heads(name)
    scheme = blocks.scheme_of(tensor.kind, bool(scale), heads) if len(tensor.shape) == 2 else None
    if scale and (tensor.kind != "nvfp4" or math.prod(scale.shape) != 1):
        raise ValueError("it has a tensor scale, which is read only as one number beside NVFP4")
    if scheme and (not heads or isinstance(scheme.weights, Ggml)) and "gate_inp" not in name:
        return Packed(scheme, tensor.shape, partial(_load, scheme, tensor, scale, order))
    shape = transforms.hub_shape(name, tensor.shape)
    if tensor.kind in FLOAT_TYPES and transforms.is_plain(name, shape[0]):
        return replace(tensor.stored, shape=shape)
    factor = scale.stored.read if scale else lambda: 1
    return Computed(torch.float32, shape, lambda: transforms.to_hub(name, _values(tensor) * factor()))


def _load(scheme: Scheme, tensor: GgufTensor, scale: GgufTensor | None, order: Tensor | None) -> Quantized:
    rows, tensor_scale = tensor.stored.read(), scale.stored.read().float().reshape(()) if scale else None
    return blocks.from_rows(scheme, tensor.shape, rows if order is None else rows[order.argsort()], tensor_scale)


def _values(tensor: GgufTensor) -> Tensor:
    """By the `gguf` package, which knows the types that are not written here."""
    if tensor.kind in FLOAT_TYPES:
        return tensor.stored.read().float()
    try:
        return torch.from_numpy(dequantize(tensor.stored.read().numpy(), GGMLQuantizationType[tensor.kind.upper()]))
    except NotImplementedError as error:
        raise QuantizeError(
            f"{tensor.stored.file} has tensors of type {tensor.kind}, which cannot be decoded."
        ) from error
