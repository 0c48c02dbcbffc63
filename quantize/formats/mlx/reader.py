"""An MLX checkpoint as weights under the hub's names, with each expert's matrices apart."""

import math
import shutil
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch

from calibrators import Quantized
from calibrators.formats import Scheme
from quantize.errors import some
from quantize.formats.containers import Container
from quantize.formats.mlx import modes
from quantize.formats.mlx.families import STACK, Family
from quantize.formats.mlx.writer import LEAVES, turned
from quantize.formats.reading import Own, require
from quantize.jsonfile import Json, write_json
from quantize.module_names import condense
from quantize.source.files import Files
from quantize.source.matrices import text_config
from quantize.source.tensors import Computed, Lazy, Stored, dtype_name
from quantize.source.weights import Packed, Weights


def read(container: Container, family: Family, files: Files, content: Json) -> tuple[Weights, tuple[str, ...]]:
    """The weights, and what is wrong with them."""
    stored = container.open(files)
    section: Json = content["quantization"]
    entries = modes.overrides(section)
    tensors: dict[str, Lazy] = {}
    faults = defaultdict(list)
    for module, own in _by_module(stored).items():
        try:
            is_packed = own.keys() != {"weight"} or not own["weight"].dtype.is_floating_point
            scheme = modes.read(entries.get(module, section)) if is_packed else None
            for name, part in _matrices(family, module, own).items():
                tensors[f"{name}.weight"] = _packed(scheme, part) if scheme else _plain(family, module, part["weight"])
        except ValueError as error:
            faults[str(error)].append(module)
    tensors |= {family.from_mlx(name): one for name, one in stored.items() if name.rpartition(".")[2] not in LEAVES}
    if family.wrapped:
        files = _Decoder(files.name, files.sizes, files.revision, whole=files, config=content)
    problems = tuple(f"{some(condense(modules))}: {fault}" for fault, modules in faults.items())
    return Weights(files, content, stored, tensors), problems


def _by_module(stored: Mapping[str, Stored]) -> dict[str, Own]:
    modules: dict[str, Own] = defaultdict(dict)
    for name, tensor in stored.items():
        module, _, leaf = name.rpartition(".")
        if leaf in LEAVES:
            modules[module][leaf] = tensor
    return modules


def _matrices(family: Family, module: str, own: Own) -> dict[str, Own]:
    require(own, ["weight"], "a module")
    count = own["weight"].shape[:1]
    if STACK not in module:
        return {family.from_mlx(module): own}
    if any(len(tensor.shape) != 3 or tensor.shape[:1] != count for tensor in own.values()):
        raise ValueError("its tensors are not stacks of the same number of matrices")
    return {
        family.expert_name(module, index): {leaf: _slice(tensor, index) for leaf, tensor in own.items()}
        for index in range(count[0])
    }


def _slice(stack: Stored, index: int) -> Stored:
    size = math.prod(stack.shape[1:]) * stack.dtype.itemsize
    return replace(stack, offset=stack.offset + index * size, shape=stack.shape[1:])


def _plain(family: Family, module: str, tensor: Stored) -> Lazy:
    if family.is_shifted(f"{module}.weight"):
        return Computed(torch.float32, tensor.shape, lambda: tensor.read().float() - 1)
    if not family.is_convolution(f"{module}.weight"):
        return tensor
    if tensor.shape[2:] != (1,):
        raise ValueError("it is not [channels, kernel, 1], which makes mlx-lm add 1 to every norm a second time")
    return turned(tensor)


def _packed(scheme: Scheme, own: Own) -> Packed:
    require(own, LEAVES if scheme.name == "int" else LEAVES[:2], scheme.label)
    words = own["weight"]
    if words.dtype != torch.uint32 or len(words.shape) != 2:
        raise ValueError(f"it has scales, but its weight is {dtype_name(words.dtype)} and no matrix of uint32")
    shape = (words.shape[0], words.shape[1] * 32 // scheme.bits)
    slots = scheme.weights.layout(shape)
    fits = slots["codes"].shape[1] == 4 * words.shape[1] and own["scales"].shape == slots["scales"].shape
    if not fits or (own["scales"].dtype == torch.uint8) == ("biases" in own):
        raise ValueError(f"its tensors do not fit {scheme.label}, which config.json gives it")
    scheme.weights.check_shape(shape)
    return Packed(scheme, shape, partial(_load, scheme, shape, own))


def _load(scheme: Scheme, shape: tuple[int, ...], own: Own) -> Quantized:
    slots = scheme.weights.layout(shape)
    codes, scales = own["weight"].read().view(slots["codes"].dtypes[0]), own["scales"].read()
    if "biases" in own:
        return Quantized(scheme, shape, codes, scales, offsets=own["biases"].read())
    return Quantized(scheme, shape, codes, scales.view(slots["scales"].dtypes[0]))


@dataclass(frozen=True, kw_only=True)
class _Decoder(Files):
    """Shows transformers the config of the text decoder alone, because the checkpoint has no vision tower."""

    whole: Files
    config: Json

    def path(self, file: str) -> Path:
        return self.whole.path(file)

    def head(self, file: str, count: int) -> bytes:
        return self.whole.head(file, count)

    def folder(self) -> Path:
        return self._folder

    @cached_property
    def _folder(self) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="quantize-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        for file in self.side_files():
            (folder / file).parent.mkdir(exist_ok=True)
            shutil.copyfile(self.path(file), folder / file)
        model_type = {"model_type": f"{self.config['model_type']}_text"}
        write_json(folder / "config.json", text_config(self.config) | model_type)
        return folder
