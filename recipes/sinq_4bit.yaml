description: 4-bit integer weights with SINQ's dual scales, routers included
export: sinq
calibrator: best
rules:
  linear: {roles: [attention, linear_attention, indexer, mlp, shared_expert], scheme: int, bits: 4, group_size: 64}
  experts: {roles: [routed_expert], scheme: int, bits: 4, group_size: 64}
  routers: {roles: [router], scheme: int, bits: 4, group_size: 64}
