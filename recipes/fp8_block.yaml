description: FP8 weights with a scale for each 128 x 128 tile; needs no data
demo_model: ibm-granite/granite-3.1-1b-a400m-instruct  # SmolLM2's width of 576 is no multiple of 128
export: modelopt
calibrator: max
rules:
  linear:
    roles: [attention, linear_attention, mlp, routed_expert, shared_expert]
    scheme: fp8_block
