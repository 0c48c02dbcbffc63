description: 4-bit integer weights, in compressed-tensors
export: compressed_tensors
calibrator: best
rules:
  linear:
    roles: [attention, linear_attention, mlp, routed_expert, shared_expert]
    scheme: int
    bits: 4
    group_size: 32
