import json

import pytest
import torch
import transformers
from safetensors import safe_open

import quantize
from quantize.formats.registry import open_checkpoint
from tests import tiny


def read(folder, name):
    return json.loads((folder / name).read_text())


def test_side_files_are_the_sources_and_the_config_gains_only_the_quantization(own_model, run):
    source = own_model("granitemoe")
    for name, text in {"LICENSE": "terms\r\n", "preprocessor_config.json": "{ }", "training_args.bin": "x"}.items():
        (source / name).write_text(text, newline="")
    checkpoint = run("nvfp4_moe", source, "shard_size=200KB").checkpoint
    for name in (
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
        "generation_config.json",
        "LICENSE",
        "preprocessor_config.json",
    ):
        assert (checkpoint / name).read_bytes() == (source / name).read_bytes()
    assert not (checkpoint / "training_args.bin").exists()
    assert len(transformers.AutoTokenizer.from_pretrained(checkpoint)("x" * 5000).input_ids) == 5000

    config = read(checkpoint, "config.json")
    assert "on purpose" in config.pop("transformers_weights")  # stock transformers would not fill these experts
    assert config.pop("quantization_config") and config == read(source, "config.json")
    shards = sorted(checkpoint.glob("*.safetensors"))
    index = read(checkpoint, "model.safetensors.index.json")
    assert shards[0].name == f"model-00001-of-{len(shards):05d}.safetensors" and len(shards) > 2
    assert index["weight_map"] == {name: shard.name for shard in shards for name in safe_open(shard, "pt").keys()}  # noqa: SIM118
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tiny.tensors(checkpoint).values())


def test_exclusions_are_exactly_the_unquantized_matrices(own_model, run):
    source = own_model("qwen3_5_moe")
    tiny.edit(
        source, lambda tensors: tensors.update({"mtp.layers.0.self_attn.q_proj.weight": torch.ones(8, 8).bfloat16()})
    )
    checkpoint = run("nvfp4", source).checkpoint
    written = tiny.tensors(checkpoint)
    plain = {name[:-7] for name, t in written.items() if name.endswith(".weight") and t.ndim > 1 and t.itemsize > 1}
    assert {
        "mtp.layers.0.self_attn.q_proj",
        "model.visual.blocks.0.attn.qkv",
        "model.language_model.layers.0.mlp.gate",
    } < plain
    assert set(read(checkpoint, "config.json")["quantization_config"]["ignore"]) == plain
    assert set(read(checkpoint, "hf_quant_config.json")["quantization"]["exclude_modules"]) == plain


def test_calibrated_kv_scales_are_the_ranges_of_what_stock_transformers_caches(own_model, run):
    source = own_model("llama")
    tiny.edit(source, lambda tensors: tensors["model.layers.0.self_attn.k_proj.weight"].mul_(64))
    done = run("fp8", source, "recipe.kv_cache=fp8", "recipe.kv_headroom=null")
    stock, written = tiny.stock(source), tiny.tensors(done.checkpoint)
    caches = [stock(ids.long()).past_key_values.layers[0] for ids in tiny.tensors(done.checkpoint.parent).values()]
    keys, values = (written[f"model.layers.0.self_attn.{side}_proj.{side}_scale"] for side in "kv")
    torch.testing.assert_close(keys * 448, max(cache.keys.abs().max() for cache in caches))
    torch.testing.assert_close(values * 448, max(cache.values.abs().max() for cache in caches))
    assert keys > 30 * values


@pytest.mark.parametrize("kv_cache", ["none", "fp8_cast", "fp8"])
def test_kv_scales_and_config_go_together(model, run, kv_cache):
    checkpoint = run("nvfp4_w4a16", model("llama"), f"recipe.kv_cache={kv_cache}").checkpoint
    is_on = kv_cache != "none"
    assert any(name.endswith("k_scale") for name in tiny.tensors(checkpoint)) == (kv_cache == "fp8")
    assert ("kv_cache_scheme" in read(checkpoint, "config.json")["quantization_config"]) == is_on
    assert read(checkpoint, "hf_quant_config.json")["quantization"]["kv_cache_quant_algo"] == ("FP8" if is_on else None)
    cached = quantize.load(checkpoint)(tiny.token_ids(), use_cache=True).past_key_values.layers[1].keys
    scale, _ = open_checkpoint(checkpoint).weights.kv_scales.get("model.layers.1.self_attn", (1.0, 1.0))
    assert torch.allclose((cached / scale).to(torch.float8_e4m3fn).float() * scale, cached) == is_on
