"""LoRA folders, against PEFT's own merge."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import quantize
from quantize import QuantizeError
from quantize.formats.sources import open_source
from tests import tiny

ADAPTER = "adapter_model.safetensors"
FACTOR = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
TIED = {"tie_word_embeddings": True}


def train(base, folder, vocabulary=None, dtype=torch.float32, **settings):
    """The PEFT model, saved in `folder` with every trainable value moved."""
    torch.manual_seed(1)
    model = tiny.stock(base).to(dtype)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    model = peft.get_peft_model(
        model, peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | settings)
    )
    with torch.no_grad():
        for parameter in (one for one in model.parameters() if one.requires_grad):
            parameter.add_(torch.randn_like(parameter) * 0.03)
    model.save_pretrained(folder)
    return model.eval()


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, train(model("llama"), folder, dtype=torch.bfloat16)


@pytest.fixture
def adapter(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "adapter")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "changes", "settings"),
    [
        ("llama", {}, {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {r"1\.mlp\.up_proj": 40}}),
        ("llama", {}, {"use_dora": True}),
        ("llama", {}, {"modules_to_save": ["embed_tokens", "lm_head", "norm"], "vocabulary": 336}),
        ("llama", {}, {"target_modules": ["embed_tokens", "lm_head", "v_proj"], "vocabulary": 336}),
        ("llama", {}, {"target_modules": ["embed_tokens"], "use_dora": True}),
        ("llama", TIED, {"vocabulary": 336}),
        ("llama", TIED, {"modules_to_save": ["lm_head"]}),
        ("llama", TIED, {"modules_to_save": ["embed_tokens"]}),
        ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", TIED, {"target_modules": ["lm_head"]}),
        ("llama", TIED, {"target_modules": ["embed_tokens"]}),
        ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen2", {}, {"target_modules": ["q_proj", "v_proj"], "lora_bias": True}),
        ("qwen2", {}, {"bias": "all"}),
        ("gpt2", {}, {"fan_in_fan_out": True}),
        ("gpt2", {}, {"fan_in_fan_out": True, "use_dora": True}),
        ("qwen3_5_moe", {}, {"target_modules": ["q_proj", "in_proj_qkv", "qkv"]}),
    ],
)
def test_the_merged_model_has_the_logits_of_peft(model, run, tmp_path, monkeypatch, name, changes, settings):
    theirs = train(model(name, torch.float32, **changes), tmp_path, **settings)(input_ids=tiny.token_ids()).logits
    source = open_source(str(tmp_path))
    folder = shutil.copytree(source.files.folder(), tmp_path / "merged")
    monkeypatch.setattr("quantize.source.tensors.CHUNK_BYTES", 20_000)
    merged = {name: torch.cat(list(quantize.source.tensors.chunks(one))) for name, one in source.tensors.items()}
    save_file(merged, folder / "model.safetensors")
    torch.testing.assert_close(tiny.stock(folder)(tiny.token_ids()).logits, theirs, atol=2e-5, rtol=0)


def test_a_run_writes_what_it_writes_for_pefts_merge(model, trained, run, tmp_path):
    folder, adapted = trained
    adapted.merge_and_unload().save_pretrained(tmp_path)
    tiny.save_tokenizer(tmp_path)
    done, expected = run("nvfp4", folder), run("nvfp4", tmp_path)
    shard = next(file for file in expected.manifest["files"] if file.endswith(".safetensors"))
    assert done.manifest["files"][shard] == expected.manifest["files"][shard]
    assert done.manifest["files"].keys() == expected.manifest["files"].keys()
    assert done.manifest["source"]["base"] == {"model": str(model("llama")), "revision": None}
    assert done.manifest["source"]["files"].keys() == {
        "config.json",
        "model.safetensors",
        "adapter_config.json",
        ADAPTER,
    }


def test_a_grown_vocabulary_brings_its_tokenizer_and_is_scored_and_reproduced(own_model, run, tmp_path, capsys):
    from quantize.cli import main

    base, folder = own_model("llama", **TIED), tmp_path / "adapter"
    train(base, folder, vocabulary=336, modules_to_save=["embed_tokens", "lm_head"])
    tiny.save_tokenizer(folder)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (folder / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    (base / "README.md").write_text("---\nlicense: mit\n---\n")
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(QuantizeError, match=r"That is the base in adapter_config.json.*add base_model="):
        quantize.plan("fp8", folder)
    done = run("fp8", folder, f"base_model={moved}")
    config = json.loads((done.checkpoint / "config.json").read_text())
    assert (config["vocab_size"], config["tie_word_embeddings"]) == (336, False)
    assert (done.checkpoint / "chat_template.jinja").read_text() == "{{ messages[0].content }}"
    assert "- cc-by-nc-4.0\n- mit" in (done.checkpoint / "README.md").read_text()
    assert (
        main(["eval", str(done.checkpoint), "eval.samples=5", "eval.seq_len=16", "eval.fixtures=false", "--json"]) == 0
    )
    assert (
        "not the source" not in (printed := capsys.readouterr().out) and 0 < json.loads(printed)["scores"]["kl"] < 0.01
    )
    assert main(["reproduce", str(done.checkpoint), f"out={tmp_path / 'again'}"]) == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type IA3"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"use_qalora": True}, "use_qalora"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"use_dora": True}, "magnitudes"),
        ({"alpha_pattern": {"(": 1}}, "not a regular expression"),
        ({"lora_alpha": "high"}, "lora_alpha"),
        ({"base_model_name_or_path": None}, "names no base model"),
    ],
)
def test_other_variants_are_refused_by_name(adapter, settings, message):
    tiny.edit_json(adapter / "adapter_config.json", lambda config: config.update(settings))
    with pytest.raises(QuantizeError, match=message):
        quantize.plan("fp8", adapter)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(FACTOR), "q_proj in .* has no two matrices"),
        (
            lambda tensors: tensors.update({FACTOR: torch.ones(4, 64)}),
            r"q_proj.weight is \[128, 128\], and its factors",
        ),
        (
            lambda tensors: tensors.update({"base_model.model.score.weight": torch.ones(2, 128)}),
            "no tensor score.weight",
        ),
        (lambda tensors: tensors[FACTOR][0].fill_(torch.nan), "lora_A.weight in adapter_model.safetensors .* NaN"),
        (dict.clear, "holds no tensor"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(adapter, run, change, message):
    tensors = {name: one.clone() for name, one in load_file(adapter / ADAPTER).items()}
    change(tensors)
    save_file(tensors, adapter / ADAPTER)
    with pytest.raises(QuantizeError, match=message):
        run("nvfp4_w4a16", adapter)


@pytest.mark.parametrize("has_config", [False, True])
def test_what_a_trainer_leaves_in_the_adapters_folder_changes_nothing(model, adapter, run, has_config):
    expected = tiny.tensors(run("nvfp4_w4a16", adapter).checkpoint)
    shutil.copytree(shutil.copytree(adapter, adapter.parent / "earlier"), adapter / "checkpoint-500")
    shutil.copytree(model("qwen2"), adapter / "merged")
    save_file({"step": torch.ones(1)}, adapter / "optimizer.safetensors")
    if has_config:
        shutil.copy(model("llama") / "config.json", adapter)
    written = tiny.tensors(run("nvfp4_w4a16", adapter).checkpoint)
    assert written.keys() == expected.keys()
    assert all(torch.equal(written[name].float(), expected[name].float()) for name in expected)


def test_a_trainers_folder_with_only_subfolders_names_them(model, adapter, tmp_path):
    shutil.copytree(adapter, tmp_path / "trainer" / "checkpoint-500")
    shutil.copytree(model("llama"), tmp_path / "trainer" / "merged")
    with pytest.raises(QuantizeError, match="models that it holds: checkpoint-500, merged"):
        quantize.plan("fp8", tmp_path / "trainer")


def test_a_config_beside_an_adapter_changes_nothing_but_a_whole_model_does(model, adapter):
    shutil.copy(model("llama") / "config.json", adapter)
    assert len(quantize.plan("fp8", adapter).source.files.origins) == 2
    shutil.copy(model("llama") / "model.safetensors", adapter)
    assert "The adapter is left out" in quantize.plan("fp8", adapter).warnings[0]
    with pytest.raises(QuantizeError, match="base_model applies to a LoRA folder"):
        quantize.plan("fp8", adapter, overrides=[f"base_model={model('llama')}"])
