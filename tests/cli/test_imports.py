"""What a command imports decides how soon it answers: torch takes over a second, and so does each library below."""

import gc
import json
import subprocess
import sys

from quantize import heap
from quantize.cli.help import PAGES
from quantize.engine.model.architecture import writes_no_text
from quantize.families import FAMILIES

# Runs each command in turn, and prints its exit status with all that has been imported by then.
SCRIPT = """
import contextlib, json, sys
from quantize.cli import main
results = []
for words in json.loads(sys.argv[1]):
    with contextlib.redirect_stdout(sys.stderr):
        results.append([main(words), list(sys.modules)])
print(json.dumps(results))
"""


def in_one_process(commands, folder):
    """Return the exit status of each command, and the modules that had been imported when it ended."""
    words = json.dumps([command.split() for command in commands])
    done = subprocess.run([sys.executable, "-c", SCRIPT, words], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = zip(commands, json.loads(done.stdout), strict=True)
    return {command: (status, set(modules)) for command, (status, modules) in results}


def test_help_and_mistyped_words_do_not_import_torch(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: nvfp4_gptq\n")
    (tmp_path / "mistyped.yaml").write_text("extends: nvfp4_gptq\ncalibartor: mse\n")
    mistakes = [
        "recipe=nvfp4_gptq modle=x",
        "recipe=mine.yaml calib.sampels=4",
        "recipe=mistyped.yaml",
        "recipe=nvpf4",
        "recipe=fp8 recipe.calibrator=mse eval.samples=many",
        "-m recipe=fp8,int4 modle=x",
        "pln recipe=fp8",
        "plan recipe=fp8 hardware=h10",
        "advise modle=x",
        "data model=x data.pth=y",
        "verify x trust=true",
        "eval x eval.sampels=4",
        "generate x prompt modle=y",
        "compare x y modle=z",
    ]
    helps = ["--help", *(f"{command} --help" for command in PAGES)]
    for command, (status, modules) in in_one_process([*helps, "--version", *mistakes], tmp_path).items():
        assert status == (2 if command in mistakes else 0), command
        assert not modules & {"torch", "numpy", "transformers", "huggingface_hub"}, command


def test_an_unknown_scheme_in_a_file_is_blamed_on_that_file(cli, tmp_path):
    (tmp_path / "mine.yaml").write_text("rules: {all: {scheme: nvpf4}}\n")
    status, _, log = cli("recipe=mine.yaml")
    assert status == 2 and "mine.yaml: rules.all.scheme: unknown scheme 'nvpf4'" in log
    status, _, log = cli("recipe=fp8", "recipe.calibrator=mxa")
    assert status == 2 and "Settings: recipe.calibrator: unknown calibrator 'mxa'" in log


def test_plan_and_advise_import_only_what_they_need(model, tmp_path):
    advise, plan = f"advise model={model('llama')} hardware=h100", f"plan model={model('llama')} recipe=nvfp4_gptq"
    results = in_one_process([advise, plan], tmp_path)
    slow = {"modelopt", "datasets", "pandas", "matplotlib", "lm_eval", "torch._inductor.compile_fx"}
    assert [status for status, _ in results.values()] == [0, 0]
    assert not results[advise][1] & {*slow, "transformers", "torch._dynamo"}
    assert not results[plan][1] & {*slow, "quantize.runs.running"}


def test_transformers_need_not_be_asked_whether_a_family_of_ours_is_a_decoder():
    assert not [name for name in FAMILIES if writes_no_text({"model_type": name}, has_vocabulary=True)]


def test_the_collector_is_left_as_it_was_found():
    with heap.uncollected():
        with heap.uncollected():
            assert not gc.isenabled()
        assert not gc.isenabled()
    assert gc.isenabled()
