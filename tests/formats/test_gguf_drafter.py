"""DeepSeek V4's MTP layer, which is a second file. tests/engines/llama holds it to llama.cpp and its converter."""

import shutil

import gguf
import numpy as np
import pytest
import torch

import quantize
from quantize import QuantizeError
from quantize.cli import main
from quantize.formats.gguf import GgufExport
from quantize.planning.budget import Budget
from quantize.planning.build import make_plan
from tests import tiny
from tests.formats import gguf_models, mtp_layers
from tests.formats.gguf_edits import array, count, edited, keys_of
from tests.source import releases

MODEL, DRAFTER = "model.gguf", "mtp-model.gguf"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = gguf_models.save_varied(tmp_path_factory.mktemp("source"), "deepseek_v4", "float32")
    mtp_layers.add(folder, "deepseek_v4")
    tiny.edit(folder, lambda tensors: tensors.update({"mtp.0.head.weight": tensors["head.weight"].clone()}))
    return folder


@pytest.fixture(scope="module")
def done(source, run):
    return run("gguf_f16", source)


def tensors_of(file):
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(file).tensors}


def test_it_has_its_own_mixer_and_the_models_file_is_as_without_it(source, done, run):
    held, given = tensors_of(done.checkpoint / DRAFTER), tiny.tensors(source)
    assert np.array_equal(held["output_hc_fn.weight"], given["mtp.0.hc_head_fn"])
    assert held["blk.3.ffn_up_exps.weight"].dtype == np.float16 and "blk.0.attn_norm.weight" not in held
    assert keys_of(done.checkpoint / DRAFTER)["deepseek4.attention.compress_ratios"] == [0, 4, 128, 0]
    assert done.manifest["tensors"]["mtp.0.head.weight"]["reason"] == "the MTP layer uses the decoder's"
    without = run("gguf_f16", source, "export.mtp=false").checkpoint
    assert [file.name for file in without.glob("*.gguf")] == [MODEL]
    assert (without / MODEL).read_bytes() == (done.checkpoint / MODEL).read_bytes()


def test_the_plan_counts_it_to_the_byte_and_the_commands_name_it(source, done, plan, capsys):
    assert plan("gguf_f16", source).output_bytes == sum(file.stat().st_size for file in done.checkpoint.glob("*.gguf"))
    assert main(["plan", "recipe=gguf_f16", f"model={source}", "--json"]) == 0
    assert f"-m CHECKPOINT/{MODEL} --spec-type draft-mtp -md CHECKPOINT/{DRAFTER}" in capsys.readouterr().out
    assert f"/{DRAFTER}" in (done.checkpoint / "README.md").read_text()


def test_a_size_is_kept_although_the_head_and_the_embeddings_are_in_both_files(source, plan):
    def planned(size):
        return plan("gguf_auto", source, f"recipe.size={size}", "recipe.calibrator=mse")

    floor = planned(4_000_000)
    least = 4_000_000 - Budget(floor, GgufExport()).spare
    budget = Budget(planned(int(least) + 60_000), GgufExport())
    ends = (matrix for unit in ("token_embd.weight", "output.weight") for matrix in budget.units[unit])
    recipe = budget.spend({end.name: [2.0**-scheme.bits for scheme in budget.schemes(end)] for end in ends})
    assert 30_000 < make_plan(recipe, floor.source, GgufExport()).output_bytes - floor.output_bytes <= 60_000


def test_a_second_run_keeps_it_even_without_a_manifest(done, run, tmp_path):
    for file in (MODEL, DRAFTER):
        shutil.copy(done.checkpoint / file, tmp_path / file.replace("model", "V4"))
    again = tensors_of(run("gguf_f16", tmp_path / "V4.gguf").checkpoint / DRAFTER)
    first = tensors_of(done.checkpoint / DRAFTER)
    assert again.keys() == first.keys() and all(np.array_equal(again[name], first[name]) for name in first)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"blk.3.nextn.enorm.weight": None}, "lacks blk.3.nextn.enorm"),
        ({"output.weight": None}, "lacks output.weight"),
        ({"output_hc_fn.weight": None}, "output_hc_fn"),
        ({"output.weight": lambda values: values * np.nan}, "NaN"),
        ({"*.nextn_predict_layers": None}, "nextn_predict_layers"),
        ({"*.block_count": count(5)}, "no MTP layer of this model"),
        ({"*.attention.compress_ratios": array(lambda ratios: ratios[:-1])}, "3 values for 4 layers"),
        ({"tokenizer.ggml.tokens": array(lambda tokens: tokens[::-1])}, "other tokens"),
    ],
)
def test_verify_fails_one_that_llama_cpp_cannot_use(done, changes, words, tmp_path):
    edited(done.checkpoint / DRAFTER, tmp_path / "theirs", changes).rename(tmp_path / DRAFTER)
    shutil.copy(done.checkpoint / MODEL, tmp_path)
    assert any(words in error for error in quantize.verify(tmp_path / MODEL).errors)


