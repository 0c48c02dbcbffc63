"""MLX's number formats, against `mx.quantize` and against their torch references."""

import pytest
import torch

from calibrators import encode
from calibrators.formats import get_scheme
from calibrators.numerics import references_only
from tests.calibrators.samples import DTYPES, KINDS, assert_same_bytes, assert_same_values, matrix, raw, tile_errors

FLOAT_MODES = [get_scheme(name, variant="mlx") for name in ("nvfp4", "mxfp4", "mxfp8")]
WIDTHS = ((2, 32), (3, 64), (4, 64), (5, 128), (6, 32), (8, 64))
MODES = FLOAT_MODES + [get_scheme("int", variant="mlx", bits=bits, group_size=group) for bits, group in WIDTHS]
every_mode = pytest.mark.parametrize("scheme", MODES, ids=lambda scheme: scheme.label)


def corner_cases(dtype):
    rows = [matrix(kind, 3, 384, seed, dtype) for seed, kind in enumerate(KINDS)]
    return torch.cat([*rows, torch.zeros(1, 384, dtype=dtype), torch.full((1, 384), 0.3, dtype=dtype), rows[0] + 1])


@every_mode
@pytest.mark.parametrize("dtype", DTYPES)
def test_max_gives_the_bytes_of_mlx(scheme, dtype):
    mx = pytest.importorskip("mlx.core")
    weight = corner_cases(dtype)
    if dtype == torch.float16 and scheme.name.startswith("mx"):
        # MLX encodes these in the weight's dtype, and differs where a scale or a quotient underflows float16.
        peaks = scheme.weights.tiles(weight).abs().amax(-1, keepdim=True)
        weight = (scheme.weights.tiles(weight) * ((peaks > 448 * 2.0**-14) & (peaks < 6))).flatten(1)
    how = {"mode": "affine" if scheme.name == "int" else scheme.name, "bits": scheme.bits, "group_size": scheme.block}
    given = mx.array(weight.float().numpy()).astype(getattr(mx, str(dtype).removeprefix("torch.")))
    theirs = mx.quantize(given, **how)
    ours = encode(weight, scheme=scheme)
    for mine, other in zip([t for t in (ours.codes, ours.scales, ours.offsets) if t is not None], theirs, strict=True):
        assert raw(mine).tolist() == other.view(mx.uint8).flatten().tolist()
    widened = [part.astype(mx.float32) if scheme.name == "int" else part for part in theirs[1:]]
    assert_same_values(
        ours.dequantize(), torch.tensor(mx.dequantize(theirs[0], *widened, **how, dtype=mx.float32).tolist())
    )


@every_mode
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("calibrator", ["max", "mse"])
def test_kernels_give_the_bytes_of_the_references(scheme, dtype, calibrator):
    weight = corner_cases(dtype)
    fast = encode(weight, scheme=scheme, calibrator=calibrator)
    with references_only():
        slow = encode(weight, scheme=scheme, calibrator=calibrator)
        decoded = slow.dequantize()
    for field in scheme.weights.layout(weight.shape):
        assert_same_bytes(getattr(fast, field), getattr(slow, field))
    assert_same_values(fast.dequantize(), decoded)
    assert decoded.isfinite().all()


@every_mode
@pytest.mark.parametrize("dtype", DTYPES)
def test_mse_makes_no_group_worse(scheme, dtype):
    weight = corner_cases(dtype)
    plain, searched = (tile_errors(encode(weight, scheme=scheme, calibrator=name), weight) for name in ("max", "mse"))
    float_rounding = scheme.weights.tiles(weight.double()).square().sum(-1) * 1e-12
    assert (searched <= plain * 1.001 + float_rounding).all()


@pytest.mark.parametrize("scheme", [mode for mode in MODES if mode.name != "mxfp8"], ids=lambda scheme: scheme.label)
def test_mse_lowers_the_error(scheme):
    weight = matrix("normal", 64, 512, dtype=torch.bfloat16)
    plain, searched = (tile_errors(encode(weight, scheme=scheme, calibrator=name), weight) for name in ("max", "mse"))
    assert searched.sum() < 0.96 * plain.sum()


@every_mode
def test_a_calibrator_can_treat_scales_as_opaque(scheme):
    weight = matrix("normal", 5, 256, dtype=torch.bfloat16)
    tiles = scheme.weights.tiles(weight.float())
    search = scheme.weights.search(weight, 1.0)
    for scales in search.candidates(tiles, (slice(None), slice(None))):
        packed = scheme.weights.decode(search.pack(weight, scales), weight.shape, torch.float32)
        assert_same_values(search.nearest(tiles, scales).flatten(1), packed)


def test_the_variant_is_an_option_of_encode():
    weight = matrix("normal", 4, 64)
    assert encode(weight, scheme="nvfp4", variant="mlx").tensor_scale is None
    assert encode(weight, scheme="int", variant="mlx", bits=3).offsets.shape == (4, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "fp8"}, "MLX has no fp8"),
        ({"scheme": "int", "bits": 7}, "2, 3, 4, 5, 6, 8"),
        ({"scheme": "int", "group_size": 16}, "32, 64, 128"),
        ({"scheme": "int", "variant": "gguf"}, "only variant"),
    ],
)
def test_what_mlx_lacks_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        encode(torch.ones(2, 64), **{"variant": "mlx"} | options)
