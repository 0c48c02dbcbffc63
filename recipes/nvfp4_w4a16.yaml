description: NVFP4 weights with searched scales; needs no data
export: modelopt
calibrator: mse
rules:
  linear:
    roles: [attention, linear_attention, mlp, routed_expert, shared_expert]
    scheme: nvfp4_w4a16
