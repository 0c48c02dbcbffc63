"""How large the cache is, and which GPUs serve it. tests/engines/vllm/test_attention.py holds both to vLLM."""

import pytest
import torch
import transformers

from quantize import QuantizeError
from quantize.config.compose import run_settings
from quantize.formats.sources import open_source
from quantize.runs.preparing.preparation import prepare
from quantize.serving.kv_cache import Cache
from tests import headers, tiny
from tests.families import configs

DEEPSEEK_SIZES = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}
LAYERS = configs.LAYERS


def source_of(folder, family, **changes):
    config = configs.config(family, **changes)
    headers.save_headers(folder, headers.meta_shapes(config, configs.auto_class(family)), config)
    return open_source(str(folder))


def job(folder, *words):
    return prepare(run_settings([f"model={folder}", "recipe=fp8_dynamic", *words]))


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    return source_of(tmp_path_factory.mktemp("sparse"), "deepseek_v32", **DEEPSEEK_SIZES)


@pytest.mark.parametrize(
    ("kv_format", "gpu_family", "latent_bytes"),
    [
        ("none", "hopper", 1152),
        ("fp8", "hopper", 656),
        ("fp8", "blackwell", 576),
        ("fp8", "cdna3", 576),
        ("none", "blackwell_rtx", 656),
    ],
)
def test_sparse_latent_attention_caches_its_indexers_keys_on_every_rank(sparse, kv_format, gpu_family, latent_bytes):
    assert Cache(sparse, kv_format, 2, gpu_family).sequence_bytes(10) == 2 * 10 * LAYERS * (latent_bytes + 132)


@pytest.mark.parametrize(
    ("family", "changes", "token_bytes"),
    [
        ("glm_moe_dsa", {"indexer_types": ["full", "shared"] * 2, **DEEPSEEK_SIZES}, 4 * 1152 + 2 * 132),
        ("glm5_next", {"kv_lora_rank": 512, "index_head_dim": 128, "index_kpool": 4}, 2 * (1024 + 132 // 4)),
        ("minimax_m3_vl", {"layer_types": ["full_attention", "minimax_m3_sparse"] * 2}, 4 * 256 + 2 * 64),
        ("qwen4_exp_text", {}, 2 * (256 + 64 // 4)),
        ("deepseek_v4", {}, 2 * (584 / 128 + 584 / 4 + 132 / 4)),
        ("minicpm3", {}, 4 * 2 * 2 * 4 * 48),
        ("falcon", {}, 4 * 2 * 2 * 32),
        ("mistral", {"sliding_window": 8}, 0),
        ("llama4_text", {"attention_chunk_size": 8}, 2 * 256),
    ],
)
def test_each_kind_of_attention_grows_by_its_own_bytes_a_token(tmp_path, family, changes, token_bytes):
    cache = Cache(source_of(tmp_path, family, **changes))
    assert cache.sequence_bytes(2048) - cache.sequence_bytes(1024) == 1024 * token_bytes


@pytest.mark.parametrize(
    ("family", "state_value_bytes"), [("qwen3_next", 2), ("mamba2", 2), ("nemotron_h", 4), ("kimi_linear", 4)]
)
def test_a_recurrent_state_is_as_large_as_the_one_that_transformers_fills(tmp_path, family, state_value_bytes):
    stock = configs.auto_class(family).from_config(configs.config(family)).eval()
    filled = transformers.DynamicCache(config=stock.config)
    with torch.no_grad():
        stock(
            tiny.token_ids(1, 8),
            use_cache=True,
            **{"cache_params" if family == "mamba2" else "past_key_values": filled},
        )
    expected = 0
    for layer in filled.layers:
        for inputs in (state for state in getattr(layer, "conv_states", {}).values() if state is not None):
            expected += 2 * inputs[..., 1:].numel()  # an engine does not keep the input that the next token brings
        states = getattr(layer, "recurrent_states", {}).values()
        expected += state_value_bytes * sum(state.numel() for state in states if state is not None)
    assert Cache(source_of(tmp_path, family)).sequence_bytes(0) == expected > 0


@pytest.mark.parametrize(("hardware", "in_flight"), [("l4", 2 * 2048), ("h100", 2 * 8192), ("b200", 2 * 16384)])
def test_a_window_holds_the_batches_of_a_prompt_that_are_in_flight(tmp_path, hardware, in_flight):
    source_of(tmp_path, "mistral", sliding_window=8)
    fit = job(tmp_path, f"hardware={hardware}", "context=65536").deployment
    assert (fit.cache_bytes, fit.prompt_bytes) == (LAYERS * 256 * 8, LAYERS * 256 * in_flight)
    assert fit.free_bytes == fit.usable_bytes - fit.weight_bytes - fit.prompt_bytes


@pytest.mark.parametrize(
    ("family", "changes", "kv_cache", "refused", "served"),
    [
        ("deepseek_v3", {}, "fp8_cast", ("a100", "a10", "rtx3090"), ("l40s", "h20", "mi300x")),
        ("deepseek_v3", {}, "none", (), ("a100",)),
        ("deepseek_v32", {}, "none", ("a100", "rtx4090"), ("gh200", "gb300", "rtx5090", "mi300x")),
        ("deepseek_v32", {"index_topk": 512}, "none", ("rtx5090",), ("h100",)),
        ("deepseek_v4", {}, "none", ("a100", "l4"), ("h100", "rtx5090")),
        ("llama", {"head_dim": 128}, "fp8_cast", (), ("a100",)),
        ("llama", {"head_dim": 96}, "fp8_cast", ("a100",), ("l4",)),
        ("granite_swa", {"head_dim": 64}, "fp8_cast", ("a100",), ("l4",)),
        ("gemma4_text", {"head_dim": 256}, "fp8_cast", ("a100",), ("h100",)),
        ("llama", {"head_dim": 96}, "nvfp4_cast", ("b200", "h100"), ()),
        ("llama", {"head_dim": 64}, "nvfp4_cast", ("h100", "mi355x"), ("b300",)),
    ],
)
def test_a_gpu_with_no_attention_backend_does_not_serve_it(tmp_path, family, changes, kv_cache, refused, served):
    source_of(tmp_path, family, **changes)
    words = ("recipe=fp8", f"recipe.kv_cache={kv_cache}", "recipe.serve=[]", "recipe.roleless=copy")
    fits = {
        name: prepare(run_settings([f"model={tmp_path}", *words, f"hardware={name}"])).deployment
        for name in (*refused, *served)
    }
    assert tuple(name for name, fit in fits.items() if fit.support == "no") == refused


def test_a_cache_that_is_refused_names_its_cause_and_a_remedy_that_works(tmp_path):
    source_of(tmp_path, "deepseek_v3")
    words = [f"model={tmp_path}", "recipe=fp8", "hardware=a100"]
    with pytest.raises(QuantizeError, match=r"no FP8 KV cache for latent attention\. Set recipe.kv_cache=none"):
        prepare(run_settings([*words, "recipe.kv_cache=fp8_cast"])).check_hardware()
    assert prepare(run_settings([*words, "recipe.kv_cache=none"])).check_hardware() == []


def test_a_cache_that_vllm_would_round_unasked_is_kept_in_16_bits_by_the_command(tmp_path):
    source_of(tmp_path, "glm_moe_dsa")
    arguments = [job(tmp_path, f"hardware={name}").deployment.arguments for name in ("b200", "h200")]
    assert arguments == [("--kv-cache-dtype bfloat16",), ()]
