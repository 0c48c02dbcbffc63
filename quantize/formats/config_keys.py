"""The keys of config.json that say how the weights are stored."""

from quantize.jsonfile import Json
from quantize.source.headers import WEIGHTS_KEY
from quantize.source.matrices import text_config

_SECTION_KEYS = ("quantization_config", "compression_config")
STORAGE_KEYS = (*_SECTION_KEYS, "quantization", WEIGHTS_KEY)


def quantization_section(config: Json) -> Json:
    """Return the section that describes the quantization. A multimodal model may keep it in its text config."""
    sections = (part.get(key) for part in (config, text_config(config)) for key in _SECTION_KEYS)
    return next((section for section in sections if section and isinstance(section, dict)), {})


def quant_method(config: Json) -> str:
    """Return the name that config.json gives its format, in lower case, or an empty string."""
    return str(quantization_section(config).get("quant_method") or "").lower()
