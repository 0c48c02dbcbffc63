description: What recipe.bits=6.0 chose for one model
calibrator:
- mse
rules:
  linear:
    roles:
    - attention
    - linear_attention
    - mlp
    - routed_expert
    - shared_expert
    scheme: nvfp4
  auto_fp8:
    names:
    - model.layers.0.mlp.down_proj
    - model.layers.0.self_attn.o_proj
    scheme: fp8
    calibrator:
    - mse
