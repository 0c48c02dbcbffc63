"""A model in memory is the same source as the folder that transformers or PEFT saves it in."""

import copy
import json

import peft
import pytest
import torch
import transformers

import quantize
from quantize import QuantizeError
from quantize.cli import main
from quantize.formats.registry import EXPORTS
from quantize.formats.sources import open_source
from quantize.jsonfile import file_sha256
from quantize.runs.preparing.live_model import lend_model
from quantize.source.tensors import raw
from tests import tiny
from tests.formats import gguf_models
from tests.python.conftest import SCORED
from tests.runs.test_privacy import MARK, leaks, sentences

NO_STATE = {"export.state": False, "export.summary": False}
BY_EXPORT = {
    "modelopt": ("nvfp4", NO_STATE | {"recipe.calibrator": "max"}),
    "compressed_tensors": ("int4", {"recipe.calibrator": "gptq"}),
    "fp8": ("fp8_block_plain", {"recipe.calibrator": "max"}),
    "gguf": ("gguf_q8_0", {"recipe.calibrator": "max"}),
    "mlx": ("mlx_4bit", {"recipe.calibrator": "max"}),
    "sinq": ("sinq_4bit", {}),
    "state_dict": ("nvfp4_w4a16", {"export": "state_dict", "recipe.calibrator": "max"}),
}
FP8 = "fp8_dynamic"
UNUSUALLY_SAVED = ("gemma3", "mixtral", "granitemoe", "qwen3_5_moe")  # tied, split or renamed


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def shards(run):
    names = run.records.manifest.shard_hashes
    assert names
    return {name: file_sha256(run.checkpoint / name) for name in names}


def saved(model, tokenizer, folder):
    copy.deepcopy(model).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def adapted(base, **settings):
    settings = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | settings
    model = peft.get_peft_model(base, peft.LoraConfig(**settings))
    with torch.no_grad():
        for parameter in (one for one in model.parameters() if one.requires_grad):
            parameter.add_(torch.randn_like(parameter) * 0.03)
    return model


def values(model, tokenizer):
    with lend_model(model, tokenizer) as name:
        return {key: tensor.read() for key, tensor in open_source(name).tensors.items()}


@pytest.mark.parametrize("case", ["qwen2", slow("qwen3_moe")])  # with a tied head; with fused experts
@pytest.mark.parametrize("export", EXPORTS)
def test_each_export_has_the_shards_that_the_saved_folder_gives(call, tmp_path, export, case):
    folder = gguf_models.save(tmp_path / "source", case)
    model, tokenizer = tiny.stock(folder).bfloat16(), transformers.AutoTokenizer.from_pretrained(folder)
    recipe, overrides = BY_EXPORT[export]
    ours = call(recipe, model, overrides, tokenizer=tokenizer)
    theirs = call(recipe, saved(model, tokenizer, tmp_path / "saved"), overrides)
    assert ours.manifest["export"] == export and shards(ours) == shards(theirs)
    assert ours.manifest["files"] == theirs.manifest["files"]


@pytest.mark.parametrize("is_loaded", [True, slow(False)])
@pytest.mark.parametrize("name", [name if name in UNUSUALLY_SAVED else slow(name) for name in tiny.ARCHITECTURES])
def test_its_files_are_those_of_save_pretrained_and_no_tensor_is_copied(model, tokenizer, tmp_path, name, is_loaded):
    live = tiny.stock(model(name)) if is_loaded else tiny.build(name)
    folder = saved(live, tokenizer, tmp_path)
    with lend_model(live, tokenizer) as lent:
        files = open_source(lent).files
        assert {file: files.sha256(file) for file in files.sizes} == {p.name: file_sha256(p) for p in folder.iterdir()}
        assert not files.notes and not files.path("model.safetensors").exists()
        with torch.no_grad():
            for tensor in live.state_dict().values():
                tensor.zero_()
        assert not any(tensor.read().any() for tensor in open_source(lent).tensors.values())


@pytest.mark.slow
def test_fused_experts_are_calibrated_and_scored_as_from_the_folder(model, call, tokenizer):
    folder, overrides = model("mixtral"), SCORED | {"recipe.calibrator": "gptq"}
    ours = call("int4", tiny.stock(folder).bfloat16(), overrides, tokenizer=tokenizer)
    theirs = call("int4", folder, overrides)
    assert shards(ours) == shards(theirs) and ours.scores == theirs.scores != []


