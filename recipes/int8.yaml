description: 8-bit integer weights and activations (W8A8), smoothed
export: compressed_tensors
calibrator: smooth
rules:
  linear:
    roles: [attention, linear_attention, mlp, routed_expert, shared_expert]
    scheme: int8
