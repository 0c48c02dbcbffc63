"""Gives a recipe with a budget the schemes that the hardware runs natively."""

from calibrators.formats import SCHEMES
from quantize.config.recipe import Rule
from quantize.config.settings import Settings
from quantize.errors import QuantizeError
from quantize.serving.kernels import ENGINE_EXPORTS, support

# By export, in order of preference.
_FOUR_BITS = {"modelopt": ("nvfp4_w4a16",), "compressed_tensors": ("int",)}
_EIGHT_BITS = {"modelopt": ("fp8",), "compressed_tensors": ("fp8_dynamic", "int8")}


def for_hardware(settings: Settings) -> tuple[Settings, tuple[str, ...]]:
    """The settings, and a note of each change. A recipe without a budget says what it wants, and is left alone."""
    recipe, hardware, export = settings.recipe, settings.served_on, settings.export_name
    if not (hardware and recipe.has_budget and export in _FOUR_BITS and export in ENGINE_EXPORTS):
        return settings, ()
    if not hardware.is_gpu:
        raise QuantizeError(
            f"The {export} export is for GPUs, not {hardware.name}. `quantize advise` has recipes for it."
        )

    def is_native(name: str) -> bool:
        return name == "none" or support(SCHEMES[name], export, hardware) == "native"

    notes = []
    slow = [
        name for name, rule in recipe.rules.items() if not is_native(rule.scheme) and SCHEMES[rule.scheme].bits == 4
    ]
    if slow and not any(map(is_native, _FOUR_BITS[export])) and not settings.export.name:
        notes.append(
            f"The {export} export has no 4-bit scheme that {hardware.name} runs natively, so it is compressed_tensors."
        )
        export = "compressed_tensors"
    rules = dict(recipe.rules)
    for name in slow:
        if floor := next(filter(is_native, _FOUR_BITS[export]), None):
            rules[name] = Rule(
                **rules[name].model_dump(include={"roles", "names", "layers", "part", "required", "optional"}),
                scheme=floor,
            )
            notes.append(
                f"Rule {name!r} has {floor} for {recipe.rules[name].scheme}, which is not native on {hardware.name}."
            )
    ladder = tuple(filter(is_native, recipe.ladder)) if "ladder" in recipe.model_dump(exclude_defaults=True) else ()
    ladder = ladder or (next(filter(is_native, _EIGHT_BITS[export]), _EIGHT_BITS[export][0]),)
    changed = recipe.model_copy(update={"rules": rules, "ladder": ladder, "export": export})
    return settings.model_copy(update={"recipe": changed}), tuple(notes)
