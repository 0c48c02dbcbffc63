description: NVFP4 routed experts, FP8 attention, FP8 KV cache
demo_model: ibm-granite/granite-3.1-1b-a400m-instruct
export: modelopt
calibrator: gptq  # on a large MoE `best` takes twice as long, for a gain within the noise
kv_cache: fp8_cast
rules:
  # Convolutions get quantizers in ModelOpt's dump and state. The checkpoint keeps them as they are.
  attention: {roles: [attention, linear_attention, conv], scheme: fp8, calibrator: max}
  experts: {roles: [routed_expert], scheme: nvfp4, required: true}
