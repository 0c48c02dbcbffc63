description: MXFP4 weights and activations, smoothed and fitted by gptq
export: compressed_tensors
calibrator: [smooth, gptq]
gptq: {damping: 0.3}
rules:
  linear:
    roles: [attention, linear_attention, mlp, routed_expert, shared_expert]
    scheme: mxfp4_w4a4
