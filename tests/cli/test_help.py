"""Each command explains itself, and the help names only what exists."""

import re

import pytest
from pydantic import BaseModel

from quantize.cli import commands
from quantize.cli.help import PAGES
from quantize.config.settings import ADVICE_KEYS, EvalSettings, ScoringSettings, Settings

SET_OTHERWISE = {"recipe_name", "recipe_files", "recipe_notes", "eval.enabled", "export.name", "calib", "custom"}


def keys_of(schema):
    keys = set(schema.model_fields)
    for group in keys & {"eval", "calib", "export"}:
        inner = schema.model_fields[group].annotation
        assert issubclass(inner, BaseModel)
        keys |= {f"{group}.{key}" for key in inner.model_fields}
    return keys - SET_OTHERWISE


def listed(text):
    return set(re.findall(r"^  (\S+) ", text.partition("\nKeys")[2], re.MULTILINE))


@pytest.mark.parametrize("command", commands._COMMANDS)
def test_each_command_has_its_own_help(cli, command):
    status, out, error = cli(command, "--help")
    assert (status, error) == (0, "") and out.startswith(f"Usage: quantize {command} ") and "--json" in out
    assert f"\n  quantize {command} " in out.partition("Examples")[2] and "Recipes" not in out
    assert max(map(len, out.splitlines())) <= 120
    assert cli(command, "some/folder", "-h")[1] == out == cli("--help", command)[1]
    assert f"quantize {command} " in cli("--help")[1]
    assert f"quantize {command} --help" in cli(command, "--fast")[2]


def test_a_sweep_has_its_own_help_and_a_run_the_overview(cli):
    assert cli("-m", "recipe=a,b", "--help")[1].startswith("Usage: quantize -m ")
    assert cli("recipe=fp8", "--help") == cli("--help") == cli("pln", "--help")
    assert set(PAGES) == {"-m", *commands._COMMANDS}


def test_the_help_lists_the_keys_that_each_command_takes(cli):
    assert listed(cli("--help")[1]) == keys_of(Settings) | {
        "recipe.KEY",
        "recipe.size",
        "recipe.tune",
        "custom._target_",
    }
    assert listed(cli("eval", "--help")[1]) == keys_of(ScoringSettings)
    assert listed(cli("advise", "--help")[1]) == set(ADVICE_KEYS)


def test_the_help_gives_the_true_defaults_of_scoring(cli):
    stated = dict(re.findall(r"^  eval\.(\w+) .*\(default: (\d+|true)\)$", cli("--help")[1], re.MULTILINE))
    assert len(stated) == 6 and stated == {key: str(getattr(EvalSettings(), key)).lower() for key in stated}
