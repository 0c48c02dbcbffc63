description: 4-bit affine integers for mlx-lm, embeddings included, and 8-bit routers
export: mlx
calibrator: best
rules:
  linear:
    roles: [attention, linear_attention, mlp, routed_expert, shared_expert, embedding, lm_head]
    scheme: int
    bits: 4
    group_size: 64
  routers: {roles: [router], scheme: int, bits: 8, group_size: 64}
