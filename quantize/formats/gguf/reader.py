"""Reads a GGUF model, ours or anyone's: as the weights of a transformers model, or as a description."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from calibrators import Quantized
from calibrators.formats import Scheme
from calibrators.formats.ggml import Ggml
from quantize.engine.model.architecture import decoder_settings
from quantize.errors import QuantizeError
from quantize.formats.base import Checkpoint, Format
from quantize.formats.description import Description, Storage, file_counts
from quantize.formats.gguf import blocks, joining, keys, loadability, ngrams, rotary, settings
from quantize.formats.gguf.container import read_model
from quantize.formats.gguf.drafter import Drafter, drafter_files, drafter_of
from quantize.formats.gguf.families import (
    EMBEDDINGS,
    GRAPHS,
    LOOKUP_TABLE,
    RANKING_HEAD,
    GgufFamily,
    family_in,
    is_stack,
)
from quantize.formats.gguf.header import PLAIN_TYPES, GgufTensor, Header
from quantize.formats.gguf.pooling import stated_pooling
from quantize.formats.gguf.projector.reader import projector_tensors, projectors_among
from quantize.formats.gguf.traits.base import Contents
from quantize.formats.gguf.traits.qwen4 import NGRAM_LAYERS
from quantize.formats.gguf.transforms import Transforms, halves, joined_name
from quantize.formats.layouts.foreign import decodable
from quantize.formats.reading import as_problems
from quantize.jsonfile import Json
from quantize.source.files import Files
from quantize.source.tensors import Computed, Lazy, Stored, nbytes
from quantize.source.weights import Packed, Weights, check_counts

_NOT_LOADED, _TOKENS = "llama.cpp would not load it: ", "tokenizer.ggml.tokens"


def _opened(whole_file: Header) -> tuple[GgufFamily | None, Header]:
    """Return a file's family, and its header with `block_count` as the decoder's and the converter's joins undone.

    The family has an MTP layer only if the file has one that it knows. Other such layers are left out of the header.
    """
    header, prefix = joining.with_rows_apart(whole_file), f"{whole_file.metadata.get('general.architecture')}."
    blocks, extra = (header.metadata.get(prefix + key) for key in ("block_count", keys.MTP_LAYERS))
    if not (isinstance(blocks, int) and isinstance(extra, int) and 0 < extra < blocks <= len(header.tensors)):
        family = family_in(header.metadata, header.tensors, 0)
        return family and family.without_mtp(), header
    family = family_in(header.metadata, header.tensors, layers := blocks - extra)
    telling = "hc_head_fn" if family and family.has_drafter else "eh_proj"  # only a drafter's file has the first
    if family and f"blk.{layers}.nextn.{telling}.weight" not in header.tensors:
        family = family.without_mtp()
    late = tuple(f"blk.{index}." for index in range(layers + bool(family and family.graph.mtp), blocks))
    tensors = {name: tensor for name, tensor in header.tensors.items() if not name.startswith(late)}
    return family, replace(header, metadata={**header.metadata, f"{prefix}block_count": layers}, tensors=tensors)


def _with_drafter(files: Files) -> tuple[Header, dict[str, GgufTensor]]:
    """Return the model's header with the MTP layer of any drafter, and that file's copies of the model's tensors."""
    drafter = drafter_of(files, model := read_model(files))
    return (drafter.joined, drafter.copies) if drafter else (model, {})


def read(format: Format, files: Files, f16_is_plain: bool = False) -> Checkpoint:
    """Read a model. F16 matrices count as quantized modules, as in a run that writes them, unless `f16_is_plain`."""
    files = replace(files, sizes={file: size for file, size in files.sizes.items() if file != "config.json"})
    whole_file, copies = _with_drafter(files)
    family, header = _opened(whole_file)
    if family is None:
        raise QuantizeError(
            f"{files.name} is a GGUF model of architecture {header.metadata.get('general.architecture')}. "
            f"Only these can be read: {', '.join(sorted(GRAPHS))}."
        )
    stored = {name: tensor.stored for name, tensor in (whole_file.tensors | copies).items()}
    given, types = (keys.own_keys(family.architecture, entries) for entries in (header.metadata, header.types))
    if load_faults := keys.faults(family.graph, given, types) or _lacking(family, given, header):
        problems = tuple(_NOT_LOADED + fault for fault in load_faults)
        return Checkpoint(format, Weights(files, {"model_type": family.model_type}, stored, {}), problems)
    config = _config(family, header, files.name)
    transforms = Transforms(family, decoder_settings(config))
    tensors, parts, problems = _on_hub(transforms, given, header, f16_is_plain)
    in_use = {part for name, tensor in header.tensors.items() for part in tensor.parts or [name]}
    mtp = dict.fromkeys(stored.keys() - in_use, "an MTP layer")
    problems += tuple(_tokenizer_problems(header, config))
    return Checkpoint(format, Weights(files, config, stored, tensors, mtp), problems, parts)


