"""A panel of any format is rounded in one call, so a solve's launches hardly grow with its columns."""

import pytest
import torch

from calibrators.numerics import references_only
from tests.calibrators.samples import RULED, assert_same_values, panel_results


@pytest.mark.parametrize("scheme", RULED, ids=lambda scheme: scheme.weights.label)
def test_the_cpus_kernels_give_the_references_bits(scheme):
    by_kernel = panel_results(scheme, "cpu", rows=3)
    with references_only():
        assert_same_values(by_kernel, panel_results(scheme, "cpu", rows=3))
