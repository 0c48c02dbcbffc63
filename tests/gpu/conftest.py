"""These tests use device "cuda". With PRETEND_GPU=1 they get a pretend one, and Triton's interpreter."""

import os
from contextvars import ContextVar

import pytest
import torch

from calibrators import numerics
from calibrators.kernels import gpu
from tests.gpu.pretend import pretend_gpu


@pytest.fixture(autouse=True)
def cuda(request, monkeypatch):
    if os.environ.get("PRETEND_GPU"):
        if request.path.name != "test_kernels.py":  # the interpreter is too slow for whole matrices
            monkeypatch.setattr(numerics, "_references_only", ContextVar("references_only", default=True))
        with pretend_gpu():
            yield
    elif torch.cuda.is_available():
        yield
    else:
        pytest.skip("needs a CUDA GPU")
    assert not gpu.fallbacks()
