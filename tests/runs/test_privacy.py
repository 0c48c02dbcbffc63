"""A marker in every path, name and text of the user's must reach no byte of checkpoint/."""

import copy
import io
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import sentencepiece
import torch

import quantize
from quantize.cli import main
from quantize.config.compose import run_settings
from quantize.config.files import load_recipe
from quantize.config.locations import CONF, RECIPES, shipped
from quantize.records.manifest import Manifest
from quantize.records.public import public_manifest, public_notes, public_task_names
from quantize.source.files import Files
from tests import tiny
from tests.conftest import NO_STATE, SMALL

MARK = "zq7canary"
STORED = Path(__file__).parents[1] / "stored/v1"
QUICK = ("eval.samples=3", "eval.seq_len=32", "eval.fixtures=false", "eval.losses=false")


def leaks(checkpoint):
    files = [path for path in checkpoint.rglob("*") if path.is_file()]
    assert len(files) > 3
    names = [path.relative_to(checkpoint).as_posix() for path in files]
    return [name for name, path in zip(names, files, strict=True) if MARK.encode() in name.encode() + path.read_bytes()]


def sentences(count, start=0):
    return [f"The {MARK} account {number} owes {number * 37} crowns." for number in range(start, start + count)]


def add_a_merge(tokenizer):
    """llama.cpp needs one."""
    tokenizer["model"]["vocab"]["th"] = len(tokenizer["model"]["vocab"])
    tokenizer["model"]["merges"] = [["t", "h"]]


