import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from quantize.cli import main
from quantize.errors import QuantizeError
from quantize.source import patterns
from quantize.source.lora import AdapterConfig
from quantize.source.patterns import first_matches

NAMES = [f"model.layers.{layer}.{leaf}" for layer in range(12) for leaf in ("self_attn.q_proj", "mlp.up_proj")]


@pytest.fixture
def little_time(monkeypatch):
    monkeypatch.setattr(patterns, "_SECONDS", 0.2)


def test_each_name_gets_the_first_pattern_that_re_matches():
    given = {"early": r".*\.[01]\.", "upper": r"(?i).*Q_PROJ$", "twin": r".*\.(\d)\1\.", "inside": "layers"}
    expected = {name: keys[0] for name in NAMES if (keys := [key for key in given if re.match(given[key], name)])}
    assert set(expected.values()) == {"early", "upper", "twin"}
    assert first_matches(given, NAMES, "config.json") == expected


@pytest.mark.parametrize("pattern", [r"(.*.*)*x$", r"(.|\w)*\d$", "(?:q?){1000000000}"])
def test_a_pattern_that_does_not_end_is_refused_by_name_from_any_thread(little_time, pattern):
    given = {"re:lm_head": "lm_head", f"re:{pattern}": pattern}
    with ThreadPoolExecutor(1) as thread, pytest.raises(QuantizeError, match="takes too long") as refusal:
        thread.submit(first_matches, given, NAMES, "config.json").result()
    assert repr(f"re:{pattern}") in str(refusal.value)


def test_patterns_that_are_quick_alone_share_one_limit(little_time):
    slow = ".*" * 4 + "!"
    assert first_matches({slow: slow}, NAMES[:2], "config.json") == {}
    with pytest.raises(QuantizeError, match="takes too long"):
        first_matches(dict.fromkeys(map(str, range(100_000)), slow), NAMES[:2], "config.json")


@pytest.mark.parametrize("pattern", ["(", "a{99999999999999999999}", "(" * 5000 + ")" * 5000], ids=range(3))
def test_what_is_no_regular_expression_is_refused(pattern):
    with pytest.raises(QuantizeError, match=r"config\.json: .* is not a regular expression"):
        first_matches({pattern: pattern}, [], "config.json")


@pytest.mark.parametrize("command", ["verify", "inspect"])
@pytest.mark.parametrize("key", ["ignore", "targets"])
def test_a_checkpoint_with_such_a_pattern_is_refused(little_time, tmp_path, capsys, command, key):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored/v1/compressed_tensors/checkpoint", tmp_path / "theirs")
    (folder / "manifest.json").unlink()
    config = json.loads((folder / "config.json").read_text())
    section = config["quantization_config"]
    (section if key == "ignore" else section["config_groups"]["group_0"])[key].append("re:(.*.*)*x$")
    (folder / "config.json").write_text(json.dumps(config))
    assert main([command, str(folder)]) == 2
    assert "stopped at 're:(.*.*)*x$'" in capsys.readouterr().err


def test_an_adapter_with_such_a_pattern_is_refused(little_time):
    with pytest.raises(QuantizeError, match=r"alpha_pattern in adapter_config\.json: .* takes too long"):
        AdapterConfig(alpha_pattern={"(.*.*)*x": 4}).alphas(NAMES)
