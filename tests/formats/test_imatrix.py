"""`calib.imatrix`, and the importance matrix that a GGUF run keeps. tests/engines/llama holds both to llama.cpp."""

import shutil
import struct
from unittest import mock

import gguf
import numpy as np
import pytest

import quantize
from quantize import QuantizeError
from quantize.cli import main
from quantize.engine.methods.importance import KeepEnergies
from tests.conftest import SMALL
from tests.formats import gguf_models

RECIPE, DOWN = "gguf_q4_k_m", "blk.1.ffn_down.weight"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return gguf_models.save(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="module")
def calibrated(run, source):
    return run(RECIPE, source, "recipe.calibrator=imatrix").checkpoint.parent


@pytest.fixture
def means(calibrated):
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(calibrated / "imatrix.gguf").tensors}
    names = [name.removesuffix(".counts") for name in tensors if name.endswith(".counts")]
    return {name: (tensors[f"{name}.in_sum2"] / tensors[f"{name}.counts"]).ravel() for name in names}


def as_dat(path, means):
    content = struct.pack("<i", len(means))
    for name, values in means.items():
        content += struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 4, len(values))
        content += (4 * values).astype("<f4").tobytes()
    path.write_bytes(content)
    return f"calib.imatrix={path}"


def test_it_gives_the_bytes_of_a_run_on_its_text_with_no_forward_pass(run, source, calibrated, tmp_path):
    given = shutil.copy(calibrated / "imatrix.gguf", tmp_path / "Zsecret données.gguf")
    with mock.patch("torch.nn.Module.__call__", side_effect=AssertionError("the model was run")):
        done = run(RECIPE, source, "recipe.calibrator=best", f"calib.imatrix={given}")
    assert (done.checkpoint / "model.gguf").read_bytes() == (calibrated / "checkpoint/model.gguf").read_bytes()
    assert "imatrix stands in for best" in str(done.manifest["warnings"]) and done.manifest["calibration"] is None
    assert done.manifest["settings"]["calib"]["imatrix"] == str(given) and len(done.manifest["imatrix_sha256"]) == 64
    assert "importance matrix" in (done.checkpoint / "README.md").read_text()
    assert not any(b"Zsecret" in path.read_bytes() for path in done.checkpoint.iterdir())


def test_missing_entries_are_named_and_a_changed_file_is_another_run(source, means, tmp_path):
    def made():
        return quantize.run(RECIPE, source, out=tmp_path / "out", overrides=[*SMALL, key])

    lacking = {name: values for name, values in means.items() if name not in (DOWN, "blk.0.attn_q.weight")}
    key = as_dat(tmp_path / "a.dat", lacking)
    with mock.patch("quantize.runs.workspace.reporting.write_report"):
        manifest = made().manifest
    fallbacks = {name: module["fallback"] for name, module in manifest["modules"].items() if module.get("fallback")}
    lacks = "the importance matrix has no entry for it"
    assert fallbacks == {"model.embed_tokens": lacks, "model.layers.1.mlp.down_proj": lacks}  # q has the input of k
    assert manifest["modules"]["model.layers.1.mlp.down_proj"]["calibrator"] == "mse"
    assert "has no entry for 2 matrices" in str(manifest["warnings"])
    as_dat(tmp_path / "a.dat", means)
    with pytest.raises(QuantizeError, match="other settings or inputs"):
        made()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda means: means | {DOWN: np.ones(128)}, f"another model .* 128 values for {DOWN}, which has 256 inputs"),
        (lambda means: means | {"blk.2.attn_q.weight": np.ones(256)}, "it has 3 layers, and the model has 2"),
        (lambda means: {name: means[name] for name in means if "blk.1" not in name}, "it has 1 layers"),
        (lambda means: {"blk.1.ssm_in.weight": np.ones(256)}, "no entry for most of the model's tensors"),
        (lambda means: means | {DOWN: np.full(256, np.nan)}, f"{DOWN} has values that are negative or not finite"),
        (lambda means: {}, "it has no entries"),
    ],
)
def test_a_file_of_another_model_or_with_bad_values_is_refused(plan, source, means, tmp_path, change, words):
    with pytest.raises(QuantizeError, match=words):
        plan(RECIPE, source, as_dat(tmp_path / "a.dat", change(means)))


def test_other_files_and_recipes_that_need_more_are_refused(plan, source, calibrated, means, tmp_path):
    def refusal(file, recipe=RECIPE, *keys):
        with pytest.raises(QuantizeError) as caught:
            plan(recipe, source, f"calib.imatrix={file}", *keys)
        return str(caught.value)

    good, cut = calibrated / "imatrix.gguf", tmp_path / "cut"
    assert "is no file" in refusal(tmp_path) and "neither GGUF nor" in refusal(source / "config.json")
    assert "holds a model's weights" in refusal(calibrated / "checkpoint/model.gguf")
    as_dat(cut, means)
    for content in (cut.read_bytes(), good.read_bytes()):
        for length in (2, 30, len(content) - 100):
            cut.write_bytes(content[:length])
            assert "cut off" in refusal(cut)
    assert "A budget has to run the model" in refusal(good, "gguf_auto")
    assert "need calibrated input scales" in refusal(good, "nvfp4")
    assert "Add recipe.calibrator=imatrix" in refusal(good, RECIPE, "recipe.calibrator=mse")
    assert "calib.imatrix is not used" in str(plan("gguf_q8_0", source, f"calib.imatrix={good}").warnings)
    assert not plan("int4", source, "recipe.calibrator=best", f"calib.imatrix={good}").needs_data


def test_each_run_of_a_sweep_keeps_it_and_the_sweep_is_published_with_it(source, calibrated, tmp_path):
    keys = [f"model={source}", f"out={tmp_path}", "recipe.calibrator=imatrix", *SMALL]
    with mock.patch("quantize.runs.workspace.reporting.write_report"):
        assert main(["-m", f"recipe={RECIPE},gguf_q4_0", *keys]) == 0
    assert main(["publish", str(tmp_path), f"out={tmp_path / 'release'}"]) == 0
    assert [path.read_bytes() for path in tmp_path.glob("*/imatrix.gguf")] == [
        (calibrated / "imatrix.gguf").read_bytes()
    ] * 3
    assert sorted(path.name for path in tmp_path.glob("release/model*")) == ["model-Q4_0.gguf", "model-Q4_K_M.gguf"]


def test_a_resumed_run_keeps_the_same_file(source, calibrated, tmp_path):
    refine, keys = KeepEnergies.refine, [*SMALL, "recipe.calibrator=imatrix"]

    def stopping(self, layer):
        if layer.index == 1:
            raise KeyboardInterrupt
        refine(self, layer)

    with mock.patch.object(KeepEnergies, "refine", stopping), pytest.raises(KeyboardInterrupt):
        quantize.run(RECIPE, source, out=tmp_path, overrides=keys)
    with mock.patch("quantize.runs.workspace.reporting.write_report"):
        assert quantize.run(RECIPE, source, out=tmp_path, overrides=keys).manifest["resumed_layers"] == 1
    assert (tmp_path / "imatrix.gguf").read_bytes() == (calibrated / "imatrix.gguf").read_bytes()
