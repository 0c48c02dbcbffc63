"""What `encode` promises for every scheme, and what it refuses."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from calibrators import Quantized, encode
from calibrators.formats import SCHEMES, get_scheme
from calibrators.formats.elements import pack_bits, unpack_bits
from tests.calibrators.samples import (
    DTYPES,
    KINDS,
    SEEDS,
    VARIANTS,
    assert_same_bytes,
    assert_same_encoding,
    matrix,
    quick,
    tile_errors,
)


def assert_no_worse(errors, bound, tiles):
    """Allows for float32 rounding: a few last places of each value."""
    assert (errors.sqrt() <= bound.sqrt() + 2**-21 * tiles.double().norm(dim=-1)).all()


def degenerate(case):
    weight = matrix("normal", 130, 384)
    if case == "all_zero":
        weight.zero_()
    elif case == "zero_block":
        weight[:128, :128] = 0
    elif case == "tiny_block":
        weight.fill_(0.05)[:128, :128] = 1e-9
    elif case == "outlier":
        weight[3, 5] = 6e4
    return weight


@pytest.mark.parametrize("case", ["all_zero", "zero_block", "tiny_block", "outlier"])
@pytest.mark.parametrize("calibrator", ["max", "mse"])
@pytest.mark.parametrize("scheme", VARIANTS, ids=str)
def test_n1_degenerate_weights_get_finite_positive_scales(scheme, calibrator, case):
    for dtype in DTYPES:
        weight = degenerate(case).to(dtype)
        quantized = encode(weight, scheme=scheme, calibrator=calibrator)
        steps, decoded = scheme.weights.steps(quantized.scales, quantized.tensor_scale), quantized.dequantize()
        assert steps.isfinite().all() and (steps > 0).all()
        assert decoded.isfinite().all()
        assert (decoded[weight == 0] == 0).all()
        assert (decoded - weight).norm() <= 0.3 * weight.float().norm()
        if getattr(scheme.weights, "scale_floor", False):
            assert quantized.scales.float().min() >= 2**-6


@pytest.mark.parametrize("scheme", VARIANTS, ids=str)
@quick(12)
@given(kind=st.sampled_from(KINDS), dtype=st.sampled_from(DTYPES), seed=SEEDS)
def test_mse_is_never_worse_than_max_in_any_block(scheme, kind, dtype, seed):
    weight = matrix(kind, 9, 384, seed, dtype)
    plain, searched = (tile_errors(encode(weight, scheme=scheme, calibrator=c), weight) for c in ("max", "mse"))
    if scheme.name == "w4a8":  # the search moves each row's largest scale, and with it the grid of the others
        assert searched.sum() <= 1.001 * plain.sum()
    else:
        assert_no_worse(searched, plain, scheme.weights.tiles(weight))


@pytest.mark.parametrize(("name", "ratio"), [("nvfp4", 0.8), ("int", 0.9), ("mxfp4", 0.995), ("fp8_block", 0.999)])
def test_mse_gains_on_ordinary_weights(name, ratio):
    weight = matrix("normal", 256, 384)
    plain, searched = (tile_errors(encode(weight, scheme=name, calibrator=c), weight).sum() for c in ("max", "mse"))
    assert searched < ratio * plain


def test_mse_moves_the_fp8_scale_to_where_the_values_lie():
    weight = torch.full((50, 4), 1.5 * 208)
    weight[0, 0] = 448
    assert encode(weight, scheme="fp8").scales == 1
    assert encode(weight, scheme="fp8", calibrator="mse").scales == 1.5


@pytest.mark.parametrize("floor", [False, True])
@quick(30)
@given(kind=st.sampled_from(KINDS), seed=SEEDS, headroom=st.sampled_from([1, 1.5, 8, 3000]))
def test_nvfp4_mse_reaches_the_least_error_of_any_allowed_scale(floor, kind, seed, headroom):
    weight = matrix(kind, 6, 80, seed)
    amax = weight.abs().max().item() * headroom
    quantized = encode(weight, scheme="nvfp4", calibrator="mse", scale_floor=floor, amax=amax)
    # Every scale against every grid point, in float64, sharing no code with the search.
    steps = torch.arange(8 if floor else 1, 127).byte().view(torch.float8_e4m3fn).double() * quantized.tensor_scale
    points = steps[:, None] * torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    sizes = weight.double().abs().view(6, 5, 16)
    least = (sizes[..., None, None] - points).square().amin(-1).sum(2).amin(-1)
    assert_no_worse(tile_errors(quantized, weight), least, sizes)
    assert quantized.scales.float().min() >= (2**-6 if floor else 2**-9)


@pytest.mark.parametrize("calibrator", ["max", "mse"])
def test_a_fused_group_shares_its_tensor_scale(calibrator):
    gate = matrix("normal", 8, 64)
    up = encode(gate * 8, scheme="nvfp4", calibrator=calibrator)
    shared = encode(gate, scheme="nvfp4", calibrator=calibrator, amax=8 * gate.abs().max().item())
    assert_same_bytes(shared.tensor_scale, up.tensor_scale)
    assert (shared.dequantize() - gate).norm() < 0.11 * gate.norm()


@pytest.mark.parametrize("name", [name for name in SCHEMES if name != "f16"])
def test_a_strided_parameter_is_encoded_like_its_copy_and_left_alone(name):
    source = torch.nn.Parameter(matrix("normal", 256, 40))
    before = source.detach().clone()
    strided = encode(source.T, scheme=name, calibrator=["mse"])
    assert_same_encoding(strided, encode(before.T.contiguous(), scheme=name, calibrator="mse"))
    assert torch.equal(source, before)
    assert not strided.dequantize().requires_grad


@pytest.mark.parametrize("scheme", VARIANTS, ids=str)
def test_nbytes_is_what_is_stored(scheme):
    quantized = encode(matrix("normal", 130, 384, dtype=torch.bfloat16), scheme=scheme)
    stored = [quantized.codes, quantized.scales, quantized.tensor_scale]
    assert scheme.weights.nbytes((130, 384)) == sum(tensor.nbytes for tensor in stored if tensor is not None)


@quick(40)
@given(bits=st.integers(2, 8), seed=SEEDS)
def test_codes_form_a_little_endian_bit_stream(bits, seed):
    values = torch.randint(2**bits, (2, 24), generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)
    stream = pack_bits(values, bits)
    for row, packed in zip(values.tolist(), stream.tolist(), strict=True):
        assert int.from_bytes(packed, "little") == sum(value << (bits * j) for j, value in enumerate(row))
    assert torch.equal(unpack_bits(stream, bits), values)


def test_options_apply_to_a_scheme_object_too():
    assert encode(torch.ones(2, 64), scheme=get_scheme("int", bits=8), group_size=64).scheme.label == "int8/g64"
    assert len({get_scheme("nvfp4"), get_scheme("nvfp4"), get_scheme("nvfp4_w4a16")}) == 2


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_one_non_finite_weight_is_refused(value, dtype):
    weight = matrix("normal", 300, 131, dtype=dtype)
    weight[150, -1] = value
    with pytest.raises(ValueError, match="NaN or infinite"):
        encode(weight, scheme="fp8")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.ones(32)}, r"\[out, in\]"),
        ({"weight": torch.ones(0, 32)}, "non-empty"),
        ({"weight": torch.ones(2, 24)}, "multiple of 16; got 24"),
        ({"weight": torch.ones(2, 32).long()}, "torch.int64"),
        ({"weight": torch.ones(2, 32, device="meta")}, "meta device"),
        ({"weight": torch.full((2, 32), 3e38)}, "overflow"),
        ({"scheme": "nvfp5"}, "unknown scheme 'nvfp5'"),
        ({"calibrator": "finest"}, "unknown calibrator 'finest'"),
        ({"calibrator": ["max", "mse"]}, "exactly one"),
        ({"bits": 4}, "no option bits"),
        ({"scale_floor": "false"}, "true or false"),
        ({"scheme": "int", "bits": 9}, "2 to 8"),
        ({"scheme": "int", "group_size": 4}, "multiple of 8"),
        ({"amax": 0.5}, "at least the weight's own"),
        ({"amax": torch.nan}, "finite"),
        ({"amax": "large"}, "must be a number"),
        ({"inputs": torch.ones(3, 16)}, r"\[tokens, 32\]"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        encode(**{"weight": torch.ones(2, 32), "scheme": "nvfp4"} | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": (4, 32)}, "needs codes"),
        ({"scales": torch.ones(2, 2)}, "needs scales"),
        ({"tensor_scale": None}, "needs tensor_scale"),
        ({"offsets": torch.ones(2, 2)}, "has no offsets"),
    ],
)
def test_stored_tensors_that_do_not_fit_the_layout_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        Quantized(**vars(encode(torch.ones(2, 32), scheme="nvfp4")) | change)
