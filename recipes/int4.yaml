description: 4-bit integer weights with searched scales, in compressed-tensors; needs no data
export: compressed_tensors
calibrator: mse
rules:
  linear:
    roles: [attention, linear_attention, mlp, routed_expert, shared_expert]
    scheme: int
    bits: 4
    group_size: 32
