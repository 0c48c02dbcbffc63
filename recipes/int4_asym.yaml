description: 4-bit integer weights with zero points
export: compressed_tensors
calibrator: best
rules:
  linear:
    roles: [attention, linear_attention, mlp, routed_expert, shared_expert]
    scheme: int
    bits: 4
    group_size: 32
    symmetric: false
