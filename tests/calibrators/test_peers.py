"""Bytes and errors against ModelOpt's and compressed-tensors' own functions."""

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from modelopt.torch.export import quant_utils
from modelopt.torch.quantization.calib.mse import NVFP4MSECalibrator
from modelopt.torch.quantization.qtensor import MXFP8QTensor, NVFP4QTensor
from modelopt.torch.quantization.utils import reduce_block_amax, reduce_block_padding

from calibrators import encode
from quantize.formats.compressed_tensors.spelling import group
from quantize.formats.compressed_tensors.tensors import store
from tests.calibrators.samples import DTYPES, KINDS, assert_same_bytes, assert_same_values, matrix, raw, tile_errors

ORDINARY = [kind for kind in KINDS if kind != "tiny"]


@pytest.fixture(params=[(kind, dtype) for kind in ORDINARY for dtype in DTYPES], ids=str)
def weight(request):
    kind, dtype = request.param
    return matrix(kind, 136, 288, 1, dtype)


def test_nvfp4_max_and_decoding_equal_modelopt(weight):
    theirs, scales, tensor_scale = NVFP4QTensor.quantize(weight, 16)
    ours = encode(weight, scheme="nvfp4")
    assert_same_bytes(ours.tensor_scale, tensor_scale)
    assert_same_bytes(ours.scales, scales)
    assert_same_bytes(ours.codes, theirs._quantized_data)
    decoded = theirs.dequantize(weight.dtype, scale=scales, double_scale=tensor_scale, block_sizes={-1: 16})
    assert_same_bytes(ours.dequantize(weight.dtype), decoded)


def test_fp8_max_equals_modelopt(weight):
    scale = weight.abs().max().float() / 448.0
    ours = encode(weight, scheme="fp8")
    assert_same_bytes(ours.scales, scale)
    assert_same_bytes(ours.codes, quant_utils.to_quantized_weight(weight, scale, quant_utils.QUANTIZATION_FP8))


def test_block_fp8_max_equals_modelopt_on_ragged_tiles(weight):
    tile = {-1: 128, -2: 128}
    scales = reduce_block_amax(reduce_block_padding(weight, tile), tile).float() / 448.0
    codes = quant_utils.to_quantized_weight(weight, scales, quant_utils.QUANTIZATION_FP8_PB_WO, block_size=128)
    ours = encode(weight, scheme="fp8_block")
    assert_same_bytes(ours.scales, scales)
    assert_same_bytes(ours.codes, codes.contiguous())


def test_mxfp8_max_and_decoding_equal_modelopt(weight):
    theirs, scales = MXFP8QTensor.quantize(weight)
    ours = encode(weight, scheme="mxfp8")
    assert_same_bytes(ours.scales, scales)
    assert_same_bytes(ours.codes, theirs._quantized_data)
    assert_same_values(ours.dequantize(), theirs.dequantize(torch.float32, scale=scales))


@pytest.mark.parametrize("kind", ["normal", "heavy_tails", "wide_range"])
def test_nvfp4_mse_has_the_error_of_modelopts_sweep(kind):
    weight = matrix(kind, 32, 128)
    blocks, amax = weight.view(-1, 16), weight.abs().max()

    def rounded(x, block_amax):
        scales = (block_amax * 448 / amax).to(torch.float8_e4m3fn).view(-1, 1)
        packed, _, tensor_scale = NVFP4QTensor.quantize(x, 16, scales, amax / 2688)
        return packed.dequantize(torch.float32, scale=scales, double_scale=tensor_scale, block_sizes={-1: 16})

    sweep = NVFP4MSECalibrator(blocks.abs().amax(1, keepdim=True), amax, axis=0, quant_func=rounded)
    sweep.collect(blocks)
    theirs = (rounded(blocks, sweep.compute_amax()).double() - blocks).square().sum(1)
    ours = tile_errors(encode(weight, scheme="nvfp4", calibrator="mse"), weight).flatten()
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)


@pytest.mark.parametrize("kind", ORDINARY)
@pytest.mark.parametrize(
    ("options", "layout", "preset"),
    [
        ({"scheme": "fp8_dynamic"}, "float-quantized", "FP8_DYNAMIC"),
        ({"scheme": "int8"}, "int-quantized", "W8A8"),
        ({"scheme": "w4a8"}, "pack-quantized", "W4AFP8"),
        ({"scheme": "int", "group_size": 128, "symmetric": False}, "pack-quantized", "W4A16_ASYM"),
        ({"scheme": "mxfp4_w4a4"}, "mxfp4-pack-quantized", "MXFP4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_max_gives_the_tensors_of_compressed_tensors_presets(options, layout, preset, kind):
    weight, scheme = matrix(kind, 20, 256) + 0.0, preset_name_to_scheme(preset, ["Linear"])
    weight[:, ::32] += 1e-6
    groups = weight.view(20, -1, scheme.weights.group_size or 256)
    scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
    given = {"weight": weight, "weight_scale": scales} | (
        {} if scheme.weights.symmetric else {"weight_zero_point": zeros}
    )
    theirs = BaseCompressor.get_value_from_registry(layout).compress(given, scheme)
    ours = encode(weight, **options)
    stored = store(ours)
    assert stored.keys() == theirs.keys()
    for name, tensor in stored.items():
        assert_same_bytes(tensor, theirs[name].contiguous())
    written, spelled = group(ours.scheme), scheme.model_dump(mode="json")
    for side in ("weights", "input_activations"):
        assert (written[side] or {}).items() <= (spelled[side] or {}).items()


def integer_scheme(bits):
    weights = QuantizationArgs(num_bits=bits, type="int", strategy="group", group_size=32)
    return QuantizationScheme(targets=["Linear"], weights=weights)


@pytest.mark.parametrize("kind", ORDINARY)
@pytest.mark.parametrize(
    ("options", "layout", "scheme"),
    [
        ({"scheme": "int", "bits": 4}, "pack-quantized", integer_scheme(4)),
        ({"scheme": "int", "bits": 8}, "pack-quantized", integer_scheme(8)),
        ({"scheme": "mxfp4"}, "mxfp4-pack-quantized", preset_name_to_scheme("MXFP4A16", ["Linear"])),
    ],
    ids=["int4", "int8", "mxfp4"],
)
def test_max_and_decoding_equal_compressed_tensors(options, layout, scheme, kind):
    weight = matrix(kind, 16, 128) + 0.0  # compressed-tensors keeps the sign of -0 in an FP4 code; ModelOpt does not
    weight[:, ::32] += 1e-6  # no zero group: any scale serves one
    groups = weight.view(16, 4, 32)
    scales, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
    compressor = BaseCompressor.get_value_from_registry(layout)
    theirs = compressor.compress({"weight": weight, "weight_scale": scales}, scheme)
    ours = encode(weight, **options)
    assert_same_bytes(ours.scales, theirs["weight_scale"])
    assert torch.equal(raw(ours.codes), raw(theirs["weight_packed"]))
    assert_same_values(ours.dequantize(), compressor.decompress(theirs, scheme)["weight"].float())
