description: GGUF, llama.cpp's IQ4_NL mix
export: gguf
calibrator: best
openings: true
rules:
  all:
    roles: [attention, linear_attention, mlp, routed_expert, shared_expert, embedding, lm_head]
    scheme: iq4_nl
    mix: true
