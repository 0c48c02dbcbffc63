"""MTP layers, lookup tables and matrices that a GGUF file divides in its own way. tests/engines/llama runs them."""

from functools import cache

import gguf
import pytest
import torch

import quantize
from quantize import QuantizeError
from quantize.engine.model import lookups
from quantize.formats.gguf import GgufExport
from quantize.planning.budget import Budget
from tests import tiny
from tests.formats import gguf_models, mtp_layers
from tests.formats.gguf_edits import keys_of

TABLE = "per_layer_token_embd.weight"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    def saved(family, has_mtp=False, **changes):
        folder = gguf_models.save(tmp_path_factory.mktemp(family), family, **changes)
        if has_mtp:
            mtp_layers.add(folder, family)
        return folder

    return cache(saved)


def types(checkpoint):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(checkpoint / "model.gguf").tensors}


def schemes(plan, word):
    return {(choice.scheme.name, choice.chain.label) for name, choice in plan.choices.items() if word in name}


def test_an_mtp_layer_follows_the_decoders_rule_without_data_and_in_four_bits_or_more(source, plan):
    folder = source("glm4_moe", has_mtp=True)
    assert schemes(plan("gguf_q6_k", folder, "recipe.calibrator=gptq"), "layers.2.self_attn.q_proj") == {
        ("q6_k", "mse")
    }
    small = plan("gguf_iq2_xs", folder)
    assert schemes(small, "layers.2.self_attn.q_proj") == {("iq4_xs", "mse")}
    assert {kind for kind, _ in schemes(small, "layers.1.self_attn.q_proj")} == {"iq2_xs"}
    named = plan("gguf_q6_k", folder, "recipe.rules.draft={part: mtp, scheme: q2_k}")
    assert schemes(named, "layers.2.self_attn.q_proj") == {("q2_k", "mse")}


def test_an_mtp_layer_is_counted_kept_by_a_second_run_and_can_be_left_out(source, run, plan):
    words = "gguf_q8_0", source("glm4_moe", has_mtp=True), "recipe.calibrator=max"
    first = run(*words).checkpoint
    assert (first / "model.gguf").stat().st_size == plan(*words).output_bytes
    assert keys_of(first / "model.gguf")["glm4moe.nextn_predict_layers"] == 1
    assert types(first)["blk.2.ffn_up_exps.weight"] == "Q8_0"
    assert types(run("gguf_q8_0", first / "model.gguf", "recipe.calibrator=max").checkpoint) == types(first)
    without = run(*words, "export.mtp=false")
    assert set(types(without.checkpoint)) == {name for name in types(first) if not name.startswith("blk.2.")}
    assert without.manifest["tensors"]["model.layers.2.eh_proj.weight"]["reason"] == "export.mtp is false"


def test_an_mtp_layer_that_llama_cpp_would_not_load_or_use_is_named(plan, tmp_path):
    mtp_layers.add(damaged := gguf_models.save(tmp_path / "damaged", "glm4_moe"), "glm4_moe")
    tiny.edit(damaged, lambda tensors: tensors.pop("model.layers.2.enorm.weight"))
    with pytest.raises(QuantizeError, match=r"lacks model\.layers\.2\.enorm.*export\.mtp=false"):
        plan("gguf_f16", damaged)
    mtp_layers.add(unused := gguf_models.save(tmp_path / "unused", "deepseek_v3"), "deepseek_v3")
    assert any("MTP layers are left out" in warning for warning in plan("gguf_f16", unused).warnings)


def test_the_table_of_n_grams_stands_apart_in_a_mix_and_in_a_budget(source, plan):
    folder = source("qwen4", ngram_vocab_size_base=10_000)
    assert schemes(plan("gguf_iq3_s", folder), "ngram_embedding") == {("iq4_nl", "mse")}
    planned = plan("gguf_auto", folder, "recipe.bits=4.5")
    budget = Budget(planned, GgufExport())
    assert TABLE not in budget.units
    assert budget.weights == sum(
        matrix.shape[0] * matrix.shape[1]
        for name, matrix in planned.source.matrices.items()
        if name in planned.choices and "ngram" not in name
    )
    assert any("lookup table" in warning and "not in recipe.bits" in warning for warning in planned.warnings)
    with pytest.raises(QuantizeError, match="all parts of the n-gram table"):
        plan("gguf_q4_k_m", folder, "recipe.rules.one={names: [shard_1], scheme: q8_0}")


def test_a_table_that_is_read_row_by_row_gives_the_same_logits(source, run, plan, monkeypatch):
    words = "gguf_q8_0", source("qwen4"), "recipe.calibrator=max"
    checkpoint, ids = run(*words).checkpoint, tiny.token_ids()
    assert (
        types(checkpoint)[TABLE] == "Q8_0" and (checkpoint / "model.gguf").stat().st_size == plan(*words).output_bytes
    )
    model = quantize.load(checkpoint)
    assert not any("ngram_embedding" in name for name in model.state_dict())
    by_part = model(ids).logits
    monkeypatch.setattr(lookups, "CHUNK_BYTES", 0)
    assert torch.equal(model(ids).logits, by_part)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen4", "gemma4", "deepseek_v4", "granite4"])
def test_a_budget_is_kept_and_the_result_is_scored(source, run, family):
    done = run("gguf_auto", source(family), "recipe.bits=6", "eval=quick", "eval.samples=2", "eval.fixtures=false")
    assert len(set(types(done.checkpoint).values()) - {"F32", "BF16"}) > 1 and quantize.verify(done.checkpoint).ok
    assert all(0 < row["kl"] < 0.5 for row in done.scores)


@pytest.mark.parametrize(("window", "context"), [(None, 32768), (32768, 32768), (8192, 8192)])
def test_a_long_context_is_cut_only_by_the_models_own_window(window, context, source, run):
    done = run("gguf_f16", source("mistral", max_position_embeddings=32768, sliding_window=window))
    assert keys_of(done.checkpoint / "model.gguf")["llama.context_length"] == context
