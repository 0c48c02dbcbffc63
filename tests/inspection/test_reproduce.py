import json
import shutil
from pathlib import Path

import pytest
import torch

from benchmarks.reproduce import write_with_mlx, write_with_modelopt
from tests import tiny
from tests.conftest import NO_STATE

STORED = Path(__file__).resolve().parents[1] / "stored" / "v1"
SOURCE = f"model={STORED / 'source'}"
LITTLE = ("calib.samples=2", "calib.seq_len=16")


@pytest.fixture
def copied(tmp_path):
    return lambda export: Path(shutil.copytree(STORED / export / "checkpoint", tmp_path / "original"))


# Someone else's


@pytest.mark.parametrize("name", ["llama", "granitemoe"])
def test_what_modelopt_wrote_comes_back_with_equal_weight_bytes(as_json, model, tmp_path, name):
    theirs = write_with_modelopt(model(name), tmp_path / "theirs")
    report = as_json("reproduce", theirs, f"model={model(name)}", *LITTLE, *NO_STATE)
    weights = {key: one for key, one in tiny.tensors(theirs).items() if not key.endswith("input_scale")}
    assert report["contents"]["equal_bytes"] == report["contents"]["bytes"] == sum(t.nbytes for t in weights.values())
    made = tiny.tensors(report["checkpoint"])
    assert all(made[key].float().equal(tensor.float()) for key, tensor in weights.items())
    inputs = report["contents"]["scales"]["inputs"]
    assert inputs["equal"] < inputs["compared"] and "calibration data" in report["unknown"][0]

    alone = as_json("reproduce", theirs / "hf_quant_config.json", f"model={model(name)}", "dry_run=true")
    assert alone["recipe"]["text"].partition("\n")[2] == report["recipe"]["text"].partition("\n")[2]
    assert not as_json("inspect", theirs / "hf_quant_config.json", theirs)["assignment"]["differences"]


@pytest.mark.parametrize(("name", "mode"), [("llama", "affine"), ("granitemoe", "nvfp4")])
def test_what_mlx_lm_wrote_comes_back_with_equal_weight_bytes(as_json, own_model, tmp_path, name, mode):
    pytest.importorskip("mlx_lm")
    source = own_model(name)
    tiny.edit_json(source / "config.json", lambda config: config.update(rope_theta=10000.0))
    theirs = write_with_mlx(source, tmp_path / "theirs", mode)
    report = as_json("reproduce", theirs, f"model={source}")
    total = sum(tensor.nbytes for tensor in tiny.tensors(theirs).values())
    assert report["contents"]["equal_bytes"] == report["contents"]["bytes"] == total


def test_another_calibrator_shows_in_the_bytes(cli, as_json, copied):
    theirs = copied("compressed_tensors")
    (theirs / "manifest.json").unlink()
    status, out, _ = cli("reproduce", theirs, SOURCE, "out=max")
    assert status == 0 and "but not all of its weight bytes" in out and "recipe.calibrator= tries another" in out
    values = json.loads(Path("max/reproduction.json").read_text())["contents"]
    assert 0 < values["equal_bytes"] < values["bytes"] and 0.01 < values["decoded"]["distance"] < 0.3
    assert not as_json("reproduce", theirs, SOURCE, "recipe.calibrator=mse")["contents"]["differing_tensors"]
    assert as_json("reproduce", theirs, SOURCE, "recipe.rules.int4_g32.bits=8", "dry_run=true", status=1)


