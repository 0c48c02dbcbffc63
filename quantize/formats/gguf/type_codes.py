"""The numbers that stand for types and mixes in a file. Q2_0 is newer than the `gguf` package, which has the rest."""

from typing import NamedTuple

from gguf import GGML_QUANT_SIZES, LlamaFileType


class TensorType(NamedTuple):
    code: int
    block: int  # weights
    block_bytes: int


TENSOR_TYPES = {code.name.lower(): TensorType(code, *sizes) for code, sizes in GGML_QUANT_SIZES.items()}
TENSOR_TYPES |= {"q2_0": TensorType(42, 64, 18)}
TYPE_NAMES = {kind.code: name for name, kind in TENSOR_TYPES.items()}
# The values of `general.file_type`.
FILE_TYPES: dict[str, int] = {code.name.partition("_")[2].lower(): code for code in LlamaFileType if "_" in code.name}
FILE_TYPES |= {"q2_0": 41}
FILE_TYPE_NAMES = {code: name for name, code in FILE_TYPES.items()}
