description: FP8 weights and activations, one scale for each tensor
export: modelopt
calibrator: best
rules:
  linear:
    roles: [attention, linear_attention, mlp, routed_expert, shared_expert]
    scheme: fp8
