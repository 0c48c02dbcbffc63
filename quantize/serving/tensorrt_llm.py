"""What TensorRT-LLM's config parsers take, as read in its source. Its weight loaders were not, so it is never yes."""

from quantize.serving import common
from quantize.serving.assignment import Assignment
from quantize.serving.findings import Findings, no, unknown

_FUSED = (".qkv_proj", ".gate_up_proj", ".experts")
_REFUSED_COMPRESSED = {
    "int": "integers",
    "int8": "int8, which it mistakes for FP8,",
    "w4a8": "w4a8",
    "nvfp4_w4a16": "weight-only NVFP4",
    "fp8": "FP8 with one scale a tensor",
}


def findings(assignment: Assignment) -> Findings:
    yield from common.one_scheme_a_layer(layer for layer in assignment.layers if layer.name.endswith(_FUSED))
    if assignment.encoded:
        yield from no(common.NO_PACKED_SCALES)
    if assignment.export == "compressed_tensors":
        yield from _compressed_tensors(assignment)
    yield from unknown(f"its weight loader for {assignment.model_type} was not checked")


def _compressed_tensors(assignment: Assignment) -> Findings:
    for scheme, words in _REFUSED_COMPRESSED.items():
        if any(assignment.having(scheme)):
            yield from no(f"it does not take {words} in the compressed-tensors format")
    if len({layer.scheme for layer in assignment.layers}) > 1:
        yield from unknown("its versions differ on a mix of schemes in the compressed-tensors format")
    if any(not layer.first.expert for layer in assignment.having("mxfp4", "mxfp4_w4a4")):
        yield from unknown("it was not confirmed to take mxfp4 outside experts")
