"""llama.cpp's types, against the `gguf` package's decoder and encoders."""

import pickle

import gguf
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from calibrators import encode
from calibrators.formats import get_scheme
from calibrators.formats.ggml import TYPES
from calibrators.numerics import references_only
from quantize.formats.gguf import blocks
from tests.calibrators.samples import DTYPES, KINDS, SEEDS, assert_same_bytes, assert_same_values, matrix, quick
from tests.calibrators.test_gptq import error, problem

ALL = {name: get_scheme(name) for name in (*TYPES, "mxfp4", "f16")} | {"nvfp4": blocks.NVFP4}


def their_values(name, rows):
    return torch.from_numpy(gguf.dequantize(rows.numpy(), gguf.GGMLQuantizationType[name.upper()]))


@pytest.mark.parametrize("name", ALL)
@quick(8)
@given(
    kind=st.sampled_from(KINDS),
    dtype=st.sampled_from(DTYPES),
    seed=SEEDS,
    calibrator=st.sampled_from(["max", "mse", "imatrix", "hessian", "gptq"]),
)
def test_gguf_decodes_our_blocks_to_our_values(name, kind, dtype, seed, calibrator):
    weight, inputs = matrix(kind, 5, 512, seed, dtype), matrix("heavy_tails", 40, 512, seed)
    ours = encode(weight, scheme=ALL[name], calibrator="max" if name == "f16" else calibrator, inputs=inputs)
    rows = blocks.to_rows(ours)
    assert ours.dequantize().isfinite().all() and rows.nbytes == ALL[name].weights.nbytes((5, 512))
    assert_same_values(their_values(name, rows), ours.dequantize())


@pytest.mark.parametrize("name", ALL)
@quick(5)
@given(seed=SEEDS)
def test_we_decode_any_bytes_as_gguf_does(name, seed):
    shape = (3, ALL[name].weights.nbytes((1, 512)))
    rows = torch.randint(256, shape, generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)
    if name == "nvfp4":  # its scales have no sign and no NaN
        rows.view(3, -1, 36)[..., :4] %= 127
    if name == "mxfp4":  # the largest overflow, and 255 is NaN
        rows.view(3, -1, 17)[..., 0] %= 250
    assert_same_values(blocks.from_rows(ALL[name], (3, 512), rows, None).dequantize(), their_values(name, rows))


@pytest.mark.parametrize("name", ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1"])
def test_max_leaves_the_error_of_llama_cpps_own_rounding(name):
    weight = matrix("normal", 64, 256)
    theirs = their_values(
        name, torch.from_numpy(gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType[name.upper()]))
    )
    ours = encode(weight, scheme=name).dequantize()
    assert (ours - weight).norm().item() == pytest.approx((theirs - weight).norm().item(), rel=2e-3)


@pytest.mark.parametrize("name", TYPES)
def test_each_calibrator_beats_the_one_before(name):
    weight, seen, unseen = problem(width=256, tokens=2000)
    made = {
        one: encode(weight, scheme=name, calibrator=one, inputs=seen)
        for one in ("max", "mse", "imatrix", "hessian", "gptq")
    }
    assert (made["mse"].dequantize() - weight).norm() < 0.98 * (made["max"].dequantize() - weight).norm()
    _, mse, imatrix, hessian, gptq = (error(weight, one, unseen) for one in made.values())
    assert max(imatrix, hessian) < 0.95 * mse and gptq < 0.85 * min(imatrix, hessian)


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("calibrator", ["mse", "imatrix", "gptq"])
def test_the_kernels_give_the_references_bytes(name, calibrator):
    weight, inputs = matrix("heavy_tails", 19, 256, 1), matrix("heavy_tails", 50, 256, 2)
    ours = encode(weight, scheme=name, calibrator=calibrator, inputs=inputs)
    with references_only():
        assert_same_bytes(ours.codes, encode(weight, scheme=name, calibrator=calibrator, inputs=inputs).codes)


@pytest.mark.parametrize("name", TYPES)
def test_zeros_stay_near_zero_and_too_large_a_weight_is_refused(name):
    assert encode(torch.zeros(2, 256), scheme=name, calibrator="mse").dequantize().abs().max() < 1e-5
    with pytest.raises(ValueError, match="float16 scales"):
        encode(torch.full((2, 256), 1e6), scheme=name)


@pytest.mark.parametrize("calibrator", ["max", "gptq"])
def test_blocks_run_along_the_heads_as_they_are_stored(calibrator):
    weight, inputs, _ = problem(rows=4, width=512, tokens=600)
    scheme = pickle.loads(pickle.dumps(get_scheme("q4_k", heads=(2, 4))))
    ours = encode(weight, scheme=scheme, calibrator=calibrator, inputs=inputs)
    as_stored = ours.dequantize().view(4, 2, 4, 64).transpose(1, 2).flatten(1)
    assert_same_values(their_values("q4_k", ours.codes), as_stored)
    assert (ours.dequantize() - weight).norm() < 0.2 * weight.norm()
