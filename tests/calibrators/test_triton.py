"""As much of the GPU path as can be tested without one.

Triton chooses between its compiler and its interpreter when it is imported, so each gets a process of its own.
"""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from calibrators import encode
from calibrators.formats import get_scheme
from calibrators.kernels import gpu
from calibrators.numerics import references_only
from tests.calibrators.samples import assert_same_bytes, matrix
from tests.gpu.pretend import pretend_gpu

ROOT = Path(__file__).parents[2]
TRITON = Path(sys.prefix) / "triton"  # see tests/gpu/gpu.mk
KERNELS = "calibrators.kernels.cuda.nvfp4"

needs_triton = pytest.mark.skipif(
    not (TRITON.exists() or find_spec("triton")), reason="needs Triton, which `make test` installs on Linux"
)


def python(*arguments, **environment):
    environment = os.environ | {"PYTHONPATH": str(TRITON), "CUDA_VISIBLE_DEVICES": ""} | environment
    done = subprocess.run([sys.executable, *arguments], env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@needs_triton
def test_the_kernels_and_calibrators_pass_their_gpu_tests_in_the_interpreter():
    files = "tests/gpu/test_kernels.py", "tests/gpu/test_calibrators.py"
    report = python("-m", "pytest", "-q", "--confcutdir=tests/gpu", *files, PRETEND_GPU="1", TRITON_INTERPRET="1")
    assert "skipped" not in report


@needs_triton
def test_the_kernels_compile_for_sm_90_with_exact_arithmetic(tmp_path):
    built = json.loads(python("-m", "tests.gpu.compile", TRITON_CACHE_DIR=str(tmp_path), TRITON_INTERPRET="0"))
    assert {kernel["name"] for kernel in built} == {
        "_search",
        "_weighted_search",
        "_simulate",
        "_round_block",
        "_round_panel",
        "_stored_steps",
        "_best",
        "_nearest",
    }
    for kernel in built:
        assert kernel["bytes"] and {"add.rn.f32", "mul.rn.f32", "div.rn.f32"} <= set(kernel["instructions"])
        # What the interpreter cannot show: fused, approximate or subnormal-flushing instructions.
        words = {word for instruction in kernel["instructions"] for word in instruction.split(".")}
        assert not words & {"fma", "mad", "approx", "full", "ftz"}


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setattr(gpu, "_checked", set())
    monkeypatch.setattr(gpu, "_given_up", {})
    with pretend_gpu() as mode:
        yield mode


def sweep(weight, tensor_scale, lowest_code):
    return get_scheme("nvfp4").weights._sweep(weight, tensor_scale)


def unbuildable(weight, tensor_scale, lowest_code):
    raise subprocess.SubprocessError("x = 1\n" * 500 + "ptxas is missing")


def one_scale_off(weight, tensor_scale, lowest_code):
    scales = sweep(weight, tensor_scale, lowest_code)
    scales.view(torch.uint8)[-1, -1] ^= 1
    return scales


def search(weight):
    return encode(weight, scheme="nvfp4", calibrator="mse").scales.cpu()


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (None, "could not be built.*ModuleNotFoundError.*triton"),
        (unbuildable, "could not be built.*SubprocessError.*ptxas is missing"),
        (one_scale_off, "differs from its reference on cuda:0"),
    ],
)
def test_a_faulty_kernel_gives_way_to_torch_with_one_warning(cuda, monkeypatch, kernel, cause):
    if kernel:
        monkeypatch.setitem(sys.modules, KERNELS, SimpleNamespace(search=kernel))
    else:
        monkeypatch.delitem(sys.modules, KERNELS, raising=False)
        monkeypatch.setitem(sys.modules, "triton", None)
    weight = matrix("normal", 4, 32)
    with pytest.warns(RuntimeWarning, match=f"NVFP4 scale search {cause}") as caught:
        first, second = search(weight.cuda()), search(weight.cuda())
    assert gpu.fallbacks() == [str(warning.message) for warning in caught]
    assert len(caught) == 1 and len(gpu.fallbacks()[0]) < 400
    with references_only():
        assert_same_bytes(first, search(weight))
    assert_same_bytes(second, first)


def test_a_sound_kernel_is_checked_once_for_each_build(cuda, monkeypatch):
    shapes = []
    kernel = SimpleNamespace(search=lambda x, *rest, **settings: shapes.append(x.shape) or sweep(x, *rest, **settings))
    monkeypatch.setitem(sys.modules, KERNELS, kernel)
    for dtype in (torch.float32, torch.float32, torch.bfloat16):
        search(matrix("normal", 4, 32, dtype=dtype).cuda())
    assert [shape == (4, 32) for shape in shapes] == [False, True, True, False, True]
    assert not gpu.fallbacks()


def test_running_out_of_memory_is_not_blamed_on_the_kernel(cuda, monkeypatch):
    def exhausted(*arguments, **settings):
        raise torch.OutOfMemoryError

    monkeypatch.setitem(sys.modules, KERNELS, SimpleNamespace(search=exhausted))
    with pytest.raises(torch.OutOfMemoryError):
        search(matrix("normal", 4, 32).cuda())
    assert not gpu.fallbacks()


@pytest.mark.parametrize("calibrator", ["mse", "hessian", "gptq"])
@pytest.mark.parametrize("scheme", [{"scheme": "nvfp4"}, {"scheme": "int", "variant": "mlx"}], ids=str)
def test_a_wider_matrix_waits_no_more_often_for_the_gpu(cuda, scheme, calibrator):
    waits = []
    for width in (64, 128):
        weight, inputs = matrix("normal", 4, width).cuda(), matrix("normal", 50, width).cuda()
        cuda.waits = 0
        with references_only():
            encode(weight, **scheme, calibrator=calibrator, inputs=inputs)
        waits.append(cuda.waits)
    assert 0 < waits[0] == waits[1] < 12


def test_the_pretend_gpu_refuses_what_cuda_refuses(cuda):
    here, there = torch.ones(3), torch.ones(3, device="cuda")
    assert (there[torch.tensor([0])] * here.sum()).is_cuda and here.copy_(there).is_cpu
    for mistake in (lambda: here + there, lambda: torch.cat([there, here]), lambda: here[there > 0], there.numpy):
        with pytest.raises((RuntimeError, TypeError), match="pretend GPU"):
            mistake()
