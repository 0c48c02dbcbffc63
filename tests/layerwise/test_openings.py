"""`recipe.openings`: samples of one token beside the calibration's own."""

import pytest
import torch

from quantize.data import Batch
from quantize.data.sampling.openings import openings_of
from quantize.engine.methods.guiding import Leveller
from tests import tiny

ENOUGH = ("recipe.calibrator=descent", "calib.samples=16", "calib.seq_len=32")


def batch(ids):
    return Batch("a", {"input_ids": ids})


def test_they_are_as_common_as_in_the_text_and_in_batches_no_larger_than_the_others():
    ids = torch.arange(1024).view(32, 32)
    ids[:, 16:] = 7
    found = openings_of([batch(rows) for rows in ids.split(3)])
    assert [tuple(one.inputs["input_ids"].shape) for one in found] == [(96, 1), (32, 1)]
    tokens = torch.cat([one.inputs["input_ids"][:, 0] for one in found]).tolist()
    assert tokens.count(7) == 64 and len(set(tokens)) == 65 and max(tokens) > 990


def test_there_are_none_if_every_sample_begins_alike_or_the_text_is_short():
    ids = tiny.token_ids(32, 32)
    assert openings_of([batch(ids)]) and not openings_of([batch(ids[:8])])
    assert not openings_of([batch(ids.index_fill(1, torch.tensor([0]), 1))])


def test_a_batch_of_massive_first_tokens_is_levelled_by_the_batch_before():
    leveller, usual = Leveller(), torch.ones(4, 16, 8)
    assert leveller.factors(usual).min() == 1
    assert leveller.factors(1000 * usual[:, :1]).max() < 0.01
    assert leveller.factors(1000 * usual).min() == 1


@pytest.mark.parametrize(("name", "is_taken"), [("granitemoe", True), ("qwen3_5_moe", False)])
def test_the_fit_sees_them_and_the_manifest_says_so(name, is_taken, model, run):
    manifest = run("int4", model(name), *ENOUGH, "recipe.openings=true").manifest
    seen = manifest["modules"][next(module for module in manifest["modules"] if module.endswith("o_proj"))]["tokens"]
    count = manifest["calibration"].get("openings", 0)
    assert (32 < count <= 64 if is_taken else count == 0) and sum(seen.values()) == 512 + count
