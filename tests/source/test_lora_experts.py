"""LoRAs on fused experts and routers, which PEFT saves as `target_parameters`, against PEFT's own merge."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import quantize
from quantize import QuantizeError
from quantize.formats.sources import open_source
from quantize.source.tensors import chunks
from tests import tiny
from tests.source.test_lora import ADAPTER, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
USUAL = {"target_modules": [*ATTENTION, "gate_proj", "up_proj", "down_proj"]}
BOTH = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
DOWN = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}
NARROW = {"moe_intermediate_size": 32}
PATTERNS = {
    "use_rslora": True,
    "rank_pattern": {"down_proj": 2},
    "alpha_pattern": {r"1\.mlp\.experts\.gate_up_proj": 40},
}


def merged_by_us(adapter, folder):
    """The merged model, loaded by transformers from our tensors, which are read in pieces."""
    source = open_source(str(adapter))
    shutil.copytree(source.files.folder(), folder)
    tensors = {name: torch.cat(list(chunks(tensor))).contiguous() for name, tensor in source.tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    return tiny.stock(folder)


@pytest.mark.parametrize(
    ("name", "changes", "settings"),
    [
        ("qwen3_moe", NARROW, USUAL),
        ("qwen3_moe", NARROW, {"target_modules": "all-linear", "alpha_pattern": {r"gate\.weight": 3}}),
        ("qwen3_moe", NARROW, BOTH | PATTERNS),
        ("qwen3_moe", {}, DOWN),
        ("qwen3_moe", {"moe_intermediate_size": 64}, BOTH | {"target_parameters": ["1.mlp.experts.gate_up_proj"]}),
        ("mixtral", {}, {"target_modules": [*ATTENTION, "w1", "w2", "w3", "gate"]}),
        ("deepseek_v3", NARROW, USUAL),
        ("granitemoe", {}, BOTH | {"target_parameters": [*BOTH["target_parameters"], "router.weight"]}),
        ("gpt_oss", {}, BOTH),
        ("gpt_oss", {}, DOWN),
        ("llama4", {}, BOTH),
        ("llama4", {}, DOWN),
        ("qwen3_5_moe", NARROW, BOTH),
    ],
)
def test_every_parameter_is_that_of_pefts_merge(model, tmp_path, monkeypatch, name, changes, settings):
    base = model(name, torch.float32, **changes)
    theirs = train(base, tmp_path / "adapter", **settings).merge_and_unload().state_dict()
    assert any(not torch.equal(theirs[key], old) for key, old in tiny.stock(base).state_dict().items() if old.ndim == 3)
    monkeypatch.setattr("quantize.source.tensors.CHUNK_BYTES", 10_000)
    ours = merged_by_us(tmp_path / "adapter", tmp_path / "merged").state_dict()
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("name", "settings"), [("qwen3_moe", {}), ("granitemoe", BOTH)])
def test_a_run_in_bfloat16_writes_what_it_writes_for_pefts_merge(model, run, tmp_path, name, settings):
    adapted = train(model(name), tmp_path / "adapter", dtype=torch.bfloat16, **settings)
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    tiny.save_tokenizer(tmp_path / "merged")
    ours, theirs = (tiny.tensors(run("fp8", tmp_path / folder).checkpoint) for folder in ("adapter", "merged"))
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not torch.equal(ours[name].float(), theirs[name].float())] == []


def test_the_factors_of_earlier_peft_releases_have_their_sides_swapped(model, tmp_path):
    """Those took every stack for [experts, in, out]. PEFT's own product for such a stack is the oracle."""
    base = model("qwen3_moe", torch.float32, **NARROW)
    experts = type(tiny.stock(base).model.layers[0].mlp.experts)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(experts, "is_transposed", property(lambda _: True, lambda *_: None), raising=False)
        theirs = train(base, tmp_path / "adapter", **BOTH).merge_and_unload().state_dict()
    assert load_file(tmp_path / "adapter" / ADAPTER)[
        "base_model.model.model.layers.0.mlp.experts.lora_A.weight"
    ].shape == (16, 128)
    torch.testing.assert_close(
        merged_by_us(tmp_path / "adapter", tmp_path / "ours").state_dict(), theirs, atol=1e-6, rtol=0
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target_parameters": ["experts.down_proj"]}, "one lora_A and lora_B for each"),
        ({"target_parameters": None}, "one lora_A and lora_B for each"),
        ({"base_model_name_or_path": "qwen3_moe"}, "do not have the shapes of the factors"),
        ({"base_model_name_or_path": "llama"}, "no block of experts"),
    ],
)
def test_factors_that_fit_no_stack_are_refused(model, tmp_path, change, message):
    train(model("qwen3_moe", torch.float32, **NARROW), tmp_path, **BOTH)
    change = {key: str(model(value)) if key.startswith("base") else value for key, value in change.items()}
    tiny.edit_json(tmp_path / "adapter_config.json", lambda config: config.update(change))
    with pytest.raises(QuantizeError, match=message):
        quantize.plan("fp8", tmp_path)
