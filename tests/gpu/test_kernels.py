"""Each Triton kernel gives the bytes that its torch reference gives on a CPU."""

import os
from importlib import import_module

import pytest
import torch

from calibrators import encode
from calibrators.formats import get_scheme
from calibrators.formats.elements import E2M1, E4M3, Integer, Nonlinear, Unsigned
from calibrators.formats.search import best
from calibrators.kernels import gpu
from calibrators.numerics import references_only
from calibrators.solvers.feedback import round_block
from tests.calibrators.samples import DTYPES, KINDS, RULED, assert_same_bytes, assert_same_values, matrix, panel_results

INTERPRETED = bool(os.environ.get("TRITON_INTERPRET"))
ROWS = 1 if INTERPRETED else 301  # of each kind
# The interpreter computes with numpy, which warns of the infinities that some tests are about.
pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in :RuntimeWarning")


@pytest.fixture(autouse=True)
def launches(cuda, monkeypatch):
    """Fails a test that the torch path served: a kernel must run, beyond its start-up check."""
    calls, checked = [], len(gpu._checked)
    for kernel in (value for value in vars(gpu).values() if isinstance(value, gpu._Kernel)):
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
    STEPS += [(Nonlinear(), 32, 18)]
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


@pytest.mark.parametrize("scheme", RULED, ids=lambda scheme: scheme.weights.label)
def test_the_gptq_panel_equals_the_reference(scheme):
    sizes = {"rows": 2 * ROWS, "size": 3, "blocks": 2} if INTERPRETED else {"rows": ROWS}
    actual = panel_results(scheme, "cuda", **sizes)
    with references_only():
        assert_same_values(actual, panel_results(scheme, "cpu", **sizes))


@pytest.mark.parametrize(
    ("element", "refits", "stress"), [(Integer(4), 0, 0.0), (Nonlinear(), 1, 0.01), (Unsigned(4), 2, 0.05)], ids=str
)
def test_the_choice_among_scales_equals_the_reference(element, refits, stress):
    torch.manual_seed(3)
    size = 8 if INTERPRETED else 32
    weight, energy = matrix("sparse", 9 * ROWS, 3 * size, dtype=torch.bfloat16) * 50, torch.rand(3 * size)
    steps = (torch.rand(5, len(weight), 3) + 0.2) * 4 / element.grid[3]
    steps[:, 0], steps[0, 1] = 0.5, 0  # a row in which all tie, and one in which no error is finite
    given = [weight, energy, steps, -torch.rand_like(steps) if refits == 2 else None]
    actual = best(*(part if part is None else part.cuda() for part in given), element, refits, stress)
    with references_only():
        assert_same_values([part.cpu() for part in actual], list(best(*given, element, refits, stress)))


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4"])
def test_gptq_writes_the_same_bytes_with_its_kernel_and_without(scheme):
    width = 32 if INTERPRETED else 1120
    weight, inputs = matrix("heavy_tails", 9 * ROWS, width).cuda(), matrix("normal", 100, width, 1).cuda()
    actual = encode(weight, scheme=scheme, calibrator="gptq", inputs=inputs)
    with references_only():
        expected = encode(weight, scheme=scheme, calibrator="gptq", inputs=inputs)
    assert_same_bytes(actual.scales, expected.scales)
    assert_same_bytes(actual.codes, expected.codes)