def _lacking(family: GgufFamily, given: Json, header: Header) -> list[str]:
    """Say which of the tensors are missing without which not even the settings can be read."""
    needed = [EMBEDDINGS, *[rotary.FACTORS] * ("gemma4" in family.graph.traits)]
    needed += [LOOKUP_TABLE] * _has_ngrams(family, given)
    return [f"it lacks {name}" for name in needed if name not in header.tensors]


def _has_ngrams(family: GgufFamily, given: Json) -> bool:
    return "qwen4" in family.graph.traits and bool(given.get(NGRAM_LAYERS))


def _on_hub(
    transforms: Transforms, given: Json, header: Header, f16_is_plain: bool
) -> tuple[dict[str, Lazy], dict[str, tuple[str, ...]], tuple[str, ...]]:
    """Return the tensors as transformers has them, the stored ones that each is read from, and any problems."""
    tensors, parts, faults = dict[str, Lazy](), dict[str, tuple[str, ...]](), defaultdict(list)
    try:
        listed, missing = joining.as_on_hub(transforms, header.tensors), []
    except RuntimeError:
        return {}, {}, ("The shapes of its attention's tensors do not fit its keys",)
    if _has_ngrams(transforms.family, given) and len(listed[LOOKUP_TABLE].shape) == 2:
        shards, tensors = ngrams.on_hub(transforms.family, given, listed.pop(LOOKUP_TABLE))
        tensors |= {
            ours: _tensor(transforms, LOOKUP_TABLE, ours, shard, None, f16_is_plain) for ours, shard in shards.items()
        }
        parts = dict.fromkeys(tensors, (LOOKUP_TABLE,))
        if _scale_name(LOOKUP_TABLE) in listed:
            faults["it has a tensor scale, which is not read"].append(LOOKUP_TABLE)
    for name in listed:
        try:
            for ours, tensor in _as_on_hub(transforms, name, listed, f16_is_plain):
                tensors[ours], parts[ours] = tensor, _parts(transforms.family, name, listed)
        except ValueError as error:
            faults[str(error)].append(name)
        except KeyError as error:  # the other half of a matrix that is stored as two
            missing.append(f"{_NOT_LOADED}it lacks {error.args[0]}")
        except RuntimeError:
            faults["its shape does not fit the file's keys"].append(name)
    return tensors, parts, (*missing, *as_problems(faults))


def audit(files: Files) -> Iterator[str]:
    """Say why llama.cpp would reject or misread a model that `read` has found no problem in."""
    family, header = _opened(model := read_model(files))
    assert family
    yield from (_NOT_LOADED + fault for fault in _load_faults(family, header))
    yield from loadability.misreadings(family, keys.own_keys(family.architecture, header.metadata))
    for file in drafter_files(files, model):
        try:
            faults = _drafter_faults(family, Drafter.read(files, file, model))
            yield from (f"llama.cpp cannot draft with {file}: {fault}" for fault in faults)
        except QuantizeError as error:
            yield str(error)


def _load_faults(family: GgufFamily, header: Header) -> Iterator[str]:
    listed = {name: (tensor.shape, tensor.kind) for name, tensor in header.tensors.items()}
    yield from header.flaws
    yield from loadability.network_faults(family, header.metadata, listed)
    yield from loadability.vocabulary_faults(header.metadata, header.types)


def _drafter_faults(of_model: GgufFamily, drafter: Drafter) -> list[str]:
    own = drafter.header
    given, types = (keys.own_keys(of_model.architecture, entries) for entries in (own.metadata, own.types))
    family, header = _opened(drafter.completed)
    if not (family and family.has_drafter):
        return [f"it lacks the key {keys.MTP_LAYERS}, or output_hc_fn.weight"]
    if own.metadata.get(_TOKENS) != drafter.model.metadata.get(_TOKENS):
        return ["it has other tokens than the model"]
    return keys.faults(family.graph, given, types) or list(_load_faults(family, header))


