"""What stock transformers makes of a compressed-tensors checkpoint.

It fills linear layers in any scheme. Whatever it joins as it loads, as it does experts, goes through one decoder,
which follows the config's first group. That of FP8 passes unquantized matrices on, and the other one drops them.
Neither knows of tensor scales, zero points or tiles.
"""

from calibrators.formats import Scheme
from calibrators.formats.integer import AsymmetricInt
from quantize.formats.compressed_tensors.spelling import FLOAT_BYTES, group, layout
from quantize.formats.stock_transformers import Loading, loadings, unfilled
from quantize.planning.plan import Draft
from quantize.source.matrices import model_family

_DECODED_AS_FP8, _DECODED_AS_PACKED = ("fp8", "fp8_rows"), ("int", "int4_under_rows", "mxfp4")


def first_scheme(plan: Draft) -> Scheme:
    """Return the scheme to list first: that of the experts, or else one whose decoder keeps unquantized experts."""
    choices, blocks = plan.choices, plan.source.expert_blocks.values()
    of_experts = [choices[block[0].name].scheme for block in blocks if block[0].name in choices]
    schemes = list(dict.fromkeys(choice.scheme for choice in choices.values()))
    in_fp8 = [scheme for scheme in schemes if layout(scheme) == FLOAT_BYTES and blocks]
    return [*of_experts, *in_fp8, *schemes][0]


def misreading(plan: Draft) -> str | None:
    """Return what transformers would get wrong, if anything."""
    blocks = [block for block in plan.source.expert_blocks.values() if block[0].part != "mtp"]
    # Only each block's first expert is asked about below.
    if any(len({(choice := plan.choices.get(m.name)) and choice.scheme for m in block}) > 1 for block in blocks):
        return "not fill experts that differ in their schemes rightly"
    matrices = list(loadings(plan))
    if model_family(plan.source.config).unstacks_compressed_experts:
        if any(block[0].stacked and block[0].name not in plan.choices for block in blocks):
            return "not fill the unquantized experts"
        matrices = [loading for loading in matrices if not loading.matrix.expert]
    first = first_scheme(plan)
    return next((unfilled(loading) for loading in matrices if not _is_filled(loading, first)), None)


def _is_filled(loading: Loading, first: Scheme) -> bool:
    scheme, is_expert = loading.scheme, loading.matrix.expert is not None
    if not loading.is_converted:
        return loading.is_linear or (scheme is None and not is_expert)
    if layout(first) == FLOAT_BYTES:
        return scheme is None or (is_expert and scheme.weights.name in _DECODED_AS_FP8)
    is_decoded = first.weights.name in _DECODED_AS_PACKED and not isinstance(first.weights, AsymmetricInt)
    return is_expert and is_decoded and scheme is not None and group(scheme)["weights"] == group(first)["weights"]
