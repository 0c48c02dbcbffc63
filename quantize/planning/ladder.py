"""Adapts a recipe to the hardware: its scales in block FP8, and under a budget the schemes that run natively."""

from calibrators.formats import SCHEMES
from quantize.config.recipe import Rule
from quantize.config.settings import Settings
from quantize.errors import QuantizeError
from quantize.serving.kernels import support
from quantize.serving.schemes import export_row

_SELECTION = {"roles", "names", "layers", "part", "required", "optional"}


def for_hardware(settings: Settings) -> tuple[Settings, tuple[str, ...]]:
    """Return the adapted settings, and a note of each change of scheme or export."""
    recipe, hardware, export = settings.recipe, settings.served_on, settings.export_name
    has_tiles = "fp8_block" in (*(rule.scheme for rule in recipe.rules.values()), *recipe.ladder)
    if hardware and has_tiles and not hardware.has_deep_gemm and recipe.power_of_two_scales is None:
        recipe = recipe.model_copy(update={"power_of_two_scales": False})
        settings = settings.model_copy(update={"recipe": recipe})
    if not (hardware and recipe.has_budget and export_row(export).four_bits):
        return settings, ()
    if not hardware.is_gpu:
        raise QuantizeError(
            f"The {export} export is for GPUs, not {hardware.name}. `quantize advise` has recipes for it."
        )

    def is_native(name: str) -> bool:
        return name == "none" or support(SCHEMES[name], export, hardware) == "native"

    notes = []
    slow = {name: rule for name, rule in recipe.rules.items() if not is_native(rule.scheme)}
    slow = {name: rule for name, rule in slow.items() if SCHEMES[rule.scheme].bits == 4}
    if slow and not any(map(is_native, export_row(export).four_bits)) and not settings.export.name:
        notes.append(
            f"The {export} export has no 4-bit scheme that {hardware.name} runs natively, so it is compressed_tensors."
        )
        export = "compressed_tensors"
    rules, offered = dict(recipe.rules), export_row(export)
    if floor := next(filter(is_native, offered.four_bits), None):
        for name, rule in slow.items():
            rules[name] = Rule(**rule.model_dump(include=_SELECTION), scheme=floor)
            notes.append(f"Rule {name!r} has {floor} for {rule.scheme}, which is not native on {hardware.name}.")
    ladder = tuple(filter(is_native, recipe.ladder)) if "ladder" in recipe.model_dump(exclude_defaults=True) else ()
    ladder = ladder or (next(filter(is_native, offered.eight_bits), offered.eight_bits[0]),)
    changed = recipe.model_copy(update={"rules": rules, "ladder": ladder, "export": export})
    return settings.model_copy(update={"recipe": changed}), tuple(notes)
