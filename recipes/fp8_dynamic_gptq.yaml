description: FP8 with a scale for each row, and for each token on the fly, fitted by gptq
export: compressed_tensors
calibrator: gptq
gptq:
  shifts_rows: true
rules:
  linear:
    roles: [attention, linear_attention, mlp, routed_expert, shared_expert]
    scheme: fp8_dynamic
