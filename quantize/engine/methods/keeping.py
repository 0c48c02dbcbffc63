"""Takes over the codes of a fused group that the source has quantized already."""

from calibrators.formats.carrying import Carried, carry
from quantize.engine.replay.layer import Group, Layer


def kept_codes(layer: Layer, group: Group) -> list[Carried]:
    """Empty if the plan does not expect it. ValueError says why a group for which it did has to be rounded."""
    plan, rescaling = layer.run.plan, layer.rescaling
    if not plan.may_keep_codes(group):
        return []
    if any(matrix.name in rescaling.columns or matrix.name in rescaling.rows for matrix in group):
        raise ValueError("they are rescaled first")
    found = [encoded and encoded.quantized(matrix) for matrix in group for encoded in [plan.source.encoded(matrix)]]
    if None in found:
        raise ValueError("the source has zero points, or tiles that the scheme lacks")
    sources = [one.to(layer.run.compute.device) for one in found if one]
    return carry(sources, plan.choices[group[0].name].scheme, plan.recipe.share_fp8_scales)
