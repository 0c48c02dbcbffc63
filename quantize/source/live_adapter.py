"""Takes a model with a PEFT adapter apart, without changing it, into what a base's folder and a LoRA folder hold."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from quantize.errors import QuantizeError
from quantize.source.adapter_files import CONFIG
from quantize.source.lora import MERGE_IT

_OF_AN_ADAPTER = re.compile(r"\.(lora_\w+|modules_to_save)\.")
_WRAPPED = re.compile(r"\.(base_layer|original_module)(?=\.)")


def has_adapter(model: Any) -> bool:
    """Tell whether PEFT's layers are in the model. `merge_and_unload` may leave `peft_config` behind."""
    return any(kind.__module__.startswith("peft.") for kind in {type(module) for module in model.modules()})


def base_of(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def base_tensors(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the base's own tensors, under the names that they had before PEFT wrapped their modules."""
    return {_WRAPPED.sub("", name): tensor for name, tensor in state.items() if not _OF_AN_ADAPTER.search(name)}


def unmerged(model: Any, state: Mapping[str, Tensor]) -> tuple[str, dict[str, Tensor]]:
    """Return the active adapter's name, and those of its tensors that the model applies on top of the base's."""
    import peft
    from peft.tuners.lora import LoraLayer

    if others := {config.peft_type.value for config in model.peft_config.values()} - {"LORA"}:
        raise QuantizeError(f"The model has an adapter of the type {min(others)}, and only LORA is read. {MERGE_IT}")
    layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
    active = {name for layer in layers for name in layer.active_adapters}
    layers = [layer for layer in layers if active & layer.scaling.keys()]
    merged = {tuple(layer.merged_adapters) for layer in layers}
    if len(active) != 1 or merged not in ({()}, {tuple(active)}):
        raise QuantizeError(f"The model must have one active adapter, the same in all its layers. {MERGE_IT}")
    if any(layer.disable_adapters for layer in layers):
        raise QuantizeError("The model's adapter is disabled. Enable it, or give the base that model.unload() returns.")
    (name,) = active
    tensors = peft.get_peft_model_state_dict(model, dict(state), name, save_embedding_layers=False)
    if merged != {()}:  # `merge_adapter` has put the factors into the base, but not the modules that were saved whole
        return name, {key: tensor for key, tensor in tensors.items() if ".lora_" not in key}
    root = math.sqrt if model.peft_config[name].use_rslora else float
    if not all(math.isclose(layer.scaling[name], layer.lora_alpha[name] / root(layer.r[name])) for layer in layers):
        raise QuantizeError(f"The adapter has been rescaled, and its config does not say so. {MERGE_IT}")
    return name, tensors


def write_config(model: Any, name: str, base: str, folder: Path) -> None:
    """Write the adapter's config. An initialisation that changes the base, such as PiSSA's, has done so already."""
    content = model.peft_config[name].to_dict() | {"base_model_name_or_path": base, "revision": None}
    content |= {"init_lora_weights": True, "inference_mode": True, "loftq_config": None, "corda_config": None}
    (folder / CONFIG).write_text(json.dumps(content, default=sorted, sort_keys=True), "utf-8")
