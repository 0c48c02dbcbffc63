"""What the readers of formats that keep Hugging Face's names have in common."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from calibrators import Quantized
from calibrators.formats import Scheme
from quantize.errors import CheckError, QuantizeError, some
from quantize.formats.base import Checkpoint, Format
from quantize.formats.description import fault_at
from quantize.formats.layouts.decoding import LaidOut, find_quantized
from quantize.formats.layouts.foreign import ForeignWeights, decodable
from quantize.jsonfile import Json
from quantize.source.files import Files
from quantize.source.headers import read_headers
from quantize.source.matrices import Matrix
from quantize.source.tensors import Lazy, Stored, dtype_name
from quantize.source.weights import Packed, Weights

ModuleTensors = dict[str, Stored]  # a quantized module's tensors, by the ends of their names
ReadModule = Callable[[str, ModuleTensors], Packed]  # raises ValueError if the tensors contradict the format
KvNames = Callable[[str], tuple[str, str]]  # gives the names of an attention block's scales for keys and values


class UndecodableError(CheckError, ValueError):
    """A module's values contradict its format. The cause says how, without the module's name."""


def read_modules(
    format: Format,
    files: Files,
    config: Json,
    leaves: Iterable[str],
    read_module: ReadModule,
    kv_names: KvNames | None = None,
    stored: Mapping[str, Stored] | None = None,
) -> Checkpoint:
    """Read a checkpoint in which a module is quantized if it has a one-byte weight, or a tensor named in `leaves`.

    `kv_names` is given if the cache is quantized, and `stored` if the caller has read the headers already.
    """
    stored = stored or read_headers(files)
    tensors: dict[str, Lazy] = dict(stored)
    parts, faults = {}, defaultdict(list)
    for name, module in _quantized_modules(stored, tuple(leaves)).items():
        parts[f"{name}.weight"] = tuple(f"{name}.{leaf}" for leaf in module)
        for part in parts[f"{name}.weight"]:
            del tensors[part]
        try:
            tensors[f"{name}.weight"] = _naming_faults(name, read_module(name, module))
        except ValueError as error:
            faults[str(error)].append(name)
    scales = {name: tensors.pop(name) for name in stored if name.endswith((".k_scale", ".v_scale"))}
    weights, kv_scales = Weights(files, config, stored, tensors), {}
    if kv_names:
        for block in weights.attention_blocks:
            try:  # a missing scale is 1, as in the engines
                keys, values = (_positive_scalar(scales[name]) if name in scales else 1.0 for name in kv_names(block))
                kv_scales[block] = (keys, values)
            except ValueError as error:
                faults[str(error)].append(block)
        weights = replace(weights, kv_scales=kv_scales)
    return Checkpoint(format, weights, as_problems(faults), parts)


def _quantized_modules(stored: Mapping[str, Stored], leaves: tuple[str, ...]) -> dict[str, ModuleTensors]:
    modules: dict[str, ModuleTensors] = defaultdict(dict)
    for name, tensor in stored.items():
        for leaf in (*leaves, "weight") if tensor.dtype.itemsize == 1 else leaves:
            if name.endswith(f".{leaf}"):
                modules[name.removesuffix(f".{leaf}")][leaf] = tensor
    # DeepSeek V4's name for a weight's scales. Modules that are not quantized have parameters of that name too.
    for name, module in modules.items():
        if "weight" in module and f"{name}.scale" in stored:
            module["scale"] = stored[f"{name}.scale"]
    return modules


def _naming_faults(name: str, module: Packed) -> Packed:
    """Return the module, changed so that it names itself if its values turn out to contradict its format."""

    def load() -> Quantized:
        try:
            return module.load()
        except ValueError as error:
            raise UndecodableError(f"{name}: {error}") from error

    return replace(module, load=load)


def as_problems(faults: Mapping[str, Iterable[str]]) -> tuple[str, ...]:
    """Give one line for each fault, with the modules that have it."""
    return tuple(line for fault, names in faults.items() for line in fault_at(names, fault))


def _positive_scalar(tensor: Lazy) -> float:
    value = tensor.read().float().item() if math.prod(tensor.shape) == 1 else math.nan
    if not 0 < value < math.inf:
        raise ValueError("an activation or KV scale is not one finite, positive number")
    return value


def input_scale(scheme: Scheme, module: ModuleTensors, leaf: str = "input_scale") -> float | None:
    """Return the multiplier of a scheme's static inputs. A "global" scale is stored as its reciprocal."""
    if scheme.activations != "static":
        return None
    require(module, [leaf], scheme.label)
    return _positive_scalar(module[leaf]) ** (-1 if "global" in leaf else 1)


def require(module: ModuleTensors, leaves: Iterable[str], what: str) -> None:
    """Raise ValueError unless the module has all these tensors. `what` is what needs them."""
    if missing := [leaf for leaf in leaves if leaf not in module]:
        raise ValueError(f"{what} needs {some(missing)}, which is missing")


