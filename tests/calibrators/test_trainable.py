import gguf
import pytest
import torch

from calibrators import encode
from calibrators.formats import SCHEMES, get_scheme
from calibrators.formats.ggml import FORMATS
from calibrators.formats.trainable import Factored, multiplied, read_scales, scales_shape, with_scales

BLOCK_TYPES = sorted(FORMATS.keys() - {"f16"})
TRAINABLE = {
    **{name: SCHEMES[name] for name in (*BLOCK_TYPES, "int", "nvfp4")},
    "by_head": get_scheme("q4_k", heads=(2, 4)),
    "zero_points": get_scheme("int", bits=3, symmetric=False),
    "affine": get_scheme("int", variant="mlx", bits=3),
    "one_level": get_scheme("nvfp4", variant="mlx"),
}


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def moved(name):
    """Return a quantized matrix, and other scales for it."""
    quantized = encode((0.1 * random(6, 512)).bfloat16(), scheme=TRAINABLE[name])
    scales = read_scales(quantized)
    return quantized, multiplied(quantized.scheme.weights, scales, (0.2 * random(*scales.shape, seed=1)).exp())


@pytest.mark.parametrize("name", TRAINABLE)
def test_factored_weights_are_those_that_the_new_scales_decode_to(name):
    quantized, scales = moved(name)
    factored, tuned = Factored.of(quantized, torch.float32), with_scales(quantized, scales)
    assert scales.shape == scales_shape(quantized.scheme.weights, quantized.shape)
    torch.testing.assert_close(factored.weight(factored.scales), quantized.dequantize(), rtol=1e-6, atol=1e-7)
    torch.testing.assert_close(factored.weight(scales), tuned.dequantize(), rtol=1e-6, atol=1e-7)
    assert not torch.equal(tuned.dequantize(), quantized.dequantize())
    assert torch.equal(with_scales(tuned, factored.scales).codes, quantized.codes)


@pytest.mark.parametrize("name", TRAINABLE)
def test_the_gradient_predicts_what_new_scales_do_to_a_linear_loss(name):
    (quantized, scales), at_weight = moved(name), random(6, 512, seed=2)
    gradient = Factored.of(quantized, torch.float32).gradient(at_weight)
    predicted = (gradient * (scales.float() - read_scales(quantized).float())).sum((0, 2))
    actual = (at_weight * (with_scales(quantized, scales).dequantize() - quantized.dequantize())).sum(1)
    torch.testing.assert_close(predicted, actual, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "name", [name for name in BLOCK_TYPES if name.upper() in gguf.GGMLQuantizationType.__members__]
)
def test_ggufs_decoder_reads_the_new_scales(name):
    quantized, scales = moved(name)
    theirs = gguf.dequantize(with_scales(quantized, scales).codes.numpy(), gguf.GGMLQuantizationType[name.upper()])
    ours = Factored.of(quantized, torch.float32).weight(scales)
    torch.testing.assert_close(ours, torch.from_numpy(theirs), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("scheme", "dtype", "least", "largest"),
    [
        (get_scheme("q4_0"), torch.float16, 2**-24, 65504),
        (get_scheme("nvfp4"), torch.float8_e4m3fn, 2**-9, 448),
        (get_scheme("nvfp4", scale_floor=True), torch.float8_e4m3fn, 2**-6, 448),
    ],
)
def test_scales_keep_their_sign_and_stay_within_the_format(scheme, dtype, least, largest):
    scales = torch.tensor([0.0, 1.0, -1.0]).to(dtype)
    for factor, size in ((1e-20, least), (1e20, largest)):
        assert multiplied(scheme.weights, scales, torch.tensor(factor)).float().tolist() == [0, size, -size]


@pytest.mark.parametrize("name", ["f16", "fp8", "fp8_block", "mxfp4", "int8", "w4a8"])
def test_other_formats_have_no_scales_to_train(name):
    assert scales_shape(SCHEMES[name].weights, (128, 128)) is None
