"""Reads a GGUF model, ours or anyone's: as the weights of a transformers model, or as a description."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch
from gguf import GGMLQuantizationType, dequantize
from torch import Tensor

from calibrators import Quantized
from calibrators.formats import Scheme
from calibrators.formats.ggml import Ggml
from quantize.engine.model.architecture import decoder_settings
from quantize.errors import QuantizeError
from quantize.formats.base import Checkpoint, Format
from quantize.formats.description import Description, Storage, file_counts
from quantize.formats.gguf import blocks, keys, loadability, rotary, settings
from quantize.formats.gguf.container import read_model
from quantize.formats.gguf.families import EMBEDDINGS, FAMILIES, RANKING_HEAD, GgufFamily, family_in, is_stack
from quantize.formats.gguf.header import FLOAT_TYPES, GgufTensor, Header
from quantize.formats.gguf.pooling import stated_pooling
from quantize.formats.gguf.transforms import Transforms, halves, joined_name
from quantize.formats.layouts.foreign import decodable
from quantize.formats.reading import as_problems
from quantize.jsonfile import Json
from quantize.source.files import Files
from quantize.source.tensors import Computed, Lazy, Stored, nbytes
from quantize.source.weights import Packed, Weights, check_counts

_NOT_LOADED = "llama.cpp would not load it: "
# Matrices that llama.cpp's converter may join by rows: the two parts, and the key that counts the rows of the second.
_JOINED_ROWS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate", "ssm.inner_size"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", "ssm.time_step_rank"),
}


def _family_for(header: Header) -> GgufFamily | None:
    architecture, has_experts = header.metadata.get("general.architecture"), any(map(is_stack, header.tensors))
    return family_in(architecture, has_experts) or family_in(architecture, not has_experts)


def _without_mtp(header: Header) -> Header:
    """Leave out the layers that predict further tokens, which llama.cpp's converter counts among the blocks."""
    prefix = f"{header.metadata.get('general.architecture')}."
    blocks, extra = (header.metadata.get(prefix + key) for key in ("block_count", "nextn_predict_layers"))
    if not (isinstance(blocks, int) and isinstance(extra, int) and 0 < extra < blocks <= len(header.tensors)):
        return header
    late = tuple(f"blk.{index}." for index in range(blocks - extra, blocks))
    tensors = {name: tensor for name, tensor in header.tensors.items() if not name.startswith(late)}
    return replace(header, metadata={**header.metadata, f"{prefix}block_count": blocks - extra}, tensors=tensors)


def _with_rows_apart(header: Header) -> Header:
    """Give each part of a joined matrix an entry of its own."""
    given, tensors = keys.own_keys(str(header.metadata.get("general.architecture")), header.metadata), {}
    for name, tensor in header.tensors.items():
        module = name.removesuffix(".weight").rpartition(".")[2]
        first, second, key = _JOINED_ROWS.get(module, ("", "", ""))
        if len(tensor.shape) == 2 and isinstance(rows := given.get(key), int) and 0 < rows < (end := tensor.shape[0]):
            tensors[name.replace(module, first)] = tensor.rows(0, end - rows, name)
            tensors[name.replace(module, second)] = tensor.rows(end - rows, end, name)
        else:
            tensors[name] = tensor
    return replace(header, tensors=tensors)


def read(format: Format, files: Files, f16_is_plain: bool = False) -> Checkpoint:
    """Read a model. F16 matrices count as quantized modules, as in a run that writes them, unless `f16_is_plain`."""
    files = replace(files, sizes={file: size for file, size in files.sizes.items() if file != "config.json"})
    decoder = _without_mtp(whole_file := read_model(files))
    if (family := _family_for(header := _with_rows_apart(decoder))) is None:
        known = ", ".join(dict.fromkeys(family.architecture for family in FAMILIES.values()))
        raise QuantizeError(
            f"{files.name} is a GGUF model of architecture {header.metadata.get('general.architecture')}. "
            f"Only these can be read: {known}."
        )
    stored = {name: tensor.stored for name, tensor in whole_file.tensors.items()}
    given = (keys.own_keys(family.architecture, entries) for entries in (header.metadata, header.types))
    key_faults = keys.faults(family.architecture, *given)
    if key_faults or EMBEDDINGS not in header.tensors:
        problems = tuple(_NOT_LOADED + fault for fault in key_faults or [f"it lacks {EMBEDDINGS}"])
        return Checkpoint(format, Weights(files, {"model_type": family.model_type}, stored, {}), problems)
    config = _config(family, header, files.name)
    transforms = Transforms(family, decoder_settings(config))
    tensors, parts, faults = dict[str, Lazy](), dict[str, tuple[str, ...]](), defaultdict(list)
    missing = []
    for name in header.tensors:
        try:
            for ours, tensor in _as_on_hub(transforms, name, header.tensors, f16_is_plain):
                tensors[ours], parts[ours] = tensor, _parts(name, header.tensors)
        except ValueError as error:
            faults[str(error)].append(name)
        except KeyError as error:  # the other half of a matrix that is stored as two
            missing.append(f"{_NOT_LOADED}it lacks {error.args[0]}")
        except RuntimeError:
            faults["its shape does not fit the file's keys"].append(name)
    mtp = dict.fromkeys(stored.keys() - decoder.tensors.keys(), "an MTP layer")
    problems = (*missing, *as_problems(faults), *_tokenizer_problems(header, config))
    return Checkpoint(format, Weights(files, config, stored, tensors, mtp), problems, parts)


