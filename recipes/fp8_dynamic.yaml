description: FP8 with a scale for each row, and for each token on the fly; needs no data
export: compressed_tensors
calibrator: max
rules:
  linear:
    roles: [attention, linear_attention, mlp, routed_expert, shared_expert]
    scheme: fp8_dynamic
