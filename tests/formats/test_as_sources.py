"""Every format that is read serves as a source, and as a checkpoint to verify, load and inspect."""

import json
import shutil

import pytest
import torch

import quantize
from quantize import QuantizeError
from quantize.cli import main
from quantize.formats.registry import FORMATS, open_checkpoint
from quantize.formats.sources import open_source
from quantize.inspection.reading import describe, find
from tests import tiny
from tests.formats import gguf_models
from tests.formats.test_foreign import GROUP, UP, pack
from tests.source import releases

IDS = tiny.token_ids(1, 8)
ONE_MATRIX = "serve: []\nexport: compressed_tensors\nrules: {one: {names: [o_proj], layers: [0], scheme: int, bits: 8}}"


def distance(ours, theirs):
    """The median over tokens, since rounding may send one token to another expert."""
    first, second = ours(IDS).logits, theirs(IDS).logits
    return ((first - second).norm(dim=-1) / second.norm(dim=-1)).median()


def int4(symmetric):
    rule = f"names: [up_proj], layers: [0], scheme: int, group_size: {GROUP}, symmetric: {symmetric}"
    return f"serve: []\nexport: compressed_tensors\nrules: {{up: {{{rule}}}}}"


@pytest.mark.parametrize(
    ("method", "options", "is_symmetric"),
    [("gptq", {"sym": True, "zero_points": torch.full((128, 4), 8)}, True), ("gptq", {}, False), ("awq", {}, False)],
)
def test_gptq_and_awq_go_to_compressed_tensors_with_their_codes(own_model, run, method, options, is_symmetric):
    weight = pack(source := own_model("llama", torch.float16), method, **options)
    done = run(int4(is_symmetric), source)
    assert done.manifest["modules"][UP]["calibrator"] == "kept"
    assert torch.equal(quantize.load(done.checkpoint).get_submodule(UP).weight, weight)
    assert describe(find(str(source))).modules[UP].format == f"int4{'' if is_symmetric else '_asym'}/g{GROUP}"


def test_columns_out_of_order_are_rounded_again_and_the_run_says_so(own_model, run):
    weight = pack(source := own_model("llama"), "gptq", desc_act=True)
    assert torch.equal(open_source(str(source)).tensors[f"{UP}.weight"].read(), weight)
    done = run(int4(False), source)
    assert done.manifest["modules"][UP]["calibrator"] != "kept"
    assert any("second time" in warning for warning in done.manifest["warnings"])


def test_a_source_with_a_module_that_cannot_be_read_is_refused(own_model):
    pack(source := own_model("llama"), "gptq")
    tiny.edit(source, lambda tensors: tensors.pop(f"{UP}.qzeros"))
    with pytest.raises(QuantizeError, match=r"up_proj: GPTQ needs qzeros"):
        quantize.plan("fp8", source)


@pytest.mark.parametrize(
    ("family", "recipe", "overrides"),
    [
        ("granitemoe", "mlx_4bit", ["recipe.calibrator=max"]),
        ("llama", "sinq_4bit", []),
        ("llama", "nvfp4_w4a16", ["export=state_dict"]),
    ],
)
def test_our_other_exports_are_sources(model, run, family, recipe, overrides):
    first = run(recipe, model(family), *overrides).checkpoint
    second = run(ONE_MATRIX, first).checkpoint
    assert distance(quantize.load(second), quantize.load(first)) < 0.02
    assert "quantization" not in json.loads((second / "config.json").read_text())


@pytest.fixture(scope="module")
def gguf_of(tmp_path_factory, run):
    def made(family, recipe="gguf_q4_k_m"):
        source = tmp_path_factory.mktemp(family) / "source"
        gguf_models.save(source, family)
        return source, run(recipe, source, "recipe.calibrator=max").checkpoint

    return made


@pytest.mark.parametrize(
    "family",
    [
        name if name in ("llama", "granitemoe") else pytest.param(name, marks=pytest.mark.slow)
        for name in gguf_models.CASES
    ],
)
def test_a_lone_gguf_file_becomes_a_folder_that_transformers_loads(gguf_of, run, tmp_path, family):
    from transformers import AutoTokenizer

    source, checkpoint = gguf_of(family)
    (downloads := tmp_path / "downloads").mkdir()
    for name in ("mine.gguf", "other.gguf"):
        shutil.copy(checkpoint / "model.gguf", downloads / name)
    (downloads / "chat_template.jinja").write_text("a neighbour's")
    done = run(ONE_MATRIX.replace("names: [o_proj], layers: [0]", "roles: [attention]"), downloads / "mine.gguf")
    assert distance(quantize.load(done.checkpoint), quantize.load(checkpoint)) < 0.05
    ours, theirs = (AutoTokenizer.from_pretrained(folder) for folder in (done.checkpoint, source))
    assert ours("Two plus 2 is four.").input_ids == theirs("Two plus 2 is four.").input_ids
    assert ours.chat_template == theirs.chat_template
    assert main(["eval", str(done.checkpoint.parent), "eval.samples=2", "eval.seq_len=16", "eval.fixtures=false"]) == 0


def test_a_gguf_source_keeps_its_blocks_in_the_same_types(gguf_of, run):
    _, first = gguf_of("llama")
    second = run("gguf_q4_k_m", first / "model.gguf", "recipe.calibrator=max").checkpoint
    before, after = (open_checkpoint(folder).weights.stored for folder in (first, second))
    assert before.keys() == after.keys()
    assert all(torch.equal(tensor.read(), after[name].read()) for name, tensor in before.items())


def test_gpt_oss_as_released_is_verified_loaded_and_inspected(own_model):
    twin = releases.release_gpt_oss(source := own_model("gpt_oss", intermediate_size=64))
    assert quantize.verify(source).errors == ()
    torch.testing.assert_close(quantize.load(source)(IDS).logits, tiny.stock(twin)(IDS).logits, atol=1e-5, rtol=0)
    assert {storage.format for storage in describe(find(str(source))).modules.values()} == {"mxfp4"}


@pytest.mark.parametrize(
    ("encode", "tile"),
    [(lambda weight: releases.fp8(weight, (32, 32)), [32, 32]), (releases.deepseek_mxfp4, [128, 128])],
    ids=["small tiles", "MXFP4"],
)
def test_deepseeks_other_forms_of_fp8_are_verified(own_model, encode, tile):
    source = own_model("llama")
    twin = releases.release(source, encode, {"quant_method": "fp8", "weight_block_size": tile})
    assert quantize.verify(source).errors == ()
    assert torch.equal(quantize.load(source).get_submodule(UP).weight, tiny.tensors(twin)[f"{UP}.weight"])


def test_a_format_that_is_only_read_has_no_writer():
    assert {format.name for format in FORMATS if not hasattr(format, "write")} == {"gptq", "awq", "mxfp4"}
