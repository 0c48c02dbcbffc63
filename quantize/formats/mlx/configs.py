"""config.json as mlx-lm reads it: the `quantization` section, and the settings that it takes under other keys."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from calibrators.formats import SCHEMES, Scheme, get_scheme
from quantize.engine.model.architecture import decoder_settings, head_size
from quantize.formats.description import Storage
from quantize.formats.mlx.families import MlxFamily
from quantize.jsonfile import Json
from quantize.source.matrices import text_config
from quantize.source.weights import Weights

AFFINE = "affine"
_FLOAT_MODES = ("nvfp4", "mxfp4", "mxfp8")
_KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("rms_norm_eps", "vocab_size", "max_position_embeddings"),
)
_SCALED_ROPES = ("linear", "llama3", "yarn")


def mode_of(scheme: Scheme) -> str:
    return AFFINE if scheme.name == "int" else scheme.name


def write(schemes: Mapping[str, Scheme]) -> Json:
    """Return the section for these MLX modules. The commonest scheme is the default, and the rest get overrides."""
    default = Counter(schemes.values()).most_common(1)[0][0]
    return _entry(default) | {module: _entry(scheme) for module, scheme in schemes.items() if scheme != default}


def _entry(scheme: Scheme) -> Json:
    return {"group_size": scheme.block, "bits": scheme.bits, "mode": mode_of(scheme)}


def overrides(section: Json) -> dict[str, Json]:
    return {module: entry for module, entry in section.items() if isinstance(entry, dict)}


def read(entry: Json) -> Scheme:
    """Return the scheme of the section's default or of an override, or raise ValueError. The default mode is affine."""
    mode = entry.get("mode", AFFINE)
    options = {key: entry[key] for key in ("bits", "group_size") if entry.get(key) is not None}
    if entry.get("global_scale"):
        raise ValueError("it has a global_scale, which only MLX's GPU kernels read")
    if mode == AFFINE:
        return get_scheme("int", variant="mlx", **options)
    if mode not in _FLOAT_MODES:
        raise ValueError(f"config.json gives it the unknown mode {mode!r}")
    scheme = get_scheme(mode, variant="mlx")
    if _entry(scheme) | options != _entry(scheme):
        raise ValueError(
            f"config.json gives it {options}, and {mode} has {scheme.bits} bits in groups of {scheme.block}"
        )
    return scheme


def storage(entry: Json) -> Storage:
    """Describe the section's default or an override, even one that cannot be read."""
    mode, bits, group_size = entry.get("mode", AFFINE), entry.get("bits"), entry.get("group_size")
    if mode in (AFFINE, "int"):
        described = Storage("int", bits, group_size)
    elif mode in _FLOAT_MODES and (bits, group_size) == (SCHEMES[mode].bits, SCHEMES[mode].block):
        described = Storage.of(get_scheme(mode, variant="mlx"))
    else:
        described = Storage(f"{mode} of {bits} bits in groups of {group_size}")
    return Storage(f"{described.format} with global_scale") if entry.get("global_scale") else described


def problems(family: MlxFamily, source: Weights) -> Iterator[str]:
    """Yield a refusal for each setting that mlx-lm would ignore without a word."""
    model = decoder_settings(source.config)
    rope, kinds = model.rope_parameters, getattr(model, "layer_types", None)
    ignored = []
    if model.hidden_act != "silu":
        ignored.append(f"hidden_act {model.hidden_act}")
    if rope["rope_type"] != "default" and not (family.model.scales_rope and rope["rope_type"] in _SCALED_ROPES):
        ignored.append(f"rope_type {rope['rope_type']}")
    if rope.get("attention_factor") is not None or rope.get("truncate") is False:
        ignored.append("YaRN's attention_factor or truncate")
    if rope.get("partial_rotary_factor", 1) != 1 and not family.wrapped:
        ignored.append("partial_rotary_factor")
    window = getattr(model, "sliding_window", None) or model.max_position_embeddings
    if "sliding_attention" in kinds if kinds else window < model.max_position_embeddings:
        ignored.append("a sliding window")
    if "head_dim" not in family.model.keys and head_size(model) * model.num_attention_heads != model.hidden_size:
        ignored.append(f"head_dim {model.head_dim}")
    if family.wrapped and _interval(model) is None:
        ignored.append("layer_types that do not repeat")
    for setting in ignored:
        yield f"mlx-lm's {family.model_type} is not known to follow {setting} in config.json. Choose another export."


def translate(family: MlxFamily, config: Json, *, tied: bool) -> Json:
    """Fill in what mlx-lm reads under another key, or with another default, than transformers."""
    model, config = decoder_settings(config), copy.deepcopy(config)
    config.pop("vision_config", None)
    if family.wrapped and "text_config" not in config:
        outer = {key: config[key] for key in ("architectures", "eos_token_id") if key in config}
        config = outer | {"model_type": family.model_type, "text_config": config}
    text, rope = text_config(config), dict(model.rope_parameters)
    for key in (*_KEYS, *family.model.keys):
        if (value := head_size(model) if key == "head_dim" else getattr(model, key, None)) is not None:
            text[key] = value
    if family.wrapped:
        text |= {"rope_parameters": {"partial_rotary_factor": 1.0} | rope, "full_attention_interval": _interval(model)}
        text.pop("norm_topk_prob", None)  # transformers always normalises, as mlx-lm does by default
    else:
        text["rope_theta"] = rope.pop("rope_theta")
        if rope["rope_type"] != "default":
            text["rope_scaling"] = rope
    config["tie_word_embeddings"] = text["tie_word_embeddings"] = tied
    return config


def misreadings(family: MlxFamily, config: Json) -> Iterator[str]:
    """Yield what a written config.json says to transformers, but not to mlx-lm."""
    rope = config.get("rope_parameters")
    if isinstance(rope, dict) and family.model.ignores_rope_parameters:
        if rope.get("rope_theta", 10000) != config.get("rope_theta", 10000):
            yield "mlx-lm ignores rope_parameters in config.json: copy its rope_theta to the top level"
        if rope.get("rope_type", "default") != "default" and not config.get("rope_scaling"):
            yield "mlx-lm ignores rope_parameters in config.json: copy it to rope_scaling"


def _interval(model: Any) -> int | None:
    """Return the period of full attention, if `layer_types` has one. mlx-lm knows no other pattern."""
    full = [kind == "full_attention" for kind in model.layer_types]
    interval = [*full, True].index(True) + 1
    return interval if full == [(layer + 1) % interval == 0 for layer in range(len(full))] else None
