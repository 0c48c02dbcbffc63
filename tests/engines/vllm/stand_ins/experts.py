"""One kernel for routed experts in every scheme. It works from the scales that vLLM hands to its own kernels."""

from importlib import import_module
from unittest import mock

import torch
from torch.nn.functional import silu
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle import fp8, int8, int_wna16, nvfp4, unquantized, w4a8
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape

from tests.engines.vllm.stand_ins import DEQUANTIZED, GPU, formats
from tests.engines.vllm.stand_ins.linear import split_w4a8_scales

_COMPRESSED = "quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_"


class Experts(TritonExperts):
    expects_unquantized_inputs = True

    def __init__(self, moe_config, quant_config, **layout):
        super().__init__(moe_config, quant_config)

    @staticmethod
    def _supports_current_device():
        """Answer for CUTLASS's MXFP4 kernel, which runs only on Blackwell."""
        return GPU["family"] == "blackwell"

    @staticmethod
    def is_supported_config(*config):
        return True, None

    def apply(self, *, output, hidden_states, w1, w2, topk_weights, topk_ids, activation, **options):
        assert activation == MoEActivation.SILU and options["expert_map"] is None
        config = self.quant_config
        assert config.w1_bias is config.w2_bias is None
        if self not in DEQUANTIZED:
            DEQUANTIZED[self] = _weights(w1, config._w1), _weights(w2, config._w2)
        gates_and_ups, downs = DEQUANTIZED[self]
        x = _input(hidden_states, config._a1)
        total = torch.zeros_like(x)
        for expert in topk_ids.unique().tolist():
            tokens, choices = (topk_ids == expert).nonzero(as_tuple=True)
            gate, up = (x[tokens] @ gates_and_ups[expert].T).chunk(2, dim=-1)
            result = _input(silu(gate) * up, config._a2) @ downs[expert].T
            if not options["apply_router_weight_on_input"]:
                result *= topk_weights[tokens, choices, None]
            total.index_add_(0, tokens, result)
        output.copy_(total)


def _weights(stored, described):
    match described.dtype:
        case None:
            return stored
        case "nvfp4":
            return formats.nvfp4_weight(stored, described.scale, described.alpha_or_gscale)
        case torch.float8_e4m3fn:
            is_tiled = described.scale.ndim == 3 and described.scale.shape[1] < stored.shape[1]
            return (formats.fp8_block_weight if is_tiled else formats.fp8_weight)(stored, described.scale)
        case torch.int8:
            return formats.int8_weight(stored, described.scale)
        case "int4":
            rows = 1 if described.alpha_or_gscale is None else described.alpha_or_gscale
            return formats.int4_weight(stored, described.scale * rows, described.zp)
    decode = {"mxfp8": formats.mxfp8_weight, "mxfp4": formats.mxfp4_weight}
    return decode[described.dtype](stored, described.scale)


def _input(x, described):
    match described.dtype:
        case None:
            return x
        case "nvfp4":
            return formats.nvfp4_input(x, described.alpha_or_gscale)
        case "mxfp8":
            return formats.mxfp8_input(x)
        case "mxfp4":
            return formats.mxfp4_input(x)
        case torch.int8:
            return formats.int8_token_input(x)
        case torch.float8_e4m3fn if described.shape == GroupShape.PER_TOKEN:
            return formats.fp8_token_input(x)
        case torch.float8_e4m3fn:
            return formats.fp8_block_input(x) if described.scale is None else formats.fp8_input(x, described.scale)
    raise NotImplementedError(described.dtype)


def _choosing(backend):
    return lambda *args, **kwargs: (backend, Experts)


def _choose_nvfp4(config, weight_key, activation_key):
    return nvfp4.NvFp4MoeBackend.EMULATION if activation_key else nvfp4.NvFp4MoeBackend.MARLIN, Experts


def _not_repacked(layer, is_act_and_mul, **tensors):
    return (tensors[f"{stack}{part}"] for stack in ("w13", "w2") for part in ("", "_scale", "_scale_2"))


def _w4a8_not_repacked(w13_weight, w2_weight, w13_weight_scale, w2_weight_scale, **settings):
    (shares13, rows13), (shares2, rows2) = map(split_w4a8_scales, (w13_weight_scale.data, w2_weight_scale.data))
    return w13_weight, w2_weight, shares13, shares2, rows13, rows2, (), ()


def patches():
    """Each scheme takes the path of a backend that keeps the stored layout, or Marlin's without its repacking."""
    choose_fp8 = _choosing(fp8.Fp8MoeBackend.TRITON)
    replaced = {
        "fused_moe.unquantized_fused_moe_method": {
            "select_unquantized_moe_backend": _choosing(unquantized.UnquantizedMoeBackend.TRITON)
        },
        "fused_moe.oracle.nvfp4": {"prepare_nvfp4_moe_layer_for_marlin": _not_repacked},
        "fused_moe.oracle.int_wna16": {"TritonWNA16Experts": Experts},
        "quantization.fp8": {"select_fp8_moe_backend": choose_fp8},
        "quantization.modelopt": {
            "select_fp8_moe_backend": choose_fp8,
            "select_mxfp8_moe_backend": choose_fp8,
            "select_nvfp4_moe_backend": _choose_nvfp4,
        },
        f"{_COMPRESSED}w8a8_fp8": {"select_fp8_moe_backend": choose_fp8},
        f"{_COMPRESSED}w4a4_nvfp4": {"select_nvfp4_moe_backend": _choose_nvfp4},
        f"{_COMPRESSED}w4a4_mxfp4": {
            "MarlinExperts": Experts,
            "CutlassExpertsMxfp4": Experts,
            "prepare_moe_fp4_layer_for_marlin": lambda layer: None,
        },
        "fused_moe.experts.cutlass_moe": {
            "CutlassExpertsW4A8Fp8": Experts,
            "swizzle_mxfp4_scales": lambda scales, *_: scales,
        },
        f"{_COMPRESSED}w8a8_int8": {"select_int8_moe_backend": _choosing(int8.Int8MoeBackend.TRITON)},
        f"{_COMPRESSED}w4a8_fp8": {
            "select_w4a8_moe_backend": _choosing(w4a8.W4A8MoeBackend.CUTLASS),
            "convert_to_w4a8_moe_kernel_format": _w4a8_not_repacked,
        },
        f"{_COMPRESSED}wna16": {"select_wna16_moe_backend": _choosing(int_wna16.WNA16MoEBackend.TRITON)},
    }
    for module, names in replaced.items():
        yield mock.patch.multiple(import_module(f"vllm.model_executor.layers.{module}"), **names)
