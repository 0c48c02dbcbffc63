extends: int4
description: 4-bit integer weights with AWQ, in compressed-tensors
calibrator: awq
