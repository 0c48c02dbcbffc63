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
DELTA_NET = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen4")
QWEN = ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
WINDOWED = ("gemma3", "gpt_oss")
GEMMA4 = ("gemma4", "gemma4_moe", "gemma4_unified")
DEEPSEEK2 = ("deepseek_v3", "glm4_moe_lite", "kimi_k25")
LATENT = (*DEEPSEEK2, "deepseek_v32", "glm_moe_dsa")
OF_ONE_HEAD_SIZE = ("qwen2", "qwen2_moe", "lfm2", "lfm2_moe", "olmo2", "olmo3", "phi3", "glm4v_moe")
WITHOUT_BIASES = (*DELTA_NET, *GEMMA4, *LATENT, "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe", "gemma3")
WITHOUT_BIASES += ("smollm3", "olmo2", "olmo3", "llama4")
OWN_YARN = ("gemma3", "deepseek_v4", "glm_moe_dsa")
# By variation: words of the message, and the families that are refused. Every other case must be written.
REFUSED = {
    "wider heads": ("(head_dim|mrope_section|key head)", (*OF_ONE_HEAD_SIZE, "deepseek_v3", "kimi_k25", "deepseek_v4")),
    "narrower heads": ("(head_dim|mrope_section)", OF_ONE_HEAD_SIZE),
    "one key head": ("num_key_value_heads", LATENT),
    "other counts": ("one key head", ("deepseek_v4",)),
    "26 layers": ("q_a_proj", DEEPSEEK2),
    "large epsilon": ("rms_norm_eps", (*LATENT, *DELTA_NET)),
    "attention biases": ("o_proj.bias", WITHOUT_BIASES),
    "no attention biases": ("o_proj.bias", ALL),
    "mlp biases": ("no place for .*bias", ("deepseek_v4", "nemotron_h_moe", "smollm3")),
    "gelu": ("hidden_act", ALL),
    "silu": ("hidden_activation", ALL),
    "swiglu alpha": ("swiglu_alpha", ALL),
    "swiglu limit": ("swiglu_limit", ("gpt_oss",)),
    "no attention multiplier": ("attention_multiplier", ALL),
    "query scalar": ("query_pre_attn_scalar", ALL),
    "capped scores": ("attn_logit_softcapping", ALL),
    "bidirectional": ("use_bidirectional_attention", ALL),
    "all bidirectional": ("use_bidirectional_attention", ALL),
    "no head norms": ("use_qk_norm", ALL),
    "rope base": ("rope_theta", ("olmo3",)),
    "linear rope": ("(score factor|proportional)", (*LATENT, *GEMMA4)),
    "dynamic rope": ("rope_type", ALL),
    "long rope": ("rope_type", ALL),
    "llama3 rope": ("as Llama 3 does", (*QWEN, *DELTA_NET, *WINDOWED, "deepseek_v3", "smollm3")),
    "llama3 rope, other band": ("Llama 3", ALL),
    "partial rope": ("(dimensions|partial_rotary_factor)", ("glm4v_moe", "glm4_moe_lite", "ministral3", "deepseek_v4")),
    "yarn": ("(factor|proportional)", (*GEMMA4, "deepseek_v4", "glm_moe_dsa")),
    "yarn, attention factor": ("(sliding_attention|factor)", OWN_YARN),
    "yarn, mscales": ("(sliding_attention|factor)", OWN_YARN),
    "yarn, equal mscales": ("(sliding_attention|factor)", OWN_YARN),
    "yarn, beta_fast": ("beta_fast", ALL),
    "yarn, beta_slow": ("beta_slow", ALL),
    "yarn, not truncated": ("truncate", ALL),
    "scaled local rope": ("sliding_attention", ALL),
    "rope by halves": ("rope_interleave", ALL),
    "window": ("sliding_window", (*QWEN, "smollm3")),
    "window by layer": ("sliding_window", ALL),
    "no layer full": ("full attention", ALL),
    "first layer full": ("full attention", ALL),
    "no layer linear": ("full attention", ALL),
    "every layer linear": ("full attention", ALL),
    "irregular linear layers": ("layer_types", ALL),
    "unequal linear heads": ("value heads", ALL),
    "cache shared from afar": ("num_kv_shared_layers", ALL),
    "fewer embeddings by layer": ("embed_tokens_per_layer", ("gemma4",)),
    "silu gate": ("output_gate_type", ALL),
    "n-grams in two layers": ("ple_layer_ids", ALL),
    "narrow n-grams": ("ple_embed_dim", ALL),
    "blocks of one token": ("indexer_compress_ratio", ALL),
    "indexer of the heads' size": ("index_head_dim", ALL),
    "small indexer": ("index_head_dim", ALL),
    "sparse layer first": ("mlp_layer_types", ALL),
    "hashed layer last": ("mlp_layer_types", ALL),
    "other compression": ("compress_rates", ALL),
    "two streams": ("hc_mult", ALL),
    "sigmoid routing": ("scoring_func", ALL),
    "every other layer unrotated": ("no_rope_layers", ALL),
    "first layer unrotated": ("no_rope_layers", ALL),
    "short chunks": ("attention_chunk_size", ALL),
    "no chunks": ("layer_types", ALL),
    "other temperature": ("floor_scale", ALL),
    "no temperature": ("attn_temperature_tuning", ALL),
    "experts in the first layer": ("moe_layers", ALL),
    "Mamba groups": ("mamba_n_groups", ALL),
    "narrow Mamba": ("mamba_expand", ALL),
    "Mamba biases": ("in_proj.bias", ALL),
    "no convolution bias": ("conv1d.bias", ALL),
    "long time steps": ("time_step_min", ALL),
    "limited time steps": ("time_step_limit", ("granite4",)),
    "other activations": ("mlp_hidden_act", ALL),
    "MLPs and experts": ("layer_types", ALL),
    "no Mamba layer": ("Mamba layer", ALL),
    "convolution biases": ("conv.bias", ALL),
    "no convolution": ("full attention", ALL),
    "scaled experts": ("routed_scaling_factor", ALL),
    "no expert bias": ("use_expert_bias", ALL),
    "top-k normalised": ("norm_topk_prob", ("qwen2_moe",)),
    "top-k not normalised": ("norm_topk_prob", ("qwen3_moe", "qwen3_next", "qwen4", "lfm2_moe")),
    "every other layer sparse": ("decoder_sparse_step", ALL),
    "one dense layer": ("mlp_only_layers", ALL),
    "two shared experts": ("routed_scaling_factor", ("nemotron_h",)),
    "no shared expert": ("is empty", (*LATENT, "glm4_moe", "glm4v_moe")),
}
# transformers saves these under names that no release has, and the plan lists the tensors that it does not know.
UNKNOWN_NAMES = {("nemotron_h_moe", "stacked experts"), ("deepseek_v4", "stacked experts")}
UNKNOWN_NAMES |= {("kimi_k25", "no query rank")}
QUICK = {
    ("glm4v_moe", "wider heads"),
    ("qwen2", "wider heads"),
    ("qwen2_moe", "tied"),
    ("llama", "yarn, beta_fast"),
    ("qwen3", "yarn, ignored keys"),
    ("deepseek_v3", "no query rank"),
    ("gemma4", "shared cache, wide MLPs"),
    ("qwen3_next", "other linear heads"),
    ("granite4", "no experts"),
    ("nemotron_h_moe", "latent experts"),
    ("phi3", "long factors"),
    ("ministral3", "query temperature"),
}
CASES = [
    pytest.param(family, name, marks=[] if (family, name) in QUICK else [pytest.mark.slow])
    for family in programs.run_here(ALL)
    for name in variations.variations_of(family)
]


