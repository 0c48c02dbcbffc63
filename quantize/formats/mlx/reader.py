"""An MLX checkpoint as weights under the hub's names, with each expert's matrices apart."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import torch

from calibrators import Quantized
from calibrators.formats import Scheme
from quantize.formats.base import Checkpoint, Format
from quantize.formats.mlx import modes
from quantize.formats.mlx.families import STACK, Family
from quantize.formats.mlx.writer import LEAVES, turned
from quantize.formats.reading import ModuleTensors, as_problems, require
from quantize.jsonfile import Json
from quantize.source.files import Files
from quantize.source.matrices import text_config
from quantize.source.overlay import Overlay
from quantize.source.tensors import Computed, Lazy, Stored, dtype_name
from quantize.source.weights import Packed, Weights


def read(format: Format, family: Family, files: Files, config: Json) -> Checkpoint:
    stored = format.container.open(files)
    section: Json = config["quantization"]
    entries = modes.overrides(section)
    tensors: dict[str, Lazy] = {}
    parts, faults = dict[str, tuple[str, ...]](), defaultdict(list)
    for theirs, module in _by_module(stored).items():
        try:
            is_packed = module.keys() != {"weight"} or not module["weight"].dtype.is_floating_point
            scheme = modes.read(entries.get(theirs, section)) if is_packed else None
            for name, matrix in _matrices(family, theirs, module).items():
                weight = _packed(scheme, matrix) if scheme else _plain(family, theirs, matrix["weight"])
                tensors[f"{name}.weight"] = weight
                parts[f"{name}.weight"] = tuple(f"{theirs}.{leaf}" for leaf in module)
        except ValueError as error:
            faults[str(error)].append(theirs)
    for name in (name for name in stored if name.rpartition(".")[2] not in LEAVES):
        tensors[family.from_mlx(name)], parts[family.from_mlx(name)] = stored[name], (name,)
    if family.wrapped:  # the checkpoint has no vision tower, so transformers is shown the text decoder's config alone
        decoder = text_config(config) | {"model_type": f"{config['model_type']}_text"}
        files = Overlay.adding({}, files, shown_config=decoder)
    return Checkpoint(format, Weights(files, config, stored, tensors), as_problems(faults), parts)


def _by_module(stored: Mapping[str, Stored]) -> dict[str, ModuleTensors]:
    modules: dict[str, ModuleTensors] = defaultdict(dict)
    for name, tensor in stored.items():
        module, _, leaf = name.rpartition(".")
        if leaf in LEAVES:
            modules[module][leaf] = tensor
    return modules


def _matrices(family: Family, name: str, module: ModuleTensors) -> dict[str, ModuleTensors]:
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


def _plain(family: Family, module: str, tensor: Stored) -> Lazy:
    if family.is_shifted(f"{module}.weight"):
        return Computed(torch.float32, tensor.shape, lambda: tensor.read().float() - 1)
    if not family.is_convolution(f"{module}.weight"):
        return tensor
    if tensor.shape[2:] != (1,):
        raise ValueError("it is not [channels, kernel, 1], which makes mlx-lm add 1 to every norm a second time")
    return turned(tensor)


def _packed(scheme: Scheme, module: ModuleTensors) -> Packed:
    require(module, LEAVES if scheme.name == "int" else LEAVES[:2], scheme.label)
    words = module["weight"]
    if words.dtype != torch.uint32 or len(words.shape) != 2:
        raise ValueError(f"it has scales, but its weight is {dtype_name(words.dtype)} and no matrix of uint32")
    shape = (words.shape[0], words.shape[1] * 32 // scheme.bits)
    slots = scheme.weights.layout(shape)
    fits = slots["codes"].shape[1] == 4 * words.shape[1] and module["scales"].shape == slots["scales"].shape
    if not fits or (module["scales"].dtype == torch.uint8) == ("biases" in module):
        raise ValueError(f"its tensors do not fit {scheme.label}, which config.json gives it")
    scheme.weights.check_shape(shape)
    return Packed(scheme, shape, partial(_load, scheme, shape, module))


def _load(scheme: Scheme, shape: tuple[int, ...], module: ModuleTensors) -> Quantized:
    slots = scheme.weights.layout(shape)
    codes, scales = module["weight"].read().view(slots["codes"].dtypes[0]), module["scales"].read()
    if "biases" in module:
        return Quantized(scheme, shape, codes, scales, offsets=module["biases"].read())
    return Quantized(scheme, shape, codes, scales.view(slots["scales"].dtypes[0]))
