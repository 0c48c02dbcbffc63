import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from quantize.config.data import BUILTIN_WEIGHTS
from quantize.data import Encoder, overlap, scoring
from quantize.data.builtin import problems
from quantize.data.builtin import text as builtin
from quantize.data.rows import Request
from tests.data.helpers import draw, real_folder


def rows(task, purpose):
    return builtin.pool(f"v1/{task}", Request(purpose, 1, 2, 0)).rows


@pytest.fixture(scope="module")
def smol():
    return Encoder(real_folder("HuggingFaceTB/SmolLM2-135M-Instruct"))


def test_another_process_draws_the_same_samples_and_never_imports_datasets(encoder):
    script = (
        "import json, sys; from quantize.data import Encoder; from tests.data.helpers import draw\n"
        "print(json.dumps([draw(Encoder(sys.argv[1]), 20, 128).record, 'datasets' in sys.modules]))"
    )
    command = [sys.executable, "-c", script, encoder.tokenizer.name_or_path]
    output = subprocess.check_output(command, env={**os.environ, "PYTHONHASHSEED": "7"}, cwd=Path(__file__).parents[3])
    assert json.loads(output) == [draw(encoder, 20, 128).record, False]


@pytest.mark.real
def test_a_small_request_is_met_in_full_from_many_documents(smol):
    samples = draw(smol, 32, 256)
    assert (samples.record["tokens"], samples.warnings) == (32 * 256, ())
    assert list(samples.record["tasks"]) == ["prose", "code", "maths", "chat", "languages"]
    assert sum(task["rows"]["used"] for task in samples.record["tasks"].values()) >= 55


@pytest.mark.real
def test_a_large_request_gets_all_there_is_and_none_of_the_scoring_text(smol):
    samples = draw(smol, 512, 2048)
    assert samples.record["tokens"] >= 25_000
    assert all(task["tokens"]["cut"] == 0 for task in samples.record["tasks"].values())
    (warning,) = samples.warnings
    assert "data=production" in warning
    assert overlap(samples, scoring(None, smol, samples=512, seq_len=2048)) == 0


def test_scoring_is_spread_evenly_over_the_tasks(encoder):
    tasks = scoring(None, encoder, samples=10, seq_len=256).record["tasks"]
    assert {name: task["samples"] for name, task in tasks.items()} == dict.fromkeys(BUILTIN_WEIGHTS, 2)


@pytest.mark.parametrize("task", ["maths", "code", "chat"])
def test_generated_problems_follow_the_seed_and_stay_a_minority(task):
    generated = [row.content() for row in problems.generate(task, 100, 0)]
    assert generated != [row.content() for row in problems.generate(task, 100, 1)]
    assert (
        0 < sum(row.content() in generated for row in rows(task, "calibration")) <= len(rows(task, "calibration")) / 4
    )
    assert not any(row.content() in generated for row in rows(task, "scoring"))


def test_generated_sums_are_right():
    text = "\n".join(row.text for seed in range(20) for row in problems.generate("maths", 12, seed))
    sums = re.findall(r"(?<= )(\d+) ([-+*×]) (\d+) = \$?(\d+(?:,\d+)*)(?= |,|\.\s)", text)
    assert len(sums) > 100
    for a, sign, b, result in sums:
        assert {"+": int(a) + int(b), "-": int(a) - int(b)}.get(sign, int(a) * int(b)) == int(result.replace(",", ""))


def test_version_1_never_changes(encoder):
    """Once released, other text, problems or packing need a new version of the built-in mix."""
    drawn = [draw(encoder, 32, 256), draw(encoder, 999, 2048), scoring(None, encoder, samples=999, seq_len=2048)]
    assert [samples.record["sha256"][:16] for samples in drawn] == [
        "7ce9037af38a52dd",
        "dd10c8d399c45ac6",
        "1b7af31489a8dfa4",
    ]
