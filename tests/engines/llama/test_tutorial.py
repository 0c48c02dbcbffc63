"""Every command of docs/tutorial.md, as it stands there."""

import re
import runpy
import shlex
from pathlib import Path
from string import Template

import pytest

from quantize.cli import main
from tests.engines.llama import programs
from tests.formats import gguf_models

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=[pytest.mark.real, pytest.mark.slow])])
def test_the_tutorial(is_real, tmp_path, monkeypatch, capsys):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text("utf-8"), re.DOTALL)
    setting, *lines = "".join(blocks).replace("\\\n", "").splitlines()
    model = setting.removeprefix("MODEL=") if is_real else gguf_models.save(tmp_path / "tiny", "llama")
    monkeypatch.chdir(tmp_path)
    commands = [shlex.split(Template(line).substitute(MODEL=model)) for line in lines]
    commands.remove(serve := next(command for command in commands if command[0] == "llama-server"))
    for program, *words in commands:
        if program == "python":
            monkeypatch.setattr("sys.argv", words)
            runpy.run_path(str(ROOT / words[0]), run_name="__main__")
        else:
            assert (program, main(words)) == ("quantize", 0), words
    printed = capsys.readouterr().out
    assert "the assistant's only" in printed and "from weights" in printed
    assert not is_real or "Than outputs/plain: yes" in printed
    assert "hf upload" in printed and printed.count(".gguf: passed") == 2
    letters = {} if is_real else {"grammar": "root ::= [a-z]+"}  # the server rejects a random model's stray bytes
    answer = programs.chat("What is the capital of France?", *serve[1:], **letters)
    assert "Paris" in answer["choices"][0]["message"]["content"] if is_real else answer["usage"]["completion_tokens"]
    monkeypatch.chdir("outputs/release")
    options = re.findall(r"^llama-server (.*)", Path("README.md").read_text("utf-8"), re.MULTILINE)[0].split()
    assert programs.chat("Hello", *options, **letters)["usage"]["completion_tokens"]
