"""The route and precision of products on each kind of processor, and the factor that is made of products."""

import pytest
import torch

import calibrators
from calibrators import products
from calibrators.api import pick
from calibrators.formats import get_scheme
from calibrators.solvers.cholesky import Cholesky
from calibrators.solvers.descent import Descent
from calibrators.solvers.moments import Guide, Guided, Moments
from tests.counts import Products

CPU = torch.device("cpu")
ZEN_3, ZEN_4 = {"sse4a", "avx2"}, {"sse4a", "avx512_f", "avx512_bf16"}
ICE_LAKE, SAPPHIRE_RAPIDS = {"avx512_f"}, {"avx512_f", "avx512_bf16", "amx_bf16"}


@pytest.fixture
def processor(monkeypatch):
    monkeypatch.delenv("ONEDNN_MAX_CPU_ISA")
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    return lambda features: monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True))


def switches(dtype):
    with products.products_of(dtype):
        return torch.backends.mkldnn.matmul.fp32_precision, torch.backends.cuda.matmul.fp32_precision


@pytest.mark.parametrize(
    ("features", "dtype", "of_float32", "of_bfloat16"),
    [
        (ZEN_3, torch.float32, "ieee", "ieee"),
        (ZEN_4, torch.bfloat16, "bf16", "bf16"),
        (ICE_LAKE, torch.float32, "ieee", "ieee"),
        (SAPPHIRE_RAPIDS, torch.bfloat16, "ieee", "bf16"),  # AMX really rounds, so only what is bfloat16 already
    ],
)
def test_each_processor_gets_its_route(processor, features, dtype, of_float32, of_bfloat16):
    processor(features)
    assert products.fastest_dtype(CPU) == dtype
    assert (switches(torch.float32), switches(torch.bfloat16)) == ((of_float32, "ieee"), (of_bfloat16, "tf32"))


def test_a_cap_on_onednn_turns_its_routes_off(processor, monkeypatch):
    processor(ZEN_4)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert products.fastest_dtype(CPU) == torch.float32 and not products.prefers_onednn()


def test_this_processors_route_keeps_float32_whatever_the_caller_has_allowed(monkeypatch):
    monkeypatch.delenv("ONEDNN_MAX_CPU_ISA")
    x = torch.randn(512, 512, generator=torch.Generator().manual_seed(0))
    with products.tf32(True), products._precision(torch.backends.mkldnn.matmul, "bf16"):
        with products.products_of():
            assert torch.backends.cuda.matmul.fp32_precision == "ieee"
            assert (x @ x - x.double() @ x.double()).abs().max() < 1e-3  # bfloat16 misses by 0.2
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"


def test_a_run_calibrates_in_bfloat16_where_that_is_native_and_scores_in_float32(processor, model, run):
    processor(ZEN_4)
    options = (model("llama", num_hidden_layers=1), "eval=quick", "eval.samples=1", "eval.seq_len=32")
    with Products() as seen:
        done = run("fp8", *options, "eval.fixtures=false", "eval.losses=false")
    assert done.manifest["settings"]["compute_dtype"] == "bfloat16"
    assert {dtype for dtype, _, _ in seen.seen} == {torch.bfloat16, torch.float32}
    with Products() as scoring:
        run("fp8_dynamic", *options, "eval.fixtures=false", "eval.losses=false")
    assert {dtype for dtype, _, _ in scoring.seen} == {torch.float32}


@pytest.mark.parametrize(("size", "width"), [(1, 128), (96, 128), (256, 64), (300, 128)])
def test_the_factor_solves_as_lapack_does(size, width):
    draws = torch.Generator().manual_seed(size)
    x, right = torch.randn(2 * size, size, generator=draws), torch.randn(size, 7, generator=draws)
    matrix = x.T @ x / size + 0.1 * torch.eye(size)
    factor = Cholesky.of(matrix.clone(), width)
    upper = torch.linalg.cholesky(matrix.double().flip(0, 1)).flip(0, 1)
    assert not factor.has_failed
    for ours, theirs in ((factor.solve, matrix.double()), (factor.half_solve, upper)):
        expected = torch.linalg.solve(theirs, right.double()).float()
        torch.testing.assert_close(ours(right.clone()), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(factor.inverse(), matrix.double().inverse().float(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("place", [0, 100, 299])
def test_the_factor_tells_of_a_matrix_that_is_not_positive_definite(place):
    matrix = torch.eye(300)
    matrix[place, place] = -1
    assert Cholesky.of(matrix, 128).has_failed


@pytest.mark.parametrize("scheme", ["nvfp4_w4a16", "int"])
def test_admm_loses_nothing_by_its_steps_in_bfloat16(processor, scheme):
    draws = torch.Generator().manual_seed(0)
    weight, mixing = torch.randn(128, 256, generator=draws), torch.randn(256, 256, generator=draws)
    x = torch.randn(2048, 256, generator=draws) * torch.logspace(0, -2, 256) @ mixing
    x[:, :4] *= 30
    errors = []
    for features in (ICE_LAKE, ZEN_4):
        processor(features)
        rounded = calibrators.encode(weight, scheme=scheme, calibrator="admm", inputs=x).dequantize()
        errors.append((x @ (rounded - weight).T).square().sum().item())
    assert errors[1] == pytest.approx(errors[0], rel=0.02) and errors[1] != errors[0]


@pytest.mark.parametrize("scheme", ["iq2_xs", "q4_k", "q8_0"])
def test_descent_makes_up_for_earlier_errors_as_well_in_bfloat16(processor, scheme):
    draws = torch.Generator().manual_seed(0)
    weight, mixing, earlier = (torch.randn(rows, 512, generator=draws) for rows in (128, 512, 128))
    x = torch.randn(3, 2048, 512, generator=draws) * torch.logspace(0, -2, 512) @ mixing
    x[..., :4] *= 30
    (seen, held_out, unseen), owed = x, x @ earlier.T * 0.1
    guide = Guide(residual=(owed.mT @ x / 2048)[:2])
    errors = []
    for features in (ICE_LAKE, ZEN_4):
        processor(features)
        inputs = Guided.by(guide, Moments.of(seen), Moments.of(held_out))
        rounded = pick(weight, get_scheme(scheme), Descent(), None, inputs).dequantize()
        errors.append((unseen @ (rounded - weight).T - owed[2]).square().sum().item())
    assert errors[1] == pytest.approx(errors[0], rel=0.03) and errors[1] != errors[0]
