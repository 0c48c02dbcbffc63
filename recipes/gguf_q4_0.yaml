description: GGUF, llama.cpp's Q4_0 mix
export: gguf
calibrator: best
openings: true
rules:
  all:
    roles: [attention, linear_attention, mlp, routed_expert, shared_expert, embedding, lm_head]
    scheme: q4_0
    mix: true
