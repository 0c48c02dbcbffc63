"""Linear kernels: each dequantizes the weights that vLLM's post-processing left, once, and multiplies in float32."""

from unittest import mock

import torch
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import compressed_tensors_w4a4_nvfp4
from vllm.platforms import PlatformEnum
from vllm.scalar_type import scalar_types

from tests.engines.vllm.stand_ins import DEQUANTIZED, formats


class Kernel:
    def __init__(self, config=None, **parameter_names):
        self.config = config

    @classmethod
    def is_supported(cls, *config):
        return True, None

    can_implement = is_supported

    @classmethod
    def _supports_quant_scheme(cls, weights, activations):
        return True

    @classmethod
    def executed_activation_key(cls, declared):
        return declared

    def input_quant_key(self):
        """It takes no input that an earlier kernel has quantized."""

    def process_weights_after_loading(self, layer):
        DEQUANTIZED[layer] = self.weight(layer)

    def apply_weights(self, layer, x, bias=None):
        return torch.nn.functional.linear(self.input(layer, x), DEQUANTIZED[layer], bias)

    def input(self, layer, x):
        return x


class Fp8(Kernel):
    def weight(self, layer):
        return formats.fp8_weight(layer.weight.T, layer.weight_scale)

    def input(self, layer, x):
        return formats.fp8_input(x, layer.input_scale)


class Fp8Block(Kernel):
    def weight(self, layer):
        return formats.fp8_block_weight(layer.weight, layer.weight_scale)

    def input(self, layer, x):
        return formats.fp8_block_input(x)


class Mxfp8(Kernel):
    def weight(self, layer):
        return formats.mxfp8_weight(layer.weight, layer.weight_scale)

    def input(self, layer, x):
        return formats.mxfp8_input(x)


class Mxfp4(Kernel):
    """Weights only, as Marlin runs it."""

    def weight(self, layer):
        return formats.mxfp4_weight(layer.weight, layer.weight_scale)


class Nvfp4Weights(Kernel):
    def weight(self, layer):
        return formats.nvfp4_weight(layer.weight, layer.weight_scale, layer.weight_global_scale)


class Nvfp4(Nvfp4Weights):
    def input(self, layer, x):
        return formats.nvfp4_input(x, layer.input_global_scale_inv)


class Int4(Kernel):
    @classmethod
    def can_implement(cls, config):
        return config.weight_type == scalar_types.uint4b8, "only symmetric 4-bit integers have a stand-in"

    def weight(self, layer):
        return formats.int4_weight(layer.weight_packed, layer.weight_scale)


def _choose_nvfp4(use_a16=False):
    return Nvfp4Weights() if use_a16 else Nvfp4()


def _quantize_to_fp8(output, x, scale, group_shape):
    """What vLLM's requantizing calls."""
    output.copy_(formats.to_e4m3(x.float() / scale))


def patches():
    for table, kernel in (
        (kernels._POSSIBLE_FP8_KERNELS, Fp8),
        (kernels._POSSIBLE_FP8_BLOCK_KERNELS, Fp8Block),
        (kernels._POSSIBLE_MXFP8_KERNELS, Mxfp8),
        (kernels._POSSIBLE_MXFP4_KERNELS, Mxfp4),
        (kernels._POSSIBLE_KERNELS, Int4),
    ):
        yield mock.patch.dict(table, {PlatformEnum.CPU: [kernel]})
    # Its chooser for NVFP4 insists on Marlin for weights alone, whatever the table says.
    for module in (modelopt, compressed_tensors_w4a4_nvfp4):
        yield mock.patch.object(module, "init_nvfp4_linear_kernel", _choose_nvfp4)
    yield mock.patch.object(torch.ops._C, "static_scaled_fp8_quant", _quantize_to_fp8, create=True)
