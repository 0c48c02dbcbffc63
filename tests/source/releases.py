"""Rewrites a tiny model in a maker's packed form. The peers' own code encodes, and says what the result decodes to."""

import shutil

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from modelopt.torch.quantization.qtensor import MXFP4QTensor, NVFP4QTensor
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests import tiny


def _mxfp4(weight):
    packed, scales = MXFP4QTensor.quantize(weight.float(), 32)
    decoded = packed.dequantize(dtype=torch.float32, scale=scales, block_sizes={-1: 32})
    return packed._quantized_data, scales.reshape(len(weight), -1), decoded


def deepseek_mxfp4(weight):
    codes, scales, decoded = _mxfp4(weight)
    return {"weight": codes.view(torch.int8), "scale": scales.view(torch.float8_e8m0fnu)}, decoded


def compressed_mxfp4(weight):
    codes, scales, decoded = _mxfp4(weight)
    return {"weight_packed": codes, "weight_scale": scales}, decoded


def modelopt_nvfp4(weight, shared=2.0**-13):
    tensor_scale = torch.tensor(shared) if shared else weight.float().abs().max() / 2688
    packed, scales, _ = NVFP4QTensor.quantize(weight.float(), 16, weights_scaling_factor_2=tensor_scale)
    decoded = packed.dequantize(dtype=torch.float32, scale=scales, double_scale=tensor_scale, block_sizes={-1: 16})
    own = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": tensor_scale}
    return own | {"input_scale": torch.tensor(0.01)}, decoded


def compressed_nvfp4(weight):
    own, decoded = modelopt_nvfp4(weight)
    scales = {"weight_scale": own["weight_scale"], "weight_global_scale": 1 / own["weight_scale_2"].reshape(1)}
    return {"weight_packed": own["weight"], "input_global_scale": torch.ones(1)} | scales, decoded


def integers(weight, bits=4, group=32, symmetric=True, packed=True):
    blocks, half = weight.float().unflatten(1, (-1, group or weight.shape[1])), 1 << bits - 1
    scales = (blocks.abs().amax(-1) / half).bfloat16()
    zeros = torch.randint(-1, 2, scales.shape, dtype=torch.int8) * (not symmetric)
    codes = ((blocks / scales[..., None]).round() + zeros[..., None]).clamp(-half, half - 1)
    decoded = ((codes - zeros[..., None]) * scales.float()[..., None]).flatten(1)
    codes = codes.flatten(1).to(torch.int8)
    own = {"weight": codes}
    if packed:
        own = {"weight_packed": pack_to_int32(codes, bits), "weight_shape": torch.tensor(weight.shape)}
        zeros = pack_to_int32(zeros, bits, packed_dim=0)
    return own | {"weight_scale": scales} | ({} if symmetric else {"weight_zero_point": zeros}), decoded


def fp8(weight, tile=(128, 128), leaf="scale", dtype=torch.float8_e8m0fnu):
    tile = tile or weight.shape
    tiles = weight.float().unflatten(1, (-1, tile[1])).unflatten(0, (-1, tile[0]))
    scales = tiles.abs().amax((1, 3), keepdim=True) / 448
    scales = scales if dtype == torch.float32 else scales.log2().ceil().exp2()
    codes = (tiles / scales).to(torch.float8_e4m3fn)
    own = {"weight": codes.reshape(weight.shape), leaf: scales[:, 0, :, 0].to(dtype)}
    return own, (codes.float() * scales).reshape(weight.shape)


def integer_config(*widths):
    groups = {f"group_{bits}": {"weights": {"num_bits": bits, "type": "int"}} for bits in widths}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


def release(source, encode, declared=None, word="_proj."):
    """Encodes the matrices that have `word` in their names. Gives a twin that holds their values in float32."""
    twin, decoded = shutil.copytree(source, source.parent / "decoded", dirs_exist_ok=True), {}

    def change(tensors):
        for name in [name for name in tensors if word in name and name.endswith(".weight")]:
            own, decoded[name] = encode(tensors.pop(name))
            tensors |= {name.removesuffix("weight") + leaf: tensor.clone() for leaf, tensor in own.items()}

    torch.manual_seed(0)
    tiny.edit(source, change)
    tiny.edit(twin, lambda tensors: tensors.update(decoded))
    tiny.edit_json(source / "config.json", lambda config: config.update(quantization_config=declared or {}))
    return twin


def release_gpt_oss(source, before=lambda stacks: None):
    """`before(stacks)` may change the blocks and scales."""
    twin, stacks = shutil.copytree(source, source.parent / "decoded", dirs_exist_ok=True), {}
    names = [name for name in tiny.tensors(source) if name.endswith("_proj")]

    def change(tensors):
        for name in names:
            experts, columns, rows = tensors[name].shape
            codes, scales, _ = _mxfp4(tensors.pop(name).mT.reshape(-1, columns))
            stacks[f"{name}_blocks"] = codes.reshape(experts, rows, -1, 16)
            stacks[f"{name}_scales"] = scales.reshape(experts, rows, -1)
        before(stacks)
        tensors |= stacks

    def decoded(name):
        return convert_moe_packed_tensors(stacks[f"{name}_blocks"], stacks[f"{name}_scales"], dtype=torch.float32)

    tiny.edit(source, change)
    tiny.edit(twin, lambda tensors: tensors.update({name: decoded(name) for name in names}))
    tiny.edit_json(source / "config.json", lambda config: config.update(quantization_config={"quant_method": "mxfp4"}))
    return twin
