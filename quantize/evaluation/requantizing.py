"""Stored weights that vLLM rounds a second time as it loads them, so that it serves other values than are scored."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from quantize.config.hardware import Hardware
from quantize.errors import some
from quantize.module_names import condense
from quantize.records.manifest import Manifest
from quantize.source.weights import Weights

_CONSEQUENCE = "so it is served with more error than its scores show"


def requantizing_warnings(weights: Weights, manifest: Manifest | None) -> Iterator[str]:
    by_group, uneven = defaultdict(set), []
    for name, module in weights.packed.items():
        stored = weights.stored.get(f"{name}.weight_scale") or weights.stored.get(f"{name}.weight_scale_inv")
        if stored and module.scheme.name == "fp8":
            by_group[weights.matrices[name].group].update(stored.read().flatten().tolist())
        elif stored and module.scheme.name == "fp8_block" and (stored.read().float().frexp().mantissa != 0.5).any():
            uneven.append(name)
    if unequal := [group for group, scales in by_group.items() if len(scales) > 1]:
        yield (
            f"The parts of {some(condense(unequal), 3)} have unequal FP8 scales. vLLM requantizes them to the largest, "
            f"{_CONSEQUENCE}. A run with recipe.share_fp8_scales=true, the default, avoids that."
        )
    if uneven and _may_meet_deep_gemm(manifest):
        yield (
            f"The block-FP8 scales of {some(condense(uneven), 3)} are not powers of two. On Hopper and Blackwell "
            f"DeepGEMM requantizes them, {_CONSEQUENCE}. A run with recipe.power_of_two_scales=true avoids that."
        )


def _may_meet_deep_gemm(manifest: Manifest | None) -> bool:
    with suppress(ValueError):  # hardware that only a later release knows
        if manifest and manifest.settings.hardware:
            return Hardware.parse(manifest.settings.hardware).has_deep_gemm
    return True
