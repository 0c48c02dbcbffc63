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


CODEBOOKS = [name for name, kind in TYPES.items() if kind.element.vector > 1]


def their_values(name, rows):
    if name == "q2_0":  # newer than the package. tests/engines/llama holds it to llama.cpp itself
        d, codes = rows.unflatten(1, (-1, 18)).split([2, 16], -1)
        levels = (codes[..., None] >> torch.arange(0, 8, 2) & 3).flatten(2)
        return (d.contiguous().view(torch.float16).float() * (levels - 1)).flatten(1)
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


@pytest.mark.parametrize("name", CODEBOOKS)
@pytest.mark.parametrize("calibrator", ["mse", "gptq", "admm", "descent"])
def test_a_codebooks_kernel_does_what_its_batched_products_do(name, calibrator):
    """Their sums run in different orders, so a near tie may go either way, and the rest of that row with it."""
    weight, seen, unseen = problem(rows=19, width=256, tokens=700)
    options = {"scheme": name, "calibrator": calibrator, "inputs": seen} | (
        {"steps": 3} if calibrator == "admm" else {}
    )
    ours = encode(weight, **options)
    with references_only():
        reference = encode(weight, **options)
    assert (ours.codes == reference.codes).all(1).sum() >= 17
    assert 0.98 < error(weight, ours, unseen) / error(weight, reference, unseen) < 1.02


@pytest.mark.parametrize("name", CODEBOOKS)
def test_the_near_entries_are_almost_as_good_as_the_whole_codebook(name):
    weight, kind = matrix("normal", 16, 256, 3).float(), TYPES[name]
    search = get_scheme(name).weights.search(weight, 9.0)
    steps = search.least_error(weight)
    ours = search.nearest(weight.unflatten(1, (-1, kind.run)), steps).flatten(1)
    book, length = kind.element.on(weight.device), kind.element.length
    sizes = steps.abs().repeat_interleave(kind.run, 1)
    wanted, found = ((x / sizes).view(-1, 1, length) for x in (weight, ours))
    entries = book.levels[book.entries]
    # Every entry, with the signs or the shift that were chosen.
    tried = entries + (found - found.round()) if name.startswith("iq1") else entries * found.sign()
    least = (tried - wanted).square().sum(-1).amin(1).sum()
    assert least <= (found - wanted).square().sum() * 1.0001 < 1.02 * least


@pytest.mark.parametrize("name", [name for name in TYPES if name not in CODEBOOKS])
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
