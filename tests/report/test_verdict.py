"""What a reader who has not seen the manual is told first."""

import re
import shlex
from pathlib import Path

import pytest

from quantize.evaluation.fixture_prompts import FIXTURES
from quantize.planning.advice import measured
from quantize.report import facts, verdict
from quantize.report.card import write_card
from quantize.report.evidence import difference_cells
from quantize.report.summary import print_eval, print_run
from quantize.runs.scoring import scorer
from quantize.source.licence import Licence
from tests.report import records
from tests.report.records import STORED


def scored(kl, *failures, text="a", **more):
    """Return a run's records. `failures` are the verdicts of its first test prompts, and the rest pass."""
    manifest, metrics, _ = records.read(STORED / "modelopt")
    verdicts = dict(zip((fixture.id for fixture in FIXTURES), [*failures, *["passed"] * 8], strict=False))
    return records.typed(manifest, metrics | {"eval": records.scores(kl, text=text) | {"fixtures": verdicts} | more})


@pytest.fixture
def summary(capsys):
    def printed(manifest, metrics):
        print_run(Path("run/checkpoint"), manifest, metrics)
        return capsys.readouterr().out

    return printed


@pytest.mark.parametrize(
    ("kl", "failures", "start"),
    [
        (0.0, [], "Very good: "),
        (0.029, ["source_fails_too"] * 5, "Very good: "),
        (0.03, [], "Good: "),
        (0.2, [], "Fair: "),
        (0.48, [], "Poor: it differs much"),
        (0.001, ["regression"], "Good: it answers 1 of 8 test prompts worse"),
        (0.001, ["regression"] * 2, "Fair: it answers 2 of 8"),
        (0.001, ["regression"] * 4, "Poor: it answers 4 of 8"),
        (0.05, ["regression"], "Good: it answers 1 of 8"),
        (0.2, ["regression"], "Fair: it differs noticeably"),
    ],
)
def test_the_grade_comes_first_and_is_the_worse_of_the_kls_and_the_prompts(summary, tmp_path, kl, failures, start):
    manifest, metrics = scored(kl, *failures)
    lines = [line for line in summary(manifest, metrics).splitlines() if line]
    assert lines[1].startswith(f"Result    {start}")
    assert ("only the source passes" in lines[4]) == ("regression" in failures)
    write_card(tmp_path, manifest, metrics, Licence())
    assert f"\n{start}" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize(("broken", "word"), [(0, "Very good"), (1, "Good"), (4, "Fair"), (5, "Poor")])
def test_the_users_own_prompts_count_by_their_share(broken, word):
    verdicts = (["implausible", "regression"] * 3)[:broken] + ["differs"] * (16 - broken)
    scoring = scored(0.001, prompts=[{"verdict": one} for one in verdicts])[1].eval
    assert verdict.headline(scoring).startswith(f"{word}: ") and f"{broken} of 16" in verdict.grounds(scoring)[-1]


@pytest.mark.parametrize("text", ["a", "b"], ids=["the same text", "other text"])
def test_scoring_again_without_the_test_prompts_does_not_forget_the_broken_ones(summary, text):
    manifest, metrics = scored(0.001, *["regression"] * 3)
    again = metrics.with_scoring(scored(0.001, text=text, fixtures={})[1].eval)
    assert "Result    Poor: it answers 3 of 8" in summary(manifest, again)


def test_there_is_no_grade_without_a_kl_that_passes(summary):
    manifest, good = scored(0.001)
    ruined = scored(3.0, text="b")[1]
    for metrics, said in [
        (good.replace(eval=None), "Not scored"),
        (scored(None)[1], "Failed."),
        (ruined, "Failed."),
        (ruined.with_scoring(good.eval), "Failed."),
        (good.replace(eval=good.eval.judged(1e-6)), "Failed."),
    ]:
        out = summary(manifest, metrics)
        assert f"Result    {said}" in out and not any(f"{grade.word}:" in out for grade in verdict.GRADES)


