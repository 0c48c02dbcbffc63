description: GGUF, with each tensor's type picked by its sensitivity, within recipe.size or recipe.bits
demo_model: ibm-granite/granite-3.1-1b-a400m-instruct  # SmolLM2's width of 576 is no multiple of 256
bits: 4.89  # the size of Q4_K_M
ladder: [iq2_xxs, iq2_xs, iq2_s, q2_k, iq3_xxs, iq3_s, q3_k, iq4_xs, q4_k, q5_k, q6_k, q8_0]
export: gguf
calibrator: best
openings: true
tune: auto
rules:
  all:
    roles: [attention, linear_attention, mlp, routed_expert, shared_expert, embedding, lm_head]
    scheme: iq1_m
