extends: int4
description: 4-bit integer weights fitted by gptq, in compressed-tensors
calibrator: gptq
