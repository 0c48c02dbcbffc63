"""What the readers of formats that keep Hugging Face's names have in common."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from calibrators import Quantized
from calibrators.formats import Scheme
from quantize.errors import CheckError, some
from quantize.formats.base import Checkpoint, Format
from quantize.formats.description import fault_at
from quantize.jsonfile import Json
from quantize.source.files import Files
from quantize.source.tensors import Lazy, Stored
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
    stored = stored or format.container.open(files)
    tensors: dict[str, Lazy] = dict(stored)
    parts, faults = {}, defaultdict(list)
    for name, module in _quantized_modules(stored, tuple(leaves)).items():
        parts[f"{name}.weight"] = tuple(f"{name}.{leaf}" for leaf in module)
        for part in parts[f"{name}.weight"]:
            del tensors[part]
        try:
            tensors[f"{name}.weight"] = naming_faults(name, read_module(name, module))
        except ValueError as error:
            faults[str(error)].append(name)
    scales = {name: tensors.pop(name) for name in stored if name.endswith((".k_scale", ".v_scale"))}
    weights, kv_scales = Weights(files, config, stored, tensors), {}
    if kv_names:
        for block in weights.attention_blocks:
            try:  # a missing scale is 1, as in the engines
                keys, values = (positive_scalar(scales[name]) if name in scales else 1.0 for name in kv_names(block))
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


def naming_faults(name: str, module: Packed) -> Packed:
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


def positive_scalar(tensor: Lazy) -> float:
    value = tensor.read().float().item() if math.prod(tensor.shape) == 1 else math.nan
    if not 0 < value < math.inf:
        raise ValueError("an activation or KV scale is not one finite, positive number")
    return value


def input_scale(scheme: Scheme, module: ModuleTensors, leaf: str = "input_scale") -> float | None:
    """Return the multiplier of a scheme's static inputs. A "global" scale is stored as its reciprocal."""
    if scheme.activations != "static":
        return None
    require(module, [leaf], scheme.label)
    return positive_scalar(module[leaf]) ** (-1 if "global" in leaf else 1)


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
