"""A run's report, and how it and the card are kept up to date."""

import shutil

import numpy as np
import pytest
from torch import nn

import quantize
from quantize.cli import main
from quantize.report import charts, grids
from quantize.report.run_page import write_report
from quantize.report.summary import print_run
from tests.conftest import NO_STATE, SMALL
from tests.report import records
from tests.report.records import STORED

SCORE = ("eval.seq_len=16", "eval.fixtures=false")


def page(folder):
    return (folder / "report.html").read_text("utf-8")


@pytest.fixture
def undrawn(monkeypatch):
    for chart in ("error_map", "routing_maps", "range_lines", "run_scores"):
        monkeypatch.setattr(charts, chart, lambda *args: "data:,")


def test_a_run_writes_both_and_eval_refreshes_them(model, tmp_path):
    done = quantize.run("nvfp4_moe", model("granitemoe"), out=tmp_path, overrides=[*SMALL, *NO_STATE])
    card = done.checkpoint / "README.md"
    assert "It has not been scored" in page(tmp_path) and "It has not been scored" in card.read_text()
    assert page(tmp_path).count("<img") == 3 and "README.md" not in done.manifest["files"]

    routing = grids.routing(done.records.manifest)  # every token goes to two experts in each layer
    used = [task["tokens"]["used"] for task in done.manifest["calibration"]["tasks"].values()]
    assert routing.tokens.sum(2).tolist() == [[2 * count] * 2 for count in used]

    assert main(["eval", str(tmp_path), *SCORE]) == 0
    kl = f"{records.read(tmp_path)[1]['eval']['scores']['kl']:.4f}"
    assert kl in page(tmp_path) and kl in card.read_text() and quantize.verify(tmp_path).ok


def test_a_stored_run_gains_both_and_edits_are_kept(tmp_path, undrawn, capsys):
    run = shutil.copytree(STORED / "modelopt", tmp_path / "run")
    score = ["eval", str(run), f"model={STORED / 'source'}", *SCORE]
    assert main(score) == 0 and "Checks passed" in page(run)
    # Unless they count as the run's own, overwrite=true refuses the folder.
    quantize.run("mxfp8", STORED / "source", out=run, overrides=[*SMALL, *NO_STATE, "overwrite=true"])

    mine = {run / "report.html": "mine", run / "checkpoint/README.md": "A line of mine.\n"}
    mine[run / "checkpoint/README.md"] += (run / "checkpoint/README.md").read_text()
    for path, text in mine.items():
        path.write_text(text)
    assert main(score) == 0 and capsys.readouterr().err.count("left alone") == 2
    assert {path: path.read_text() for path in mine} == mine and quantize.verify(run).ok


@pytest.mark.parametrize("export", ["modelopt", "compressed_tensors", "mlx", "sinq", "state_dict"])
def test_every_stored_run_has_a_report(export, tmp_path, undrawn):
    manifest, *rest = records.typed(*records.read(STORED / export))
    write_report(tmp_path, manifest, *rest)
    assert f"in the {export} format" in page(tmp_path)
    assert ("needs no calibration data" in page(tmp_path)) == (manifest.calibration is None)


def test_a_custom_model_with_no_layers_has_both(tmp_path):
    done = quantize.run(
        "nvfp4_w4a16", nn.Sequential(nn.Linear(32, 32)), out=tmp_path, overrides=["recipe.calibrator=mse"]
    )
    assert "A custom model is not scored" in page(tmp_path) and page(tmp_path).count("<img") == 1
    assert "into=model" in (done.checkpoint / "README.md").read_text()


def test_a_report_that_fails_withholds_nothing(model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(charts, "error_map", lambda grid: 1 / 0)
    done = quantize.run("mxfp8", model("llama"), out=tmp_path, overrides=[*SMALL, *NO_STATE])
    assert done.checkpoint.is_dir() and "report.html was not written (ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(
    ("kl", "max_kl", "verdict"),
    [(0.05, None, "Good: it stays close"), (0.05, 0.01, "above eval.max_kl=0.01"), (None, None, "not finite")],
)
def test_the_verdict_follows_the_scores(kl, max_kl, verdict, tmp_path, undrawn):
    manifest, metrics, validation = records.read(STORED / "modelopt")
    manifest, metrics = records.typed(manifest, metrics | {"eval": records.scores(kl)})
    write_report(tmp_path, manifest, metrics.with_scoring(metrics.eval.judged(max_kl)), validation)
    assert verdict in page(tmp_path).partition("</h2>")[0]


def test_each_matrix_lands_in_its_cell():
    manifest, metrics, _ = records.read(STORED / "modelopt")
    up = manifest["modules"]["model.layers.0.mlp.up_proj"]
    manifest["modules"] |= {
        "model.layers.10.mlp.up_proj": up | {"layer": 10, "error": 0.5},
        "model.layers.2.mlp.up_proj": up | {"layer": 2, "error": 0.25},
        "visual.blocks.0.mlp.up_proj": up | {"part": "vision", "error": 0.75},
    }
    manifest, _ = records.typed(manifest, metrics)
    schemes, ranges = grids.errors(manifest), grids.ranges(manifest)
    errors = schemes["nvfp4"]
    assert errors.layers == ["0", "2", "10", "vision 0"]
    assert errors.values[errors.rows.index("mlp: up_proj")].tolist() == [up["error"], 0.25, 0.5, 0.75]
    assert np.isnan(schemes["fp8"].values).tolist() == [[False, True, True, True]] * 4
    assert ranges.values[ranges.rows.index("attention: k_proj, q_proj, v_proj"), 0] == pytest.approx(3.4515831)


def test_92_layers_of_512_experts_make_a_small_page(tmp_path):
    write_report(tmp_path, *records.typed(*records.moe(92, 512, ["prose", "code", "maths", "chat", "languages"])))
    assert (tmp_path / "report.html").stat().st_size < 600_000
    assert page(tmp_path).count(f"{92 * 511:,} of {92 * 512:,}") == 5


@pytest.mark.parametrize("resumed", [0, 7])
def test_the_summary_tells_of_resumed_layers(resumed, capsys, tmp_path):
    manifest, metrics, _ = records.read(STORED / "modelopt")
    print_run(tmp_path / "checkpoint", *records.typed(manifest | {"resumed_layers": resumed}, metrics))
    assert (f"Resumed   {resumed} layers" in capsys.readouterr().out) == bool(resumed)
