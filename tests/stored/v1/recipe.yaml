description: A stored recipe
calibrator: mse
kv_cache: fp8
rules:
  attention: {roles: [attention], scheme: fp8, calibrator: max}
  mlp: {names: ["mlp.{gate,up}_proj"], layers: ["0..-1"], scheme: nvfp4, scale_encoding: csf_32x2_v1, required: true}
  down: {names: [down_proj], scheme: mxfp8}
