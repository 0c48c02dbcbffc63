description: 8-bit integer weights and activations (W8A8)
export: compressed_tensors
calibrator: best
rules:
  linear:
    roles: [attention, linear_attention, mlp, routed_expert, shared_expert]
    scheme: int8
