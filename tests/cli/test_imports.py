"""What a command imports decides how soon it answers: torch takes over a second, and so does each library below."""

import json
import subprocess
import sys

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
    for command, (status, modules) in in_one_process(["--help", "--version", *mistakes], tmp_path).items():
        assert status == (2 if command in mistakes else 0), command
        assert not modules & {"torch", "numpy", "transformers", "huggingface_hub"}, command


def test_an_unknown_scheme_in_a_file_is_blamed_on_that_file(cli, tmp_path):
    (tmp_path / "mine.yaml").write_text("rules: {all: {scheme: nvpf4}}\n")
    status, _, log = cli("recipe=mine.yaml")
    assert status == 2 and "mine.yaml: rules.all.scheme: unknown scheme 'nvpf4'" in log
    status, _, log = cli("recipe=fp8", "recipe.calibrator=mxa")
    assert status == 2 and "Settings: recipe.calibrator: unknown calibrator 'mxa'" in log
