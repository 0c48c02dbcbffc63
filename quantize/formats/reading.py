"""What the readers of formats that keep Hugging Face's names have in common."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from calibrators import Quantized
from quantize.errors import CheckError, some
from quantize.formats.containers import Container
from quantize.jsonfile import Json
from quantize.module_names import condense
from quantize.source.files import Files
from quantize.source.tensors import Lazy, Stored
from quantize.source.weights import Packed, Weights

Own = dict[str, Stored]  # a quantized module's tensors, by the end of their names


class UndecodableError(CheckError, ValueError):
    """A module's values contradict its format. The cause says how, without the module's name."""


def read_packed(
    container: Container,
    files: Files,
    content: Json,
    leaves: Iterable[str],
    packed: Callable[[str, Own], Packed],
    kv_names: Callable[[str], tuple[str, str]] | None,
) -> tuple[Weights, tuple[str, ...]]:
    """Open the container's files, and describe what they hold."""
    return describe_stored(container.open(files), files, content, leaves, packed, kv_names)


def describe_stored(
    stored: Mapping[str, Stored],
    files: Files,
    content: Json,
    leaves: Iterable[str],
    packed: Callable[[str, Own], Packed],
    kv_names: Callable[[str], tuple[str, str]] | None,
) -> tuple[Weights, tuple[str, ...]]:
    """The weights, and what is wrong with them.

    A module is quantized if it has one of `leaves` or a one-byte weight. `packed` describes it, or raises ValueError.
    `kv_names` gives the names of an attention block's scales, if the cache is quantized.
    """
    plain: dict[str, Lazy] = dict(stored)
    faults = defaultdict(list)
    for module, own in _by_module(stored, tuple(leaves)).items():
        for leaf in own:
            del plain[f"{module}.{leaf}"]
        try:
            described = packed(module, own)
            plain[f"{module}.weight"] = replace(described, load=partial(_load_or_name, module, described.load))
        except ValueError as error:
            faults[str(error)].append(module)
    scales = {name: plain.pop(name) for name in stored if name.endswith((".k_scale", ".v_scale"))}
    weights = Weights(files, content, stored, plain)
    if kv_names:
        kv_scales = {}
        for block in weights.attention_blocks:
            try:  # a missing scale is 1, as in the engines
                keys, values = (positive_scalar(scales[name]) if name in scales else 1.0 for name in kv_names(block))
                kv_scales[block] = (keys, values)
            except ValueError as error:
                faults[str(error)].append(block)
        weights = replace(weights, kv_scales=kv_scales)
    return weights, tuple(f"{some(condense(modules))}: {fault}" for fault, modules in faults.items())


def _load_or_name(module: str, load: Callable[[], Quantized]) -> Quantized:
    try:
        return load()
    except ValueError as error:
        raise UndecodableError(f"{module}: {error}") from error


def positive_scalar(tensor: Lazy) -> float:
    value = tensor.read().float().item() if math.prod(tensor.shape) == 1 else math.nan
    if not 0 < value < math.inf:
        raise ValueError("an activation or KV scale is not one finite, positive number")
    return value


def require(own: Own, leaves: Iterable[str], what: str) -> None:
    if missing := [leaf for leaf in leaves if leaf not in own]:
        raise ValueError(f"{what} needs {some(missing)}, which is missing")


def unequal_tensor_scales(weights: Weights, leaf: str) -> Iterator[str]:
    """Engines keep one tensor scale for a fused matrix, and do not rescale the other parts."""
    scales = defaultdict(set)
    for name, module in weights.packed.items():
        if module.scheme.weights.shares_tensor_scale:
            scales[weights.matrices[name].group].update(weights.stored[f"{name}.{leaf}"].read().flatten().tolist())
    if unequal := [group for group, values in scales.items() if len(values) > 1]:
        yield f"{some(condense(unequal))}: the parts of this fused matrix have unequal {leaf}"


def _by_module(stored: Mapping[str, Stored], leaves: tuple[str, ...]) -> dict[str, Own]:
    modules: dict[str, Own] = defaultdict(dict)
    for name, tensor in stored.items():
        for leaf in (*leaves, "weight") if tensor.dtype.itemsize == 1 else leaves:
            if name.endswith(f".{leaf}"):
                modules[name.removesuffix(f".{leaf}")][leaf] = tensor
    return modules
