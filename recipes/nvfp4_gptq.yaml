extends: nvfp4
description: NVFP4 weights and activations, fitted by gptq
calibrator: gptq
