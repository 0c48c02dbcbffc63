description: NVFP4 for mlx-lm with searched scales, embeddings included, and 8-bit routers; needs no data
export: mlx
calibrator: mse
rules:
  linear:
    roles: [attention, linear_attention, mlp, routed_expert, shared_expert, embedding, lm_head]
    scheme: nvfp4
  routers: {roles: [router], scheme: int, bits: 8, group_size: 64}
