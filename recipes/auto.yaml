description: NVFP4, with FP8 or none where the model is most sensitive, within recipe.bits or recipe.size
export: modelopt
calibrator: best
bits: 5.0
rules:
  linear:
    roles: [attention, linear_attention, mlp, routed_expert, shared_expert]
    scheme: nvfp4
