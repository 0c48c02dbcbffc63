import json
import shlex
import shutil
from importlib.metadata import version

import pytest

from quantize.config.locations import RECIPES, shipped
from tests.conftest import NO_STATE, SMALL


def test_help_lists_commands_recipes_and_keys(cli):
    status, out, _ = cli("--help")
    assert status == 0 and all(word in out for word in ("verify", "calib.samples", *shipped(RECIPES)))


@pytest.mark.parametrize("before", [(), ("plan",), ("recipe=fp8",)])
def test_the_version_is_ours(cli, before):
    assert cli(*before, "--version") == (0, f"quantize {version('quantize-llm')}\n", "")


def test_a_run_then_verify_then_eval(cli, model, tmp_path):
    out = "données; [red]$(x)"
    status, summary, log = cli("recipe=nvfp4_moe", f"model={model('granitemoe')}", f"out={out}", *SMALL, *NO_STATE)
    assert status == 0 and "Calibrating and quantizing" in log and "Calibrating and quantizing" not in summary
    (serve,) = (line for line in summary.splitlines() if line.startswith("Serve "))
    assert shlex.split(serve)[1:] == ["vllm", "serve", f"{out}/checkpoint"] and "Not scored" in summary
    assert [path.name for path in tmp_path.iterdir()] == [out]

    status, report, _ = cli("verify", out, "--json")
    assert status == 0 and json.loads(report)["ok"]
    status, table, _ = cli("eval", f"{out}/checkpoint", "eval.seq_len=16")
    kl = json.loads((tmp_path / out / "metrics.json").read_text())["eval"]["scores"]["kl"]
    assert status == 0 and f"{kl:.4f}" in table and "the source fails too" in table
    assert json.loads((tmp_path / out / "checkpoint/validation.json").read_text())["functional_total"] == 8
    assert cli("eval", out, "eval.seq_len=16", "eval.fixtures=false", "eval.max_kl=1e-9")[0] == 1

    (tmp_path / out / "checkpoint/tokenizer.json").write_text("{}")
    status, report, _ = cli("verify", out)
    assert status == 1 and "tokenizer.json has changed" in report


def test_eval_needs_to_be_told_of_a_source_that_has_moved(cli, own_model, run):
    source = own_model("llama")
    checkpoint = run("mxfp8", source).checkpoint
    moved = shutil.move(source, source.with_name("moved"))
    status, _, error = cli("eval", checkpoint)
    assert status == 2 and "add model=" in error
    status, out, _ = cli("eval", checkpoint, f"model={moved}", "eval.fixtures=false", "eval.seq_len=16", "--json")
    assert status == 0 and json.loads(out)["scores"]["kl"] > 0 and not json.loads(out)["warnings"]


def test_plan_gives_json_and_writes_nothing(cli, model, tmp_path):
    status, out, _ = cli("plan", "recipe=nvfp4_moe", f"model={model('granitemoe')}", "--json")
    rules = {rule["name"]: rule for rule in json.loads(out)["rules"]}
    assert (
        status == 0 and len(rules["experts"]["modules"]) == 24 and round(rules["experts"]["bits_per_weight"], 1) == 4.5
    )
    assert not list(tmp_path.iterdir())


def test_a_sweep_makes_a_folder_for_each_run_unless_one_is_refused(cli, model, tmp_path):
    (tmp_path / "my recipe.yaml").write_text("extends: mxfp8")
    sweep = ["-m", "recipe.calibrator=max,mse", "out=all runs", f"model={model('llama')}", *SMALL, *NO_STATE]
    status, _, log = cli(*sweep, "recipe=nvfp4_moe,my recipe.yaml")
    assert status == 2 and log.count("is required but selects nothing") == 2 and not (tmp_path / "all runs").exists()
    assert cli(*sweep, "recipe=my recipe.yaml")[0] == 0
    manifests = [json.loads(path.read_text()) for path in tmp_path.glob("all runs/*/checkpoint/manifest.json")]
    assert sorted(manifest["recipe"]["calibrator"] for manifest in manifests) == [["max"], ["mse"]]


def test_hydras_own_flags_work(cli):
    status, out, _ = cli("recipe=nvfp4_moe", "--cfg", "job", "seed=7")
    assert status == 0 and "kv_cache: fp8_cast" in out and "seed: 7" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["verfy", "x"], "Did you mean verify"),
        (["verify"], "Name a checkpoint"),
        (["verify", "."], "not a quantized checkpoint"),
        (["recipe=nvpf4"], "Did you mean nvfp4"),
        (["model=x"], "Name a recipe"),
        (["recipe=fp8", "model=./absent/\x1b[2Jfolder"], r"no folder ./absent/\x1b[2Jfolder"),
        (["plan", "recipe=fp8", "--jsn"], "no option --jsn"),
        (["recipe=fp8", "eval=none", "eval.max_kl=1"], "needs scores"),
    ],
)
def test_a_mistake_exits_2_with_one_message(cli, arguments, message):
    status, out, error = cli(*arguments)
    assert (status, out) == (2, "") and message in error and error.startswith("error:") and error.count("\n") == 1
