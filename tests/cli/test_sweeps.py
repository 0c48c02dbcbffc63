"""Sweeps, in this process and through Hydra's launchers."""

import csv
import os
import sys
from pathlib import Path

import pytest

from quantize.cli import main
from quantize.runs import running, sweeping
from quantize.runs.workspace.machine import peak_memory, reset_peak_memory
from tests.conftest import NO_STATE, SMALL

SCORED = ("eval=quick", "eval.seq_len=16", "eval.fixtures=false")


@pytest.fixture
def sweep(capfd, tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.setattr("quantize.runs.workspace.reporting.write_report", lambda *args: None)

    def call(*words):
        settings = [word for word in (*SMALL, *NO_STATE) if word != "eval=none" or "eval=quick" not in words]
        return main(["-m", f"model={model('llama')}", "out=all", *settings, *words]), *capfd.readouterr()

    return call


def rows(tmp_path):
    with (tmp_path / "all/comparison.csv").open(newline="") as file:
        return {row["run"]: row for row in csv.DictReader(file)}


def stamps(tmp_path):
    return {path: path.stat().st_mtime_ns for path in tmp_path.glob("all/*/checkpoint/*")}


def test_any_failure_spares_the_rest_and_a_second_sweep_does_only_that(sweep, tmp_path, monkeypatch):
    def failing(job, *rest):
        if job.settings.recipe_name == "mxfp8":
            raise SystemExit(0) if job.settings.seed else RuntimeError("out of memory")
        return running.begin(job, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(sweeping, "begin", failing)
        status, out, log = sweep("recipe=mxfp8,nvfp4_w4a16", "recipe.calibrator=max", "seed=0,1", *SCORED)
    failure = "recipe=mxfp8 seed=0 failed: RuntimeError: out of memory"
    assert "recipe=mxfp8 seed=1 failed: SystemExit" in out
    assert status == 1 and failure in out and "Traceback" in log and len(rows(tmp_path)) == 1
    assert failure in (tmp_path / "all/report.html").read_text()

    before = stamps(tmp_path)
    status, out, log = sweep("recipe=mxfp8,nvfp4_w4a16", "recipe.calibrator=max", *SCORED)
    assert status == 0 and before.items() < stamps(tmp_path).items() and log.count("Scoring: done") == 1
    assert [row["pareto"] for row in rows(tmp_path).values()] == ["True", "True"] and "2 of 2 scored" in out
    assert not list(tmp_path.glob("all/.sweep*"))

    ending = rows(tmp_path)
    assert main(["compare", "all"]) == 0 and rows(tmp_path) == ending


@pytest.mark.parametrize(
    ("words", "refused"),
    [
        (["recipe=mxfp8,nvfp4_moe"], "recipe=nvfp4_moe"),  # the model has no experts
        (["recipe=fp8", "recipe.calibrator=max,mxa"], "recipe.calibrator=mxa"),
        (["recipe=fp8", "data=builtin,empty.txt"], "data=empty"),
        (["recipe=mxfp8", *SCORED, "eval.data=text.txt,absent.txt"], "absent.txt"),
        (["recipe=mxfp8,nvfp4_moe", "hydra/launcher=slurm", "device=cuda"], "recipe=nvfp4_moe"),
    ],
)
def test_a_sweep_with_an_invalid_run_starts_none(sweep, tmp_path, words, refused):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "text.txt").write_text("Tides follow the moon. " * 20)
    status, _, log = sweep(*words)
    assert status == 2 and "1 of the sweep's 2" in log and refused in log and not (tmp_path / "all").exists()


def test_a_sweep_compares_only_its_own_runs(sweep, tmp_path):
    sweep("recipe=mxfp8")
    sweep("recipe=nvfp4_w4a16", "recipe.calibrator=max,mse")
    assert sorted(rows(tmp_path)) == ["nvfp4_w4a16 calibrator=max", "nvfp4_w4a16 calibrator=mse"]


def test_a_sweep_that_would_replace_a_users_page_does_not_start(sweep, tmp_path):
    (tmp_path / "all").mkdir()
    (tmp_path / "all/report.html").write_text("mine")
    status, _, log = sweep("recipe=mxfp8")
    assert status == 2 and "would replace" in log and len(list((tmp_path / "all").iterdir())) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset a process's peak")
def test_a_run_is_not_charged_with_an_earlier_peak(sweep, tmp_path):
    reset_peak_memory()
    floor = peak_memory()
    bytearray(b"x") * 300_000_000
    if peak_memory() < floor + 2e8:
        pytest.skip("the peak that this process inherited hides its own")
    earlier = peak_memory()
    sweep("recipe=mxfp8")
    assert int(rows(tmp_path)["mxfp8"]["peak_memory_bytes"]) < earlier


@pytest.mark.slow
def test_joblib_runs_a_sweep_in_other_processes(sweep, tmp_path, monkeypatch):
    loky = pytest.importorskip("joblib.externals.loky")
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    monkeypatch.setattr("quantize.runs.passing.quantize_together", None)  # no run can succeed in this process
    (tmp_path / "mine.yaml").write_text("extends: mxfp8")
    try:
        status, _, _ = sweep(
            "recipe=fp8,mine.yaml", "recipe.calibrator=max", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"
        )
    finally:
        loky.get_reusable_executor(reuse=True).shutdown()
    assert status == 0 and sorted(rows(tmp_path)) == ["fp8", "mine"]
    assert len(list(tmp_path.glob("all/*/report.html"))) == 2


@pytest.mark.slow
def test_submitit_runs_a_sweep_in_its_local_mode(sweep, tmp_path):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    status, _, _ = sweep("recipe=mxfp8", "hydra/launcher=submitit_local")
    (log,) = tmp_path.glob("all/.submitit/*/*_log.out")
    assert status == 0 and list(rows(tmp_path)) == ["mxfp8"] and "Checks    passed" in log.read_text()


def test_the_slurm_preset_reaches_sbatch_and_a_refusal_is_an_error(sweep, tmp_path, monkeypatch):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    (tmp_path / "bin").mkdir()
    for program in ("sbatch", "srun"):
        (tmp_path / "bin" / program).write_text('#!/bin/sh\ncp "$1" script.sh\necho "no such partition" >&2\nexit 1\n')
        (tmp_path / "bin" / program).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    status, _, log = sweep("recipe=mxfp8,fp8", "hydra/launcher=slurm", "hydra.launcher.partition=big")
    script = (tmp_path / "script.sh").read_text()
    assert all(f"#SBATCH --{line}\n" in script for line in ("partition=big", "gpus-per-node=1", "array=0-1%2"))
    assert status == 1 and "The launcher failed" in log and "no such partition" in log
