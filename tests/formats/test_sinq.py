"""Stock SINQ's loader is run in tests/engines/sinq."""

import gzip
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import calibrators
import quantize
from quantize.config.settings import ExportSettings
from quantize.errors import CheckError, QuantizeError
from quantize.formats.sinq import INDEX, META, SinqExport
from tests import headers, tiny

Q = "model.layers.0.self_attn.q_proj"
INV_FREQ = "model.rotary_emb.inv_freq"


def logits(model):
    with torch.no_grad():
        return model(tiny.token_ids()).logits


@pytest.fixture(scope="module")
def written(run, model):
    return run("sinq_3bit", model("llama")).checkpoint


@pytest.fixture
def foreign(written, tmp_path):
    """A copy without a manifest, as if another tool had written it."""
    return shutil.copytree(written, tmp_path / "foreign", ignore=shutil.ignore_patterns("manifest.json"))


@pytest.mark.slow
def test_the_plan_for_qwen3_235b_gives_the_published_entries(shared, plan, tmp_path):
    published = json.loads(gzip.decompress(shared("published/sinq.meta.json.gz").read_bytes()))
    config = transformers.Qwen3MoeConfig(
        vocab_size=151936,
        hidden_size=4096,
        num_hidden_layers=94,
        num_attention_heads=64,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        moe_intermediate_size=1536,
    )
    source = headers.save_headers(tmp_path / "source", headers.meta_shapes(config), config)
    ours = SinqExport(ExportSettings()).configs(plan("sinq_3bit", source))[META]
    assert len(ours) == 36_566
    assert ours == published
    assert json.dumps(ours[Q]) == json.dumps(published[Q])


@pytest.mark.parametrize("options", [{}, {"tiling": "2D", "aux": False}])
def test_the_loaded_model_is_the_source_with_each_matrix_encoded(run, model, options):
    source = model("qwen2", tie_word_embeddings=True)  # it has biases
    result = run("sinq_4bit", source, *(f"recipe.sinq.{key}={value}" for key, value in options.items()))
    expected = tiny.stock(source)
    for name in result.manifest["modules"]:
        weight = expected.get_submodule(name).weight
        encoded = calibrators.encode(weight, scheme="int", calibrator="sinq", bits=4, group_size=64, **options)
        weight.data = encoded.dequantize()
    assert len(result.manifest["modules"]) == 14
    torch.testing.assert_close(logits(quantize.load(result.checkpoint)), logits(expected))


def test_the_rotary_frequencies_are_stored_unrounded(written, model, plan):
    stored = tiny.tensors(written)
    assert torch.equal(stored[INV_FREQ], tiny.stock(model("llama")).get_buffer(INV_FREQ))
    weights = sum(tensor.nbytes for name, tensor in stored.items() if "rotary_emb" not in name)
    assert weights == plan("sinq_3bit", model("llama")).output_bytes


def test_the_config_also_has_the_keys_of_transformers_4(run, own_model):
    source = own_model("qwen3_moe")
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    tiny.edit_json(source / "config.json", lambda config: config.update(rope_parameters=scaling | {"rope_theta": 5e5}))
    folder = run("sinq_4bit", source).checkpoint
    config = json.loads((folder / "config.json").read_text())
    assert (config["num_experts"], config["rope_theta"], config["rope_scaling"]) == (4, 5e5, scaling)
    ours, theirs = map(transformers.AutoConfig.from_pretrained, (folder, source))
    assert ours.rope_parameters == theirs.rope_parameters


def test_a_sinq_scores_better_than_sinq_and_folds_nothing(run, own_model):
    source = own_model("qwen3_moe")

    def add_outlier_channels(tensors):
        for name in (name for name in tensors if name.endswith("layernorm.weight")):
            tensors[name][::16] *= 10

    tiny.edit(source, add_outlier_channels)
    scored = ("eval=quick", "eval.samples=4", "eval.seq_len=64", "eval.fixtures=false")
    plain, aware = (run("sinq_3bit", source, f"recipe.calibrator={one}", *scored) for one in ("sinq", "[awq,sinq]"))
    assert aware.metrics["eval"]["scores"]["kl"] < 0.8 * plain.metrics["eval"]["scores"]["kl"]
    stored, original = tiny.tensors(aware.checkpoint), tiny.tensors(source)
    assert all(torch.equal(stored[name], original[name]) for name in original if "norm" in name)
    assert json.loads((aware.checkpoint / META).read_text())[Q]["meta"]["method"] == "sinq_awq_quantAux"


