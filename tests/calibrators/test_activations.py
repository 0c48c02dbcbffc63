"""Simulated activation quantization."""

import pytest
import torch

from calibrators import encode
from calibrators.formats import get_scheme
from tests.calibrators.samples import DTYPES, assert_same_values, matrix


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["nvfp4", "fp8", "mxfp8"])
def test_activations_in_range_are_rounded_like_weights(name, dtype):
    scheme, x = get_scheme(name), matrix("heavy_tails", 6, 64, dtype=dtype)
    scale = scheme.input_scale(x.abs().max().item()).item() if scheme.activations == "static" else None
    strided = x.view(2, 3, 64).transpose(0, 1)
    expected = encode(x, scheme=name).dequantize(dtype).view(2, 3, 64).transpose(0, 1)
    assert_same_values(scheme.simulate_input(strided, scale), expected)


def test_block_fp8_scales_each_token_in_groups_of_128():
    x = matrix("wide_range", 3, 256)
    expected = torch.cat([encode(group, scheme="fp8").dequantize() for group in x.view(6, 1, 128)])
    assert_same_values(get_scheme("fp8_block").simulate_input(x, None), expected.view(3, 256))


@pytest.mark.parametrize("name", ["nvfp4", "fp8"])
def test_static_scales_saturate_at_the_calibrated_amax(name):
    scheme = get_scheme(name)
    result = scheme.simulate_input(torch.tensor([100.0, -100.0] * 8), scheme.input_scale(2.0).item())
    torch.testing.assert_close(result, torch.tensor([2.0, -2.0] * 8))


def test_an_nvfp4_block_whose_scale_underflows_becomes_zero():
    assert not get_scheme("nvfp4").simulate_input(torch.full((16,), 0.005), 1.0).any()


@pytest.mark.parametrize("name", ["nvfp4", "fp8", "fp8_block", "mxfp8", "fp8_dynamic", "int8", "mxfp4_w4a4"])
def test_zeros_stay_zero_nan_stays_nan_and_no_tokens_is_fine(name):
    scheme, x = get_scheme(name), torch.zeros(2, 128)
    x[1, 0] = torch.nan
    result = scheme.simulate_input(x, 0.01)
    assert not result[0].any() and result[1, 0].isnan()
    assert scheme.simulate_input(x[:0], 0.01).shape == (0, 128)


@pytest.mark.parametrize("name", ["nvfp4_w4a16", "mxfp4", "int"])
def test_weight_only_schemes_leave_activations_alone(name):
    x = matrix("normal", 2, 5)
    assert get_scheme(name).simulate_input(x, None) is x


@pytest.mark.parametrize(("name", "largest"), [("nvfp4", 2688.0), ("fp8", 448.0)])
def test_input_scales_are_float32_quotients_and_always_positive(name, largest):
    scheme = get_scheme(name)
    for amax in matrix("heavy_tails", 1, 50)[0].abs():
        assert_same_values(scheme.input_scale(amax.item()), amax / largest)
    assert scheme.input_scale(0.0) > 0 and (1 / scheme.input_scale(1e-44)).isfinite()
    with pytest.raises(ValueError, match="finite"):
        scheme.input_scale(torch.nan)
    for scale in (None, 0.0, torch.nan):
        with pytest.raises(ValueError, match="positive input scale"):
            scheme.simulate_input(torch.ones(16), scale)


@pytest.mark.parametrize("name", ["nvfp4", "fp8", "fp8_block", "mxfp8", "fp8_dynamic", "int8", "mxfp4_w4a4"])
def test_gradients_pass_straight_through(name):
    scheme, x = get_scheme(name), matrix("normal", 2, 128).requires_grad_()
    rounded = scheme.simulate_input(x, 0.01)
    assert_same_values(rounded.detach(), scheme.simulate_input(x.detach(), 0.01))
    assert torch.equal(torch.autograd.grad(rounded, x, x.detach())[0], x)