def test_a_model_in_training_is_left_as_it_was(model, call, tokenizer):
    live = adapted(tiny.stock(model("llama"), attention_dropout=0.5), lora_dropout=0.5).train()
    live.config.dtype, live.generation_config.temperature = torch.bfloat16, 0.5  # which save_pretrained refuses
    live(tiny.token_ids(), labels=tiny.token_ids()).loss.backward()

    def state():
        parameters = [(n, p.data_ptr(), p.requires_grad, bytes(raw(p.detach()))) for n, p in live.named_parameters()]
        gradients = [bytes(raw(p.grad)) for p in live.parameters() if p.requires_grad]
        modules = [(type(m), m.training, len(m._forward_hooks), sorted(vars(m))) for m in live.modules()]
        return parameters, gradients, modules, live.config.to_dict(), live.peft_config["default"].to_dict()

    before, overrides = state(), {"recipe.calibrator": "awq"}
    done = call("int4", live, overrides, tokenizer=tokenizer)
    assert state() == before and torch.is_grad_enabled()
    assert json.loads((done.checkpoint / "config.json").read_text())["dtype"] == "float32"
    assert shards(done) == shards(call("int4", live.eval(), overrides, tokenizer=tokenizer))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "changes", "settings"),
    [
        ("llama", {}, {"use_dora": True}),
        ("llama", {}, {"init_lora_weights": "pissa"}),
        ("llama", {"tie_word_embeddings": True}, {"modules_to_save": ["lm_head", "norm"]}),
        ("llama", {"tie_word_embeddings": True}, {}),
        ("llama", {}, {"target_modules": ["embed_tokens", "v_proj"]}),
        (
            "mixtral",
            {},
            {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
        ),
    ],
)
def test_an_adapter_is_merged_as_peft_merges_it(model, tokenizer, name, changes, settings):
    live = adapted(tiny.stock(model(name, **changes)), **settings)
    apart = values(live, tokenizer)
    live.merge_adapter()
    merged_in_place = values(live, tokenizer)
    expected = values(live.merge_and_unload(), tokenizer)
    torch.testing.assert_close(apart, expected, atol=1e-6, rtol=0)
    torch.testing.assert_close(merged_in_place, expected, atol=0, rtol=0)


def test_an_adapter_gives_the_shards_of_its_saved_folder(model, call, tokenizer, tmp_path):
    live = adapted(tiny.stock(model("llama")).bfloat16())
    ours = call(FP8, live, tokenizer=tokenizer)
    assert shards(ours) == shards(call(FP8, saved(live, tokenizer, tmp_path))) != shards(call(FP8, model("llama")))


def test_the_active_adapter_is_the_one_that_counts(model, tokenizer):
    live = tiny.stock(model("llama"))
    for name in ("first", "second"):  # through transformers, with no PeftModel around it
        live.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False), name)
    layer = live.model.layers[0].self_attn.q_proj
    for name in ("first", "second"):
        live.set_adapter(name)
        got = values(live, tokenizer)["model.layers.0.self_attn.q_proj.weight"]
        torch.testing.assert_close(got, layer(torch.eye(128)).T)
    live.set_adapter(["first", "second"])
    with pytest.raises(QuantizeError, match="one active adapter"):
        values(live, tokenizer)


def test_adapters_that_would_be_merged_wrongly_are_refused(model, tokenizer):
    live = adapted(tiny.stock(model("llama")))
    with live.disable_adapter(), pytest.raises(QuantizeError, match="disabled"):
        values(live, tokenizer)
    with peft.helpers.rescale_adapter_scale(live, 0.5), pytest.raises(QuantizeError, match="rescaled"):
        values(live, tokenizer)
    prompted = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(QuantizeError, match="PROMPT_TUNING, and only LORA"):
        values(peft.get_peft_model(tiny.stock(model("llama")), prompted), tokenizer)


def test_wrapped_and_offloaded_models_have_the_same_values(model, tokenizer, tmp_path):
    folder = model("llama", tie_word_embeddings=True)
    expected = values(tiny.stock(folder), tokenizer)
    places = {"model.embed_tokens": "cpu", "lm_head": "cpu", "model.norm": "cpu", "model.rotary_emb": "cpu"}
    offloaded = tiny.stock(folder, device_map=places | {"model.layers": "disk"}, offload_folder=tmp_path)
    assert offloaded.model.layers[0].mlp.up_proj.weight.is_meta
    for live in (
        offloaded,
        torch.nn.DataParallel(tiny.stock(folder)),
        torch.compile(tiny.stock(folder), backend="eager"),
    ):
        torch.testing.assert_close(values(live, tokenizer), expected, atol=0, rtol=0)