@pytest.mark.parametrize(
    ("architecture", "override", "message"),
    [
        ("llama", "recipe.calibrator=mse", "not mse. Set the calibrator to sinq"),
        ("llama", "recipe.kv_cache=fp8", "no quantized KV cache"),
        ("llama", "recipe.rules.linear.bits=7", "2, 3, 4, 5, 6, 8 bits"),
        ("llama", "recipe.rules.linear.roles=[embedding]", "no quantized embedding table"),
        ("llama", "export=compressed_tensors", "cannot store what sinq makes"),
        ("qwen3_moe", "recipe.sinq.tiling=2D", r"mlp.gate: 2D tiling needs .* got 4"),
        ("granitemoe", "eval=none", "stored fused.*recipe.rules.experts=null"),
        ("deepseek_v3", "eval=none", "no plain linear layers.*recipe.rules.routers=null"),
    ],
)
def test_the_plan_refuses_what_stock_sinq_cannot_load(plan, model, architecture, override, message):
    with pytest.raises(QuantizeError, match=message):
        plan("sinq_4bit", model(architecture), override)


@pytest.mark.parametrize(
    ("architecture", "overrides", "message"),
    [
        ("qwen3_moe", [], "with transformers 4.57, but not with 5"),
        ("granitemoe", ["recipe.rules.experts=null"], "with transformers 4.57, but not with 5"),
        ("deepseek_v3", ["recipe.rules.routers=null"], "not been tried with model_type deepseek_v3"),
    ],
)
def test_the_plan_warns_of_what_stock_sinq_may_not_load(plan, model, architecture, overrides, message):
    assert message in "\n".join(plan("sinq_4bit", model(architecture), *overrides).warnings)


def test_a_tied_head_that_stock_sinq_would_not_find_is_refused_with_a_remedy_that_works(plan, model):
    with pytest.raises(QuantizeError, match=r"ties lm_head only to model\.embed_tokens") as refusal:
        plan("sinq_4bit", model("gpt2"))
    assert "lm_head" in plan("sinq_4bit", model("gpt2"), str(refusal.value).split("'")[-2]).choices


def test_a_plain_model_gets_no_warning(plan, model):
    assert plan("sinq_4bit", model("llama", tie_word_embeddings=True)).warnings == ()


def test_a_weight_beyond_float16_stops_the_run_with_its_name(run, own_model):
    source = own_model("llama")
    tiny.edit(source, lambda tensors: tensors[f"{Q}.weight"][0].fill_(1e5))
    with pytest.raises(QuantizeError, match=f"{Q}: SINQ works in float16"):
        run("sinq_3bit", source)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (f"{Q}.meta.scale2", None, "needs meta.scale2, which is missing"),
        ("model.rotary_emb.", None, "buffers are not stored"),
        (f"{Q}.W_q", lambda tensor: tensor[1:], "needs codes of"),
        (f"{Q}.meta.zero.s", lambda tensor: tensor * torch.nan, "NaN"),
    ],
)
def test_verify_finds_damaged_tensors(foreign, name, change, message):
    (shard,) = foreign.glob("*.safetensors")
    tensors = {
        key: change(tensor).clone() if key.startswith(name) else tensor.clone()
        for key, tensor in load_file(shard).items()
        if change or not key.startswith(name)
    }
    save_file(tensors, shard)
    tiny.edit_json(foreign / INDEX, lambda index: index.update(weight_map=dict.fromkeys(tensors, shard.name)))
    assert message in "\n".join(quantize.verify(foreign).errors)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "sinq_nf4_quantAux"}, "only SINQ's uniform grid"),
        ({"nbits": 1.58}, "got 1.58"),
        ({"nbits": 5}, "packing 3bit_32 does not fit"),
        ({"axis": 0}, "only axis 1"),
        ({"shape": "128"}, "no valid shape"),
        ({"shape": [64, 128]}, "do not fit its shape"),
        (None, "no entry in the meta file"),
    ],
)
def test_an_entry_that_cannot_be_decoded_is_reported(foreign, change, message):
    tiny.edit_json(foreign / META, lambda meta: meta[Q]["meta"].update(change) if change else meta.pop(Q))
    assert message in "\n".join(quantize.verify(foreign).errors)
    with pytest.raises(CheckError, match=message):
        quantize.load(foreign)


def test_verify_reports_the_8_bit_packing_that_stock_sinq_fails_on(run, model):
    folder = run("sinq_4bit", model("llama"), "recipe.rules.linear.bits=8").checkpoint
    tiny.edit_json(folder / META, lambda meta: meta[Q]["meta"].update(packing="8bit_u8"))
    assert "only if their packing is null" in "\n".join(quantize.verify(folder).errors)
