# The compressed-tensors format, for vLLM and stock transformers.
name: compressed_tensors
