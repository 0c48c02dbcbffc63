"""What vLLM's compiled kernels would do, in plain torch: arithmetic and indexing, and nothing else.

Loading, the merging of scales and requantizing stay vLLM's. Nothing here may import `quantize` or `calibrators`,
which it is used to check. Each module has `patches()`, and can be imported only inside `environment.importable`.
"""

# The float32 weights of the engine that is open, by linear layer or by kernel of experts.
DEQUANTIZED = {}
# Which GPU the kernels stand for, where they differ. Blackwell rounds the inputs of MXFP4, and only Hopper has W4A8.
GPU = {"family": "ampere"}
