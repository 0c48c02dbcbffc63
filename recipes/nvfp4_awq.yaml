description: NVFP4 weights, with AWQ on the matrices that a norm feeds and max on the rest
export: modelopt
calibrator: [awq, max]
awq: {folds: norms}
rules:
  linear:
    roles: [attention, linear_attention, mlp, routed_expert, shared_expert]
    scheme: nvfp4_w4a16
