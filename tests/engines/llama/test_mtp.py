"""llama.cpp drafts with the MTP layers that we write. test_converter.py holds their values to the converter's."""

import pytest
import torch

import quantize
from tests import tiny
from tests.engines.llama import programs
from tests.engines.llama.test_converter import full_tokenizer
from tests.formats import gguf_models, mtp_layers

DRAFTED_BY_9222 = ("qwen3_5", "qwen3_5_moe")
CASES = [
    pytest.param(family, marks=[] if family == "qwen3_5" else [pytest.mark.slow])
    for family in (DRAFTED_BY_9222 if programs.is_9222() else mtp_layers.FAMILIES)
]


@pytest.mark.parametrize("family", CASES)
def test_llama_server_drafts_with_it_and_answers_as_without(run, family, tmp_path):
    mtp_layers.add(source := gguf_models.save(tmp_path / "source", family), family)
    assert_drafts(checkpoint := run("gguf_q8_0", source, "recipe.calibrator=max").checkpoint, *checkpoint.glob("mtp-*"))


def assert_drafts(checkpoint, drafter=None):
    file, body = programs.first_file(checkpoint), {"prompt": gguf_models.TEXT[:20], "n_predict": 6, "temperature": 0}
    body |= {"grammar": "root ::= [a-z]{900}"}  # random bytes would be no text
    drafting = ("--spec-type", "draft-mtp", "--spec-draft-p-min", 0, *(("-md", drafter) if drafter else ()))
    plain, drafted = (programs.ask("completion", body, "-m", file, "-c", 256, *more) for more in ((), drafting))
    assert drafted["timings"]["draft_n"] > 0 and "draft_n" not in plain["timings"]
    assert drafted["content"] == plain["content"]


@pytest.mark.slow
@pytest.mark.parametrize("family", programs.run_here(mtp_layers.FAMILIES))
def test_the_decoder_is_unchanged_unless_the_plan_says_that_the_build_is_too_old(run, family, tmp_path):
    mtp_layers.add(source := gguf_models.save_varied(tmp_path / "source", family, "plain"), family)
    done = run("gguf_f16", source)
    if programs.is_9222() and any("only with export.mtp=false" in warning for warning in done.metrics["warnings"]):
        with pytest.raises(programs.StoppedError):
            programs.log_probabilities(done.checkpoint, gguf_models.TEXT, tmp_path)
        done = run("gguf_f16", source, "export.mtp=false")
    ids, served = programs.log_probabilities(done.checkpoint, gguf_models.TEXT, tmp_path)
    with torch.no_grad():
        assert programs.gap(served, tiny.stock(source)(ids[None]).logits) < 3e-3
        assert programs.gap(served, quantize.load(done.checkpoint)(ids[None]).logits) < 3e-3


@pytest.mark.slow
@programs.needs_converter
def test_the_converters_file_of_gemma_4s_drafter_works_beside_our_model_in_the_later_build(run, tmp_path):
    """That is the way out that the plan gives, when it refuses the drafter."""
    source = gguf_models.save_varied(tmp_path / "source", "gemma4_moe", "plain")
    gguf_models.save_tokenizer(source, full_tokenizer())
    checkpoint = run("gguf_f16", source).checkpoint
    drafter = mtp_layers.save_gemma_4_drafter(tmp_path / "drafter as-written", source)
    programs.convert(drafter)
    if programs.is_9222():
        with pytest.raises(AssertionError, match="llama-server has ended"):
            assert_drafts(checkpoint, drafter / "upstream.gguf")
    else:
        assert_drafts(checkpoint, drafter / "upstream.gguf")
