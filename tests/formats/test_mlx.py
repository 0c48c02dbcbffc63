"""MLX checkpoints against stock mlx-lm, in both directions."""

import json

import numpy as np
import pytest
import torch

import quantize
from quantize.formats.registry import open_checkpoint
from tests import tiny

mx = pytest.importorskip("mlx.core")
mlx_lm = pytest.importorskip("mlx_lm")

FAMILIES = ["llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_moe", "qwen3_5_moe_text", "granitemoe", "mixtral"]
EVERY_MODE = """
export: mlx
rules:
  all: {scheme: mxfp4}
  q: {names: [q_proj], scheme: mxfp8}
  k: {names: [k_proj], scheme: int, bits: 2, group_size: 32}
  v: {names: [v_proj], scheme: int, bits: 3, group_size: 128}
  o: {names: [o_proj], scheme: none}
  up: {names: [up_proj], scheme: int, bits: 5}
  down: {names: [down_proj], scheme: none}
  table: {roles: [embedding], scheme: int, bits: 6}
"""
SIX_BIT_OVERRIDE = """
extends: mlx_nvfp4
rules:
  six: {names: [down_proj], roles: [routed_expert], layers: [1], scheme: int, bits: 6}
"""


def stock_model(folder):
    return mlx_lm.utils.load_model(folder, strict=True)[0]


def as_torch(array):
    return torch.from_numpy(np.array(array.astype(mx.float32)))


def stock_logits(folder, ids):
    model = stock_model(folder)
    model.set_dtype(mx.float32)
    return as_torch(model(mx.array(ids.tolist())))


def assert_same_logits(folder, ids=None, atol=2e-4):
    ids = tiny.token_ids(1, 12) if ids is None else ids
    ours = quantize.load(folder)(input_ids=ids).logits
    torch.testing.assert_close(stock_logits(folder, ids), ours, atol=atol, rtol=0)
    return ours


def validation(result):
    return json.loads((result.checkpoint / "validation.json").read_text())


@pytest.mark.parametrize("family", FAMILIES)
def test_stock_mlx_lm_gives_our_logits(run, model, family):
    result = run("mlx_nvfp4", model(family))
    assert_same_logits(result.checkpoint)
    assert validation(result)["strict_stock_reload"]
    assert validation(result)["backend"].startswith("mlx-lm ")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.slow
def test_stock_mlx_lm_gives_the_logits_of_the_source(run, tmp_path, family, fused):
    """Only the head is quantized, so a mistake that our writer and reader shared would show."""
    source = tiny.build(family)
    source.save_pretrained(tmp_path, save_original_format=not fused)
    result = run("{export: mlx, rules: {head: {roles: [lm_head], scheme: int, bits: 8}}}", tmp_path)
    ids = tiny.token_ids(1, 12)
    torch.testing.assert_close(assert_same_logits(result.checkpoint, ids), source(ids).logits, atol=0.02, rtol=0)


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_every_mode_loads_side_by_side_in_many_shards(run, model, family):
    result = run(EVERY_MODE, model(family), "shard_size=100KB")
    assert len(validation(result)["files"]) > 2
    assert_same_logits(result.checkpoint)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "head_dim": 64}),
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}),
        ("qwen2", {"rope_parameters": {"rope_type": "linear", "rope_theta": 50.0, "factor": 4.0}}),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0}}),
        (
            "llama",
            {
                "rope_parameters": {"rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0}
                | {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
            },
        ),
        ("qwen3_moe", {"mlp_only_layers": [0], "norm_topk_prob": True}),
        ("qwen3_5_moe_text", {"layer_types": ["linear_attention", "full_attention"] * 2, "tie_word_embeddings": True}),
    ],
)
def test_settings_reach_mlx_lm(run, tmp_path, family, changes):
    assert_same_logits(run("mlx_4bit", tiny.save(tmp_path, family, **changes)).checkpoint)


@pytest.mark.parametrize("with_mtp", [False, True])
def test_qwen3_5_keeps_its_norms_and_its_overrides_name_its_modules(run, own_model, with_mtp):
    source = own_model("qwen3_5_moe", torch.float32)
    if with_mtp:
        tiny.edit(
            source, lambda t: t.update({"mtp.fc.weight": torch.ones(128, 256), "mtp.norm.weight": torch.ones(128)})
        )
    result = run(SIX_BIT_OVERRIDE, source, "shard_size=300KB")
    modules = dict(stock_model(result.checkpoint).named_modules())
    norms = {name: t for name, t in tiny.tensors(source).items() if "language_model" in name and "norm." in name}
    assert len(norms) == 14
    for name, weight in norms.items():
        module = modules[name.replace("model.language_model", "language_model.model").removesuffix(".weight")]
        assert torch.equal(as_torch(module.weight), weight if "linear_attn" in name else 1 + weight)
    section = json.loads((result.checkpoint / "config.json").read_text())["quantization"]
    overrides = {name: entry["bits"] for name, entry in section.items() if isinstance(entry, dict)}
    assert overrides["language_model.model.layers.1.mlp.switch_mlp.down_proj"] == 6
    assert overrides == {name: m.bits for name, m in modules.items() if getattr(m, "mode", None) == "affine"}
    dropped = {name for name, entry in result.manifest["tensors"].items() if entry["fate"] == "dropped"}
    assert dropped == {name for name in tiny.tensors(source) if "visual" in name or "mtp" in name}
    assert_same_logits(result.checkpoint)


