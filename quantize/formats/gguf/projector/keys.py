"""A tower's settings as the keys of its file."""

from collections.abc import Iterator
from typing import Any

from quantize.engine.model.architecture import model_settings
from quantize.formats.gguf.projector.tower import Settings, Tower
from quantize.jsonfile import Json, read_json
from quantize.source.weights import Weights

VISION = "clip.vision."
# By key: the settings that may hold it.
_USUAL = {
    "image_size": ("image_size",),
    "patch_size": ("patch_size",),
    "embedding_length": ("hidden_size",),
    "feed_forward_length": ("intermediate_size",),
    "block_count": ("depth", "num_hidden_layers"),
    "attention.head_count": ("num_heads", "num_attention_heads"),
    "attention.layer_norm_epsilon": ("layer_norm_eps", "rms_norm_eps"),
}
_ACTIVATIONS = {"gelu": "clip.use_gelu", "gelu_pytorch_tanh": "clip.use_gelu", "silu": "clip.use_silu"}
# By file: the section that may hold the image processor's settings. The later file counts, as in transformers.
_PROCESSOR_FILES = {"preprocessor_config.json": "media_proc_cfg", "processor_config.json": "image_processor"}


def settings_of(source: Weights, tower: Tower) -> Settings:
    images = dict(tower.usual_images)
    for file, section in _PROCESSOR_FILES.items():
        content = read_json(source.files.path(file)) if file in source.files.sizes else {}
        images |= content | (content[section] if isinstance(content.get(section), dict) else {})
    if (model := model_settings(source.config)).vision_config is None:
        raise ValueError("config.json has no vision_config")
    return Settings(model, model.vision_config, images)


def write(tower: Tower, settings: Settings) -> Json:
    """Return the file's keys under `clip.`, or raise ValueError if llama.cpp would run another tower."""
    if unhonoured := list(_unhonoured(tower, settings)):
        raise ValueError(unhonoured[0])
    # Of a key's settings, a config's class has one. A stray entry in config.json may give it another.
    known = (name for names in _USUAL.values() for name in names if hasattr(type(settings.vision), name))
    given = {name: getattr(settings.vision, name) for name in known}
    vision = {key: given[name] for key, names in _USUAL.items() for name in names if name in given}
    vision["projection_dim"] = settings.model.get_text_config().hidden_size
    try:
        vision |= tower.keys(settings) | _normalizing(settings.images)
    except KeyError as error:
        files = " or ".join(_PROCESSOR_FILES)
        raise ValueError(f"the source has no {files} that gives {error} (copy that of its base model)") from None
    except (TypeError, ArithmeticError) as error:
        raise ValueError(f"a setting of the tower or of the image processor cannot be used ({error})") from None
    keys = {"clip.has_vision_encoder": True, "clip.projector_type": tower.kind}
    if tower.activation:
        keys[_ACTIVATIONS[getattr(settings.vision, tower.activation)]] = True
    return keys | {VISION + key: value for key, value in vision.items()}


def _normalizing(images: Json) -> Json:
    """Return the mean and deviation of each colour, for pixels between 0 and 1."""
    scale = 255 * images.get("rescale_factor", 1 / 255) if images.get("do_rescale", True) else 255
    stated = (images["image_mean"], images["image_std"]) if images.get("do_normalize", True) else (0, 1)
    mean, deviation = ([value / scale for value in (each if isinstance(each, list) else [each] * 3)] for each in stated)
    return {"image_mean": mean, "image_std": deviation}


def _unhonoured(tower: Tower, settings: Settings) -> Iterator[str]:
    activation = {f"vision.{tower.activation}": tuple(_ACTIVATIONS)} if tower.activation else {}
    for path, allowed in (activation | dict(tower.fixed)).items():
        value: Any = settings
        for step in path.split("."):
            value = value.get(step) if isinstance(value, dict) else getattr(value, step, None)
        if value not in allowed:
            yield f"llama.cpp takes its {path.rpartition('.')[2]} to be {allowed[0]}, and the model has {value}"
