description: 4-bit integer weights with FP8 activations, for Hopper GPUs
demo_model: ibm-granite/granite-3.1-1b-a400m-instruct  # SmolLM2's width of 576 is no multiple of 128
export: compressed_tensors
calibrator: best
rules:
  linear:
    roles: [attention, linear_attention, mlp, routed_expert, shared_expert]
    scheme: w4a8
  narrow:  # the kernel takes rows in multiples of 128
    names: [in_proj_a, in_proj_b, in_proj_ba, q_a_proj, kv_a_proj_with_mqa]
    optional: true
    scheme: none
