"""A panel of any format is rounded in one call, so a solve's launches hardly grow with its columns."""

from functools import cache

import pytest
import torch

from calibrators.formats import get_scheme
from calibrators.kernels import gpu
from calibrators.numerics import diagonal_blocks, references_only
from calibrators.solvers import feedback
from calibrators.solvers.admm import Admm
from calibrators.solvers.gptq import Gptq
from calibrators.solvers.moments import Moments
from tests.calibrators.samples import RULED, assert_same_values, matrix, panel_results
from tests.counts import Launches
from tests.gpu.pretend import pretend_gpu

WIDTH = 1024
FITTED = ["nvfp4", "mxfp4", "mxfp8", "int", "int8", "w4a8", "fp8_dynamic", "fp8_block", "q8_0", "iq4_nl", "iq4_xs"]
FITTED += [f"q{bits}_k" for bits in range(2, 7)]


@pytest.mark.parametrize("scheme", RULED, ids=lambda scheme: scheme.weights.label)
def test_the_cpus_kernels_give_the_references_bits(scheme):
    by_kernel = panel_results(scheme, "cpu", rows=3)
    with references_only():
        assert_same_values(by_kernel, panel_results(scheme, "cpu", rows=3))


def launches_a_column(monkeypatch, scheme, calibrator, tokens=3 * WIDTH):
    """Count for a 4096 x 4096 matrix, which is one slab. Here it has few rows, and panels a quarter as wide."""

    def launch(kernel, reference, *given, **settings):
        # A kernel's wrapper first copies what is not contiguous.
        after = launches.count + 1 + sum(not part.is_contiguous() for part in given if isinstance(part, torch.Tensor))
        result = unrounded.get(kernel, reference)(*given)
        launches.count = after
        return result

    # No count depends on the values, and the references take long.
    unrounded = {
        gpu.round_panel: lambda panel, factor, units, old: (panel, panel * 0, units[:2].clone()),
        gpu.best_steps: lambda weight, energy, steps, offsets: ((steps[0] * 0).long(), steps[0], steps[0] * 0),
    }
    monkeypatch.setattr(feedback, "_PANEL_IN_ONE_LAUNCH", feedback._PANEL_IN_ONE_LAUNCH * WIDTH // 4096)
    monkeypatch.setattr(gpu._Kernel, "__call__", launch)
    with pretend_gpu(), references_only():
        weight, inputs = matrix("normal", 2, WIDTH, dtype=torch.bfloat16).cuda(), moments(tokens)
        for _ in range(2):  # the first factors the Hessian, which a fused group shares
            with Launches() as launches:
                calibrator.encode(weight, scheme, 1.0, inputs)
    return launches.count / 4096


@cache
def moments(tokens):
    return Moments.of(matrix("normal", tokens, WIDTH, 1).cuda())


@pytest.mark.parametrize("name", FITTED)
def test_gptq_launches_under_a_tenth_of_a_kernel_for_each_column(monkeypatch, name):
    assert 0 < launches_a_column(monkeypatch, get_scheme(name), Gptq(shifts_rows=True)) < 0.1


@pytest.mark.parametrize(
    ("name", "most"), [("nvfp4", 0.1), ("int", 0.1), ("mxfp4", 0.1), ("fp8_dynamic", 0.1), ("q4_k", 0.25)]
)
def test_admm_adds_only_passes_over_the_whole_matrix(monkeypatch, name, most):
    assert launches_a_column(monkeypatch, get_scheme(name), Admm()) < most


@pytest.mark.parametrize("name", ["nvfp4", "int", "q4_k", "iq4_xs"])
def test_the_pass_of_descent_that_few_tokens_get_goes_by_panels_too(monkeypatch, name):
    assert launches_a_column(monkeypatch, get_scheme(name), Admm(), tokens=WIDTH // 2) < 0.1


@pytest.mark.parametrize("name", ["nvfp4", "q4_k"])
def test_improving_a_panel_at_once_is_improving_each_block_in_turn(name):
    torch.manual_seed(0)
    weight, inputs = matrix("normal", 20, 256), torch.randn(300, 256)
    search, hessian = get_scheme(name).weights.search(weight, 0.1), inputs.T @ inputs / 300
    size, places, target = search.size, torch.arange(256 // search.size), weight.T.contiguous()
    start, _, scales = feedback.round_panel(target.clone(), torch.eye(256), search, places)
    inverses = torch.linalg.inv(diagonal_blocks(hessian, size))
    uppers = torch.linalg.cholesky(inverses, upper=True)

    def improved(count):
        columns, chosen = start.clone(), scales.clone()
        for first in range(0, len(places), count):
            blocks, span = slice(first, first + count), slice(first * size, (first + count) * size)
            given = hessian[span] @ (columns - target), hessian[span, span], (inverses[blocks], uppers[blocks])
            feedback.improve_panel(columns[span], chosen[blocks], *given, search, places[blocks])
        assert torch.equal(search.nearest(tiles := columns.T.unflatten(1, (-1, size)), chosen.transpose(0, 1)), tiles)
        return (hessian @ (columns - target) * (columns - target)).sum(0)

    at_once, in_turn = improved(len(places)), improved(1)
    assert (at_once < (hessian @ (start - target) * (start - target)).sum(0)).all()
    torch.testing.assert_close(at_once, in_turn, rtol=1e-4, atol=0)
