"""Undoing the shrinkage of low-bit rounding."""

import pytest
import torch

from calibrators import encode
from calibrators.solvers.moments import Moments
from calibrators.solvers.shrinkage import without_shrinkage
from tests.calibrators.samples import matrix


def gain(quantized, weight, x):
    exact = x @ weight.T
    return ((x @ quantized.dequantize().T * exact).sum() / exact.square().sum()).item()


@pytest.mark.parametrize("scheme", ["iq1_m", "iq2_xs", "q2_k"])
def test_the_outputs_get_their_size_back_on_other_tokens(scheme):
    weight, seen, unseen = (matrix("normal", rows, 256, seed).float() for seed, rows in enumerate((96, 500, 500)))
    shrunk = encode(weight, scheme=scheme, calibrator="imatrix", inputs=seen)
    restored = without_shrinkage(shrunk, weight, Moments.of(seen))
    assert gain(shrunk, weight, unseen) < 0.95 and gain(restored, weight, unseen) == pytest.approx(1, abs=0.015)


def test_four_bits_stay_as_they_are_and_so_do_zeros():
    weight, moments = matrix("normal", 8, 256).float(), Moments.of(matrix("normal", 50, 256, 1))
    assert without_shrinkage(four := encode(weight, scheme="q4_k"), weight, moments) is four
    zeros = encode(torch.zeros(8, 256), scheme="iq2_xs")
    assert torch.equal(without_shrinkage(zeros, torch.zeros(8, 256), moments).codes, zeros.codes)
