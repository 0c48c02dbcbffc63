# NVIDIA ModelOpt's format, for vLLM, SGLang and TensorRT-LLM.
name: modelopt
