extends: fp8_dynamic
description: FP8 with a scale for each row, and for each token on the fly, fitted by gptq
calibrator: gptq