def test_weak_evidence_is_named_beside_the_grade(monkeypatch):
    scoring = scored(0.001)[1].eval
    monkeypatch.setattr(scorer.data, "overlap", lambda *_: 0.5)
    weak = scoring.replace(fixtures={}, scores=scoring.scores.replace(tokens=90))
    weak = weak.noting(*scorer.overlap_warnings(object(), object()))
    for words in ("only 90 tokens", "flatters", "were not run"):
        assert [words in " ".join(verdict.grounds(one)) for one in (scoring, weak)] == [False, True]


def test_the_checkpoint_is_placed_among_measured_formats(summary):
    known = measured()
    assert verdict.KNOWN_FORMATS.keys() <= known.keys()
    kl = (known["fp8_dynamic"]["kl"] + known["int4"]["kl"]) / 2
    manifest, metrics = scored(kl)
    out = summary(manifest.replace(recipe_name="nvfp4_moe"), metrics)
    places = [out.index(words) for words in ("Result", "FP8 ", ">  this checkpoint", "INT4", "small models", "Size")]
    assert places == sorted(places)
    (row,) = (line for line in out.splitlines() if "nvfp4_moe, as shipped" in line)
    assert row.split()[-2:] == [known["nvfp4_moe"]["model"].split("/")[1], f"{known['nvfp4_moe']['kl']:.4f}"]


def test_eval_leads_with_the_grade_and_names_the_broken_prompts_in_words(capsys):
    print_eval(scored(0.05, "source_fails_too", "passed", "passed", "regression")[1].eval)
    out = capsys.readouterr().out
    assert out.strip().startswith("Result    Good") and "fixture" not in out.lower() and "regression" not in out
    assert "6 of 8 passed; 1 that only the source passes (arithmetic in Spanish); 1 that the source fails too" in out


def test_an_override_has_a_line_of_its_own_however_narrow_the_terminal(summary, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setenv("FORCE_COLOR", "1")
    override = "recipe.rules.more={names:[" + ",".join(f"matrix_{at}" for at in range(30)) + "],scheme:fp8}"
    remedy = {"override": override, "gain": 0.25, "is_upper_bound": False, "bytes": 2 * 10**6}
    losses = {"tokens": 9, "estimated_kl": 0.2, "groups": [], "remedies": [remedy]}
    lines = summary(*scored(0.2, losses=losses)).splitlines()
    (at,) = (at for at, line in enumerate(lines) if "matrix_" in line)
    assert shlex.split(lines[at]) == [override]
    assert "2.00 MB more" in lines[at - 1] and "about 0.1500 nats (25% lower)" in lines[at - 1]


def test_no_columns_title_is_broken_within_a_word_in_80_columns(summary, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("FORCE_COLOR", "1")
    shown = re.sub(r"\x1b\[\d+m", "", summary(*scored(0.2))).partition("Scored on")[2].partition("\nprose")[0]
    assert sorted(shown.partition("\n")[2].split()) == sorted(" ".join(facts.SCORE_HEADER).split())


@pytest.mark.parametrize(
    ("figures", "cells"),
    [
        ((-0.02, -0.03, -0.01), ("-0.0200", "-0.0300 to -0.0100")),
        ((0.01, -0.005, 0.025), ("+0.0100", "-0.0050 to +0.0250")),
        ((-3e-5, -5e-5, -2e-5), ("-0.00003", "-0.00005 to -0.00002")),
        ((0.5, None, None), ("+0.5000", "n/a")),
    ],
)
def test_a_difference_and_its_interval_have_one_sign_and_never_round_to_nothing(figures, cells):
    assert difference_cells(dict(zip(("mean", "low", "high"), figures, strict=True))) == cells


def test_a_time_has_its_units():
    assert [facts.duration(seconds) for seconds in (4.4, 59.7, 311, 7380)] == [
        "4 s",
        "1 min 0 s",
        "5 min 11 s",
        "2 h 3 min",
    ]
