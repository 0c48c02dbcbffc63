"""The MLX export's plan, files and reader. Nothing here needs MLX."""

import json
import sys

import pytest
import torch
import transformers

import quantize
from calibrators import encode
from quantize.config.settings import ExportSettings
from quantize.errors import QuantizeError
from quantize.formats.mlx import MlxExport
from quantize.formats.mlx.families import FAMILIES
from quantize.formats.mlx.tensors import arrange, store
from quantize.formats.registry import open_checkpoint
from quantize.source.tensors import Computed, Stack, chunks, dtype_name, nbytes
from tests import headers, tiny

Q_PROJ = "model.layers.0.self_attn.q_proj"
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}


@pytest.fixture(autouse=True)
def without_mlx(monkeypatch):
    monkeypatch.delitem(sys.modules, "quantize.formats.mlx.stock", raising=False)
    for module in ("mlx", "mlx.core", "mlx_lm"):
        monkeypatch.setitem(sys.modules, module, None)


def test_our_reader_validates_where_mlx_lm_is_absent_and_says_so(run, model):
    result = run("mlx_nvfp4", model("granitemoe"), "eval=quick", "eval.samples=2", "eval.seq_len=32")
    report = json.loads((result.checkpoint / "validation.json").read_text())
    assert "mlx-lm is not installed" in report["backend"]
    assert report["generation_backends"] == {"quantize's reader": 8}
    assert (report["mode"], report["bits"], report["group_size"]) == ("nvfp4", 4, 16)
    modules = {entry["module"]: (entry["mode"], entry["rows_checked"]) for entry in report["quantized_modules"]}
    assert modules["model.layers.1.block_sparse_moe.switch_mlp.up_proj"] == ("nvfp4", 4 * 128)
    assert modules["model.layers.1.block_sparse_moe.router.layer"] == ("affine", 4)
    assert 0 < result.metrics["eval"]["scores"]["kl"] < 0.1


@pytest.mark.parametrize("family", ["mixtral", "qwen3_5_moe"])
def test_the_reader_gives_the_plans_names_and_the_planned_size(run, plan, model, family):
    planned = plan("mlx_4bit", model(family))
    weights = open_checkpoint(run("mlx_4bit", model(family)).checkpoint).weights
    assert weights.packed.keys() == planned.choices.keys()
    assert sum(map(nbytes, weights.stored.values())) == planned.output_bytes


def test_the_published_checkpoint_is_planned_tensor_for_tensor(plan, shared, tmp_path):
    published = json.loads(shared("published/mlx_validation.json").read_text())
    config = transformers.AutoConfig.for_model("qwen3_5_moe")
    assert (config.text_config.num_hidden_layers, config.text_config.num_experts) == (40, 256)
    shapes = headers.meta_shapes(config) | {"mtp.fc.weight": (2048, 4096)}
    planned, export = (
        plan("mlx_nvfp4", headers.save_headers(tmp_path / "source", shapes, config)),
        MlxExport(ExportSettings()),
    )

    tensors = {name: planned.source.tensors[name] for name, fate in planned.fates.items() if fate.kind == "copied"}
    rows = {}  # one encoded row stands for every matrix of its scheme and width
    for name, choice in planned.choices.items():
        height, width = planned.source.matrices[name].shape
        if (key := (choice.scheme, width)) not in rows:
            rows[key] = store(encode(torch.ones(1, width, dtype=torch.bfloat16), scheme=choice.scheme))
        tensors |= {f"{name}.{leaf}": Computed(t.dtype, (height, t.shape[1]), None) for leaf, t in rows[key].items()}
    arranged = arrange(FAMILIES["qwen3_5_moe"], planned, tensors)
    ours = {name: (list(t.shape), f"mlx.core.{dtype_name(t.dtype)}") for name, t in arranged.items()}
    assert len(ours) == 1325
    assert ours == {entry["name"]: (entry["shape"], entry["dtype"]) for entry in published["tensor_checks"]}

    section = export.configs(planned)["config.json"]["quantization"]
    modules = {name.removesuffix(".scales") for name in ours if name.endswith(".scales")}
    keys = ("mode", "bits", "group_size")
    assert len(modules) == 512
    assert {name: [section.get(name, section)[key] for key in keys] for name in modules} == {
        entry["module"]: [entry[key] for key in keys] for entry in published["quantized_modules"]
    }


def test_a_large_stack_is_written_one_expert_at_a_time(monkeypatch):
    monkeypatch.setattr("quantize.source.tensors.CHUNK_BYTES", 64)
    made = []
    parts = (Computed(torch.float32, (4, 4), lambda i=i: made.append(i) or torch.full((4, 4), i)) for i in range(3))
    assert [(chunk.mean().item(), len(made)) for chunk in chunks(Stack(tuple(parts)))] == [
        (0, 1),
        (1, 2),
        (2, 3),
    ]


