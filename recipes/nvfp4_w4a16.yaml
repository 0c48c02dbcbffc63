description: NVFP4 weights
export: modelopt
calibrator: best
rules:
  linear:
    roles: [attention, linear_attention, mlp, routed_expert, shared_expert]
    scheme: nvfp4_w4a16
