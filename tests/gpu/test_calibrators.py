"""Every scheme and calibrator works on the GPU, leaves its result there, and agrees with the CPU."""

import pytest
import torch

from calibrators import encode
from calibrators.formats import get_scheme
from calibrators.registry import CALIBRATORS
from tests.calibrators.samples import VARIANTS, assert_same_bytes, assert_same_values, matrix

SCHEMES = [*VARIANTS, *(get_scheme(name, variant="mlx") for name in ("nvfp4", "mxfp4", "mxfp8", "int"))]
INEXACT = [["hessian"], ["gptq"], ["descent"], ["admm"], ["sinq"], ["awq", "max"], ["awq", "gptq"], ["awq", "sinq"]]


def stored(quantized):
    return {name: value for name, value in vars(quantized).items() if isinstance(value, torch.Tensor)}


@pytest.mark.parametrize("calibrator", ["max", "mse"])
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_max_and_mse_give_the_bytes_of_a_cpu(scheme, calibrator):
    weight = matrix("wide_range", 33, 384 if scheme.block == 128 else 192, dtype=torch.bfloat16)
    here, there = (encode(weight.to(device), scheme=scheme, calibrator=calibrator) for device in ("cpu", "cuda"))
    for name, tensor in stored(there).items():
        assert tensor.is_cuda
        assert_same_bytes(tensor.cpu(), getattr(here, name))
    assert_same_bytes(there.dequantize(torch.bfloat16).cpu(), here.dequantize(torch.bfloat16))


@pytest.mark.parametrize(
    ("scheme", "chain"),
    [(scheme, chain) for scheme in SCHEMES for chain in INEXACT if CALIBRATORS[chain[-1]]().supports(scheme)],
    ids=str,
)
def test_the_other_calibrators_do_as_well_as_on_a_cpu(scheme, chain):
    torch.manual_seed(0)
    width = 2 * max(scheme.block, 16)
    weight, inputs = matrix("normal", 128, width, dtype=torch.bfloat16), torch.randn(max(300, 3 * width), width)
    inputs *= torch.randn(width).exp()
    here, there = (
        encode(weight.to(where), scheme=scheme, calibrator=chain, inputs=inputs) for where in ("cpu", "cuda")
    )
    assert all(tensor.is_cuda for tensor in stored(there).values())
    expected, actual = (((one.dequantize().cpu() - weight) @ inputs.T).norm().item() for one in (here, there))
    assert actual == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("scheme", [scheme for scheme in SCHEMES if scheme.activations != "none"], ids=str)
def test_simulated_activations_are_those_of_a_cpu(scheme):
    x = matrix("heavy_tails", 33, 192, dtype=torch.bfloat16)
    assert_same_values(scheme.simulate_input(x.cuda(), 0.01).cpu(), scheme.simulate_input(x, 0.01))
