"""Builds the transformers model that a config.json describes, with no weights."""

import copy
import json
import textwrap
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from quantize import heap
from quantize.engine.model.attention import speed_up_sdpa
from quantize.errors import WITHOUT_RUNNING, QuantizeError, is_full_gpu, some
from quantize.families import FAMILIES
from quantize.families.table import THINKER
from quantize.jsonfile import Json
from quantize.source.matrices import family, model_family
from quantize.source.weights import Weights


class UnknownArchitectureError(QuantizeError):
    """transformers cannot build the model. Its weights can still be quantized, without data or scores."""


@heap.uncollected()
def build_on_meta(weights: Weights, trust_remote_code: bool = False, dtype: torch.dtype = torch.float32) -> Any:
    """Build the model with its parameters on the meta device."""
    if not weights.config:
        raise UnknownArchitectureError("It is a custom model: only quantize.load(..., into=model) can put it together.")
    import transformers
    from accelerate import init_empty_weights

    transformers.logging.set_verbosity_error()
    speed_up_sdpa()
    has_config_file = "config.json" in weights.files.sizes  # some formats hold their settings in the weights' file
    folder = weights.files.folder() if has_config_file else Path(weights.files.name)
    try:
        if has_config_file and family(weights.config) == str(weights.config.get("model_type")):
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        else:
            config, trust_remote_code = _stock_config(weights.config), False
        config = getattr(config, THINKER, config)
        for part in (config, config.get_text_config()):
            part.__dict__.pop("quantization_config", None)
        takes_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        auto = transformers.AutoModelForImageTextToText if takes_images else transformers.AutoModelForCausalLM
        # Remote code may compute its buffers only when it is constructed, so there they have to be real.
        with init_empty_weights() if trust_remote_code and "auto_map" in weights.config else torch.device("meta"):
            model = auto.from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=trust_remote_code)
    except Exception as error:  # configs are validated with exceptions of many libraries
        remote = " If you trust its code, set trust_remote_code=true." if "auto_map" in weights.config else ""
        cause = textwrap.shorten(str(error).strip().partition("\n")[0], 240, placeholder=" ...")
        raise UnknownArchitectureError(
            f"transformers cannot build model_type {weights.config.get('model_type')} as a language model: "
            f"{cause.replace(str(folder), 'its folder')}{remote}"
        ) from error
    if (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model.eval().requires_grad_(False)


def writes_no_text(config: Json, has_vocabulary: bool) -> bool:
    """Tell whether transformers knows the family as one without a decoder. An audio model may hold one."""
    from transformers.models.auto import configuration_auto
    from transformers.models.auto import modeling_auto as auto

    writers = (auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    name = family(config)
    is_encoder = name in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if is_encoder and config.get("architectures") == [auto.MODEL_MAPPING_NAMES.get(name)]:  # it has no head
        return True
    if name not in configuration_auto.CONFIG_MAPPING_NAMES or any(name in names for names in writers):
        return False
    return is_encoder or not has_vocabulary


def why_it_cannot_run(config: Json, trust_remote_code: bool) -> str | None:
    """Say why the model cannot be calibrated or scored, as far as the name of its family tells."""
    name = family(config)
    if not model_family(config).runs_on_text:
        return f"{name} does not predict the next token from text alone."
    if name in FAMILIES or (trust_remote_code and "auto_map" in config):  # asking transformers would take a second
        return None
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    remote = " If you trust its code, set trust_remote_code=true." if "auto_map" in config else ""
    return None if name in CONFIG_MAPPING_NAMES else f"transformers has no model_type {name}.{remote}"


def decoder_settings(config: Json) -> Any:
    """Return the decoder's settings, with transformers' defaults filled in.

    If some differ by layer, they read as their general values, and `by_layer` has those of each layer.
    """
    settings = model_settings(config).get_text_config()
    if varying := getattr(settings, "per_layer_attributes", None):
        by_layer = [{name: getattr(layer, name) for name in sorted(varying)} for layer in settings.per_layer_config]
        settings.per_layer_config, settings.by_layer = None, by_layer
    return settings


def model_settings(config: Json) -> Any:
    """Return the whole model's settings, with transformers' defaults filled in."""
    try:
        return _stock_config(config)
    except Exception as error:  # configs are validated with exceptions of many libraries
        raise QuantizeError(f"transformers rejects the source's config.json: {' '.join(str(error).split())}") from error


def head_size(settings: Any) -> int:
    return getattr(settings, "head_dim", None) or settings.hidden_size // settings.num_attention_heads


def _stock_config(config: Json) -> Any:
    import transformers

    settings = {key: value for key, value in config.items() if key not in ("quantization_config", "auto_map")}
    kind = transformers.CONFIG_MAPPING[family(config)]
    return kind.from_dict(
        json.loads(json.dumps(settings), object_hook=_special_float) | {"model_type": kind.model_type}
    )


def _special_float(entry: Json) -> Json | float:
    """transformers saves an infinity, such as Mamba's longest time step, as `{"__float__": "Infinity"}`."""
    return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry


def make_buffers(model: Any, device: torch.device) -> None:
    """Compute the buffers that no checkpoint holds, such as rotary frequencies. Parameters must still be on meta."""
    buffers = dict(model.named_non_persistent_buffers())
    unmade = [name for name, buffer in buffers.items() if buffer.is_meta]
    for name, buffer in buffers.items():
        blank = torch.nan if buffer.is_floating_point() else 0
        assign(model, name, torch.full_like(buffer, blank, device=device) if buffer.is_meta else buffer.to(device))
    if unmade:
        model.initialize_weights()
    if blanks := [name for name in unmade if model.get_buffer(name).isnan().any()]:
        raise UnknownArchitectureError(
            f"transformers does not compute {some(blanks)} for a model that is loaded in parts."
        )


def assign(model: nn.Module, name: str, values: torch.Tensor) -> None:
    """Replace a parameter or a buffer."""
    owner, _, leaf = name.rpartition(".")
    module = model.get_submodule(owner)
    setattr(module, leaf, values if leaf in module._buffers else nn.Parameter(values, requires_grad=False))


@contextmanager
def model_errors() -> Iterator[None]:
    """Turn an exception from a model's own code into a message that says where it came from."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        ours = [frame for frame in frames if Path(frame.filename).is_relative_to(Path(__file__).parents[2])]
        after_ours = frames[frames.index(ours[-1]) :]
        theirs = [frame for frame in after_ours if Path(frame.filename).name.startswith("modeling")]
        if not theirs or is_full_gpu(error):
            raise
        raise QuantizeError(
            f"The model's own code failed, at {theirs[-1].filename}:{theirs[-1].lineno}: {error!r}. "
            f"Check that it runs with this version of transformers.\n{WITHOUT_RUNNING}"
        ) from error


class _WithoutHooks(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner.forward(*args, **kwargs)


def call_again(module: nn.Module, weights: Mapping[str, torch.Tensor], args: Any, kwargs: Any) -> Any:
    """Call a module's `forward` without its own hooks, which have run already, and with these parameters replaced."""
    if not weights:
        return module.forward(*args, **kwargs)
    named = {f"inner.{name}": values for name, values in weights.items()}
    return torch.func.functional_call(_WithoutHooks(module), named, tuple(args), dict(kwargs))


@contextmanager
def forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Replace a module's `forward` for a while. Its hooks still run."""
    attributes = vars(module)
    earlier = {key: attributes[key] for key in attributes.keys() & {"forward"}}
    attributes["forward"] = forward
    try:
        yield
    finally:
        del attributes["forward"]
        attributes.update(earlier)
