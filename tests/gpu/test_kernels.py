"""Each Triton kernel gives the bytes that its torch reference gives on a CPU."""

import os
from importlib import import_module

import pytest
import torch

from calibrators import encode
from calibrators.formats import get_scheme
from calibrators.formats.elements import E2M1, E4M3, Integer, Unsigned
from calibrators.kernels import gpu
from calibrators.numerics import references_only
from calibrators.solvers.feedback import round_block, round_panel
from tests.calibrators.samples import DTYPES, KINDS, assert_same_bytes, assert_same_values, matrix

INTERPRETED = bool(os.environ.get("TRITON_INTERPRET"))
ROWS = 1 if INTERPRETED else 301  # of each kind
# The interpreter computes with numpy, which warns of the infinities that some tests are about.
pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in :RuntimeWarning")


@pytest.fixture(autouse=True)
def launches(cuda, monkeypatch):
    """Fails a test that the torch path served: a kernel must run, beyond its start-up check."""
    calls, checked = [], len(gpu._checked)
    for kernel in (gpu.search_nvfp4, gpu.weighted_nvfp4, gpu.simulate_nvfp4, gpu.round_block, gpu.round_nvfp4_panel):
        module = import_module(f"calibrators.kernels.cuda.{kernel.module}")
        run = getattr(module, kernel.function)
        monkeypatch.setattr(module, kernel.function, lambda *a, run=run, **k: calls.append(run) or run(*a, **k))
    yield
    assert len(calls) > len(gpu._checked) - checked


def assert_same_search(weight, **options):
    actual = encode(weight.cuda(), calibrator="mse", **options)
    with references_only():
        expected = encode(weight, calibrator="mse", **options)
    assert_same_bytes(actual.scales.cpu(), expected.scales)
    assert_same_bytes(actual.codes.cpu(), expected.codes)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "floor"), [(torch.bfloat16, False), (torch.float32, True)], ids=str)
def test_the_search_picks_the_scales_of_the_full_sweep(kind, dtype, floor):
    assert_same_search(matrix(kind, 3 * ROWS, 41 * 16, 33, dtype), scheme="nvfp4", scale_floor=floor)


@pytest.mark.parametrize("kind", ["heavy_tails", "wide_range"])
def test_the_weighted_search_equals_the_reference(kind):
    weight, inputs = matrix(kind, 3 * ROWS, 5 * 16, 33, torch.bfloat16), matrix("ties", 1, 5 * 16)
    actual = encode(weight.cuda(), scheme="nvfp4", calibrator="imatrix", inputs=inputs)
    with references_only():
        assert_same_bytes(
            actual.scales.cpu(), encode(weight.cuda(), scheme="nvfp4", calibrator="imatrix", inputs=inputs).scales.cpu()
        )


def test_the_search_takes_float16_a_transposed_weight_and_no_tensor_scale():
    assert_same_search(matrix("wide_range", 48, 50 * ROWS, dtype=torch.float16).T, scheme="nvfp4", variant="mlx")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scale", [1e-38, 3e-5, 1.0, 1 + 2**-8])  # the last gives ties in bfloat16
def test_simulated_activations_equal_the_reference(dtype, scale):
    x = torch.cat([matrix(kind, 3 * ROWS, 21 * 16, 33, dtype) for kind in KINDS])
    x[0, 0], x[1, 0], x[2, 0], x[3, :16] = torch.nan, torch.inf, -torch.inf, 0
    scheme = get_scheme("nvfp4")
    actual = scheme.simulate_input(x.cuda()[:, :-16], scale).cpu()
    with references_only():
        expected = scheme.simulate_input(x[:, :-16], scale)
    assert_same_values(actual, expected)
    assert_same_bytes(actual[1:], expected[1:])  # the signs of zeros too


STEPS = [(E2M1(), 16, 14), (E4M3(), 8, 3), (Integer(3), 24, 2), (Integer(8), 8, 1), (Unsigned(4), 8, 10)]
if not INTERPRETED:
    STEPS += [(E2M1(), 32, 3), (E4M3(), 32, 3), (Integer(4), 32, 21), (Integer(4), 128, 21), (Unsigned(4), 64, 10)]
    STEPS += [(E4M3(), 128, 16)]


@pytest.mark.parametrize(("element", "size", "choices"), STEPS, ids=str)
def test_the_gptq_step_equals_the_reference(element, size, choices):
    torch.manual_seed(1)
    rows = 13 * ROWS
    block, factor = torch.randn(rows, size).T, torch.randn(size, size).triu(1) * 0.2 + (torch.rand(size) + 0.5).diag()
    steps = (torch.rand(choices, rows) + 0.2) * 4 / element.grid[3]
    offsets = -2 * torch.rand_like(steps) * isinstance(element, Unsigned)
    # A row in which all candidates tie, one whose first step is zero, and one with no other.
    steps[:, 0], offsets[:, :3], steps[0, 1], steps[:, 2], block[0, 1:3] = 0.5, 0, 0, 0, 0
    actual = round_block(*(tensor.cuda() for tensor in (block, factor, steps, offsets)), element)
    with references_only():
        assert_same_values([part.cpu() for part in actual], list(round_block(block, factor, steps, offsets, element)))


@pytest.mark.parametrize("floor", [False, True])
def test_the_gptq_panel_equals_the_reference(floor):
    torch.manual_seed(2)
    width, weights = 48 if INTERPRETED else 512, get_scheme("nvfp4", scale_floor=floor).weights
    columns = torch.cat([matrix(kind, 2 * ROWS, width, 5) for kind in KINDS]).clamp(-50, 50).T.contiguous().cuda()
    whole = (torch.randn(width + 16, width + 16).triu(1) / width + (torch.rand(width + 16) + 0.5).diag()).cuda()
    rest = whole[16:, 16:], weights.search(columns.T, 75), torch.arange(width // 16)
    actual = round_panel(columns.clone(), *rest)
    with references_only():
        expected = round_panel(columns.clone(), *rest)
    assert_same_values([part.cpu() for part in actual[:2]], [part.cpu() for part in expected[:2]])
    assert_same_bytes(actual[2].cpu(), expected[2].cpu())


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4"])
def test_gptq_writes_the_same_bytes_with_its_kernel_and_without(scheme):
    width = 32 if INTERPRETED else 1120
    weight, inputs = matrix("heavy_tails", 9 * ROWS, width).cuda(), matrix("normal", 100, width, 1).cuda()
    actual = encode(weight, scheme=scheme, calibrator="gptq", inputs=inputs)
    with references_only():
        expected = encode(weight, scheme=scheme, calibrator="gptq", inputs=inputs)
    assert_same_bytes(actual.scales, expected.scales)
    assert_same_bytes(actual.codes, expected.codes)
