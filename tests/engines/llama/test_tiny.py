"""What llama.cpp computes from a tiny GGUF model, against transformers and `quantize.load`."""

import unicodedata
from functools import cache

import gguf
import pytest
import torch
from tokenizers import Tokenizer

import quantize
from quantize.cli import main
from quantize.formats.gguf.transforms import Transforms
from tests import tiny
from tests.engines.llama import programs
from tests.engines.llama.programs import gap
from tests.formats import gguf_models
from tests.formats.gguf_models import CASES, SPLITTERS, TEXT

RUN_HERE = programs.run_here(CASES)
NO_NVFP4 = ("qwen3_5", "qwen3_5_moe", "qwen4", "gemma4", "qwen3_vl_moe", "lfm2")  # its blocks do not fit some matrix


def slow_except(cases, *quick):
    return [pytest.param(case, marks=[] if case in quick else [pytest.mark.slow]) for case in cases]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return cache(lambda case, **changes: gguf_models.save(tmp_path_factory.mktemp(case), case, **changes))


@pytest.mark.parametrize("case", slow_except(RUN_HERE, "llama", "qwen3_5_moe", "deepseek_v3", "gemma4_moe"))
def test_in_16_bits_it_has_the_tokens_and_logits_of_transformers(source, run, case, tmp_path):
    checkpoint = run("gguf_f16", source(case), "shard_size=1MB").checkpoint
    ids, served = programs.log_probabilities(checkpoint, TEXT, tmp_path)
    assert ids.tolist() == Tokenizer.from_file(str(source(case) / "tokenizer.json")).encode(TEXT).ids[:64]
    with torch.no_grad():
        stock, ours = tiny.stock(source(case))(ids[None]).logits, quantize.load(checkpoint)(ids[None]).logits
    assert gap(served, stock) < 3e-3
    torch.testing.assert_close(ours, stock, atol=2e-4, rtol=0)


def test_rotary_rows_that_are_not_reordered_differ(source, run, tmp_path, monkeypatch):
    monkeypatch.setattr(Transforms, "row_order", lambda *_: None)
    ids, served = programs.log_probabilities(run("gguf_f16", source("llama")).checkpoint, TEXT, tmp_path)
    assert gap(served, tiny.stock(source("llama"))(ids[None]).logits) > 0.1


def assert_served_as_scored(checkpoint, source, folder):
    """Allow a small gap: llama.cpp rounds the inputs of experts to 8 bits, which the scores leave out."""
    ids, served = programs.log_probabilities(checkpoint, TEXT, folder)
    with torch.no_grad():
        ours, stock = quantize.load(checkpoint)(ids[None]).logits, tiny.stock(source)(ids[None]).logits
    assert gap(served, ours) < 0.15 * gap(served, stock)


@pytest.mark.parametrize("case", slow_except(RUN_HERE, "qwen3_5", "gemma4"))
def test_a_fitted_mix_is_served_as_it_is_scored(source, run, case, tmp_path):
    assert_served_as_scored(run("gguf_q3_k_m", source(case)).checkpoint, source(case), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "scheme"),
    [(case, "nvfp4") for case in RUN_HERE if case not in NO_NVFP4]
    + [("qwen3_moe", scheme) for scheme in ("q2_k", "q4_0", "q4_1", "q4_k", "q5_0", "iq4_nl", "iq4_xs", "mxfp4")]
    + [("qwen3_moe", f"iq{size}") for size in ("1_s", "1_m", "2_xxs", "2_xs", "2_s", "3_xxs", "3_s")]
    + [("qwen3_moe", "q2_0")] * (not programs.is_9222()),
)
def test_every_type_is_served_as_it_is_scored(source, run, case, scheme, tmp_path):
    made = run("gguf_f16", source(case), f"recipe.rules.all.scheme={scheme}", "recipe.calibrator=mse")
    assert_served_as_scored(made.checkpoint, source(case), tmp_path)


@pytest.mark.parametrize("splitter", slow_except(SPLITTERS, "llama-bpe", "default"))
def test_it_tokenizes_as_the_source_does(run, splitter, tmp_path):
    folder = tiny.save(tmp_path / "source", "llama", vocab_size=2048, num_hidden_layers=1)
    gguf_models.save_tokenizer(folder, tokenizer := gguf_models.tokenizer(splitter, 2000))
    checkpoint, text = run("gguf_f16", folder).checkpoint, "\n".join(gguf_models.corpus())
    assert (
        gguf.GGUFReader(programs.first_file(checkpoint)).get_field("tokenizer.ggml.pre").contents()
        == splitter.partition(",")[0]
    )
    if splitter in ("gpt-4o", "tekken"):  # llama.cpp's forms of these split a word at a combining mark
        text = "".join(sign for sign in text if not unicodedata.category(sign).startswith("M"))
    assert programs.tokens(checkpoint, text, tmp_path) == tokenizer.encode(text).ids


def types(file):
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
    return {name: kind for name, kind in kinds.items() if "attn_k_b" not in name and "attn_v_b" not in name}


@pytest.mark.parametrize(
    ("case", "mix"), [("granitemoe", "q4_k_s"), pytest.param("qwen3_5_moe", "q3_k_l", marks=pytest.mark.slow)]
)
def test_llama_quantizes_own_file_is_verified_loaded_scored_and_reproduced(source, run, case, mix, tmp_path):
    theirs = tmp_path / "theirs" / "made.gguf"
    theirs.parent.mkdir()
    programs.call("quantize", programs.first_file(run("gguf_f16", source(case)).checkpoint), theirs, mix, 1)
    assert quantize.verify(theirs).ok
    assert_served_as_scored(theirs.parent, source(case), tmp_path)
    assert (
        main(["eval", str(theirs), f"model={source(case)}", "eval.samples=2", "eval.seq_len=16", "eval.fixtures=false"])
        == 0
    )
    assert main(["reproduce", str(theirs), f"model={source(case)}", f"out={tmp_path / 'again'}"]) == 0
    assert types(programs.first_file(tmp_path / "again/run/checkpoint")) == types(theirs)
