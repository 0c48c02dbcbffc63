description: GGUF in 16-bit floats; needs no data
export: gguf
calibrator: max
rules:
  all:
    roles: [attention, linear_attention, mlp, routed_expert, shared_expert, embedding, lm_head]
    scheme: f16
