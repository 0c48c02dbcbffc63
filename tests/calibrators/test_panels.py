"""A panel of any format is rounded in one call, so a solve's launches hardly grow with its columns."""

from functools import cache

import pytest
import torch

from calibrators.kernels import gpu
from calibrators.numerics import references_only
from calibrators.solvers import feedback
from calibrators.solvers.admm import Admm
from calibrators.solvers.gptq import Gptq
from calibrators.solvers.moments import Moments
from tests.calibrators.samples import RULED, assert_same_values, matrix, panel_results
from tests.counts import Launches
from tests.gpu.pretend import pretend_gpu

WIDTH = 1024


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