def test_a_changed_model_is_never_taken_for_the_one_that_was_run(model, call, tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    live = tiny.stock(model("llama"))
    named, unnamed = (call(FP8, live, tokenizer=tokenizer, out=out) for out in ("out", None))
    first, written = shards(named), (named.checkpoint / "config.json").stat().st_mtime_ns
    again = call(FP8, live, SCORED, tokenizer=tokenizer, out="out")
    assert again.scores and (again.checkpoint / "config.json").stat().st_mtime_ns == written
    live.model.layers[1].mlp.up_proj.weight.data[5] *= -1
    with pytest.raises(QuantizeError, match=r"other settings or inputs.*overwrite=true"):
        call(FP8, live, tokenizer=tokenizer, out="out")
    beside = call(FP8, live, tokenizer=tokenizer, out=None)
    assert shards(unnamed) == first != shards(beside)
    assert shards(call(FP8, live, {"overwrite": True}, tokenizer=tokenizer, out="out")) == shards(beside)


def test_the_saved_folder_stands_in_for_the_model_afterwards(model, call, tokenizer, tmp_path, capsys):
    live = tiny.stock(model("llama"))
    run = str(call(FP8, live, tokenizer=tokenizer).checkpoint.parent)
    quick = ["eval.samples=2", "eval.seq_len=16", "eval.fixtures=false", "eval.losses=false"]
    assert main(["eval", run, *quick]) == 2 and "in memory was a Python program's" in capsys.readouterr().err
    assert main(["eval", run, f"model={saved(live, tokenizer, tmp_path)}", *quick]) == 0
    assert "is not the source" not in capsys.readouterr().out


@pytest.mark.parametrize("recipe", ["int4_gptq", slow("gguf_q8_0")])
def test_no_name_or_text_of_the_users_reaches_the_checkpoint(call, tmp_path, recipe):
    folder = gguf_models.save(tmp_path / MARK, "qwen3")
    own_class = type(f"{MARK}Model", (transformers.Qwen3ForCausalLM,), {})
    live = peft.get_peft_model(own_class.from_pretrained(folder), peft.LoraConfig(target_modules=["q_proj"]), MARK)
    rows = [{f"{MARK}_body": text} for text in sentences(20)]
    arguments = {"data": rows, "eval_data": sentences(20, 20), "out": tmp_path / f"{MARK}-out"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    done = call({"extends": recipe, "description": MARK}, live, SCORED, tokenizer=tokenizer, **arguments)
    assert MARK in done.manifest["source"]["model"] and leaks(done.checkpoint) == []
    assert any("saved as a Qwen3ForCausalLM" in note for note in done.metrics["warnings"])


def test_a_plan_needs_no_folder(model, tokenizer):
    ours = quantize.plan(FP8, tiny.stock(model("mixtral")).bfloat16(), tokenizer=tokenizer)
    theirs = quantize.plan(FP8, model("mixtral"))
    assert (ours.source_bytes, ours.output_bytes) == (theirs.source_bytes, theirs.output_bytes)


def test_with_tasks_a_transformers_model_is_a_custom_one(model, call):
    tasks = {"text": lambda module: module(tiny.token_ids())}
    done = call("nvfp4_w4a16", tiny.stock(model("llama")), {"recipe.calibrator": "awq"}, tasks=tasks)
    assert done.manifest["export"] == "state_dict" and done.scores == []


def test_what_cannot_be_read_is_refused_with_the_way_out(model, call, tokenizer):
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(tiny.config("llama"))
    live, damaged = tiny.stock(model("llama")), tiny.stock(model("llama"))
    damaged.model.norm.weight.data[0] = torch.nan
    quantized = transformers.AutoModelForCausalLM.from_pretrained(call(FP8, model("llama")).checkpoint)
    for source, arguments, message in (
        (live, {}, "needs tokenizer="),
        (live, {"tokenizer": "gpt2"}, "tokenizer or processor, not str"),
        (live, {"tokenizer": tokenizer, "tasks": {}}, "takes no tokenizer"),
        (model("llama"), {"tokenizer": tokenizer}, "has its own"),
        (live.state_dict(), {}, "model takes a path, .* not OrderedDict"),
        (empty, {"tokenizer": tokenizer}, "not loaded"),
        (damaged, {"tokenizer": tokenizer}, "model.norm.weight .* NaN"),
        (quantized, {"tokenizer": tokenizer}, "loaded quantized"),
    ):
        with pytest.raises(QuantizeError, match=message):
            call(FP8, source, **arguments)
