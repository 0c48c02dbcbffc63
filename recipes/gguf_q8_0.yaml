description: GGUF, llama.cpp's Q8_0; needs no data
export: gguf
calibrator: mse
rules:
  all:
    roles: [attention, linear_attention, mlp, routed_expert, shared_expert, embedding, lm_head]
    scheme: q8_0
    mix: true
