"""benchmarks/gpu_layer.py, at tiny widths on the CPU."""

from itertools import count

import pytest

from benchmarks import gpu_layer
from benchmarks.gpu_layer import MODELS, Cost, TimedFeed

TINY = ["--device", "cpu", "--shrink", "64"]


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Each reading is later by 18 s, and by 9 s for each sample."""
    readings = count()
    monkeypatch.setattr(TimedFeed, "_now", lambda feed: next(readings) * (18 + 9 * len(feed.batches)))


def rows(text):
    return [line.strip("| ").split(" | ") for line in text.splitlines() if "`" in line]


def test_only_the_layer_is_timed_and_the_hours_follow_from_it(capsys):
    assert gpu_layer.main([*TINY, "--only", "70B", "--samples", "1", "3", "--seq-len", "64"]) == 0
    printed = capsys.readouterr().out
    assert rows(printed) == [["70B", name, "27.0", "45.0", "0.40", "102.40", "102.80"] for name in ("`mse`", "`gptq`")]
    assert "not those of the real models" in printed


@pytest.mark.slow
def test_experts_with_too_few_tokens_for_gptq_fail_the_benchmark(capsys):
    assert gpu_layer.main([*TINY, "--only", "2.4T", "--samples", "1", "2", "--seq-len", "32"]) == 1
    printed = capsys.readouterr().out
    assert "gptq was skipped for a matrix: it saw too few tokens" in printed
    assert [row[-3:] for row in rows(printed)] == [["0.46", "14.72", "15.18"]] * 2


def test_a_gpus_share_has_an_eighth_of_the_experts_and_of_the_samples():
    model = MODELS["2.4T"]
    assert model.config["num_experts"] * model.gpus == 512
    assert sum(Cost.fitted((8, 64), (10.0, 36.0)).hours(model)) == pytest.approx(92 * 36 / 3600)
