"""The default calibrator rescales a layer and runs it twice, so it has to be right for every family's layers."""

import pytest
import torch

import quantize
from tests import tiny
from tests.conftest import NO_STATE
from tests.families import configs, sweep


@pytest.mark.slow
@pytest.mark.parametrize("family", configs.FAMILIES)
@torch.no_grad()
def test_the_default_is_about_as_close_to_the_source_as_rounding_or_closer(family, tmp_path):
    try:
        source = sweep.save(tmp_path / "source", family)
    except Exception:
        pytest.skip("transformers cannot build a tiny model of it")
    if refusal := sweep.refusal(source, "nvfp4"):
        pytest.skip(refusal)
    ids = tiny.token_ids(4, 24)
    stock = configs.auto_class(family).from_pretrained(source, dtype=torch.float32).eval()
    exact = stock(input_ids=ids, use_cache=False).logits

    def error(name, *keys):
        done = quantize.run("nvfp4", source, out=tmp_path / name, overrides=[*keys, *NO_STATE, "eval=none"])
        return (quantize.load(done.checkpoint)(input_ids=ids, use_cache=False).logits - exact).norm()

    # A random model has nothing for a fit to learn from so few tokens, but a wrong fold would multiply the error.
    assert error("default", *sweep.FITTED) < 1.25 * error("rounded", *sweep.SETTINGS)