@pytest.mark.parametrize(("family", "mode"), [("llama", "affine"), ("mixtral", "mxfp4"), ("qwen3_5_moe", "nvfp4")])
def test_what_mlx_lm_wrote_is_read_and_is_what_max_writes(run, tmp_path, family, mode):
    source, theirs = tmp_path / "source", tmp_path / "theirs"
    tiny.build(family).bfloat16().save_pretrained(source, save_original_format=family != "qwen3_5_moe")
    tiny.save_tokenizer(source)
    mlx_lm.convert(str(source), str(theirs), quantize=True, q_mode=mode)
    assert quantize.verify(theirs).errors == ()
    assert_same_logits(theirs)
    recipe = {"affine": "mlx_4bit", "nvfp4": "mlx_nvfp4", "mxfp4": "{export: mlx, rules: {all: {scheme: mxfp4}}}"}[mode]
    ours, expected = tiny.tensors(run(recipe, source, "recipe.calibrator=max").checkpoint), tiny.tensors(theirs)
    assert ours.keys() == expected.keys()
    assert [name for name in ours if ours[name].tolist() != expected[name].tolist()] == []


@pytest.mark.parametrize(("recipe", "family"), [("mlx_nvfp4", "qwen3_5_moe"), ("mlx_4bit", "granitemoe")])
@pytest.mark.slow
def test_awq_is_folded_away(run, model, recipe, family):
    source = model(family)
    result, plain = run(recipe, source, "recipe.calibrator=awq"), run(recipe, source, "recipe.calibrator=max")
    ours, others = tiny.tensors(result.checkpoint), tiny.tensors(plain.checkpoint)
    assert {name: t.dtype for name, t in ours.items()} == {name: t.dtype for name, t in others.items()}
    assert any(not torch.equal(ours[name], others[name]) for name in ours if "layernorm" in name)
    ids = tiny.token_ids(1, 12)
    expected = tiny.stock(source)(ids).logits
    errors = [(assert_same_logits(one.checkpoint, ids) - expected).norm() for one in (result, plain)]
    assert errors[0] < 1.3 * errors[1]


@pytest.mark.slow
def test_mlx_lm_answers_the_fixtures(run, model):
    options = ("eval=quick", "eval.samples=2", "eval.seq_len=32")
    result = run("mlx_nvfp4", model("qwen3_5_moe", torch.float32), *options)
    assert 0 < result.metrics["eval"]["scores"]["kl"] < 0.1
    ((backend, count),) = validation(result)["generation_backends"].items()
    assert (backend.split()[0], count) == ("mlx-lm", 8)


def test_the_fixtures_cache_in_mlx_gives_our_logits(run, model):
    folder, ids = run("mlx_nvfp4", model("qwen3_5_moe", torch.float32)).checkpoint, tiny.token_ids(1, 8)
    opened = open_checkpoint(folder)
    step = opened.format.native(opened.weights).converse()
    stepwise = torch.stack([step(part.tolist()) for part in ids[0].split([6, 1, 1])])
    torch.testing.assert_close(stepwise, quantize.load(folder)(input_ids=ids).logits[0, -3:], atol=2e-4, rtol=0)


def test_a_checkpoint_that_only_mlx_lm_rejects_fails_verification(run, model):
    folder = run("mlx_4bit", model("qwen3_moe")).checkpoint
    (folder / "manifest.json").unlink()
    tiny.edit_json(folder / "config.json", lambda config: config.pop("rope_theta"))
    outcome = quantize.verify(folder)
    assert outcome.report["strict_stock_reload"] is False
    assert "mlx-lm cannot load it" in outcome.errors[0]


def test_a_disagreement_with_mlx_about_values_is_an_error(run, model, monkeypatch):
    folder = run("mlx_nvfp4", model("llama")).checkpoint
    decode = mx.dequantize
    monkeypatch.setattr(mx, "dequantize", lambda *args, **options: decode(*args, **options) * 1.01)
    assert "MLX decodes it to other values" in quantize.verify(folder).errors[0]


@pytest.mark.real
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"])
@pytest.mark.slow
def test_stock_mlx_lm_gives_our_logits_on_a_real_model(run, name):
    assert_same_logits(run("mlx_nvfp4", name).checkpoint, torch.tensor([[504, 3575, 282, 4649]]), atol=2e-3)
