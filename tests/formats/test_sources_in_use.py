"""Quantized sources as users have them: among other files, on the hub, under an adapter and in calibrated runs."""

import shutil
from pathlib import Path

import pytest
import torch

import quantize
from quantize.cli import main
from quantize.formats.registry import open_checkpoint
from quantize.formats.sources import open_source
from quantize.source.licence import read_licence
from quantize.tokens import has_tokenizer
from tests import tiny
from tests.conftest import SMALL
from tests.formats import gguf_edits, gguf_models
from tests.formats.test_as_sources import ONE_MATRIX
from tests.formats.test_foreign import UP, pack
from tests.source import releases
from tests.source.mock_hub import MODEL
from tests.source.test_hub import hub  # noqa: F401
from tests.source.test_lora import train

SHORT_EVAL = ("eval.samples=2", "eval.seq_len=16", "eval.fixtures=false")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A Llama 3, whose GGUF file holds its rotary scaling as a tensor."""
    return gguf_models.save(tmp_path_factory.mktemp("original") / "source", "llama")


@pytest.fixture(scope="module")
def f16(original, run):
    return run("gguf_f16", original).checkpoint / "model.gguf"


@pytest.fixture
def lone(f16, tmp_path):
    (tmp_path / "downloads").mkdir()
    return Path(shutil.copy(f16, tmp_path / "downloads/secret-model.gguf"))


def mentions(folder, word):
    return [path.name for path in folder.rglob("*") if path.is_file() and word.encode() in path.read_bytes()]


def test_a_gguf_file_is_quantized_from_its_own_folder_and_its_neighbours_stay_out(lone, monkeypatch):
    for name in ("secret-notes.txt", "preprocessor_config.json", "tokenizer_config.json", "config.json"):
        lone.with_name(name).write_text('{"secret": 1}')
    lone.with_name("generation_config.json").write_text("a secret, and no JSON")
    monkeypatch.chdir(lone.parent)
    first, again = (quantize.run("gguf_q8_0", f"./{lone.name}", overrides=SMALL) for _ in range(2))
    assert first.checkpoint == again.checkpoint and first.checkpoint.is_relative_to("outputs")
    assert not mentions(first.checkpoint, "secret") and not mentions(first.checkpoint, "downloads")
    assert first.metrics["left_out_files"] == []


def test_a_gguf_file_gives_its_own_licence(f16, tmp_path):
    file = gguf_edits.edited(f16, tmp_path / "downloads", {"general.license": gguf_edits.text("llama3.1")})
    file.with_name("README.md").write_text("---\nlicense: mit\n---\nA neighbour's card.")
    assert read_licence(open_source(str(file)).files).ids == ("llama3.1",)


@pytest.mark.parametrize("is_its_own", [True, False])
def test_a_tokenizer_beside_a_gguf_file_is_taken_only_if_it_has_the_files_tokens(f16, original, tmp_path, is_its_own):
    file = gguf_edits.edited(f16, tmp_path / "downloads", {"tokenizer.ggml.pre": gguf_edits.text("unheard-of")})
    if is_its_own:
        gguf_models.save_tokenizer(file.parent, gguf_models.tokenizer("llama-bpe"))
    else:
        tiny.save_tokenizer(file.parent)
    assert has_tokenizer(open_source(str(file)).files) == is_its_own


def test_a_split_gguf_is_one_source(original, run, tmp_path):
    parts = sorted(run("gguf_f16", original, "shard_size=1MB").checkpoint.glob("*.gguf"))
    assert len(parts) > 1
    for part in parts:
        shutil.copy(part, tmp_path)
    source, expected = open_source(str(tmp_path / parts[-1].name)), tiny.tensors(original)
    for name, values in expected.items():
        torch.testing.assert_close(source.tensors[name].read().float(), values.float(), atol=1e-7, rtol=0)
    run(ONE_MATRIX, tmp_path / parts[0].name)


@pytest.fixture
def on_hub(hub, f16, model, own_model, run, tmp_path):  # noqa: F811
    """Return a function that publishes a source of one kind, and gives its name on the hub and its local path."""

    def publish(kind):
        file = ""
        if kind == "gptq":
            pack(folder := own_model("llama"), "gptq")
        elif kind == "mlx":
            folder = run("mlx_4bit", model("llama"), "recipe.calibrator=max").checkpoint
        else:
            folder, file = tmp_path / "repository", "/small/model.gguf"
            shutil.copytree(f16.parent, folder / "small")
            shutil.copy(f16, folder / "other.gguf")
            file = "/other.gguf" if kind == "gguf" else file
        hub.folder = folder
        return MODEL + file, f"{folder}{file}"

    return publish


@pytest.mark.parametrize("kind", ["gguf", "gguf with a manifest", "gptq", "mlx"])
def test_planning_downloads_no_weights_of_a_quantized_source(on_hub, tmp_path, kind):
    name, _ = on_hub(kind)
    assert quantize.plan("fp8", name).source.files.name == name
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.suffix in (".gguf", ".safetensors")]


@pytest.mark.slow
@pytest.mark.parametrize("keep_source", ["true", "false"])
@pytest.mark.parametrize("kind", ["gguf", "gguf with a manifest", "gptq", "mlx"])
def test_a_quantized_source_on_the_hub_gives_the_shards_of_a_local_one(on_hub, run, tmp_path, kind, keep_source):
    name, path = on_hub(kind)
    remote, local = run("fp8", name, f"keep_source={keep_source}"), run("fp8", path)
    assert remote.manifest["files"] == local.manifest["files"]
    cached = [path for path in (tmp_path / "cache").rglob("*") if path.suffix in (".gguf", ".safetensors")]
    assert bool(cached) == (keep_source == "true")
    assert main(["eval", str(remote.checkpoint.parent), *SHORT_EVAL, f"keep_source={keep_source}"]) == 0


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "calibrator"), [("gguf", "awq"), ("gguf", "gptq"), ("gptq", "awq"), ("gptq", "gptq")])
def test_a_quantized_source_is_calibrated_and_scored(lone, own_model, run, tmp_path, kind, calibrator):
    source = lone
    if kind == "gptq":
        pack(source := own_model("llama", torch.float16), "gptq")
    folder = str(run("nvfp4_w4a16", source, f"recipe.calibrator={calibrator}").checkpoint.parent)
    assert main(["eval", folder, *SHORT_EVAL]) == 0
    assert main(["reproduce", folder, f"out={tmp_path / 'again'}"]) == 0


def test_an_adapter_names_its_gguf_base_by_the_file(original, lone, run, tmp_path):
    train(original, adapter := tmp_path / "adapter", target_modules=["up_proj"])
    shutil.copy(lone, lone.with_name("other.gguf"))
    done = run("fp8_block", adapter, f"base_model={lone}")
    assert done.manifest["source"]["base"]["model"] == str(lone) and not mentions(done.checkpoint, "secret")
    assert main(["eval", str(done.checkpoint.parent), *SHORT_EVAL]) == 0


def test_an_adapter_is_merged_into_a_gptq_base(own_model, run, tmp_path):
    train(base := own_model("llama", torch.float32), adapter := tmp_path / "adapter", target_modules=["up_proj"])
    update = open_source(str(adapter)).tensors[f"{UP}.weight"].read() - tiny.tensors(base)[f"{UP}.weight"]
    weight = pack(base, "gptq")
    torch.testing.assert_close(open_source(str(adapter)).tensors[f"{UP}.weight"].read(), weight + update)
    done = run(ONE_MATRIX.replace("o_proj", "up_proj"), adapter)
    assert (open_checkpoint(done.checkpoint).weights.packed[UP].read() - weight - update).norm() < update.norm() / 5


@pytest.mark.parametrize("recipe", ["fp8", "mlx_4bit"])
def test_the_empty_biases_of_old_autogptq_are_left_out(own_model, run, recipe):
    pack(source := own_model("llama", torch.float16), "gptq")
    tiny.edit(source, lambda tensors: tensors.update({f"{UP}.bias": torch.zeros(128).half()}))
    assert quantize.verify(source).errors == ()
    assert not [name for name in tiny.tensors(run(recipe, source).checkpoint) if name.endswith(".bias")]


def test_a_bias_that_the_model_has_is_kept_in_a_gptq_source(own_model):
    pack(source := own_model("llama", mlp_bias=True), "gptq")
    assert f"{UP}.bias" in open_source(str(source)).tensors


def test_fp8_stacks_of_experts_with_their_config_in_the_text_config_are_verified(own_model):
    source, decoded = own_model("qwen3_5_moe"), {}
    block = "model.language_model.layers.0.mlp.experts"

    def change(tensors):
        for name in [name for name in tensors if ".experts." in name and name.endswith("0.down_proj.weight")]:
            experts = name.removesuffix(".0.down_proj.weight")
            for stack, leaves in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
                parts = [[tensors.pop(f"{experts}.{index}.{leaf}.weight") for leaf in leaves] for index in range(4)]
                tensors[f"{experts}.{stack}"] = torch.stack([torch.cat(expert) for expert in parts])
        for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            encoded, decoded[name] = zip(*(releases.fp8(w, dtype=torch.float32) for w in tensors[name]), strict=True)
            tensors[name] = torch.stack([expert["weight"] for expert in encoded])
            tensors[f"{name}_scale_inv"] = torch.stack([expert["scale"] for expert in encoded])

    plain = [name.removesuffix(".weight") for name in tiny.tensors(source) if ".experts." not in name]
    section = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": plain}
    tiny.edit(source, change)
    tiny.edit_json(source / "config.json", lambda config: config["text_config"].update(quantization_config=section))
    assert quantize.verify(source).errors == ()
    read = open_checkpoint(source).weights.packed[f"{block}.2.up_proj"].read()
    assert torch.equal(read, decoded[f"{block}.gate_up_proj"][2][128:])
