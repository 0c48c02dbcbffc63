"""Every setting that changes a family's network: llama.cpp computes what transformers does, or `plan` refuses it."""

import pytest
import torch
from tokenizers import Tokenizer

import quantize
from quantize.formats.gguf.families import FAMILIES as EXPORTED
from tests import tiny, variations
from tests.engines.llama import programs
from tests.formats import gguf_models
from tests.formats.gguf_models import TEXT

ALL = tuple(variations.FAMILIES)
QWEN3_5 = ("qwen3_5", "qwen3_5_moe")
QWEN = ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
WINDOWED = ("gemma3", "gpt_oss")
# By variation: words of the message, and the families that are refused. Every other case must be written.
REFUSED = {
    "wider heads": ("head_dim", ("qwen2", "qwen2_moe")),
    "narrower heads": ("head_dim", ("qwen2", "qwen2_moe")),
    "26 layers": ("q_a_proj", ALL),
    "large epsilon": ("rms_norm_eps", ("deepseek_v3",)),
    "attention biases": ("o_proj.bias", ("qwen3", "qwen3_moe", *QWEN3_5, "gemma3", "deepseek_v3")),
    "no attention biases": ("o_proj.bias", ALL),
    "gelu": ("hidden_act", ALL),
    "silu": ("hidden_activation", ALL),
    "swiglu alpha": ("swiglu_alpha", ALL),
    "swiglu limit": ("swiglu_limit", ALL),
    "no attention multiplier": ("attention_multiplier", ALL),
    "query scalar": ("query_pre_attn_scalar", ALL),
    "capped scores": ("attn_logit_softcapping", ALL),
    "bidirectional": ("use_bidirectional_attention", ALL),
    "linear rope": ("score factor", ("deepseek_v3",)),
    "dynamic rope": ("rope_type", ALL),
    "long rope": ("rope_type", ALL),
    "llama3 rope": ("as Llama 3 does", (*QWEN, *QWEN3_5, *WINDOWED, "deepseek_v3")),
    "llama3 rope, other band": ("Llama 3", ALL),
    "yarn, attention factor": ("sliding_attention", ("gemma3",)),
    "yarn, mscales": ("sliding_attention", ("gemma3",)),
    "yarn, equal mscales": ("sliding_attention", ("gemma3",)),
    "yarn, beta_fast": ("beta_fast", ALL),
    "yarn, beta_slow": ("beta_slow", ALL),
    "yarn, not truncated": ("truncate", ALL),
    "scaled local rope": ("sliding_attention", ALL),
    "rope by halves": ("rope_interleave", ALL),
    "window": ("sliding_window", QWEN),
    "window by layer": ("sliding_window", ALL),
    "no layer full": ("full attention", ALL),
    "first layer full": ("full attention", ALL),
    "no layer linear": ("full attention", ALL),
    "every layer linear": ("full attention", ALL),
    "irregular linear layers": ("layer_types", ALL),
    "unequal linear heads": ("value heads", ALL),
    "top-k normalised": ("norm_topk_prob", ("qwen2_moe",)),
    "top-k not normalised": ("norm_topk_prob", ("qwen3_moe",)),
    "every other layer sparse": ("decoder_sparse_step", ALL),
    "one dense layer": ("mlp_only_layers", ALL),
    "no shared expert": ("is empty", ALL),
}
QUICK = {
    ("qwen2", "wider heads"),
    ("qwen2_moe", "tied"),
    ("llama", "yarn, beta_fast"),
    ("qwen3", "yarn, ignored keys"),
    ("deepseek_v3", "no query rank"),
}
CASES = [
    pytest.param(family, name, marks=[] if (family, name) in QUICK else [pytest.mark.slow])
    for family in ALL
    for name in variations.variations_of(family)
]


def test_every_family_and_every_field_of_its_config_is_varied():
    tested = {
        tiny.config(architecture).get_text_config().model_type for architecture, _ in variations.FAMILIES.values()
    }
    assert tested == {family.model_type for family in EXPORTED.values()}
    assert {family: fields for family in ALL if (fields := variations.unvaried(family))} == {}
    assert REFUSED.keys() <= variations.VARIATIONS.keys()


@pytest.mark.parametrize(("family", "name"), CASES)
def test_it_has_the_tokens_and_logits_of_transformers_or_is_refused(family, name, run, plan, tmp_path):
    source = gguf_models.save_varied(tmp_path / "source", family, name)
    words, refused = REFUSED.get(name, ("", ()))
    if family in refused:
        with pytest.raises(quantize.QuantizeError, match=f"llama.cpp would .*{words}"):
            plan("gguf_f16", source)
        return
    checkpoint = run("gguf_f16", source).checkpoint
    ids, served = programs.log_probabilities(checkpoint, TEXT, tmp_path, variations.WINDOW)
    assert ids.tolist() == Tokenizer.from_file(str(source / "tokenizer.json")).encode(TEXT).ids[: len(ids)]
    with torch.no_grad():
        assert programs.gap(served, tiny.stock(source)(ids[None]).logits) < 3e-3
        assert programs.gap(served, quantize.load(checkpoint)(ids[None]).logits) < 3e-3


@pytest.mark.slow
def test_llama_server_keeps_mistral_within_its_window(run, tmp_path):
    checkpoint = run("gguf_f16", gguf_models.save_varied(tmp_path / "source", "mistral", "window")).checkpoint
    options = "-m", programs.first_file(checkpoint), "-c", variations.CONTEXT
    answer = programs.chat("Go on.", *options, max_tokens=200, ignore_eos=True, grammar="root ::= [a-z]{900}")
    assert answer["usage"]["total_tokens"] == variations.WINDOW
