"""Seeded matrices that reach the corners of the formats, and exact comparisons."""

from dataclasses import replace

import torch
from hypothesis import settings
from hypothesis import strategies as st

from calibrators.formats import SCHEMES, get_scheme
from calibrators.formats.ggml import FORMATS
from calibrators.solvers.feedback import improve_panel, round_panel

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
VARIANTS = [
    *(get_scheme(name) for name in SCHEMES if name not in FORMATS),  # those have tests of their own
    get_scheme("nvfp4", scale_floor=True),
    get_scheme("int", bits=8, group_size=8),
    get_scheme("int", bits=4, group_size=24),
    get_scheme("int", bits=3, group_size=64),
]
# One for each way in which a `Rule` is used.
RULED = [
    *map(get_scheme, ("nvfp4", "mxfp4", "w4a8", "fp8_dynamic", "q8_0", "q4_1", "q3_k", "q4_k", "iq4_xs")),
    get_scheme("nvfp4", variant="mlx", scale_floor=True),
    get_scheme("int", group_size=24),
    get_scheme("int", symmetric=False),
    get_scheme("int", variant="mlx"),
]
KINDS = ["normal", "heavy_tails", "wide_range", "sparse", "ties", "tiny"]
SEEDS = st.integers(0, 2**31)


def quick(examples):
    return settings(max_examples=examples, deadline=None, derandomize=True, database=None)


def matrix(kind, rows, cols, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, cols, generator=generator) * 0.02
    uniform = torch.rand(rows, cols, generator=generator)
    for_each_block = uniform[:, ::16].repeat_interleave(16, 1)[:, :cols]
    if kind == "heavy_tails":
        x = x / (uniform + 1e-3)
    elif kind == "wide_range":  # block scales from 448 down through the subnormals to nothing
        x = x * 2.0 ** (8 - 26 * for_each_block)
    elif kind == "sparse":
        x = x * (uniform < 0.1)
    elif kind == "ties":  # power-of-two scales, and values midway between grid points
        x = (x * 400).round().clamp(-24, 24) / 4 * 2.0 ** (8 - 20 * for_each_block).round()
        x[0, 0] = 2688
    elif kind == "tiny":
        x = x * 10.0 ** -(3 + seed % 40)
    return x.to(dtype)


def panel_results(scheme, device, rows, size=None, blocks=3):
    """Round a panel of every kind of row, and then improve it. Return all that either step gives, on the CPU."""
    generator = torch.Generator().manual_seed(2)
    weight = torch.cat([matrix(kind, rows, 768, 5, torch.bfloat16) for kind in KINDS]).clamp(-50, 50)
    weight[1] = 0
    search = scheme.weights.search(weight, 75)
    search = replace(search, size=size or search.size, units=search.units.to(device))
    width, places = blocks * search.size, torch.tensor([4, 0, 5][:blocks], device=device)
    whole = torch.randn(width + 8, width + 8, generator=generator).triu(1) / width
    factor = (whole + (torch.rand(width + 8, generator=generator) + 0.5).diag()).to(device)[8:, 8:]
    panel = weight[:, :width].T.float().contiguous().to(device)
    tried = search.candidates(tiles := panel.T.unflatten(1, (blocks, -1)), (slice(None), places))
    nearest = search.nearest(tiles, tried[-1])
    rounded, errors, scales = round_panel(panel.clone(), factor, search, places)
    better, better_scales, own = rounded.clone(), scales.clone(), factor[: search.size, : search.size]
    halves = torch.eye(search.size, device=device).expand(blocks, -1, -1) / 2  # products with these are exact
    slopes = (rounded - panel) * 3
    changes = improve_panel(better, better_scales, slopes, factor, (halves, own.expand_as(halves)), search, places)
    assert 0 < (changes != 0).sum() < changes.numel()
    return [part.cpu() for part in (tried, nearest, rounded, errors, scales, better, better_scales, changes)]


def raw(tensor):
    return tensor.reshape(-1).view(torch.uint8)


def assert_same_bytes(a, b):
    assert (a.dtype, a.shape) == (b.dtype, b.shape)
    assert torch.equal(raw(a), raw(b))


def assert_same_encoding(a, b):
    assert_same_bytes(a.scales, b.scales)
    assert_same_bytes(a.codes, b.codes)
    assert a.tensor_scale == b.tensor_scale


def assert_same_values(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)


def tile_errors(quantized, weight):
    return quantized.scheme.weights.tiles(quantized.dequantize().double() - weight.double()).square().sum(-1)
