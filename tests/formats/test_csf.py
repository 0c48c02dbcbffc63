"""Packed NVFP4 block scales: the layout, the choice of bases, and malformed input."""

from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from calibrators.formats import csf

VECTORS = Path(__file__).parents[3] / "shared/vectors/csf_32x2_v1.safetensors"


def scales(rows, cols, spread=6, seed=0, centre=110):
    noise = torch.randn(rows, cols, generator=torch.Generator().manual_seed(seed))
    return (centre + spread * noise).clamp(0, 255).byte()


def pack_cell_by_cell(plain, bases):
    rows, cols = len(plain), len(plain[0])
    tiles = [(top, left) for top in range(0, rows, 128) for left in range(0, cols, 4)]
    nibbles, exceptions, page_bases, offsets = [], [], [], []
    for number, (top, left) in enumerate(tiles):
        if number % 32 == 0:
            page_bases.append(2 * len(exceptions))
            offsets.append(0)
        for x in range(left, min(left + 4, cols), 2):
            for y in range(top, min(top + 128, rows), 32):
                for row in range(y, y + 32):
                    for col in range(x, min(x + 2, cols)):
                        inside = 0 <= plain[row][col] - bases[row] < 16
                        nibbles.append(plain[row][col] - bases[row] if inside else 0)
                        if not inside:
                            exceptions.append(plain[row][col] * 256 + 2 * (row - y) + col - x)
                offsets.append(len(exceptions) - page_bases[-1] // 2)
    codes = [low + 16 * high for low, high in zip(nibbles[::2], nibbles[1::2], strict=True)]
    return {"bases": bases, "codes": codes, "exceptions": exceptions, "page_bases": page_bases, "offsets": offsets}


@pytest.mark.skipif(not VECTORS.exists(), reason="the shared test vectors are not beside this checkout")
@pytest.mark.parametrize("case", ["small", "ragged", "two_pages"])
def test_the_vectors_decode_and_encode(case, monkeypatch):
    vectors = load_file(VECTORS)
    plain, fields = vectors[f"{case}.plain"], {name: vectors[f"{case}.csf32_{name}"] for name in csf.FIELDS}
    assert torch.equal(csf.unpack(fields, *plain.shape), plain)
    assert len(csf.pack(plain)["exceptions"]) <= len(fields["exceptions"])
    monkeypatch.setattr(csf, "_best_bases", lambda rows: rows.min(1).clip(max=240))  # as the vectors chose them
    for name, tensor in csf.pack(plain).items():
        assert tensor.dtype == fields[name].dtype
        assert tensor.tolist() == fields[name].tolist()


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    blocks=st.integers(1, 13),
    cols=st.integers(1, 70),
    spread=st.sampled_from([0, 2, 6, 100]),
    centre=st.sampled_from([0, 110, 255]),
    seed=st.integers(0, 1000),
)
def test_packing_is_lossless_follows_the_layout_and_leaves_the_fewest_exceptions(blocks, cols, spread, centre, seed):
    plain = scales(32 * blocks, cols, spread, seed, centre)
    fields = csf.pack(plain)
    assert torch.equal(csf.unpack(fields, *plain.shape), plain)
    assert {name: t.tolist() for name, t in fields.items()} == pack_cell_by_cell(
        plain.tolist(), fields["bases"].tolist()
    )
    histogram = torch.zeros(len(plain), 256).scatter_add_(1, plain.long(), torch.ones(plain.shape))
    assert len(fields["exceptions"]) == plain.numel() - histogram.unfold(1, 16, 1).sum(-1).amax(1).sum()


@pytest.mark.parametrize("shape", [(2048, 256), (4096, 128)])
def test_lengths_are_those_of_the_published_checkpoint(shape):
    fields = csf.pack(scales(*shape))
    assert [len(fields[name]) for name in ("codes", "page_bases", "offsets")] == [262_144, 32, 8_224]


def test_a_strided_matrix_of_several_runs_packs_like_any_other():
    plain = scales(7, 4256).T
    fields = csf.pack(plain)
    assert fields["exceptions"].tolist() == pack_cell_by_cell(plain.tolist(), fields["bases"].tolist())["exceptions"]
    assert torch.equal(csf.unpack(fields, 4256, 7), plain)


@pytest.fixture
def fields():
    """32 x 131, so two pages. Exceptions: two in the first block, one in the odd last column."""
    plain = torch.full((32, 131), 100, dtype=torch.uint8)
    plain[1, 0] = plain[2, 1] = plain[0, 130] = 7
    return csf.pack(plain)


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("bases", 3, 241, "at most 240"),
        ("offsets", 0, 1, "start at 0"),
        ("offsets", 5, 1, "fall"),
        ("offsets", 64, 3, "disagree"),
        ("offsets", -1, 2, "exceptions must be"),
        ("page_bases", 0, 2, "disagree"),
        ("page_bases", 1, 5, "disagree"),
        ("exceptions", 1, 64, "out of its block"),
        ("exceptions", 2, 1, "out of its block"),
        ("exceptions", 1, 2, "repeated"),
        ("exceptions", 1, 0, "out of order"),
    ],
)
def test_a_damaged_entry_is_refused(fields, name, index, value, message):
    fields[name][index] = value
    with pytest.raises(ValueError, match=message):
        csf.unpack(fields, 32, 131)


@pytest.mark.parametrize("name", csf.FIELDS)
def test_a_short_mistyped_or_missing_field_is_refused(fields, name):
    for damaged in (fields[name][:-1], fields[name].long(), fields[name][None]):
        with pytest.raises(ValueError, match=f"{name} must be"):
            csf.unpack(fields | {name: damaged}, 32, 131)
    del fields[name]
    with pytest.raises(ValueError, match=f"{name} is missing"):
        csf.unpack(fields, 32, 131)


def test_only_bytes_in_whole_blocks_of_rows_are_packed():
    with pytest.raises(ValueError, match="multiple of 32"):
        csf.pack(scales(48, 4))
    with pytest.raises(ValueError, match="uint8"):
        csf.pack(scales(32, 4).float())
