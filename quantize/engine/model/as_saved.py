"""Gives what `save_pretrained` would write for a transformers model, without changing the model or copying it."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from quantize.errors import QuantizeError, some
from quantize.source.module import view_of
from quantize.source.tensors import DTYPE_CODES

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")  # of torch.compile and of activation checkpointing


def is_transformers_model(model: object) -> bool:
    """Tell by the names of its classes, since importing transformers takes seconds."""
    return any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)


def stock_class(model: Any) -> type:
    """Return the class that a loader will build: the model's, or its nearest base if the user has derived it."""
    if model.is_remote_code():
        return type(model)
    stock = next((kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers.models.")), None)
    if stock is None or stock.__name__.endswith("PreTrainedModel"):
        raise QuantizeError(
            f"{type(model).__name__} is none of transformers' architectures, so nothing could load it from a config. "
            "To quantize it as a custom model, give tasks= and no tokenizer."
        )
    return stock


def own_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict, with what accelerate has offloaded taken from where it lies. No value is copied."""
    from transformers.integrations.accelerate import load_offloaded_parameter

    state = model.state_dict()
    if any(hasattr(module, "_hf_hook") for module in model.modules()):
        offloaded = {
            id(model.get_parameter(name)): load_offloaded_parameter(model, name)
            for name, parameter in model.named_parameters()
            if parameter.is_meta
        }
        named = model.named_parameters(remove_duplicate=False)
        state |= {name: offloaded[id(parameter)] for name, parameter in named if parameter.is_meta}
    if odd := [name for name, v in state.items() if type(v) is not Tensor or v.is_meta or v.dtype not in DTYPE_CODES]:
        raise QuantizeError(
            f"{some(odd, 3)} of the model holds no plain values: it is not loaded, or is sharded or quantized. "
            "Load the whole model in 16 or 32 bits, or save it and give its folder."
        )
    return {".".join(word for word in name.split(".") if word not in _WRAPPERS): v for name, v in state.items()}


def saved_tensors(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors under their saved names. A tied one is there once, and fused experts are split into views."""
    from transformers.core_model_loading import revert_weight_conversion

    ties = (pair for pair in model.all_tied_weights_keys.items() if state.keys() >= set(pair))
    left_out = {name for name, origin in ties if view_of(state[name]) == view_of(state[origin])}
    left_out |= set(model._keys_to_ignore_on_save or ())
    with _ViewsKept():
        return revert_weight_conversion(model, {name: state[name] for name in state if name not in left_out})


class _ViewsKept(TorchFunctionMode):
    """transformers makes each part that it splits off contiguous, which would copy all of a model's experts."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is Tensor.contiguous else func(*args, **kwargs or {})


def write_configs(model: Any, state: Mapping[str, Tensor], folder: Path) -> None:
    """Write config.json, generation_config.json and any remote code. The dtype is that of the weights as they are."""
    from transformers.dynamic_module_utils import custom_object_save

    config = copy.deepcopy(model.config)
    config.dtype = next(tensor.dtype for tensor in state.values() if tensor.is_floating_point())
    config.architectures = [stock_class(model).__name__]
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():  # its own `save_pretrained` refuses a temperature without do_sample
        model.generation_config.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
