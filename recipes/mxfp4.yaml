description: MXFP4 weights with searched scales, in compressed-tensors; needs no data
export: compressed_tensors
calibrator: mse
rules:
  linear:
    roles: [attention, linear_attention, mlp, routed_expert, shared_expert]
    scheme: mxfp4
