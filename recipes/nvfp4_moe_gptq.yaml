extends: nvfp4_moe
description: NVFP4 routed experts fitted by gptq, FP8 attention, FP8 KV cache
calibrator: gptq
