"""What is known about each family of models: one record a family, and in `table` the patterns that all share."""

from quantize.families import deepseek, llama, others, qwen
from quantize.families.family import Family

FAMILIES = {
    name: family
    for vendor in (llama, qwen, deepseek, others)
    for family in vendor.FAMILIES
    for name in (family.model_type, *family.aliases)
}
_PREFIXES = [name for name in FAMILIES if name.endswith("*")]


def family_named(model_type: str) -> Family:
    """Return the record with this name, or with the longest alias that begins it. An unknown family has defaults."""
    if model_type in FAMILIES:
        return FAMILIES[model_type]
    matching = [name for name in _PREFIXES if model_type.startswith(name[:-1])]
    return FAMILIES[max(matching, key=len)] if matching else Family(model_type)
