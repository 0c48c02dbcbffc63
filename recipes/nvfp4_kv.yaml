extends: nvfp4
description: NVFP4 weights, activations and KV cache
kv_cache: nvfp4
