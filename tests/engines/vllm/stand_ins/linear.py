"""Linear kernels: each dequantizes the weights that vLLM's post-processing left, once, and multiplies in float32."""

from unittest import mock

import torch
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import compressed_tensors_w4a4_nvfp4
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape, convert_bf16_scales_to_fp8
from vllm.platforms import PlatformEnum
from vllm.scalar_type import scalar_types

from tests.engines.vllm.stand_ins import DEQUANTIZED, GPU, formats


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
        """Tell vLLM that this kernel takes no input that an earlier one has quantized."""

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
        scale = getattr(layer, "input_scale", None)
        return formats.fp8_token_input(x) if scale is None else formats.fp8_input(x, scale)


class Int8(Kernel):
    def weight(self, layer):
        return formats.int8_weight(layer.weight, layer.weight_scale)

    def input(self, layer, x):
        return formats.int8_token_input(x)


class Fp8Block(Kernel):
    def weight(self, layer):
        return formats.fp8_block_weight(
            layer.weight,
            getattr(layer, "weight_scale_inv", None)
            if getattr(layer, "weight_scale", None) is None
            else layer.weight_scale,
        )

    def input(self, layer, x):
        return formats.fp8_block_input(x)


class Mxfp8(Kernel):
    def weight(self, layer):
        return formats.mxfp8_weight(layer.weight, layer.weight_scale)

    def input(self, layer, x):
        return formats.mxfp8_input(x)


class Mxfp4(Kernel):
    def weight(self, layer):
        return formats.mxfp4_weight(layer.weight, layer.weight_scale)

    def input(self, layer, x):
        return formats.mxfp4_input(x) if GPU["family"] == "blackwell" else x


class Nvfp4Weights(Kernel):
    def weight(self, layer):
        return formats.nvfp4_weight(layer.weight, layer.weight_scale, layer.weight_global_scale)


class Nvfp4(Nvfp4Weights):
    def input(self, layer, x):
        return formats.nvfp4_input(x, layer.input_global_scale_inv)


class Int4(Kernel):
    @classmethod
    def can_implement(cls, config):
        return config.weight_type in (scalar_types.uint4b8, scalar_types.uint4), "only 4-bit integers have a stand-in"

    def weight(self, layer):
        return formats.int4_weight(layer.weight_packed, layer.weight_scale, getattr(layer, "weight_zero_point", None))


class W4A8(Kernel):
    @classmethod
    def can_implement(cls, config):
        return config.act_type == torch.float8_e4m3fn, "only for FP8 activations"

    def weight(self, layer):
        return formats.int4_weight(layer.weight_packed, torch.mul(*split_w4a8_scales(layer.weight_scale.data)))

    def input(self, layer, x):
        return formats.fp8_token_input(x)


class _AsIfOnGpu(torch.Tensor):
    is_cuda = True


def split_w4a8_scales(scales):
    """Split group scales, with vLLM's own functions, into E4M3 shares (as float32) and a scale for each row."""
    by_token = QuantFP8(static=False, group_shape=GroupShape.PER_TOKEN).forward_native
    shares, rows = convert_bf16_scales_to_fp8(by_token, scales.contiguous().as_subclass(_AsIfOnGpu))
    return shares.float().as_subclass(torch.Tensor), rows.as_subclass(torch.Tensor)


def _choose_nvfp4(use_a16=False):
    return Nvfp4Weights() if use_a16 else Nvfp4()


def _quantize_to_fp8(output, x, scale, group_shape):
    """Stand in for the kernel with which vLLM requantizes FP8 weights."""
    output.copy_(formats.to_e4m3(x.float() / scale))


def patches():
    for table, *choices in (
        (kernels._POSSIBLE_INT8_KERNELS, Int8),
        (kernels._POSSIBLE_FP8_KERNELS, Fp8),
        (kernels._POSSIBLE_FP8_BLOCK_KERNELS, Fp8Block),
        (kernels._POSSIBLE_MXFP8_KERNELS, Mxfp8),
        (kernels._POSSIBLE_MXFP4_KERNELS, Mxfp4),
        (kernels._POSSIBLE_KERNELS, W4A8, Int4),
    ):
        yield mock.patch.dict(table, {PlatformEnum.CPU: choices})

    def on_hopper(*arguments):
        return GPU["family"] == "hopper" and CompressedTensorsConfig._is_fp8_w4a8(*arguments)

    yield mock.patch.object(CompressedTensorsConfig, "_is_fp8_w4a8_sm90", staticmethod(on_hopper))
    # Its chooser for NVFP4 insists on Marlin for weights alone, whatever the table says.
    for module in (modelopt, compressed_tensors_w4a4_nvfp4):
        yield mock.patch.object(module, "init_nvfp4_linear_kernel", _choose_nvfp4)
    yield mock.patch.object(torch.ops._C, "static_scaled_fp8_quant", _quantize_to_fp8, create=True)
