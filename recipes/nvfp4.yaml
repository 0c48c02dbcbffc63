description: NVFP4 weights and activations in every linear layer of the decoder
export: modelopt
calibrator: best
rules:
  linear:
    roles: [attention, linear_attention, mlp, routed_expert, shared_expert]
    scheme: nvfp4
