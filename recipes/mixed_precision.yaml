description: The published GLM-5.3-Flash mix of NVFP4, block FP8 and MXFP8, vision tower and MTP layer included
demo_model: ibm-granite/granite-3.1-1b-a400m-instruct
export: modelopt
calibrator: best
# No engine's rules are enforced, since stock vLLM cannot serve this mix on GLM: it fuses q, k and v of the linear
# attention with matrices that stay unquantized, and it never quantizes the vision tower.
serve: []
power_of_two_scales: false  # as published
rules:
  experts: {roles: [routed_expert], scheme: nvfp4, scale_encoding: csf_32x2_v1}
  shared_experts: {roles: [shared_expert], scheme: fp8_block}
  # All of attention but kv_b_proj, which engines absorb into the attention itself.
  attention: {roles: [attention], names: ["{[qkvo]_proj,q_[ab]_proj,kv_a_proj_with_mqa}"], scheme: fp8_block}
  linear_attention: {roles: [linear_attention], names: ["[qkvo]_proj"], scheme: mxfp8}
  dense: {roles: [mlp, lm_head], scheme: mxfp8}
  mtp_experts: {part: mtp, roles: [routed_expert], scheme: nvfp4_w4a16}
  mtp_rest: {part: mtp, roles: [attention, indexer, shared_expert], scheme: mxfp8}
  vision_mlp: {part: vision, roles: [mlp, projector], scheme: nvfp4_w4a16}
  vision_attention: {part: vision, roles: [attention], scheme: mxfp8}
