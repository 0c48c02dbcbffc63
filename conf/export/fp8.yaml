# Block FP8 under quant_method fp8, as DeepSeek and Qwen release it.
name: fp8
