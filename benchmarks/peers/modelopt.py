"""ModelOpt on a CPU.

Its NVFP4 rounding is a Triton kernel, for which torch stands in here. The statistics, the searches, GPTQ's loop
and the final encoding are ModelOpt's own. It is made for GPUs, so these searches' times say little about it.
"""

import contextlib
import copy
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization import model_calib
from modelopt.torch.quantization.nn.modules import tensor_quantizer
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from modelopt.torch.quantization.tensor_quant import scaled_e4m3_impl
from modelopt.torch.quantization.utils import calib_utils
from modelopt.torch.quantization.utils.calib_utils import gptq_blockwise_update
from transformers import AutoModelForCausalLM

from benchmarks.peers import BATCH_SIZE, grid

NVFP4 = {"num_bits": (2, 1), "block_sizes": {-1: grid.BLOCK, "type": "dynamic", "scale_bits": (4, 3)}}
STATIC_NVFP4 = NVFP4 | {"block_sizes": NVFP4["block_sizes"] | {"type": "static"}}
FP8 = {"num_bits": (4, 3), "axis": None}
# As in its recipes nvfp4_default-kv_none-*, and layer by layer, as its docstrings advise for both methods.
GPTQ = {"method": "gptq", "layerwise": {"enable": True}}
ALGORITHMS = {
    "local_hessian": {"method": "local_hessian", "fp8_scale_sweep": True, "layerwise": {"enable": True}},
    "gptq": GPTQ,
}


@torch.no_grad()
def quantize(recipe: str, model: torch.nn.Module, ids: torch.Tensor, folder: Path) -> None:
    names, peer = list(grid.linears(model)), copy.deepcopy(model)
    with _without_triton():
        _calibrate(peer, {f"{name}.weight_quantizer": STATIC_NVFP4 for name in names}, ALGORITHMS[recipe], ids)
    values, scales = peer.state_dict(), {}
    for name in names:
        weight, quantizer = values[f"{name}.weight"], peer.get_submodule(name).weight_quantizer
        scales[name] = NVFP4QTensor.get_weights_scaling_factor_from_quantizer(quantizer, weight)
        packed, blocks, tensor = NVFP4QTensor.quantize(weight, grid.BLOCK, *scales[name])
        weight.copy_(packed.dequantize(scale=blocks, double_scale=tensor, block_sizes={-1: grid.BLOCK}))
    grid.adopt(model, values, scales)


@torch.no_grad()
def write(steps: str, rounds_inputs: bool, ids: torch.Tensor, folder: Path, out: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    sides = {"weight": STATIC_NVFP4} | ({"input": NVFP4} if rounds_inputs else {})
    quantizers = {f"{name}.{side}_quantizer": cfg for name in grid.linears(model) for side, cfg in sides.items()}
    with _without_triton():
        first, *later = (ALGORITHMS[step] for step in steps.split("+"))
        _calibrate(model, quantizers, first, ids)
        # Its GPTQ starts by calibrating again, which would throw away the scales that the first step found.
        with mock.patch.object(model_calib, "max_calibrate"):
            for algorithm in later:
                mtq.calibrate(model, copy.deepcopy(algorithm), partial(_forward, ids))
        export_hf_checkpoint(model, export_dir=out)


@torch.no_grad()
def max_and_export(model: torch.nn.Module, ids: torch.Tensor, out: Path) -> None:
    """Run ModelOpt's `max` with the schemes of recipes/nvfp4_moe.yaml, and export. This changes `model`."""
    schemes = {"*self_attn*": FP8, "*.experts.*": NVFP4}
    quantizers = {f"{part}{side}_quantizer": cfg for part, cfg in schemes.items() for side in ("weight", "input")}
    quantizers["*[kv]_bmm_quantizer"] = FP8 | {"use_constant_amax": True}
    with contextlib.redirect_stdout(sys.stderr):
        _calibrate(model, quantizers, "max", ids.long())
        export_hf_checkpoint(model, export_dir=out)


def _calibrate(model: torch.nn.Module, quantizers: dict[str, dict], algorithm: object, ids: torch.Tensor) -> None:
    rules = [{"quantizer_name": "*", "enable": False}]
    rules += [{"quantizer_name": name, "cfg": cfg} for name, cfg in quantizers.items()]
    mtq.quantize(model, copy.deepcopy({"quant_cfg": rules, "algorithm": algorithm}), partial(_forward, ids))


def _forward(ids: torch.Tensor, model: torch.nn.Module) -> None:
    for batch in ids.split(BATCH_SIZE):
        model(batch, use_cache=False, logits_to_keep=1)


@contextlib.contextmanager
def _without_triton() -> Iterator[None]:
    with (
        mock.patch.object(tensor_quantizer, "static_blockwise_fp4_fake_quant", _fake_quantize),
        mock.patch.object(tensor_quantizer, "dynamic_block_quant", _fake_quantize_inputs),
        mock.patch.object(calib_utils, "gptq_blockwise_update", _gptq_by_column),
    ):
        yield


def _block_scales(amax: torch.Tensor, global_amax: torch.Tensor) -> torch.Tensor:
    return scaled_e4m3_impl(amax.float() / grid.E2M1_MAX, global_amax.float() / grid.E2M1_MAX)


def _fake_quantize(values: torch.Tensor, amax: torch.Tensor, global_amax: torch.Tensor, *_: object) -> torch.Tensor:
    scales = _block_scales(amax, global_amax).reshape(-1, 1)
    return grid.nearest(values.reshape(-1, grid.BLOCK), scales).reshape(values.shape)


def _fake_quantize_inputs(values: torch.Tensor, block: int, global_amax: torch.Tensor, *_: object) -> torch.Tensor:
    return _fake_quantize(values, values.reshape(-1, block).abs().amax(1).clamp(max=global_amax), global_amax)


def _gptq_by_column(weight: torch.Tensor, h_inv: torch.Tensor, block_size: int, quantizer: torch.nn.Module) -> None:
    """Run ModelOpt's GPTQ loop, rounding only the column that each step reads and not the whole matrix."""
    scales = _block_scales(quantizer.amax, quantizer.global_amax).reshape(len(weight), -1)
    columns = iter(range(weight.shape[1]))

    def round_next(current: torch.Tensor) -> torch.Tensor:
        column = next(columns)
        return grid.nearest(current[:, column], scales[:, column // grid.BLOCK])[:, None].expand_as(current)

    gptq_blockwise_update(weight, h_inv, block_size, round_next)
