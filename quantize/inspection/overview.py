"""A description in a few lines: its schemes by role and layer, and what looks wrong."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch

from quantize.errors import some
from quantize.formats.description import NONE, Description, Storage, split_expert
from quantize.jsonfile import Json
from quantize.module_names import condense, ranges
from quantize.source.matrices import Matrix, find_matrices
from quantize.source.tensors import Computed, Lazy

_STACKS = {"input_linear": "gate_up_proj", "output_linear": "down_proj"}
_WIDE_ROUTER_BITS = 8


def overview(description: Description) -> Json:
    places = places_of(description)
    rows = defaultdict(list)
    for name, place in places.items():
        storage = description.modules.get(name)
        rows[place.part or "other", place.role or "other", storage.label if storage else NONE].append(name)
    default = description.default
    return {
        "origin": description.origin,
        "kind": description.kind,
        "counts": ({} if default else {"quantized modules": len(description.modules)}) | dict(description.counts),
        "kv_cache": description.kv_cache,
        "default": default and {"scheme": default.label, "excluded": list(description.excluded)},
        "schemes": [
            {
                "part": part,
                "role": role,
                "scheme": scheme,
                "layers": ranges(layer for name in names if (layer := places[name].layer) is not None),
                "names": sorted({name.rpartition(".")[2] for name in names}),
                "modules": len(names),
            }
            for (part, role, scheme), names in sorted(rows.items())
        ],
        "suspects": [*description.suspects, *_suspects(description, places)],
    }


def places_of(description: Description) -> dict[str, Matrix]:
    """Return each module's part, role and layer, as far as names tell. The shapes are placeholders."""
    stand_ins = {name: _stand_in(name) for name in (*description.modules, *description.plain)}
    tensors: dict[str, Lazy] = {name: _blank(1) for name in description.tensors if name.endswith("A_log")}
    tensors |= {f"{name}.weight": _blank(3 if "conv" in name else 2) for name in stand_ins.values()}
    matrices = find_matrices(tensors, description.config)
    return {name: matrices[stand_in] for name, stand_in in stand_ins.items()}


def _blank(axes: int) -> Lazy:
    return Computed(torch.float32, (1,) * axes, torch.Tensor)


def _stand_in(module: str) -> str:
    """Return a name that has the module's role. A block or a stack of experts takes that of its first expert."""
    parent, _, leaf = module.rpartition(".")
    if leaf in _STACKS and parent.endswith("moe"):
        module = f"{parent}.experts.{_STACKS[leaf]}"
    block, index, projection = split_expert(module.replace(".switch_mlp.", ".experts."))
    return f"{block}.{index or 0}.{projection or 'all'}" if block else module


def _suspects(description: Description, places: Mapping[str, Matrix]) -> Iterator[str]:
    modules = description.modules
    if foreign := sorted({storage.format for storage in modules.values() if not storage.is_ours}):
        yield f"Not among the schemes that can be read or made here: {'; '.join(foreign)}"
    fused = defaultdict(set)
    for name, place in places.items() if description.export != "gguf" else ():  # llama.cpp keeps the parts apart
        fused[place.group].add(modules[name].format if name in modules else NONE)
    if mixed := [group for group, formats in fused.items() if len(formats) > 1]:
        yield f"{some(condense(mixed))}: vLLM fuses these, and the parts are stored differently"
    if routers := [name for name, storage in modules.items() if places[name].role == "router" and _is_narrow(storage)]:
        yield f"{some(condense(routers))}: routers in under {_WIDE_ROUTER_BITS} bits, whose errors change the routing"


def _is_narrow(storage: Storage) -> bool:
    return "fp4" in storage.scheme or (storage.bits or _WIDE_ROUTER_BITS) < _WIDE_ROUTER_BITS
