"""MLX's tensors: renamed, stacked and transformed from the source's, all lazily, and back again."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from calibrators import Quantized
from calibrators.formats import Scheme
from quantize.formats.base import Checkpoint, Format
from quantize.formats.mlx import configs
from quantize.formats.mlx.families import STACK, MlxFamily
from quantize.formats.reading import ModuleTensors, as_problems, require
from quantize.jsonfile import Json
from quantize.planning.plan import Plan
from quantize.source.files import Files
from quantize.source.headers import read_headers
from quantize.source.matrices import natural, text_config
from quantize.source.overlay import Overlay
from quantize.source.tensors import Computed, Lazy, Stack, Stored, dtype_name
from quantize.source.weights import Packed, Weights

_LEAVES = ("weight", "scales", "biases")


def store(quantized: Quantized) -> dict[str, Tensor]:
    """Return a module's tensors, by the ends of their names."""
    words = quantized.codes.view(torch.uint32)
    if quantized.offsets is None:
        return {"weight": words, "scales": quantized.scales.view(torch.uint8)}
    return {"weight": words, "scales": quantized.scales, "biases": quantized.offsets}


def arrange(family: MlxFamily, plan: Plan, tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
    left = dict(tensors)
    given = replace(plan.source, tensors=tensors)
    stacks: dict[str, dict[int, Lazy]] = defaultdict(dict)
    for matrix in plan.source.matrices.values():
        if not matrix.expert or plan.fates[matrix.tensor].kind == "dropped":
            continue
        module = {leaf: left.pop(f"{matrix.name}.{leaf}") for leaf in _LEAVES if f"{matrix.name}.{leaf}" in left}
        if not module:  # it is still in the source's own stack
            module["weight"] = given.lazy(matrix)
            left.pop(matrix.tensor, None)
        for leaf, tensor in module.items():
            stacks[f"{family.to_mlx(matrix.name)}.{leaf}"][matrix.expert.index] = tensor
    arranged: dict[str, Lazy] = {
        name: Stack([experts[index] for index in sorted(experts)]) for name, experts in stacks.items()
    }
    for name, tensor in left.items():
        arranged[family.to_mlx(name)] = _transformed(family, family.to_mlx(name), tensor)
    return {name: arranged[name] for name in sorted(arranged, key=natural)}


def _transformed(family: MlxFamily, name: str, tensor: Lazy) -> Lazy:
    if family.is_shifted(name):
        return Computed(tensor.dtype, tensor.shape, lambda: tensor.read().float() + 1)
    return _turned(tensor) if family.is_convolution(name) else tensor


def _turned(convolution: Lazy) -> Lazy:
    """Swap the last two axes of a convolution: `[C, 1, K]` and `[C, K, 1]`."""
    channels, middle, last = convolution.shape
    shape = (channels, last, middle)
    return Computed(convolution.dtype, shape, lambda: convolution.read().reshape(shape))


def read(format: Format, family: MlxFamily, files: Files, config: Json) -> Checkpoint:
    """Read a checkpoint as weights under the hub's names, with each expert's matrices apart."""
    stored = read_headers(files)
    section: Json = config["quantization"]
    entries = configs.overrides(section)
    tensors: dict[str, Lazy] = {}
    parts, faults = dict[str, tuple[str, ...]](), defaultdict(list)
    for theirs, module in _by_module(stored).items():
        try:
            is_packed = module.keys() != {"weight"} or not module["weight"].dtype.is_floating_point
            scheme = configs.read(entries.get(theirs, section)) if is_packed else None
            for name, matrix in _matrices(family, theirs, module).items():
                weight = _packed(scheme, matrix) if scheme else _plain(family, theirs, matrix["weight"])
                tensors[f"{name}.weight"] = weight
                parts[f"{name}.weight"] = tuple(f"{theirs}.{leaf}" for leaf in module)
        except ValueError as error:
            faults[str(error)].append(theirs)
    for name in (name for name in stored if name.rpartition(".")[2] not in _LEAVES):
        tensors[family.from_mlx(name)], parts[family.from_mlx(name)] = stored[name], (name,)
    if family.wrapped:  # the checkpoint has no vision tower, so transformers is shown the text decoder's config alone
        decoder = text_config(config) | {"model_type": f"{config['model_type']}_text"}
        files = Overlay.adding({}, files, shown_config=decoder)
    return Checkpoint(format, Weights(files, config, stored, tensors), as_problems(faults), parts)


def _by_module(stored: Mapping[str, Stored]) -> dict[str, ModuleTensors]:
    modules: dict[str, ModuleTensors] = defaultdict(dict)
    for name, tensor in stored.items():
        module, _, leaf = name.rpartition(".")
        if leaf in _LEAVES:
            modules[module][leaf] = tensor
    return modules


def _matrices(family: MlxFamily, name: str, module: ModuleTensors) -> dict[str, ModuleTensors]:
    """Return the tensors of each matrix in an MLX module, by its name on the hub. A stack has one for each expert."""
    require(module, ["weight"], "a module")
    count = module["weight"].shape[:1]
    if STACK not in name:
        return {family.from_mlx(name): module}
    if any(len(tensor.shape) != 3 or tensor.shape[:1] != count for tensor in module.values()):
        raise ValueError("its tensors are not stacks of the same number of matrices")
    return {
        family.expert_name(name, index): {leaf: tensor.member(index) for leaf, tensor in module.items()}
        for index in range(count[0])
    }


def _plain(family: MlxFamily, module: str, tensor: Stored) -> Lazy:
    if family.is_shifted(f"{module}.weight"):
        return Computed(torch.float32, tensor.shape, lambda: tensor.read().float() - 1)
    if not family.is_convolution(f"{module}.weight"):
        return tensor
    if tensor.shape[2:] != (1,):
        raise ValueError("it is not [channels, kernel, 1], which makes mlx-lm add 1 to every norm a second time")
    return _turned(tensor)


def _packed(scheme: Scheme, module: ModuleTensors) -> Packed:
    require(module, _LEAVES if scheme.name == "int" else _LEAVES[:2], scheme.label)
    words = module["weight"]
    if words.dtype != torch.uint32 or len(words.shape) != 2:
        raise ValueError(f"it has scales, but its weight is {dtype_name(words.dtype)} and no matrix of uint32")
    shape = (words.shape[0], words.shape[1] * 32 // scheme.bits)
    slots = scheme.weights.layout(shape)
    fits = slots["codes"].shape[1] == 4 * words.shape[1] and module["scales"].shape == slots["scales"].shape
    if not fits or (module["scales"].dtype == torch.uint8) == ("biases" in module):
        raise ValueError(f"its tensors do not fit {scheme.label}, which config.json gives it")
    scheme.weights.check_shape(shape)

    def load() -> Quantized:
        codes, scales = words.read().view(slots["codes"].dtypes[0]), module["scales"].read()
        if "biases" in module:
            return Quantized(scheme, shape, codes, scales, offsets=module["biases"].read())
        return Quantized(scheme, shape, codes, scales.view(slots["scales"].dtypes[0]))

    return Packed(scheme, shape, load)
