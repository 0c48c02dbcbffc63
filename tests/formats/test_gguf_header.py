"""What a GGUF file's header says, and what `verify` makes of a header that llama.cpp would stop at."""

import json
import shutil
from dataclasses import replace
from functools import cache

import gguf
import pytest
import torch

import quantize
from quantize.cli import main
from quantize.formats.gguf.families import FAMILIES
from quantize.formats.gguf.general import describe
from quantize.formats.gguf.settings import unhonoured
from quantize.source.files import Files
from tests import tiny
from tests.formats import gguf_edits, gguf_models
from tests.formats.gguf_edits import DAMAGES, edited, keys_of


@pytest.fixture(scope="module")
def file(run, tmp_path_factory):
    return cache(lambda family: gguf_edits.made(run, tmp_path_factory.mktemp(family), family))


@pytest.mark.parametrize("name", DAMAGES)
def test_a_file_that_llama_cpp_would_not_load_fails_verify(file, name, tmp_path):
    family, changes, words = DAMAGES[name]
    errors = quantize.verify(edited(file(family), tmp_path / "theirs", changes)).errors
    assert any(error.startswith("llama.cpp would not load it") and words in error for error in errors), errors


def test_verify_exits_with_1_and_a_file_without_its_keys_is_not_loaded(file, tmp_path):
    assert main(["verify", str(edited(file("llama"), tmp_path / "whole", {}))]) == 0
    damaged = edited(file("llama"), tmp_path / "damaged", DAMAGES["no key heads"][1])
    assert main(["verify", str(damaged)]) == 1
    with pytest.raises(quantize.CheckError, match="head_count_kv"):
        quantize.load(damaged)


def test_a_yarn_beta_that_llama_cpp_ignores_fails_verify_and_is_not_scored(file, tmp_path):
    yarn = {"*.rope.scaling.type": gguf_edits.text("yarn"), "*.rope.scaling.factor": gguf_edits.number(4.0)}
    usual = edited(file("llama"), tmp_path / "usual", yarn)
    other = edited(file("llama"), tmp_path / "other", yarn | {"*.rope.scaling.yarn_beta_fast": gguf_edits.number(1.0)})
    (error,) = quantize.verify(other).errors
    assert "--yarn-beta-fast 1" in error and quantize.verify(usual).ok
    assert torch.equal(*(quantize.load(path)(tiny.token_ids()).logits for path in (usual, other)))


def test_a_long_vocabulary_is_searched_for_repeated_tokens(run, tmp_path):
    source = gguf_models.save(tmp_path / "source", "qwen2", vocab_size=4200, num_hidden_layers=1)
    whole = run("gguf_f16", source).checkpoint / "model.gguf"
    (error,) = quantize.verify(edited(whole, tmp_path / "theirs", DAMAGES["repeated token"][1])).errors
    assert "1 of its tokens repeat" in error


def test_parts_under_each_others_names_fail_verify(run, tmp_path):
    parts = run("gguf_f16", gguf_models.save_varied(tmp_path / "source", "llama", "plain"), "shard_size=200kB")
    first, second, third, *_ = sorted(shutil.copy(part, tmp_path) for part in parts.checkpoint.glob("*.gguf"))
    assert quantize.verify(first).ok
    for old, new in ((second, tmp_path / "aside"), (third, second), (tmp_path / "aside", third)):
        shutil.move(old, new)
    assert "order" in quantize.verify(first).errors[0]


def test_the_authors_sampling_settings_and_the_size_are_in_the_file(run, tmp_path):
    source = gguf_models.save_varied(tmp_path / "private-name", "mixtral", "plain")
    sampling = {"temperature": 1, "top_k": 20, "top_p": 0.75, "min_p": None, "repetition_penalty": 1.25}
    (source / "generation_config.json").write_text(json.dumps(sampling | {"do_sample": True}))
    keys = keys_of(run("gguf_f16", source).checkpoint / "model.gguf")
    written = {key.rpartition(".")[2]: value for key, value in keys.items() if key.startswith("general.sampling.")}
    assert written == {"temp": 1.0, "top_k": 20, "top_p": 0.75, "penalty_repeat": 1.25}
    assert (keys["general.size_label"], keys["general.name"]) == ("4x329K", "mixtral 4x329K")
    assert not any(key.startswith("general.base_model") for key in keys)


def test_a_model_from_the_hub_is_named_as_the_base():
    writer = gguf.GGUFWriter(None, "llama")
    describe(Files("someone/Small-1B", {}, "0" * 40), "llama", "1.2B").set_gguf_meta_model(writer)
    keys = {key: entry.value for key, entry in writer.kv_data[0].items()}
    assert (keys["general.name"], keys["general.base_model.count"]) == ("Small-1B", 1)
    assert keys["general.base_model.0.repo_url"].endswith("/someone/Small-1B")


