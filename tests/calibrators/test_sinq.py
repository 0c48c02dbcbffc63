"""Byte parity with stock SINQ is in tests/engines/sinq."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from calibrators import Quantized, encode
from calibrators.formats import Scheme
from calibrators.formats.sinq import WORDS, Rounded, SinqInt
from calibrators.numerics import references_only
from calibrators.solvers.moments import Moments
from calibrators.solvers.sinq import balance

quick = settings(max_examples=40, deadline=None, derandomize=True)
schemes = st.builds(
    SinqInt, st.sampled_from(list(WORDS)), st.sampled_from([16, 24, 64]), st.sampled_from(["1D", "2D"]), st.booleans()
)


def sinq(weight, **options):
    return encode(weight, **{"scheme": "int", "calibrator": "sinq", "bits": 3, "group_size": 64} | options)


def uneven(rows=128, columns=256, seed=0):
    """Rows and columns of different sizes, yet with tails light enough to be balanced."""
    noise = torch.Generator().manual_seed(seed)
    sizes = (0.3 + torch.rand(rows, 1, generator=noise)) * (0.1 + torch.rand(columns, generator=noise))
    return (torch.rand(rows, columns, generator=noise) - 0.5) * sizes * 0.2


def store(layout, rounded, columns):
    return Quantized(Scheme("int", layout), rounded.codes.shape, **layout.store(rounded, columns))


def fitting(scheme, rows, groups, seed):
    return uneven(rows if scheme.tiling == "1D" else (1 + rows % 2) * scheme.block, groups * scheme.block, seed)


def error(quantized, weight):
    return ((quantized.dequantize() - weight).norm() / weight.norm()).item()


@quick
@given(schemes, st.integers(1, 40), st.integers(1, 3), st.integers(0, 99))
def test_every_code_comes_back_from_its_word(scheme, rows, groups, seed):
    shape = fitting(scheme, rows, groups, seed).shape
    codes = torch.randint(2**scheme.bits, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    ones = torch.ones(shape[0], groups)
    stored = store(scheme, Rounded(codes, ones, 0 * ones), torch.ones(shape[0] // scheme.band(shape), shape[1]))
    assert torch.equal(stored.dequantize(), codes.float())
    with references_only():
        assert torch.equal(stored.dequantize(), codes.float())
    assert sum(one.nbytes for one in vars(stored).values() if isinstance(one, torch.Tensor)) == scheme.nbytes(shape)


@quick
@given(schemes, st.integers(1, 40), st.integers(1, 3), st.integers(0, 99), st.sampled_from([0.0, 0.3, -50.0]))
def test_given_the_factors_the_kernels_equal_their_references(scheme, rows, groups, seed, shift):
    weight = fitting(scheme, rows, groups, seed) + shift
    factors = balance(weight, scheme)
    rounded = scheme.round(weight, *factors)
    stored = store(scheme, rounded, factors[1])
    decoded = [stored.dequantize(dtype) for dtype in (torch.float32, torch.bfloat16)]
    with references_only():
        assert all(map(torch.equal, rounded, scheme.round(weight, *factors)))
        assert all(torch.equal(one, stored.dequantize(one.dtype)) for one in decoded)


@pytest.mark.parametrize(("tiling", "rows"), [("1D", 203), ("2D", 192)])
def test_the_balancing_kernel_leaves_the_error_of_its_reference(tiling, rows):
    weight = uneven(rows)
    fast = sinq(weight, tiling=tiling)
    with references_only():
        reference = sinq(weight, tiling=tiling)
    assert fast.column_scales.max() > 2 * fast.column_scales.min()
    assert error(fast, weight) == pytest.approx(error(reference, weight), rel=1e-3)


def test_the_bytes_do_not_depend_on_the_threads():
    weight, threads, results = uneven(512, 512), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(sinq(weight).dequantize())
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)


def test_balancing_beats_plain_rounding():
    weight, scheme = uneven(), SinqInt(3)
    columns = torch.ones(1, 256)
    plain = store(scheme, scheme.round(weight, torch.ones(128, 4), columns), columns)
    assert error(sinq(weight), weight) < 0.8 * error(plain, weight)


def test_a_heavy_tailed_matrix_is_not_balanced():
    weight = uneven()
    weight[3, 3] = 5
    assert (sinq(weight).column_scales == 1).all()
    with references_only():
        assert (sinq(weight).column_scales == 1).all()


@pytest.mark.parametrize("aux", [True, False])
@pytest.mark.parametrize("value", [0.0, 1.0, -300.0, 60000.0])
def test_a_constant_row_survives_and_does_not_harm_the_others(value, aux):
    weight = uneven()
    weight[7] = value
    decoded = sinq(weight, bits=8, aux=aux).dequantize()
    assert decoded.isfinite().all()
    torch.testing.assert_close(decoded[7], weight[7], rtol=0.02, atol=1e-3)
    if abs(value) <= 1:  # larger ones coarsen the 8-bit scales that they share a bucket with
        assert (decoded[8:] - weight[8:]).norm() < 0.05 * weight[8:].norm()


@pytest.mark.parametrize("weight", [torch.zeros(64, 64), torch.full((64, 64), 2.0), uneven(1, 128)])
def test_matrices_without_spread_are_stored(weight):
    torch.testing.assert_close(sinq(weight, bits=8).dequantize(), weight, rtol=0.01, atol=1e-3)


def test_a_value_beyond_float16_is_refused():
    weight = uneven()
    weight[0, 0] = 1e5
    with pytest.raises(ValueError, match=r"float16.*1e\+05"):
        sinq(weight)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 7}, "does not support int7"),
        ({"tiling": "3D"}, "tiling must be"),
        ({"aux": "yes"}, "aux must be"),
        ({"tiling": "2D"}, "multiple of 64; got 100"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        sinq(uneven(100), **options)


def test_tensors_that_do_not_fit_never_reach_a_kernel():
    quantized = sinq(uneven())
    with pytest.raises(ValueError, match="needs column_scales"):
        replace(quantized, column_scales=quantized.column_scales[:, :64])


@pytest.mark.parametrize("tiling", ["1D", "2D"])
def test_a_sinq_leaves_less_output_error_on_unseen_inputs(tiling):
    weight, noise = uneven(320), torch.Generator().manual_seed(1)
    seen, unseen = (torch.randn(1024, 256, generator=noise) * torch.randn(256, generator=noise).exp()).chunk(2)
    aware = sinq(weight, tiling=tiling, calibrator=["awq", "sinq"], inputs=seen)
    plain = sinq(weight, tiling=tiling)
    after, before = (Moments.of(unseen).output_error(one.dequantize() - weight) for one in (aware, plain))
    assert aware.scheme == plain.scheme
    assert after < 0.8 * before


def test_a_sinq_is_plain_sinq_where_no_rescaling_helps():
    weight = uneven()
    aware = sinq(weight, calibrator=["awq", "sinq"], inputs=torch.zeros(8, 256))
    assert torch.equal(aware.dequantize(), sinq(weight).dequantize())
