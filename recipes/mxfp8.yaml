description: MXFP8 weights, and activations scaled on the fly; needs no data
export: modelopt
calibrator: max
rules:
  linear:
    roles: [attention, linear_attention, mlp, routed_expert, shared_expert]
    scheme: mxfp8
