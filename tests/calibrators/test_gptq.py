"""The calibrators that fit a matrix to its inputs."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from calibrators import encode
from calibrators.formats import get_scheme
from calibrators.formats.elements import E2M1, E4M3, Integer, Nonlinear, Unsigned
from calibrators.numerics import references_only
from calibrators.solvers.feedback import round_block
from calibrators.solvers.gptq import Gptq
from calibrators.solvers.moments import Moments

SCHEMES = [
    {"scheme": "nvfp4", "scale_floor": True},
    {"scheme": "mxfp4"},
    {"scheme": "int", "bits": 3},
    {"scheme": "int", "symmetric": False},
    {"scheme": "int", "variant": "mlx"},
    {"scheme": "nvfp4", "variant": "mlx"},
]


def problem(rows=40, width=192, tokens=4000):
    """A weight, inputs whose channels are correlated and of very different sizes, and more of the same."""
    torch.manual_seed(0)
    mix = (torch.eye(width) + torch.randn(width, 8) @ torch.randn(8, width) * 0.3) * torch.randn(width).exp()
    return torch.randn(rows, width), *(torch.randn(2, tokens, width) @ mix)


def error(weight, quantized, inputs):
    return (inputs.double() @ (quantized.dequantize() - weight).double().T).norm()


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_each_calibrator_beats_the_one_before_on_other_tokens(scheme):
    weight, seen, unseen = problem()
    mse, hessian, gptq, chained = (
        error(weight, encode(weight, **scheme, calibrator=chain, inputs=seen), unseen)
        for chain in ("mse", "hessian", "gptq", ["awq", "gptq"])
    )
    assert hessian < 0.97 * mse and max(gptq, chained) < 0.8 * hessian


@pytest.mark.parametrize("scheme", ["fp8_dynamic", "fp8_block", "int8", "w4a8"])
def test_gptq_gains_under_scales_that_blocks_share(scheme):
    weight, seen, unseen = problem(rows=140, width=256)
    mse, gptq = (
        error(weight, encode(weight, scheme=scheme, calibrator=c, inputs=seen), unseen) for c in ("mse", "gptq")
    )
    assert gptq < 0.8 * mse


@pytest.mark.parametrize("calibrator", ["mse", "gptq"])
def test_searched_w4a8_scales_are_those_that_the_kernel_keeps(calibrator):
    weight, seen, _ = problem(width=512, tokens=600)
    ours = encode(weight * torch.linspace(0.1, 3, 512), scheme="w4a8", calibrator=calibrator, inputs=seen)
    as_stored = replace(ours, scheme=get_scheme("int", group_size=128))
    torch.testing.assert_close(ours.dequantize(), as_stored.dequantize(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_imatrix_beats_mse_and_its_kernels_give_the_references_bytes(scheme):
    weight, seen, unseen = problem(rows=19, tokens=500)
    ours = encode(weight, **scheme, calibrator="imatrix", inputs=seen)
    assert error(weight, ours, unseen) < error(weight, encode(weight, **scheme, calibrator="mse"), unseen)
    with references_only():
        assert torch.equal(ours.dequantize(), encode(weight, **scheme, calibrator="imatrix", inputs=seen).dequantize())


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from([E2M1(), E4M3(), Nonlinear(), Integer(3), Integer(8), Unsigned(4)]),
    st.sampled_from([16, 32]),
    st.integers(1, 40),
    st.integers(1, 6),
    st.integers(0, 1000),
)
def test_the_kernel_gives_the_references_bits(element, size, rows, candidates, seed):
    torch.manual_seed(seed)
    block, factor = torch.randn(size, rows), torch.randn(size, size).triu(1) * 0.2 + torch.diag(torch.rand(size) + 0.5)
    steps = (torch.rand(candidates, rows) + 0.2) * 4 / element.grid[3]
    offsets = -2 * torch.rand_like(steps) if isinstance(element, Unsigned) else None
    by_kernel = round_block(block, factor, steps, offsets, element)
    with references_only():
        torch.testing.assert_close(by_kernel, round_block(block, factor, steps, offsets, element), rtol=0, atol=0)


def test_given_its_scales_the_codes_are_those_of_optimal_brain_quantization():
    """The textbook form, with no Cholesky factor: after each column, downdate the inverse Hessian."""
    weight, inputs, _ = problem(rows=8, width=160)
    ours = encode(weight, scheme="int", calibrator="gptq", inputs=inputs)
    hessian = inputs.double().T @ inputs.double()
    energy = hessian.diagonal().tolist()
    inverse = torch.linalg.inv(hessian + 0.1 * hessian.diagonal().mean() * torch.eye(160))
    left, steps = weight.double(), ours.scales.double().repeat_interleave(32, 1)
    for j in sorted(range(160), key=lambda j: (-max(energy[j // 32 * 32 :][:32]), -energy[j])):
        miss = left[:, j] - (left[:, j] / steps[:, j]).round().clamp(-8, 7) * steps[:, j]
        left = left - miss[:, None] * inverse[j] / inverse[j, j]
        inverse = inverse - inverse[:, j, None] * inverse[j] / inverse[j, j]
    torch.testing.assert_close(ours.dequantize(), left.float(), atol=1e-5, rtol=0)


def plain_and_shifted(weight, scheme, inputs):
    return (encode(weight, scheme=scheme, calibrator="gptq", inputs=inputs, shifts_rows=one) for one in (False, True))


@pytest.mark.parametrize("width", [24, 96, 256])
def test_shifted_fp8_rows_have_less_error_and_clip_nothing(width):
    generator = torch.Generator().manual_seed(width)
    weight, energy = torch.randn(64, width, generator=generator).bfloat16(), torch.randn(width, generator=generator)
    weight[0] = 0
    seen, unseen = torch.randn(2, 2048, width, generator=generator) * energy.exp()
    plain, shifted = plain_and_shifted(weight, "fp8_dynamic", seen)
    misses = [(unseen @ (one.dequantize() - weight).T).square().sum() for one in (shifted, plain)]
    assert misses[0] < 0.6 * misses[1]
    assert shifted.scales.dtype == weight.dtype
    assert ((plain.scales <= shifted.scales) & (shifted.scales < 2 * plain.scales)).all()
    assert not shifted.dequantize()[0].any()


@pytest.mark.parametrize("scheme", ["int8", "fp8_block", "nvfp4"])
def test_shifting_rows_leaves_other_schemes_as_they_are(scheme):
    weight, inputs, _ = problem()
    plain, shifted = plain_and_shifted(weight, scheme, inputs)
    assert torch.equal(plain.dequantize(), shifted.dequantize())


def test_gptq_makes_up_for_inputs_that_have_drifted_from_the_sources():
    weight, source, _ = problem()
    drifted, scheme = source * 0.85, get_scheme("nvfp4")
    blind, aware = (
        Gptq().encode(weight, scheme, 6.0, Moments.of(drifted, *known)).dequantize() for known in ([], [source])
    )
    assert (drifted @ aware.T - source @ weight.T).norm() < 0.7 * (drifted @ blind.T - source @ weight.T).norm()
    moments = Moments.of(drifted, source)
    assert moments.excess_error(aware, blind, weight).sum() < 0 < moments.excess_error(blind, aware, weight).sum()
    assert Moments.of(drifted).excess_error(blind, aware, weight).sum() < 0
    assert torch.equal(Gptq(follows_source=False).encode(weight, scheme, 6.0, moments).dequantize(), blind)


@pytest.mark.parametrize("calibrator", ["hessian", "gptq"])
@pytest.mark.parametrize("case", ["dead channel", "beyond float16", "singular"])
def test_awkward_inputs_leave_it_no_worse_than_mse(calibrator, case):
    weight, inputs, _ = problem(tokens=300)
    if case == "singular":
        inputs = inputs[:, :1].expand(-1, inputs.shape[1])
    else:
        inputs[:, 16:33] *= 0 if case == "dead channel" else 1e6
    fitted, plain = (encode(weight, scheme="nvfp4", calibrator=name, inputs=inputs) for name in (calibrator, "mse"))
    assert error(weight, fitted, inputs) <= error(weight, plain, inputs)
    assert (fitted.dequantize() - weight)[:, 16:32].norm() < 0.25 * weight[:, 16:32].norm()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inputs": None}, "needs inputs"),
        ({"scheme": "f16"}, "does not support f16"),
        ({"damping": 0}, "damping must be"),
        ({"follows_source": "false"}, "follows_source must be"),
        ({"inputs": torch.full((4, 32), 1e30)}, "overflow"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        encode(torch.ones(2, 32), **{"scheme": "nvfp4", "calibrator": "gptq", "inputs": torch.ones(4, 32)} | change)