def _config(family: GgufFamily, header: Header, origin: str) -> Json:
    given, tokens = keys.own_keys(family.architecture, header.metadata), header.tensors[EMBEDDINGS].shape[0]
    factors = {
        name: _read_alone(header.tensors[name].stored).float() for name in rotary.TENSORS if name in header.tensors
    }
    contents = Contents({name: tensor.shape for name, tensor in header.tensors.items()}, factors)
    try:
        config = settings.read(family, given, contents, tokens)
    except (KeyError, ValueError, TypeError, ZeroDivisionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise QuantizeError(f"The GGUF model in {origin} cannot be read: {cause}.") from error
    check_counts(config, f"The GGUF model in {origin}")
    config |= stated_pooling(family.architecture, header.metadata)
    return {f"{end}_token_id": header.metadata.get(f"tokenizer.ggml.{end}_token_id") for end in ("bos", "eos")} | config


def _read_alone(tensor: Stored) -> Tensor:
    """Read a small tensor, if possible without downloading the file that it is in."""
    data = tensor.files.missing_bytes([tensor.file]) and tensor.peek(0, nbytes(tensor))
    return torch.frombuffer(bytearray(data), dtype=tensor.dtype) if data else tensor.read()


def _tokenizer_problems(header: Header, config: Json) -> Iterator[str]:
    tokens = header.metadata.get(_TOKENS)
    if (count := len(tokens) if isinstance(tokens, list) else 0) != config["vocab_size"]:
        yield f"It has {count:,} tokens, and an embedding table of {config['vocab_size']:,} rows"
    if header.metadata.get("tokenizer.ggml.model") == "gpt2" and "tokenizer.ggml.pre" not in header.metadata:
        yield "It names no pre-tokenizer, so llama.cpp would split its text wrongly"


def _scale_name(name: str) -> str:
    return name.removesuffix(".weight") + ".scale"


def _scale(family: GgufFamily, name: str, all_tensors: Mapping[str, GgufTensor]) -> GgufTensor | None:
    """Return a matrix's tensor scale. Gemma 4's router has two tensors that are only named like one."""
    scale = all_tensors.get(_scale_name(name)) if name.endswith(".weight") else None
    return scale if scale and not family.to_hub(_scale_name(name)) else None


def _parts(family: GgufFamily, name: str, all_tensors: Mapping[str, GgufTensor]) -> tuple[str, ...]:
    """Return the stored tensors that are read together with this one, itself among them."""
    scale = [_scale_name(name)] if _scale(family, name, all_tensors) else []
    names = halves(joined) if (joined := joined_name(name)) else (name, *scale)
    return tuple(stored for part in names if part in all_tensors for stored in all_tensors[part].parts or [part])


def _as_on_hub(
    transforms: Transforms, name: str, all_tensors: Mapping[str, GgufTensor], f16_is_plain: bool
) -> Iterator[tuple[str, Lazy]]:
    """Yield what one of the file's tensors is to transformers, by name. A stack gives a matrix for each expert."""
    family, joined = transforms.family, joined_name(name)
    tensor, scale = all_tensors[name], _scale(family, name, all_tensors)
    if (ours := family.to_hub(joined or name)) is None:
        if name in rotary.TENSORS or name.endswith((".scale", ".input_scale")):  # transformers has no place for these
            return
        if absent := [piece for piece in family.pieces(family.whole_of(name)) if piece not in all_tensors]:
            raise KeyError(absent[0])
        raise ValueError(f"{family.model_type} has no place for it")
    if joined:
        parts = [all_tensors[half] for half in halves(joined)]
        shape = transforms.join(joined, *(torch.empty(part.shape, device="meta") for part in parts)).shape
        yield (
            ours,
            Computed(torch.float32, tuple(shape), lambda: transforms.join(joined, *map(GgufTensor.values, parts))),
        )
    elif is_stack(name):
        for index in range(tensor.shape[0]):
            member, member_scale = tensor.member(index), scale and scale.member(index)
            yield ours.format(index), _tensor(transforms, name, ours, member, member_scale, f16_is_plain)
    else:
        yield ours, _tensor(transforms, name, ours, tensor, scale, f16_is_plain)


def _tensor(
    transforms: Transforms, name: str, ours: str, tensor: GgufTensor, scale: GgufTensor | None, f16_is_plain: bool
) -> Lazy:
    """Return the file's tensor `name`, or a part of it, as the one that transformers calls `ours`."""
    if scale and (tensor.kind != "nvfp4" or math.prod(scale.shape) != 1):
        raise ValueError("it has a tensor scale, which is read only as one number beside NVFP4")
    order, heads = transforms.row_order(name, tensor.shape[0]), transforms.heads(name)
    shape, scheme = transforms.hub_shape(name, tensor.shape), blocks.scheme_of(tensor.kind, bool(scale), heads)
    is_matrix = len(shape) == 2 and ours.endswith(".weight") and "gate_inp" not in name and name != RANKING_HEAD
    is_module = is_matrix and not (f16_is_plain and tensor.kind == "f16")
    if is_module and scheme and (not heads or isinstance(scheme.weights, Ggml)):
        load = partial(_load, scheme, tensor, scale, order)
        return Packed(
            scheme, shape, load, load_rows=load if order is None and isinstance(tensor.stored, Stored) else None
        )
    if tensor.kind in PLAIN_TYPES and transforms.is_plain(name, shape[0]):
        if isinstance(tensor.stored, Stored):
            return replace(tensor.stored, shape=shape)
        return Computed(tensor.stored.dtype, shape, tensor.stored.read)

    def decoded() -> Tensor:
        return transforms.to_hub(name, tensor.values() * (scale.stored.read() if scale else 1))

    if not is_module or tensor.kind in PLAIN_TYPES:
        return Computed(torch.float32, shape, decoded)
    foreign = blocks.foreign_scheme(tensor.kind)
    return Packed(foreign, shape, partial(decodable, foreign, shape, lambda device: decoded().to(device)))


def _load(
    scheme: Scheme, tensor: GgufTensor, scale: GgufTensor | None, order: Tensor | None, rows: slice | None = None
) -> Quantized:
    stored, tensor_scale = tensor.stored.read(rows), scale.stored.read().float().reshape(()) if scale else None
    stored = stored if order is None else stored[order.argsort()]
    return blocks.from_rows(scheme, (len(stored), tensor.shape[1]), stored, tensor_scale)


def describe(files: Files) -> Description:
    """Describe a model of any architecture. Its modules get their names on the hub, if the family is known."""
    family, header = _opened(whole_file := _with_drafter(files)[0])
    late = f"blk.{family.layers}." if family and family.graph.mtp else ()
    header = replace(header, tensors={name: one for name, one in header.tensors.items() if not name.startswith(late)})
    modules, plain = {}, []
    for name, tensor in header.tensors.items():
        whole = family.whole_of(name) if family else name
        is_first = whole == name or (family and family.pieces(whole)[0] == name)  # we give both pieces its type
        if name.endswith(".weight") and len(tensor.shape) > 1 and not joined_name(name) and is_first:
            module = ((family and family.to_hub(whole)) or name).removesuffix(".weight").replace(".{}", "")
            if tensor.kind in ("f32", "bf16", "i32"):
                plain.append(module)
            else:
                modules[module] = Storage("nvfp4_w4a16" if tensor.kind == "nvfp4" else tensor.kind)
    untold = []
    if any(".attn_k_b." in name for name in header.tensors):
        untold.append("The types of attn_k_b and attn_v_b, which are written here unquantized.")
    if header.metadata is not whole_file.metadata:
        untold.append("The types in its MTP layers, which here follow the decoder's rules.")
    untold += [f"The types in {file}, which export.projector sets." for file in projectors_among(files.sizes)]
    architecture = header.metadata.get("general.architecture")
    held = {
        part: whole_file.tensors[part] for name, tensor in header.tensors.items() for part in tensor.parts or [name]
    }
    stored = {name: tensor.stored for name, tensor in held.items()}
    return Description(
        files.name,
        f"checkpoint (gguf, {architecture})",
        "gguf",
        modules,
        tuple(plain),
        counts=file_counts(files, stored | projector_tensors(files)),
        tensors={name: (loadability.squeezed(tensor.shape), tensor.kind) for name, tensor in held.items()},
        unsupported=() if family else (f"the architecture {architecture}",),
        untold=tuple(untold),
        stored=stored,
    )
