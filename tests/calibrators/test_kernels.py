"""Each kernel gives the bytes of its torch reference, whatever the threads or the instruction set."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from calibrators import Quantized, encode
from calibrators.formats import get_scheme
from calibrators.kernels import launch, product
from calibrators.kernels.magnitude import largest_magnitude
from calibrators.numerics import references_only
from tests.calibrators.samples import (
    DTYPES,
    KINDS,
    SEEDS,
    VARIANTS,
    assert_same_bytes,
    assert_same_encoding,
    assert_same_values,
    matrix,
    quick,
)

CASES = {"kind": st.sampled_from(KINDS), "dtype": st.sampled_from(DTYPES), "seed": SEEDS}
ROOT = Path(__file__).parents[2]


def shape_for(scheme, seed):
    if scheme.name in ("fp8", "fp8_block"):
        return 1 + seed % 150, 1 + seed % 293
    return 1 + seed % 37, scheme.block * (1 + seed % 7)


@pytest.mark.parametrize("calibrator", ["max", "mse"])
@pytest.mark.parametrize("scheme", VARIANTS, ids=str)
@quick(15)
@given(**CASES)
def test_encoding_and_decoding_equal_the_reference(scheme, calibrator, kind, dtype, seed):
    weight = matrix(kind, *shape_for(scheme, seed), seed, dtype)
    fast = encode(weight, scheme=scheme, calibrator=calibrator)
    with references_only():
        slow = encode(weight, scheme=scheme, calibrator=calibrator)
        decoded = slow.dequantize(dtype)
    assert_same_encoding(fast, slow)
    assert_same_bytes(fast.dequantize(dtype), decoded)


@pytest.mark.parametrize("floor", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_the_bounded_search_picks_the_scales_of_the_full_sweep(kind, floor):
    weight = matrix(kind, 128, 512, 7, torch.bfloat16)
    options = {"scheme": "nvfp4", "calibrator": "mse", "scale_floor": floor}
    fast = encode(weight, **options)
    with references_only():
        assert_same_encoding(fast, encode(weight, **options))


@pytest.mark.parametrize("name", ["nvfp4", "fp8", "fp8_block", "mxfp8"])
@quick(40)
@given(**CASES, headroom=st.sampled_from([0.1, 1, 50]), poison=st.sampled_from([0.0, torch.nan, -torch.inf]))
def test_simulated_activations_equal_the_reference(name, kind, dtype, seed, headroom, poison):
    scheme = get_scheme(name)
    x = matrix(kind, *shape_for(scheme, seed), seed, dtype)
    scale = scheme.input_scale(largest_magnitude(x) * headroom).item() if scheme.activations == "static" else None
    x[-1, -1] = poison
    fast = scheme.simulate_input(x, scale)
    with references_only():
        assert_same_values(fast, scheme.simulate_input(x, scale))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_pair_of_nvfp4_code_and_scale_bytes_decodes_as_the_reference(dtype):
    every = torch.arange(256).byte()
    scales = every[:, None].expand(256, 32).view(torch.float8_e4m3fn)
    for tensor_scale in (3e-7, 1.0, 30.0):  # float16 results that are subnormal, ordinary and infinite
        stored = Quantized(get_scheme("nvfp4"), (256, 512), every.expand(256, 256), scales, torch.tensor(tensor_scale))
        fast = stored.dequantize(dtype)
        with references_only():
            assert_same_values(fast, stored.dequantize(dtype))


def test_every_fp8_byte_decodes_as_torch_does():
    codes = torch.arange(256).byte().view(torch.float8_e4m3fn).view(2, 128)
    assert_same_values(Quantized(get_scheme("fp8"), (2, 128), codes, torch.tensor(1.0)).dequantize(), codes.float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_is_read_and_rounded_as_torch_does(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    values = values[values.isfinite()][None]
    codes = get_scheme("fp8").pack(values, torch.tensor(1.0), None).codes
    assert_same_bytes(codes, values.float().clamp(-448, 448).to(torch.float8_e4m3fn))


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("scheme", VARIANTS, ids=str)
def test_threads_and_slab_sizes_do_not_change_the_bytes(scheme, threads, monkeypatch):
    weight = matrix("heavy_tails", 261, 384, dtype=torch.bfloat16)
    threads(1)
    alone = encode(weight, scheme=scheme, calibrator="mse")
    decoded = alone.dequantize()
    threads(3)
    monkeypatch.setattr("calibrators.formats.weights._LARGE_SLAB", 50_000)
    monkeypatch.setattr("calibrators.formats.weights._CACHED_SLAB", 50_000)
    assert_same_encoding(alone, encode(weight, scheme=scheme, calibrator="mse"))
    assert_same_bytes(alone.dequantize(), decoded)


def test_a_torch_without_openmp_gets_the_same_bytes(threads, monkeypatch):
    weight = matrix("normal", 300, 512)
    expected = encode(weight, scheme="nvfp4", calibrator="mse")
    threads(2)
    monkeypatch.setattr(launch, "_openmp_parallel", lambda: None)
    assert_same_encoding(encode(weight, scheme="nvfp4", calibrator="mse"), expected)


def test_a_baseline_cpu_with_nowhere_to_cache_gets_the_same_bytes(tmp_path):
    weight = matrix("wide_range", 64, 256, dtype=torch.bfloat16)
    torch.save(weight, tmp_path / "in.pt")
    script = """
import sys, torch, calibrators
from numba.core import caching
caching.CacheImpl._locator_classes = []  # what numba is left with when no folder can be written
q = calibrators.encode(torch.load(sys.argv[1]), scheme="nvfp4", calibrator="mse")
torch.save((q.codes, q.scales), sys.argv[2])
"""
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-c", script, tmp_path / "in.pt", tmp_path / "out.pt"]
    subprocess.run(command, env=environment, cwd=ROOT, check=True)
    assert not (tmp_path / "cache").exists()
    codes, scales = torch.load(tmp_path / "out.pt")
    here = encode(weight, scheme="nvfp4", calibrator="mse")
    assert_same_bytes(codes, here.codes)
    assert_same_bytes(scales, here.scales)


def test_planning_imports_no_compiler():
    script = """
import sys, calibrators.registry
from calibrators.formats import SCHEMES, get_scheme
[get_scheme(name).weights.nbytes((256, 256)) for name in SCHEMES]
sys.exit(bool({"numba", "quantize", "transformers", "hydra"} & sys.modules.keys()))
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@quick(100)
@given(st.integers(0, 10), st.sampled_from([4, 6, 2048]), st.sampled_from([16, 24, 80]), st.sampled_from(DTYPES), SEEDS)
def test_a_few_tokens_times_a_matrix_is_the_product(tokens, rows, columns, dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    x, weight = (torch.randn(count, columns, generator=generator) for count in (tokens, rows))
    expected = (x.double() @ weight.to(dtype).double().T).float()
    torch.testing.assert_close(product.linear(x, weight.to(dtype)), expected, atol=1e-4, rtol=0)
