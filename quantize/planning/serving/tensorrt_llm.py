"""What TensorRT-LLM cannot load. Only parts of its source were read, so the answer is never yes."""

from quantize.planning.serving import common
from quantize.planning.serving.assignment import Assignment
from quantize.planning.serving.findings import Findings, unknown

_FUSED = (".qkv_proj", ".gate_up_proj", ".experts")


def findings(assignment: Assignment) -> Findings:
    yield from common.one_scheme_a_layer(layer for layer in assignment.layers if layer.name.endswith(_FUSED))
    yield from unknown("its weight loader was not checked")