def audit(files: Files) -> Iterator[str]:
    """Say why llama.cpp would reject or misread a model that `read` has found no problem in."""
    header = _with_rows_apart(_without_mtp(read_model(files)))
    architecture = header.metadata["general.architecture"]
    listed = {name: (tensor.shape, tensor.kind) for name, tensor in header.tensors.items()}
    faults = (
        *header.flaws,
        *loadability.network_faults(architecture, header.metadata, listed),
        *loadability.vocabulary_faults(header.metadata, header.types),
    )
    yield from (_NOT_LOADED + fault for fault in faults)
    yield from loadability.misreadings(architecture, header.metadata)


def _config(family: GgufFamily, header: Header, origin: str) -> Json:
    given, tokens = keys.own_keys(family.architecture, header.metadata), header.tensors[EMBEDDINGS].shape[0]
    divisors = _read_alone(header.tensors[rotary.FACTORS].stored).float() if rotary.FACTORS in header.tensors else None
    try:
        config = settings.read(family, given, header.tensors, tokens, divisors)
    except (KeyError, ValueError, TypeError, ZeroDivisionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise QuantizeError(f"The GGUF model in {origin} cannot be read: {cause}.") from error
    check_counts(config, f"The GGUF model in {origin}")
    config |= stated_pooling(family.architecture, header.metadata)
    return config | {f"{end}_token_id": header.metadata.get(f"tokenizer.ggml.{end}_token_id") for end in ("bos", "eos")}


def _read_alone(tensor: Stored) -> Tensor:
    """Read a small tensor, if possible without downloading the file that it is in."""
    data = tensor.files.missing_bytes([tensor.file]) and tensor.peek(0, nbytes(tensor))
    return torch.frombuffer(bytearray(data), dtype=tensor.dtype) if data else tensor.read()


def _tokenizer_problems(header: Header, config: Json) -> Iterator[str]:
    tokens = header.metadata.get("tokenizer.ggml.tokens")
    if (count := len(tokens) if isinstance(tokens, list) else 0) != config["vocab_size"]:
        yield f"It has {count:,} tokens, and an embedding table of {config['vocab_size']:,} rows"
    if header.metadata.get("tokenizer.ggml.model") == "gpt2" and "tokenizer.ggml.pre" not in header.metadata:
        yield "It names no pre-tokenizer, so llama.cpp would split its text wrongly"


def _scale_name(name: str) -> str:
    return name.removesuffix(".weight") + ".scale"


def _parts(name: str, all_tensors: Mapping[str, GgufTensor]) -> tuple[str, ...]:
    """Return the stored tensors that are read together with this one, itself among them."""
    names = halves(joined) if (joined := joined_name(name)) else (name, _scale_name(name))
    return tuple(all_tensors[part].part_of or part for part in names if part in all_tensors)


def _as_on_hub(
    transforms: Transforms, name: str, all_tensors: Mapping[str, GgufTensor], f16_is_plain: bool
) -> Iterator[tuple[str, Lazy]]:
    """Yield what one of the file's tensors is to transformers, by name. A stack gives a matrix for each expert."""
    tensor, scale = all_tensors[name], all_tensors.get(_scale_name(name)) if name.endswith(".weight") else None
    if name == rotary.FACTORS or name.endswith((".scale", ".input_scale")):  # transformers has no place for these
        return
    joined = joined_name(name)
    if (ours := transforms.family.to_hub(joined or name)) is None:
        raise ValueError(f"{transforms.family.model_type} has no place for it")
    if joined:
        parts = [all_tensors[half] for half in halves(joined)]
        shape = transforms.join(joined, *(torch.empty(part.shape, device="meta") for part in parts)).shape
        yield ours, Computed(torch.float32, tuple(shape), lambda: transforms.join(joined, *map(_values, parts)))
    elif is_stack(name):
        for index in range(tensor.shape[0]):
            member, member_scale = tensor.member(index), scale and scale.member(index)
            yield ours.format(index), _tensor(transforms, name, member, member_scale, f16_is_plain)
    else:
        yield ours, _tensor(transforms, name, tensor, scale, f16_is_plain)


def _tensor(
    transforms: Transforms, name: str, tensor: GgufTensor, scale: GgufTensor | None, f16_is_plain: bool
) -> Lazy:
    if scale and (tensor.kind != "nvfp4" or math.prod(scale.shape) != 1):
        raise ValueError("it has a tensor scale, which is read only as one number beside NVFP4")
    order, heads = transforms.row_order(name, tensor.shape[0]), transforms.heads(name)
    shape, scheme = transforms.hub_shape(name, tensor.shape), blocks.scheme_of(tensor.kind, bool(scale), heads)
    is_module = len(tensor.shape) == 2 and "gate_inp" not in name and not (f16_is_plain and tensor.kind == "f16")
    is_module &= name != RANKING_HEAD
    if is_module and scheme and (not heads or isinstance(scheme.weights, Ggml)):
        load = partial(_load, scheme, tensor, scale, order)
        return Packed(scheme, shape, load, load_rows=load if order is None else None)
    if tensor.kind in FLOAT_TYPES and transforms.is_plain(name, shape[0]):
        return replace(tensor.stored, shape=shape)

    def decoded() -> Tensor:
        return transforms.to_hub(name, _values(tensor) * (scale.stored.read() if scale else 1))

    if not is_module or tensor.kind in FLOAT_TYPES:
        return Computed(torch.float32, shape, decoded)
    foreign = blocks.foreign_scheme(tensor.kind)
    return Packed(foreign, shape, partial(decodable, foreign, shape, lambda device: decoded().to(device)))


def _load(
    scheme: Scheme, tensor: GgufTensor, scale: GgufTensor | None, order: Tensor | None, rows: slice | None = None
) -> Quantized:
    stored, tensor_scale = tensor.stored.read(rows), scale.stored.read().float().reshape(()) if scale else None
    stored = stored if order is None else stored[order.argsort()]
    return blocks.from_rows(scheme, (len(stored), tensor.shape[1]), stored, tensor_scale)


def _values(tensor: GgufTensor) -> Tensor:
    """Decode a tensor with the `gguf` package, which knows the types that are not written here."""
    if tensor.kind in FLOAT_TYPES:
        return tensor.stored.read().float()
    try:
        return torch.from_numpy(dequantize(tensor.stored.read().numpy(), GGMLQuantizationType[tensor.kind.upper()]))
    except NotImplementedError as error:
        raise QuantizeError(f"{tensor.stored.file} has {tensor.kind} tensors, which cannot be decoded.") from error


def describe(files: Files) -> Description:
    """Describe a model of any architecture. Its modules get their names on the hub, if the family is known."""
    header = _without_mtp(whole_file := read_model(files))
    family, modules, plain = _family_for(header), {}, []
    for name, tensor in header.tensors.items():
        if name.endswith(".weight") and len(tensor.shape) > 1 and not joined_name(name):
            module = ((family and family.to_hub(name)) or name).removesuffix(".weight").replace(".{}", "")
            if tensor.kind in ("f32", "bf16"):
                plain.append(module)
            else:
                modules[module] = Storage("nvfp4_w4a16" if tensor.kind == "nvfp4" else tensor.kind)
    untold = []
    if any(".attn_k_b." in name for name in header.tensors):
        untold.append("The types of attn_k_b and attn_v_b, which are written here unquantized.")
    if header is not whole_file:
        untold.append("Its MTP layers, which are not written here.")
    architecture = header.metadata.get("general.architecture")
    stored = {name: tensor.stored for name, tensor in header.tensors.items()}
    return Description(
        files.name,
        f"checkpoint (gguf, {architecture})",
        "gguf",
        modules,
        tuple(plain),
        counts=file_counts(files, stored),
        tensors={name: (loadability.squeezed(tensor.shape), tensor.kind) for name, tensor in header.tensors.items()},
        unsupported=() if family else (f"the architecture {architecture}",),
        untold=tuple(untold),
        stored=stored,
    )
