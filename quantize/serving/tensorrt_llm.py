"""What TensorRT-LLM's config parsers take, as read in its source. Its weight loaders were not, so it is never yes."""

from quantize.serving import common
from quantize.serving.assignment import Assignment, Findings, no, unknown

_FUSED = (".qkv_proj", ".gate_up_proj", ".experts")


def findings(assignment: Assignment) -> Findings:
    yield from common.one_scheme_a_layer(layer for layer in assignment.layers if layer.name.endswith(_FUSED))
    if assignment.encoded:
        yield from no(common.NO_PACKED_SCALES)
    if assignment.export == "compressed_tensors" and len({layer.scheme for layer in assignment.layers}) > 1:
        yield from unknown("its versions differ on a mix of schemes in the compressed-tensors format")
    yield from common.scheme_caveats(assignment, "tensorrt_llm")
    yield from unknown(f"its weight loader for {assignment.model_type} was not checked")