def test_a_dump_is_compared_range_by_range(as_json, model, tmp_path):
    source = model("mixtral")  # transformers renames its experts
    dump = write_with_modelopt(source, tmp_path / "theirs", dump=True) / ".quant_summary.txt"
    report = as_json("reproduce", dump, f"model={source}", *LITTLE, "export.state=false")
    weights, inputs = report["ranges"]["weights"], report["ranges"]["inputs"]
    assert report["assignment"]["equal"] == 2 * (4 + 4 * 3) and weights["compared"] == 2 * (4 + 4 * 2)
    assert weights["equal"] >= 2 * (2 + 4 * 2)  # ModelOpt gives q, k and v one range only as it exports
    assert inputs["equal"] < inputs["compared"] == 12 and 0.5 < inputs["median_ratio"] < 2


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ({"quant_algo": "FP8"}, [], "Add model="),
        ({"quant_algo": "W4A16_AWQ"}, [SOURCE], "cannot be made here: ModelOpt's W4A16_AWQ"),
        ({"quant_algo": "NVFP4", "group_size": 32}, [SOURCE], "NVFP4 in blocks of 32"),
        ({"quant_algo": "FP8", "kv_cache_quant_algo": "INT8"}, [SOURCE], "a KV cache of int8"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a.b": {"quant_algo": "FP8"}}}, [SOURCE], "has no a.b"),
        ({"quant_algo": "FP8"}, [SOURCE, "recipe=fp8"], "recipe cannot be set here"),
        ({"quant_algo": "FP8"}, [SOURCE, "dry_run=maybe"], "true or false"),
        ({"quant_algo": "FP8"}, [SOURCE, "sede=1"], "Did you mean seed"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_before_anything_is_written(refused, tmp_path, config, arguments, message):
    (tmp_path / "theirs").write_text(json.dumps(config))
    assert message in refused("reproduce", "theirs", *arguments)
    assert [path.name for path in tmp_path.iterdir()] == ["theirs"]


def test_an_edited_recipe_and_the_original_are_not_written_over(as_json, refused, copied):
    original = copied("mlx")
    assert "overlap" in refused("reproduce", original, SOURCE, f"out={original}")
    recipe = Path(as_json("reproduce", original, SOURCE, "out=here", "dry_run=true")["recipe"]["path"])
    assert not Path("here/run").exists()
    recipe.write_text("mine")
    assert "would be lost" in refused("reproduce", original, SOURCE, "out=here", "overwrite=true")
    assert recipe.read_text() == "mine"


# Ours


@pytest.fixture(scope="module")
def done(model, run):
    return run("fp8", model("llama"), "seed=3")


def test_a_run_is_made_again_from_its_manifest_alone(as_json, done):
    report = as_json("reproduce", done.checkpoint.parent)
    assert report["shards"] == {"compared": 1, "equal": 1, "differences": []}
    assert Path(report["checkpoint"]).resolve() != done.checkpoint.resolve()
    torch.testing.assert_close(tiny.tensors(report["checkpoint"]), tiny.tensors(done.checkpoint), rtol=0, atol=0)


def test_other_data_and_versions_are_named_with_what_they_changed(as_json, done, model, tmp_path):
    original = Path(shutil.copytree(done.checkpoint, tmp_path / "original"))
    tiny.edit_json(original / "manifest.json", lambda manifest: manifest["versions"].update(torch="1.0"))
    tiny.edit_json(original / "manifest.json", lambda manifest: manifest["machine"].update(device="cuda"))
    report = as_json("reproduce", original, f"model={model('llama')}", "seed=4", "device=cpu", status=1)
    assert [cause.partition(":")[0] for cause in report["causes"]] == ["data", "settings", "versions", "device"]
    values = report["contents"]
    assert values["equal_bytes"] == values["bytes"] and values["scales"]["inputs"]["worst_ratio"] != 1


def test_another_source_is_named_and_measured(cli, done, own_model):
    source, name = own_model("llama"), "model.layers.1.mlp.down_proj"
    tiny.edit(source, lambda tensors: tensors[f"{name}.weight"].mul_(2))
    status, out, _ = cli("reproduce", done.checkpoint, f"model={source}")
    assert status == 1 and "source: model.safetensors in" in out and f"{name} most, by 100.00%" in out


def test_a_source_that_has_moved_is_asked_for(refused, copied, tmp_path):
    path = copied("mlx") / "manifest.json"
    tiny.edit_json(path, lambda manifest: manifest["source"].update(model=str(tmp_path / "gone")))
    assert "if it has moved, add model=" in refused("reproduce", path)


def test_shards_that_were_changed_do_not_pass_on_the_manifests_word(as_json, copied):
    (shard,) = copied("compressed_tensors").glob("*.safetensors")
    content = bytearray(shard.read_bytes())
    content[-1] ^= 1
    shard.write_bytes(content)
    report = as_json("reproduce", shard.parent, SOURCE, status=1)
    assert "changed after the manifest" in report["causes"][0]
    assert report["contents"]["bytes"] - report["contents"]["equal_bytes"] == 1


def test_a_manifest_runs_no_code_and_reads_no_environment(as_json, refused, copied, own_model, tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVATE", "hidden-value")
    path, mark = copied("compressed_tensors") / "manifest.json", tmp_path / "mark"

    def plant(manifest):
        manifest["settings"] |= {"custom": {"_target_": "os.mkdir", "path": str(mark)}, "out": str(mark)}
        manifest["settings"]["trust_remote_code"] = True
        manifest["recipe"]["description"] = manifest["recipe_name"] = "${oc.env:PRIVATE}"

    tiny.edit_json(path, plant)
    report = as_json("reproduce", path, SOURCE)
    made = (Path(report["checkpoint"]) / "manifest.json").read_text()
    assert "hidden-value" not in made + json.dumps(report) and not json.loads(made)["settings"]["trust_remote_code"]
    assert as_json("plan", f"recipe={report['recipe']['path']}", SOURCE)["rules"]

    remote = own_model("llama")
    (remote / "own.py").write_text(f"import os\nos.mkdir({str(mark)!r})")
    code = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    tiny.edit_json(remote / "config.json", lambda config: config.update(code))
    tiny.edit_json(path, lambda manifest: manifest["source"].update(model=str(remote)))
    assert "trust_remote_code=true" in refused("reproduce", path, "eval=quick")

    tiny.edit_json(path, lambda manifest: manifest.update(custom="os.mkdir"))
    assert "by os.mkdir. A manifest never runs code" in refused("reproduce", path)
    assert not mark.exists()


def test_a_custom_model_is_made_again_when_the_user_names_its_factory(cli, as_json):
    factory = ("custom._target_=examples.two_tower.build", "custom.layers=1")
    assert cli("recipe=nvfp4_w4a16", "export=state_dict", "out=first", *factory)[0] == 0
    assert as_json("reproduce", "first", *factory)["shards"]["equal"] == 1


@pytest.mark.parametrize("key", ["machine", "recipe", "versions", "calibration"])
def test_a_damaged_manifest_is_refused(refused, copied, key):
    original = copied("mlx")
    tiny.edit_json(original / "manifest.json", lambda manifest: manifest.update({key: 7}))
    assert key in refused("reproduce", original, SOURCE)