def test_the_model_loads_beside_one_that_is_cut_off_and_a_plan_says_so(done, plan, tmp_path):
    (tmp_path / DRAFTER).write_bytes((done.checkpoint / DRAFTER).read_bytes()[:-999])
    model, ids = shutil.copy(done.checkpoint / MODEL, tmp_path), tiny.token_ids()
    assert any(DRAFTER in error for error in quantize.verify(model).errors)
    assert any(f"{DRAFTER} is not read" in note for note in plan("gguf_f16", model).warnings)
    assert torch.equal(quantize.load(model)(ids).logits, quantize.load(done.checkpoint)(ids).logits)


def test_each_published_size_has_its_own(source, done, run, tmp_path):
    runs = [str(one.checkpoint) for one in (done, run("gguf_q8_0", source, "recipe.calibrator=max"))]
    out = tmp_path / "out"
    assert main(["publish", *runs, f"out={out}", "name=V4"]) == 0 == main(["verify", str(out)])
    assert "-m V4-Q8_0.gguf --spec-type draft-mtp -md mtp-V4-Q8_0.gguf" in (out / "README.md").read_text()
    (out / "mtp-V4-F16.gguf").unlink()
    assert quantize.verify(out / "V4-Q8_0.gguf").ok and not quantize.verify(out / "V4-F16.gguf").ok


def test_another_kind_of_drafter_in_its_place_is_left_out_with_a_note(source, plan, tmp_path):
    def as_dspark(tensors):
        tensors["mtp.0.main_proj.weight"] = torch.cat([tensors.pop(f"mtp.0.{side}_proj.weight") for side in "eh"], 1)

    tiny.edit(folder := shutil.copytree(source, tmp_path / "source"), as_dspark)
    planned = plan("gguf_f16", folder)
    assert not planned.invocation.files and any("MTP layers are left out" in note for note in planned.warnings)


def test_gemma_4s_drafter_is_refused_with_a_way_out(plan, tmp_path):
    model = gguf_models.save_varied(tmp_path / "model", "gemma4_moe", "plain")
    with pytest.raises(QuantizeError, match=r"Gemma 4's drafter.*convert_hf_to_gguf\.py"):
        plan("gguf_q4_k_m", mtp_layers.save_gemma_4_drafter(tmp_path / "drafter", model))


@pytest.mark.slow
def test_a_release_in_fp8_and_mxfp4_is_fitted_split_scored_and_reproduced(run, tmp_path):
    mtp_layers.add(source := gguf_models.save(tmp_path / "source", "deepseek_v4"), "deepseek_v4")
    releases.release(source, releases.deepseek_mxfp4, word=".experts.")
    releases.release(source, releases.fp8, word="mtp.0.e_proj")
    done = run("gguf_q4_k_m", source, "shard_size=1MB", "eval=quick", "eval.samples=2", "eval.fixtures=false")
    assert not (done.checkpoint / MODEL).exists() and all(0 < row["kl"] < 0.5 for row in done.scores)
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(done.checkpoint / DRAFTER).tensors}
    assert (types["blk.3.ffn_up_exps.weight"], types["blk.3.attn_q_a.weight"]) == ("MXFP4", "Q4_K")
    assert main(["inspect", str(done.checkpoint)]) == 0
    assert main(["reproduce", str(done.checkpoint.parent), f"out={tmp_path / 'again'}"]) == 0
    assert next((tmp_path / "again").rglob(DRAFTER)).read_bytes() == (done.checkpoint / DRAFTER).read_bytes()
