extends: fp8_block
description: Block FP8 in the format of DeepSeek's and Qwen's releases; needs no data
export: fp8