def test_every_family_and_every_field_of_its_config_is_varied():
    tested = {
        tiny.config(architecture).get_text_config().model_type for architecture, _ in variations.FAMILIES.values()
    }
    assert {EXPORTED[name].model_type for name in tested} == {family.model_type for family in EXPORTED.values()}
    assert {family: fields for family in ALL if (fields := variations.unvaried(family))} == {}
    assert REFUSED.keys() <= variations.VARIATIONS.keys()


@pytest.mark.parametrize(("family", "name"), CASES)
def test_it_has_the_tokens_and_logits_of_transformers_or_is_refused(family, name, run, plan, tmp_path):
    source = gguf_models.save_varied(tmp_path / "source", family, name)
    words, refused = REFUSED.get(name, ("", ()))
    if family in refused or (family, name) in UNKNOWN_NAMES:
        cause = f"llama.cpp would .*{words}" if family in refused else "(no role is known|has no place) for"
        with pytest.raises(quantize.QuantizeError, match=cause):
            plan("gguf_f16", source)
        return
    checkpoint = run("gguf_f16", source).checkpoint
    ids, served = programs.log_probabilities(checkpoint, TEXT, tmp_path, variations.WINDOW)
    assert ids.tolist() == Tokenizer.from_file(str(source / "tokenizer.json")).encode(TEXT).ids[: len(ids)]
    with torch.no_grad():
        assert programs.gap(served, tiny.stock(source)(ids[None]).logits) < 3e-3
        assert programs.gap(served, quantize.load(checkpoint)(ids[None]).logits) < 3e-3


@pytest.mark.slow
@pytest.mark.parametrize("family", programs.AFTER_9222)
def test_a_longer_text_has_transformers_logits_unless_the_plan_says_that_the_build_is_too_old(family, run, tmp_path):
    """DeepSeek V4's heavy compression starts at 128 tokens."""
    done = run("gguf_f16", source := gguf_models.save_varied(tmp_path / "source", family, "plain"))
    assert any("Build 9222 of llama.cpp does not run" in warning for warning in done.metrics["warnings"])
    try:
        ids, served = programs.log_probabilities(done.checkpoint, TEXT, tmp_path, 320)
        is_right = programs.gap(served, tiny.stock(source)(ids[None]).logits) < 3e-3
    except programs.StoppedError:
        is_right = False
    assert is_right != programs.is_9222()


@pytest.mark.slow
def test_llama_server_keeps_mistral_within_its_window(run, tmp_path):
    checkpoint = run("gguf_f16", gguf_models.save_varied(tmp_path / "source", "mistral", "window")).checkpoint
    options = "-m", programs.first_file(checkpoint), "-c", variations.CONTEXT
    answer = programs.chat("Go on.", *options, max_tokens=200, grammar="root ::= [a-z]{900}")
    assert answer["usage"]["total_tokens"] == variations.WINDOW
