"""The forms that a sound source comes in."""

import pytest
import torch
from safetensors.torch import save_file

import quantize
from quantize import QuantizeError
from quantize.formats.sources import open_source
from tests import tiny

ONLY_MLP = "rules: {mlp: {roles: [mlp], scheme: nvfp4_w4a16}}\nserve: []"


def same_bytes(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(*(t.reshape(-1).view(torch.uint8) for t in (a, b)))


def test_what_no_rule_takes_is_copied_bit_for_bit(own_model, run):
    source = own_model("qwen3_5_moe")
    extra = {
        "mtp.layers.0.self_attn.q_proj.weight": torch.randn(128, 128).bfloat16(),
        "mtp.fc.weight": torch.randn(128, 256).bfloat16(),
        "model.language_model.layers.0.mlp.gate.e_score_correction_bias": 7 + torch.rand(4) * 1e-3,
        "mystery.table": torch.randn(3, 5, 7).half(),
        "mystery.steps": torch.tensor(2**40 + 1),
    }
    tiny.edit(source, lambda tensors: tensors.update(extra))
    done = run("nvfp4_moe", source)
    before, after = tiny.tensors(source), tiny.tensors(done.checkpoint)
    fates = {name: entry["fate"] for name, entry in done.manifest["tensors"].items()}
    copied = {name for name, fate in fates.items() if fate == "copied"}
    assert fates.keys() == before.keys() and set(fates.values()) == {"copied", "quantized"}
    assert copied >= extra.keys() | {name for name in before if ".visual." in name}
    assert all(same_bytes(before[name], after[name]) for name in copied)
    assert any("mystery.table" in warning for warning in done.manifest["warnings"])


def test_rules_take_mtp_layers_and_vision_towers_without_any_data(own_model, run):
    source = own_model("qwen3_5_moe")
    tiny.edit(source, lambda tensors: tensors.update({"mtp.layers.0.mlp.down_proj.weight": torch.randn(128, 128)}))
    recipe = """
        serve: []
        rules:
          mtp: {part: mtp, roles: [mlp], scheme: nvfp4_w4a16}
          last_block: {part: vision, roles: [attention], layers: [-1], scheme: mxfp8}
          merger: {part: vision, roles: [projector], scheme: nvfp4_w4a16}
    """
    done = run(recipe, source)
    assert done.manifest["calibration"] is None
    assert {name: module["scheme"] for name, module in done.manifest["modules"].items()} == {
        "mtp.layers.0.mlp.down_proj": "nvfp4_w4a16",
        "model.visual.blocks.1.attn.proj": "mxfp8",
        "model.visual.blocks.1.attn.qkv": "mxfp8",
        "model.visual.merger.linear_fc1": "nvfp4_w4a16",
        "model.visual.merger.linear_fc2": "nvfp4_w4a16",
    }


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_wider_and_narrower_floats_keep_their_dtype(model, run, dtype):
    source = model("llama", dtype)
    done = run("nvfp4_w4a16", source)
    assert tiny.tensors(done.checkpoint)["model.norm.weight"].dtype == dtype
    assert all(0.07 < module["error"] < 0.09 for module in done.manifest["modules"].values())


def test_shards_and_sub_folders_do_not_change_the_bytes(model, run, tmp_path):
    source = tiny.save(tmp_path / "sharded", "granitemoe", shard_size="300KB")
    (source / "weights").mkdir()
    shards = [shard.rename(source / "weights" / shard.name) for shard in list(source.glob("*.safetensors"))]
    tiny.edit_json(
        source / "model.safetensors.index.json",
        lambda index: index.update(
            weight_map={name: f"weights/{shard}" for name, shard in index["weight_map"].items()}
        ),
    )
    assert len(shards) > 2
    assert run("nvfp4_moe", source).manifest["files"] == run("nvfp4_moe", model("granitemoe")).manifest["files"]


def to_fp8(tensors, tile):
    """Returns the decoded weights, worked out tile by tile."""
    decoded = {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors[name].float()
        height, width = tile or weight.shape
        scales = torch.zeros(-(-len(weight) // height), -(-weight.shape[1] // width))
        codes, decoded[name] = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty_like(weight)
        for i, j in torch.cartesian_prod(*map(torch.arange, scales.shape)).tolist():
            part = (slice(i * height, (i + 1) * height), slice(j * width, (j + 1) * width))
            scales[i, j] = weight[part].abs().max() / 448
            codes[part] = (weight[part] / scales[i, j]).to(torch.float8_e4m3fn)
            decoded[name][part] = codes[part].float() * scales[i, j]
        tensors[name] = codes
        tensors |= {f"{name}_scale_inv": scales} if tile else {f"{name}_scale": scales[0, 0].clone()}
    return decoded


@pytest.mark.parametrize("tile", [None, (128, 128)])
def test_an_fp8_source_equals_its_decoded_weights(run, tmp_path, tile):
    # down_proj is 200 x 272, so its tiles are ragged on both edges.
    shape = {"hidden_size": 200, "intermediate_size": 272, "head_dim": 32}
    source, twin = (tiny.save(tmp_path / name, "llama", **shape) for name in ("fp8", "decoded"))
    decoded = {}
    tiny.edit(source, lambda tensors: decoded.update(to_fp8(tensors, tile)))
    tiny.edit_json(source / "config.json", lambda config: config.update(quantization_config={"quant_method": "fp8"}))
    tiny.edit(twin, lambda tensors: tensors.update(decoded))
    recipe = "rules: {down: {names: [down_proj], scheme: nvfp4}}\nserve: []"
    done, expected = run(recipe, source), tiny.tensors(run(recipe, twin).checkpoint)
    written = tiny.tensors(done.checkpoint)
    assert written.keys() == expected.keys()
    for name, tensor in expected.items():
        unselected = name in decoded and "down_proj" not in name
        assert same_bytes(written[name], tensor.bfloat16() if unselected else tensor), name
    assert {entry["fate"] for entry in done.manifest["tensors"].values()} == {
        "copied",
        "converted",
        "quantized",
        "dropped",
    }


def test_an_fp8_weight_without_its_scale_is_an_error(own_model):
    source = own_model("llama")
    tiny.edit(source, lambda tensors: to_fp8(tensors, (128, 128)))
    tiny.edit(source, lambda tensors: tensors.pop("model.layers.0.self_attn.k_proj.weight_scale_inv"))
    with pytest.raises(QuantizeError, match=r"model.layers.0.self_attn.k_proj.weight is FP8 but has no scale"):
        quantize.plan("nvfp4_w4a16", source)


def test_an_architecture_that_transformers_lacks_is_quantized_and_says_what_was_skipped(own_model, run):
    source = own_model("llama")
    tiny.edit_json(source / "config.json", lambda config: config.update(model_type="unheard_of"))
    warnings = " ".join(run(ONLY_MLP, source, state=True).metrics["warnings"])
    assert "strict reload was skipped" in warnings and "No quant_summary.txt" in warnings
    with pytest.raises(QuantizeError, match=r"set recipe\.calibrator=mse and eval=none"):
        run("fp8", source, "recipe.serve=[]")


@pytest.mark.real
def test_a_hub_model_is_planned_without_fetching_its_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    plan = quantize.plan("nvfp4_moe")
    assert (plan.parameters, round(plan.bits_per_weight, 2)) == (1_334_628_352, 5.14)
    assert list(tmp_path.rglob("config.json")) and not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("scales", [(2, 8, 1), (2, 1, 8), (2, 1, 1)])
def test_row_and_column_scales_of_a_square_fp8_stack_are_told_apart(tmp_path, scales):
    stack = {"stack": torch.randn(2, 8, 8).to(torch.float8_e4m3fn), "stack_scale": torch.rand(scales)}
    save_file(stack, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    decoded = open_source(str(tmp_path)).tensors["stack"].read(slice(1, 2))
    assert torch.equal(decoded, (stack["stack"].float() * stack["stack_scale"])[1:])


def test_tensors_that_the_model_has_no_place_for_are_named(own_model, run):
    source = own_model("qwen2")
    tiny.edit_json(source / "config.json", lambda config: config.update(model_type="llama"))
    assert any("no place for" in w and "q_proj.bias" in w for w in run("int4", source).manifest["warnings"])


REMOTE_MODEL = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM
from .gains import make_gains

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("gains", make_gains(), persistent=False)

    def forward(self, input_ids, **more):
        assert not getattr(self.config, "broken", False), "out of date"
        return super().forward(inputs_embeds=self.model.embed_tokens(input_ids) * self.gains, **more)
"""


def test_remote_code_runs_only_when_trusted_and_keeps_its_own_buffers(own_model, run):
    source = own_model("llama")
    (source / "modeling_own.py").write_text(REMOTE_MODEL)
    (source / "gains.py").write_text("import torch\ndef make_gains():\n    return torch.linspace(1, 3, 128)\n")
    (source / "upload.py").write_text("TOKEN = 'private'")
    classes = {"AutoConfig": "modeling_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.OwnModel"}
    tiny.edit_json(source / "config.json", lambda config: config.update(model_type="own", auto_map=classes))
    with pytest.raises(QuantizeError, match="trust_remote_code=true"):
        run("fp8", source)
    checkpoint = run("fp8", source, "trust_remote_code=true").checkpoint
    assert {path.name for path in checkpoint.glob("*.py")} == {"modeling_own.py", "gains.py"}
    assert torch.equal(quantize.load(checkpoint, trust_remote_code=True).gains, torch.linspace(1, 3, 128))
    tiny.edit_json(source / "config.json", lambda config: config.update(broken=True))
    with pytest.raises(QuantizeError, match=r"model's own code failed, at .*modeling_own.py:\d+: .*out of date"):
        run("fp8", source, "trust_remote_code=true")
