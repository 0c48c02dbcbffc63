"""Whatever way of storing a model transformers loads, every export takes."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import quantize
from quantize import QuantizeError
from quantize.formats.sources import open_source
from tests import tiny
from tests.source.mock_hub import MODEL
from tests.source.test_hub import hub  # noqa: F401

TIED = {"tie_word_embeddings": True}
RECIPES = ("nvfp4_w4a16", "int4", "fp8_block_plain", "gguf_q8_0", "mlx_4bit", "sinq_4bit", "state_dict")
QUICK = ("int4", "gguf_q8_0", "mlx_4bit")
WIDE = {"num_key_value_heads": 4}


def rename(folder, new_name):
    tiny.edit(folder, lambda tensors: tensors.update({new_name(name): tensors.pop(name) for name in list(tensors)}))


def only_the_head(folder):
    loaded = tiny.stock(folder)
    table = next(name for name, module in loaded.named_modules() if module is loaded.get_input_embeddings())
    rename(folder, lambda name: "lm_head.weight" if name == f"{table}.weight" else name)


def no_prefix(folder):
    rename(folder, lambda name: name.removeprefix("model."))


def two_prefixes(folder):
    rename(folder, lambda name: f"model.{name}")


def as_in_memory(folder):
    loaded = tiny.stock(folder).bfloat16()
    (folder / "model.safetensors").unlink()
    save_file(loaded.state_dict(), folder / "model.safetensors", {"format": "pt"})


def said_to_be_tied(folder):
    tiny.edit_json(folder / "config.json", lambda config: config.update(TIED))


def silent_on_tying(folder):
    tiny.edit_json(folder / "config.json", lambda config: config.pop("tie_word_embeddings"))


def in_a_named_file(folder):
    (folder / "model.safetensors").rename(folder / "trained.safetensors")
    save_file({"stale": torch.ones(1)}, folder / "model.safetensors")
    tiny.edit_json(folder / "config.json", lambda config: config.update(transformers_weights="trained.safetensors"))


def exported(run, recipe, source):
    is_state_dict = recipe == "state_dict"
    overrides = ["export=state_dict"] if is_state_dict else []
    overrides += [] if recipe == "sinq_4bit" else ["recipe.calibrator=max"]
    return run("nvfp4_w4a16" if is_state_dict else recipe, source, *overrides).checkpoint


CASES = [
    ("llama", WIDE | TIED, only_the_head),
    ("llama", WIDE, said_to_be_tied),
    ("llama", WIDE | TIED, no_prefix),
    ("mixtral", WIDE, as_in_memory),
]
MORE_CASES = [
    ("llama", WIDE, no_prefix),
    ("llama", WIDE, two_prefixes),
    ("llama", WIDE, in_a_named_file),
    ("granitemoe", WIDE, as_in_memory),
    ("qwen3_moe", WIDE, as_in_memory),
]
EVERY_EXPORT = [
    pytest.param(*case, recipe, marks=() if case in CASES and recipe in QUICK else pytest.mark.slow)
    for case in CASES + MORE_CASES
    for recipe in RECIPES
    if recipe != "sinq_4bit" or case[0] == "llama"
]


@pytest.mark.parametrize(("name", "changes", "store", "recipe"), EVERY_EXPORT)
def test_it_is_exported_as_the_same_model_stored_in_the_usual_way(model, own_model, run, name, changes, store, recipe):
    usual, ids = model(name, **changes), tiny.token_ids(1, 8)
    store(unusual := own_model(name, **changes))
    assert torch.equal(tiny.stock(unusual)(ids).logits, tiny.stock(usual)(ids).logits)
    first, second = exported(run, recipe, usual), exported(run, recipe, unusual)
    assert torch.equal(quantize.load(first)(ids).logits, quantize.load(second)(ids).logits)
    assert tiny.tensors(first).keys() == tiny.tensors(second).keys()
    if recipe != "gguf_q8_0":
        configs = [json.loads((checkpoint / "config.json").read_text()) for checkpoint in (first, second)]
        assert all(
            configs[0].get(key) == configs[1].get(key) for key in ("tie_word_embeddings", "transformers_weights")
        )


@pytest.mark.parametrize(
    ("name", "changes", "store"),
    [
        *((name, TIED, only_the_head) for name in ("gpt2", "falcon", "opt", "qwen3_5_moe")),
        ("qwen3_5_moe", {}, no_prefix),
        ("opt", {}, no_prefix),
        ("gemma3", {"tie_word_embeddings": False}, silent_on_tying),
    ],
)
def test_other_families_are_scored_with_the_logits_that_transformers_gives(own_model, run, name, changes, store):
    source, ids = own_model(name, **changes), tiny.token_ids(1, 8)
    if changes == TIED:
        said_to_be_tied(source)
        tiny.edit(source, lambda tensors: tensors.pop("lm_head.weight", None))
    store(source)
    checkpoint = run(
        "serve: []\nrules: {all: {roles: [attention], scheme: int, bits: 8}}", source, "export=compressed_tensors"
    ).checkpoint
    exact = tiny.stock(source)(ids).logits
    assert (quantize.load(checkpoint)(ids).logits - exact).norm() < 0.05 * exact.norm()
    is_tied = json.loads((checkpoint / "config.json").read_text()).get("tie_word_embeddings")
    assert is_tied == (changes == TIED)


def test_calibration_and_scores_use_a_head_that_differs_from_its_tied_table(model, own_model, run):
    said_to_be_tied(source := own_model("llama"))
    scored = ("eval=quick", "eval.samples=5", "eval.seq_len=16", "eval.fixtures=false")
    done, expected = run("int4_gptq", source, *scored), run("int4_gptq", model("llama"), *scored)
    assert done.metrics["eval"]["scores"] == expected.metrics["eval"]["scores"]
    assert any("they differ. Both are kept" in warning for warning in done.manifest["warnings"])


@pytest.mark.parametrize("changed_row", [None, -1])
def test_a_tie_on_the_hub_is_settled_without_a_download(hub, own_model, tmp_path, changed_row):  # noqa: F811
    def add_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        if changed_row:
            tensors["lm_head.weight"][changed_row] += 1

    hub.folder = own_model("llama", vocab_size=4096, **TIED)
    tiny.edit(hub.folder, add_head)
    assert open_source(MODEL).matrices["lm_head"].tied == (changed_row is None)
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


def test_a_lone_file_beside_an_index_of_other_shards_is_refused(model, tmp_path):
    source = tiny.save(tmp_path, "llama", shard_size="200KB")
    shutil.copy(model("qwen2") / "model.safetensors", source)
    with pytest.raises(QuantizeError, match="Remove whichever is stale"):
        quantize.plan("fp8", source)
