description: MXFP4 weights, in compressed-tensors
export: compressed_tensors
calibrator: best
rules:
  linear:
    roles: [attention, linear_attention, mlp, routed_expert, shared_expert]
    scheme: mxfp4