def unequal_tensor_scales(weights: Weights, leaf: str) -> Iterator[str]:
    """Name the fused matrices whose parts differ in their tensor scale. Engines keep one, and rescale nothing."""
    scales = defaultdict(set)
    for name, module in weights.packed.items():
        if module.scheme.weights.shares_tensor_scale:
            scales[weights.matrices[name].group].update(weights.stored[f"{name}.{leaf}"].read().flatten().tolist())
    unequal = (group for group, values in scales.items() if len(values) > 1)
    yield from fault_at(unequal, f"the parts of this fused matrix have unequal {leaf}")


def module_weight(module: ModuleTensors, what: str, int_bits: Iterable[int], tile: object) -> LaidOut:
    """Return the weight that one module's tensors hold, or raise ValueError. `what` is the scheme that was expected."""
    try:
        weight = find_quantized({f".{leaf}": tensor for leaf, tensor in module.items()}, [*int_bits], [tile])[".weight"]
    except (QuantizeError, KeyError):
        weight = None
    if weight is None or len(weight.shape) != 2:
        tensors = (f"{leaf} is {dtype_name(t.dtype)} {list(t.shape)}" for leaf, t in module.items() if "weight" in leaf)
        raise ValueError(f"its codes and scales do not fit {what}, which the config gives it: {', '.join(tensors)}")
    return weight


def packed_in(scheme: Scheme, module: ModuleTensors, input_scale: float | None = None) -> Packed:
    """Read a module in one of our schemes. Tensors that do not fit it raise ValueError, here or on loading."""
    weight = module_weight(module, scheme.label, [scheme.bits], (scheme.weights.tile_rows, scheme.block))
    if weight.bits != scheme.bits:
        raise ValueError(f"the config says {scheme.label}, but its weight is {weight.origin}")
    scheme.weights.check_shape(weight.shape)
    _check_scale_types(scheme.weights.layout(weight.shape), module)
    return Packed(scheme, weight.shape, partial(weight.in_scheme, scheme), input_scale)


def _check_scale_types(layout: Mapping[str, Any], module: ModuleTensors) -> None:
    """Refuse scales that could be decoded here, but that an engine would cast to other values or has no place for."""
    floats = (torch.float32, torch.bfloat16, torch.float16)
    scales = floats if torch.float32 in layout["scales"].dtypes else layout["scales"].dtypes
    allowed = {"weight_scale": scales, "weight_scale_inv": (*scales, torch.float8_e8m0fnu)}
    allowed |= dict.fromkeys(("weight_scale_2", "weight_global_scale"), floats if "tensor_scale" in layout else ())
    if wrong := [leaf for leaf in allowed if leaf in module and module[leaf].dtype not in allowed[leaf]]:
        raise ValueError(f"its scheme has no place for a {wrong[0]} of {dtype_name(module[wrong[0]].dtype)}")


def with_stacks_split(
    checkpoint: Checkpoint, scheme_of: Callable[[LaidOut], Scheme], tile: object = None
) -> Checkpoint:
    """Give each expert's matrices modules of their own, where the checkpoint has them in quantized stacks."""
    weights = checkpoint.weights
    unread = {name: tensor for name, tensor in weights.tensors.items() if isinstance(tensor, Stored)}
    if not (stacks := find_quantized(unread, tiles=[tile])):
        return checkpoint
    used = {part for stack in stacks.values() for part in stack.parts}
    tensors: dict[str, Lazy] = {name: tensor for name, tensor in weights.tensors.items() if name not in used}
    stacked = replace(weights, tensors=tensors | stacks)
    experts = [matrix for matrix in stacked.matrices.values() if matrix.tensor in stacks and matrix.stacked]
    for matrix in experts:
        scheme = scheme_of(stacks[matrix.tensor])
        load = partial(_load_expert, stacked, stacks, matrix, scheme)
        tensors[f"{matrix.name}.weight"] = _naming_faults(matrix.name, Packed(scheme, matrix.shape, load))
    strangers = sorted(stacks.keys() - {matrix.tensor for matrix in experts})
    problems = (*checkpoint.problems, *(f"{name}: quantized, but no known stack of experts" for name in strangers))
    return replace(checkpoint, weights=replace(weights, tensors=tensors), problems=problems)


def _load_expert(weights: Weights, stacks: Mapping[str, LaidOut], matrix: Matrix, scheme: Scheme) -> Quantized:
    if isinstance(scheme.weights, ForeignWeights):
        return decodable(scheme, matrix.shape, weights.fetch(matrix))
    if (quantized := stacks[matrix.tensor].quantized(matrix)) is None:
        raise ValueError(f"its part of the stack is not whole tiles of {scheme.label}")
    return replace(quantized, scheme=scheme)
