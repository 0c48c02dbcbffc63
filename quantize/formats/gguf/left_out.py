"""The tensors of a source that its GGUF file does not hold."""

import re

from quantize.formats.gguf.families import GgufFamily
from quantize.source.matrices import placer
from quantize.source.weights import Weights

NO_MTP = "llama.cpp does not draft with them from this file"
_HASHED_ROUTER = re.compile(r"(.+\.gate)\.tid2eid")


def left_out(family: GgufFamily, source: Weights, keeps_mtp: bool) -> dict[str, str]:
    """Return the reason for each, by its name."""
    reasons, place = {}, placer(source.config)
    for name in source.tensors:
        part, _ = place(name)
        if family.is_mtp_copy(name):
            reasons[name] = "the MTP layer uses the decoder's"
        elif part == "mtp" and not family.is_in_mtp(name):
            reasons[name] = NO_MTP if keeps_mtp else "export.mtp is false"
        elif name.endswith(".inv_freq"):
            reasons[name] = "llama.cpp computes it"
        elif (router := _HASHED_ROUTER.fullmatch(name)) and f"{router[1]}.bias" in source.tensors:
            reasons[f"{router[1]}.bias"] = "its layer routes by token, and never uses it"
    spare = (matrix for matrix in source.matrices.values() if matrix.keep and matrix.keep.kind == "spare")
    return reasons | {matrix.tensor: matrix.keep.reason for matrix in spare if matrix.keep}