@pytest.fixture(scope="module")
def home(model, tmp_path_factory):
    """A user's folder, with a model as a trainer leaves it, logs, a data mix and prompts."""
    home = tmp_path_factory.mktemp(MARK)
    source = Path(shutil.copytree(model("llama"), home / f"{MARK}-model"))
    (source / "model.safetensors").rename(source / f"model-{MARK}.safetensors")
    for name in ("notices.jsonl", "vocab_customers.csv", f"tokenizer_{MARK}.txt", "churn.model", "license_keys.txt"):
        (source / name).write_text(MARK)
    (source / "README.md").write_text(f"---\nlicense: mit\nmodel_name: {MARK}\ndatasets: [{MARK}]\n---\n{MARK}")
    (source / "adapter_config.json").write_text("{}")  # beside a whole model, it earns a note that names the folder
    left = {"_name_or_path": f"runs/{MARK}", "teacher": {"weights": str(home / "teacher")}, "output_dir": MARK}
    tiny.edit_json(source / "config.json", lambda config: config.update(left))
    left = {"name_or_path": MARK, "special_tokens_map_file": f"{MARK}/special_tokens_map.json"}
    tiny.edit_json(source / "tokenizer_config.json", lambda config: config.update(left))
    tiny.edit_json(source / "tokenizer.json", add_a_merge)

    (logs := home / f"{MARK}-logs").mkdir()
    rows = [{f"{MARK}_body": text, f"{MARK}_note": f"A remark on {text}"} for text in sentences(20)]
    (logs / f"{MARK}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (logs / f"{MARK}.pdf").write_text(MARK)
    headless = [f"question,{MARK} Smith", *(f"{text},{MARK} Jones" for text in sentences(20, 20))]
    (table := home / f"{MARK}.csv").write_text("\n".join(headless))
    tasks = {f"{MARK}_b": {"path": str(logs), "column": f"{MARK}_body"}, f"{MARK}_a": {"path": str(table)}}
    (home / f"{MARK}-mix.yaml").write_text(json.dumps({"tasks": tasks}))
    (home / f"{MARK}-prompts.txt").write_text(sentences(1)[0])
    return home


def marked_run(home, recipe, out, *overrides):
    own = {"extends": recipe, "description": f"For {MARK}", "demo_model": str(home / f"{MARK}-model")}
    (path := home / f"{MARK}-{recipe}.yaml").write_text(json.dumps(own))
    with mock.patch("quantize.runs.workspace.reporting.write_report"):
        return quantize.run(
            path, home / f"{MARK}-model", data=home / f"{MARK}-mix.yaml", out=out, overrides=[*SMALL, *overrides]
        )


@pytest.fixture(scope="module")
def done(home):
    scoring = (f"eval.data={home}/{MARK}-mix.yaml", f"eval.prompts={home}/{MARK}-prompts.txt", "eval.new_tokens=2")
    return marked_run(home, "fp8", home / f"{MARK}-out", "eval=quick", *QUICK, *scoring, *NO_STATE)


@pytest.fixture
def moved(done, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return str(shutil.copytree(done.checkpoint, tmp_path / "upload"))


def test_a_scored_run_publishes_nothing_of_the_users(done):
    assert leaks(done.checkpoint) == []
    card = (done.checkpoint / "README.md").read_text()
    assert "tokens of private text" in card and "of the scoring text is also calibration text" in card
    public = json.loads((done.checkpoint / "manifest.json").read_text())
    assert public["calibration"]["sha256"] == done.manifest["calibration"]["sha256"]
    assert (
        public["calibration"]["tasks"]["task_1"]["tokens"]
        == done.manifest["calibration"]["tasks"][f"{MARK}_a"]["tokens"]
    )
    withheld = len(done.metrics["warnings"]) - len(public["warnings"]) + 1
    assert public["warnings"][-1].startswith(f"Further notes ({withheld})")


def test_the_runs_folder_keeps_what_is_withheld_and_lists_what_is_left_out(done, home):
    full = json.loads((done.checkpoint.parent / "private_manifest.json").read_text())
    assert full["source"]["model"] == done.manifest["source"]["model"] == str(home / f"{MARK}-model")
    assert f"{MARK}_note" in full["calibration"]["tasks"][f"{MARK}_b"]["unused"]["columns"]
    assert done.metrics["left_out_files"] == [
        *("README.md", "adapter_config.json", "churn.model", "license_keys.txt", "notices.jsonl"),
        *(f"tokenizer_{MARK}.txt", "vocab_customers.csv"),
    ]
    assert any("config.json, tokenizer_config.json lack the paths" in note for note in done.metrics["warnings"])


@pytest.mark.parametrize(
    "arguments",
    [
        ("int4",),
        ("fp8_block_plain", "recipe.serve=[]"),
        ("gguf_q8_0",),
        ("mlx_4bit",),
        ("sinq_4bit",),
        ("nvfp4_w4a16", "export=state_dict", "recipe.calibrator=imatrix"),
        pytest.param(("nvfp4",), marks=pytest.mark.slow),  # ModelOpt's dump needs ModelOpt
        pytest.param(("gguf_auto", "recipe.bits=8"), marks=pytest.mark.slow),
    ],
    ids=lambda arguments: arguments[0],
)
def test_no_export_publishes_anything_of_the_users(home, tmp_path, arguments):
    assert leaks(marked_run(home, arguments[0], tmp_path / MARK, *arguments[1:]).checkpoint) == []


def test_a_custom_models_class_and_tasks_stay_private(tmp_path):
    module = type(f"{MARK}Net", (torch.nn.Sequential,), {})(torch.nn.Linear(64, 64))
    tasks = {f"{MARK}_busy": lambda model: model(torch.randn(64, 64)), f"{MARK}_idle": lambda model: None}
    with mock.patch("quantize.runs.workspace.reporting.write_report"):
        done = quantize.run("nvfp4_w4a16", module, tasks=tasks, out=tmp_path, overrides=["recipe.calibrator=imatrix"])
    assert leaks(done.checkpoint) == [] and f"{MARK}_idle" in " ".join(done.metrics["warnings"])


def test_a_sentencepiece_file_loses_its_training_files_and_keeps_its_tokens(own_model, run, tmp_path):
    (corpus := tmp_path / f"{MARK}.txt").write_text("\n".join(f"a line with the number {n}" for n in range(99)))
    source, trained = own_model("llama"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(input=str(corpus), model_writer=trained, vocab_size=30, minloglevel=2)
    assert MARK.encode() in trained.getvalue()
    (source / "tokenizer.model").write_bytes(trained.getvalue())
    checkpoint = run("int4", source).checkpoint
    theirs, ours = (sentencepiece.SentencePieceProcessor(str(at / "tokenizer.model")) for at in (source, checkpoint))
    assert leaks(checkpoint) == [] and ours.encode("the number 12") == theirs.encode("the number 12")


def test_commands_find_the_source_and_data_of_a_checkpoint_in_its_run(done, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run = shutil.copytree(done.checkpoint.parent, tmp_path / "elsewhere")
    with mock.patch("quantize.runs.workspace.reporting.write_report"):
        assert main(["reproduce", str(run)]) == 0
        assert main(["eval", str(run / "checkpoint"), *QUICK]) == 0
    assert main(["generate", str(run), "Hello", "tokens=2"]) == 0
    assert "not the source" not in capsys.readouterr().out and leaks(run / "checkpoint") == []


def test_data_given_by_a_relative_path_is_found_from_another_folder(home, model, run, tmp_path, monkeypatch):
    monkeypatch.chdir(home)
    made = run("fp8", model("llama"), f"data={MARK}.csv")
    monkeypatch.chdir(tmp_path)
    with mock.patch("quantize.runs.workspace.reporting.write_report"):
        assert main(["reproduce", str(made.checkpoint.parent)]) == 0


@pytest.mark.parametrize("command", [("eval",), ("reproduce",), ("compare", "eval.samples=2")])
def test_a_checkpoint_away_from_its_run_asks_for_the_model(moved, capsys, command):
    assert main([command[0], moved, *command[1:]]) == 2
    assert "add model=" in capsys.readouterr().err


def test_a_checkpoint_away_from_its_run_answers_alone(moved, capsys):
    assert main(["generate", moved, "Hello", "tokens=2"]) == 0
    assert "Add model=" in capsys.readouterr().out


def test_the_keys_that_a_moved_checkpoint_asks_for_reproduce_it(moved, home, capsys):
    source = f"model={home}/{MARK}-model"
    assert main(["reproduce", moved, source]) == 2
    keys = ("data.tasks.task_2.path=", "data.tasks.task_2.column=", "data.tasks.task_1.path=")
    assert f"add {', '.join(keys)}." in " ".join(capsys.readouterr().err.split())
    values = (f"{home}/{MARK}-logs", f"{MARK}_body", f"{home}/{MARK}.csv")
    with mock.patch("quantize.runs.workspace.reporting.write_report"):
        assert main(["reproduce", moved, source, *map("".join, zip(keys, values, strict=True))]) == 0


def test_a_moved_checkpoint_knows_its_source_by_content(moved, home, tmp_path, capsys):
    source = Path(shutil.copytree(home / f"{MARK}-model", tmp_path / "source"))
    assert main(["eval", moved, f"model={source}", *QUICK]) == 0
    assert "not the source" not in capsys.readouterr().out
    shard = source / f"model-{MARK}.safetensors"
    shard.write_bytes(shard.read_bytes()[:-2] + b"\x01\x00")
    main(["eval", moved, f"model={source}", *QUICK])
    assert "not the source" in "".join(capsys.readouterr())


def test_an_earlier_run_finds_its_source_by_the_path_in_its_manifest_and_gets_a_clean_card(tmp_path):
    run = shutil.copytree(STORED / "mlx", tmp_path / "run")
    source = shutil.copytree(STORED / "source", tmp_path / MARK)
    tiny.edit_json(run / "checkpoint/manifest.json", lambda manifest: manifest["source"].update(model=str(source)))
    with mock.patch("quantize.runs.workspace.reporting.write_report"):
        assert main(["eval", str(run), *QUICK]) == 0
    assert (run / "checkpoint/README.md").is_file() and leaks(run / "checkpoint") == ["manifest.json"]


def published(manifest):
    return public_manifest(Manifest.model_validate(manifest)).as_json()


def public_version(done, *arguments):
    settings = run_settings(["model=owner/name", "revision=main", "hardware=h100", "device=cpu", *arguments])
    recorded = settings.model_dump(mode="json")
    asked = {"recipe": recorded.pop("recipe"), "recipe_name": recorded.pop("recipe_name"), "settings": recorded}
    source = {"model": "owner/name", "revision": "a" * 40, "files": {"weights-1.safetensors": "b" * 64}}
    full = done.manifest | asked | {"source": source, "calibration": None, "modules": {}, "warnings": []}
    return full, published(full)


@pytest.mark.parametrize("data", shipped(CONF / "data"))
def test_a_hub_model_on_shipped_data_has_nothing_withheld(done, data):
    full, public = public_version(done, "recipe=nvfp4", "recipe.calibrator=gptq", f"data={data}", "eval.tasks=arc_easy")
    assert public == full


def test_no_shipped_recipe_has_anything_withheld(done):
    for name in shipped(RECIPES):
        recipe = load_recipe(name).model_dump(mode="json")
        public = published(done.manifest | {"recipe": recipe, "recipe_name": name})
        assert (public["recipe_name"], public["recipe"]) == (name, recipe)


def test_columns_of_a_hub_set_and_files_of_tasks_are_withheld(done):
    arguments = ("data.hub=owner/set", f"data.column={MARK}", f"eval.tasks=arc_easy,{MARK}.yaml")
    public = public_version(done, "recipe=fp8", *arguments)[1]
    assert MARK not in json.dumps(public) and public["settings"]["data"]["tasks"]["data"]["hub"] == "owner/set"


def test_numbered_tasks_sort_as_their_names_do():
    names = public_task_names([f"{letter}_logs" for letter in "lkjihgfedcba"])
    assert sorted(names, key=names.get) == sorted(names)


def test_a_note_that_quotes_a_path_is_withheld():
    notes = ["It failed: No such file: '/home/me/x.py'", r"See C:\Users\me", "In ~/x", "q/k/v share 1 / 2 of a scale"]
    assert public_notes(notes, Files("owner/name", {}, "abc")) == notes[-1:]


def test_keys_that_the_records_do_not_declare_are_withheld(done):
    manifest = copy.deepcopy(done.manifest)
    tasks = (*manifest["calibration"]["tasks"].values(), *manifest["settings"]["data"]["tasks"].values())
    for section in (manifest, *(manifest[key] for key in ("recipe", "settings", "source", "calibration")), *tasks):
        section["added_later"] = MARK
    assert MARK not in json.dumps(published(manifest))