@pytest.mark.parametrize(("family", "scheme"), [("qwen3_moe", "nvfp4"), ("llama", "mxfp4"), ("llama", "q4_0")])
def test_fp4_tensors_ask_for_wider_activations_and_the_plan_has_the_files_size(run, plan, family, scheme, tmp_path):
    source = gguf_models.save_varied(tmp_path, family, "plain" if family == "qwen3_moe" else "llama3 rope")
    words = "gguf_f16", source, f"recipe.rules.all.scheme={scheme}"
    made = run(*words).checkpoint / "model.gguf"
    keys, tensors = keys_of(made), gguf.GGUFReader(made).tensors
    fp4 = [tensor.name for tensor in tensors if tensor.tensor_type.name.endswith("FP4")]
    assert bool(fp4) == scheme.endswith("fp4") and keys.get("general.tensor_extra.name", []) == fp4
    assert keys.get("general.tensor_extra.prec_a4", []) == [False] * len(fp4)
    assert plan(*words).output_bytes == made.stat().st_size


@pytest.mark.parametrize(("roles", "kind"), [("[mlp,attention,embedding,lm_head]", "Q8_0"), ("[attention]", "BF16")])
def test_a_tied_table_is_written_twice_where_llama_cpp_needs_a_head(run, plan, roles, kind, tmp_path):
    source = gguf_models.save_varied(tmp_path, "qwen2_moe", "tied")
    words = "gguf_q8_0", source, f"recipe.rules.all.roles={roles}", "recipe.calibrator=max"
    made = run(*words).checkpoint / "model.gguf"
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(made).tensors}
    assert tensors["output.weight"].tensor_type.name == kind
    assert tensors["output.weight"].data.tobytes() == tensors["token_embd.weight"].data.tobytes()
    assert plan(*words).output_bytes == made.stat().st_size


def test_mistrals_context_ends_at_its_window_and_the_plan_says_so(run, tmp_path):
    done = run("gguf_f16", gguf_models.save_varied(tmp_path, "mistral", "window"))
    assert keys_of(done.checkpoint / "model.gguf")["llama.context_length"] == 64
    assert any("context length is 64 tokens, and not 1,024" in warning for warning in done.metrics["warnings"])


def test_a_decoder_that_embeds_in_an_unknown_way_is_refused(plan, tmp_path):
    source = gguf_models.save_varied(tmp_path, "qwen3", "tied")
    (source / "modules.json").write_text('[{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]')
    with pytest.raises(quantize.QuantizeError, match="would run it as a language model"):
        plan("gguf_f16", source)


def test_tensors_that_do_not_fit_the_config_are_refused(plan, tmp_path):
    source = gguf_models.save_varied(tmp_path, "llama", "plain")
    tiny.edit(source, lambda tensors: tensors.pop("model.layers.1.post_attention_layernorm.weight"))
    with pytest.raises(quantize.QuantizeError, match=r"lacks model\.layers\.1\.post_attention_layernorm"):
        plan("gguf_f16", source)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_parameters": {"rope_type": "linear", "factor": "four", "rope_theta": 1e4}}, "rotary settings"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1.0}}, "rotary settings"),
        ({"max_position_embeddings": 10**12}, "does not fit UINT32"),
    ],
)
def test_a_value_that_no_key_can_hold_is_refused(plan, tmp_path, changes, message):
    source = gguf_models.save_varied(tmp_path, "llama", "plain")
    tiny.edit_json(source / "config.json", lambda config: config.update(changes))
    with pytest.raises(quantize.QuantizeError, match=message):
        plan("gguf_f16", source)


def test_gpt_oss_is_written_with_its_own_yarn_and_the_plan_says_what_llama_cpp_changes(plan, tmp_path):
    source = gguf_models.save_varied(tmp_path, "gpt_oss", "yarn")
    assert not any("ramp" in warning for warning in plan("gguf_f16", source).warnings)
    tiny.edit_json(source / "config.json", lambda config: config["rope_parameters"].update(truncate=False))
    assert any("ramp" in warning for warning in plan("gguf_f16", source).warnings)


def test_a_record_refuses_a_setting_that_llama_cpp_lacks_in_any_layer():
    family = replace(FAMILIES["llama"], graph=replace(FAMILIES["llama"].graph, fixed_settings={"no_rope_layers": 1}))
    assert list(unhonoured(family, tiny.config("llama", no_rope_layers=[1, 1]))) == []
    assert "no_rope_layers" in next(unhonoured(family, tiny.config("llama", no_rope_layers=[1, 0])))