@pytest.mark.parametrize("calibrator", ["max", "mse"])
def test_underflow_is_measured_and_reported_with_a_remedy_that_works(run, own_model, calibrator):
    source = own_model("llama")
    tiny.edit(source, lambda tensors: tensors[f"{Q_PROJ}.weight"].mul_(1e-3 / 0.05))
    result = run("mlx_nvfp4", source, f"recipe.calibrator={calibrator}")
    error = result.manifest["modules"][Q_PROJ]["error"]
    (warning,) = (text for text in result.metrics["warnings"] if text.startswith("Underflow"))
    assert error > 0.25
    assert f"weights of {Q_PROJ} are" in warning and f"{error:.0%}" in warning and "scheme int" in warning
    rule = "{names: [q_proj], scheme: int, bits: 4, group_size: 32}"
    mended = run(f"{{extends: mlx_nvfp4, calibrator: {calibrator}, rules: {{small: {rule}}}}}", source)
    assert mended.manifest["modules"][Q_PROJ]["error"] < 0.1
    assert not any("Underflow" in text for text in mended.metrics["warnings"])


@pytest.mark.parametrize(
    ("family", "rule", "override", "message"),
    [
        ("phi3", "{scheme: nvfp4}", (), "phi3 has no tested mapping"),
        ("llama", "{scheme: fp8}", (), "but not fp8"),
        ("llama", "{scheme: int, bits: 7}", (), "2, 3, 4, 5, 6, 8"),
        ("llama", "{scheme: nvfp4, scale_encoding: csf_32x2_v1}", (), "packed scales"),
        ("llama", "{scheme: nvfp4}", ("recipe.kv_cache=fp8",), "kv_cache=none"),
        ("llama", "{scheme: nvfp4}", ("recipe.serve=[vllm]",), "vllm cannot read"),
        ("qwen3_moe", "{scheme: nvfp4, names: [experts.0.up_proj]}", (), "one scheme"),
        ("qwen3_5_moe", "{scheme: nvfp4, part: vision}", (), "text decoder only"),
    ],
)
def test_the_plan_refuses_what_mlx_cannot_store(plan, model, family, rule, override, message):
    with pytest.raises(QuantizeError, match=message):
        plan(f"{{export: mlx, rules: {{all: {rule}}}}}", model(family), *override)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act gelu"),
        ("qwen3_moe", {"rope_parameters": YARN}, "rope_type yarn"),
        ("qwen3", {"rope_parameters": YARN | {"attention_factor": 2.0}}, "attention_factor"),
        ("mixtral", {"sliding_window": 8}, "sliding window"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "sliding window"),
        ("mixtral", {"head_dim": 64}, "head_dim 64"),
        ("qwen3", {"attention_bias": True}, "no place for .*bias"),
        ("qwen3_5_moe_text", {"layer_types": ["full_attention"] + ["linear_attention"] * 3}, "layer_types"),
    ],
)
def test_the_plan_refuses_what_mlx_lm_would_misread(plan, tmp_path, family, changes, message):
    with pytest.raises(QuantizeError, match=message):
        plan("mlx_nvfp4", tiny.save(tmp_path / "source", family, **changes))


def in_tensors(change):
    return lambda folder: tiny.edit(folder, change)


def in_config(change):
    return lambda folder: tiny.edit_json(folder / "config.json", change)


def turn_one_convolution_back(tensors):
    name = next(name for name in tensors if "conv1d" in name)
    tensors[name] = tensors[name].transpose(1, 2)


@pytest.mark.parametrize(
    ("family", "damage", "message"),
    [
        ("llama", in_tensors(lambda t: t[f"{Q_PROJ}.scales"][0].fill_(0x7F)), "decodes to NaN"),
        ("llama", in_tensors(lambda t: t.pop(f"{Q_PROJ}.scales")), "scales, which is missing"),
        ("llama", in_tensors(lambda t: t.update({f"{Q_PROJ}.global_scale": torch.ones(1)})), "no place for"),
        ("llama", in_config(lambda c: c["quantization"].update({Q_PROJ: {"bits": 4}})), "biases, which is missing"),
        ("llama", in_config(lambda c: c["quantization"].update(mode="mxfp4", group_size=32)), "do not fit mxfp4"),
        ("llama", in_config(lambda c: c["quantization"].update(mode="fp3")), "unknown mode"),
        ("llama", in_config(lambda c: c["quantization"].update({"model.gone": {"bits": 6}})), "no quantized module"),
        ("llama", in_config(lambda c: c["rope_parameters"].update(rope_theta=5.0)), "copy its rope_theta"),
        ("qwen3_5_moe", in_tensors(turn_one_convolution_back), "a second time"),
    ],
)
def test_verify_names_the_damage(run, model, family, damage, message):
    folder = run("mlx_nvfp4", model(family)).checkpoint
    (folder / "manifest.json").unlink()
    damage(folder)
    assert any(message in error for error in quantize.verify(folder).errors)
