description: GGUF, llama.cpp's IQ1_M mix
demo_model: ibm-granite/granite-3.1-1b-a400m-instruct  # SmolLM2's width of 576 is no multiple of 256
export: gguf
calibrator: best
openings: true
tune: auto
rules:
  all:
    roles: [attention, linear_attention, mlp, routed_expert, shared_expert, embedding, lm_head]
    scheme: iq1_m
    mix: true
