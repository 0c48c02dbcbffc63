extends: fp8_block
description: Block FP8 in the format of DeepSeek's and Qwen's releases; needs no data
export: fp8
rules:
  narrow:  # these matrices have fewer rows than a 128 x 128 tile
    names: [in_proj_a, in_proj_b, in_proj_ba]
    optional: true
    scheme: none
