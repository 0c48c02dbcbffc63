"""Builds the transformers model that a config.json describes, with no weights."""

import copy
from typing import Any

import torch
from torch import nn

from quantize.errors import QuantizeError
from quantize.source.weights import Weights


class UnknownArchitectureError(QuantizeError):
    """transformers cannot build the model. Its weights can still be quantized, without data or scores."""


def build_on_meta(weights: Weights, trust_remote_code: bool = False) -> Any:
    """A float32 model on the meta device."""
    if not weights.config:
        raise UnknownArchitectureError("It is a custom model: only quantize.load(..., into=model) can put it together.")
    import transformers

    transformers.logging.set_verbosity_error()
    folder = weights.files.folder()
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        for one in (config, config.get_text_config()):
            one.__dict__.pop("quantization_config", None)
        sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        with torch.device("meta"):
            model = auto.from_config(copy.deepcopy(config), dtype=torch.float32, trust_remote_code=trust_remote_code)
    except Exception as error:  # configs are validated with exceptions of many libraries
        remote = " If you trust its code, set trust_remote_code=true." if "auto_map" in weights.config else ""
        cause = " ".join(str(error).split())[:240]
        raise UnknownArchitectureError(
            f"transformers cannot build {weights.files.name} (model_type {weights.config.get('model_type')}) "
            f"as a language model: {cause}{remote}"
        ) from error
    if (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model.eval().requires_grad_(False)


def make_buffers(model: Any, device: torch.device) -> None:
    """Compute the buffers that no checkpoint holds, such as rotary frequencies. Parameters must still be on meta."""
    for name, buffer in list(model.named_non_persistent_buffers()):
        assign(model, name, torch.empty_like(buffer, device=device))
    model.initialize_weights()


def assign(model: nn.Module, name: str, values: torch.Tensor) -> None:
    """Replace a parameter or a buffer."""
    owner, _, leaf = name.rpartition(".")
    module = model.get_submodule(owner)
    setattr(module, leaf, values if leaf in module._buffers else nn.Parameter(values, requires_grad=False))


def layer_lists(module: nn.Module, prefix: str = "") -> dict[str, nn.ModuleList]:
    """The outermost lists of modules: the decoder's layers, a vision tower's blocks."""
    found = {}
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList):
            found[prefix + name] = child
        else:
            found |= layer_lists(child, f"{prefix}{name}.")
    return found


def reads_in_out(module: nn.Module) -> bool:
    """GPT-2's layers keep their weight as [in, out]."""
    return type(module).__name__ == "Conv1D"
