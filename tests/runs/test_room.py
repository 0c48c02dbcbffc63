"""What `plan` says of time and memory, and the refusal of a run that cannot fit."""

import json
import re

import pytest
import torch

from quantize import QuantizeError
from quantize.cli import main
from quantize.config.compose import run_settings
from quantize.engine.cost.footprint import estimate
from quantize.engine.cost.operations import FLOAT32, FORWARD, MOMENTS, ROUGH, count_operations
from quantize.runs.preparing.memory_fit import peak_bytes
from quantize.runs.preparing.preparation import prepare
from quantize.runs.workspace import machine as resources
from tests.conftest import NO_STATE, simply
from tests.counts import Operations

DATA = ("calib.samples=8", "calib.seq_len=256", "recipe.serve=[]", "eval=none", *NO_STATE)


def job(source, *overrides):
    return prepare(run_settings([f"model={source}", "recipe=nvfp4", *DATA, *simply("nvfp4", *overrides)]))


def need(source, *overrides):
    """With no activations in memory."""
    found = job(source, *overrides)
    return peak_bytes(found.plan, found.settings, 0, 1)


@pytest.fixture
def free(monkeypatch):
    return lambda amount: monkeypatch.setattr(resources, "_free_on_host", lambda: int(amount))


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
@pytest.mark.parametrize("calibrator", ["mse", "awq", "hessian", "gptq", "best"])
@pytest.mark.slow
def test_the_counted_products_are_those_that_a_run_does(model, run, family, calibrator):
    source, chosen = model(family, hidden_size=256, intermediate_size=256), f"recipe.calibrator={calibrator}"
    planned = job(source, chosen)
    work = count_operations(planned.plan, planned.settings)["calibrate"]
    with Operations() as done:
        run("nvfp4", source, *DATA, chosen)
    assert 0.6 < sum(work.get(kind, 0) for kind in (FORWARD, MOMENTS, FLOAT32, ROUGH)) / done.count < 1.4


def test_the_time_is_the_work_over_the_rates(model, monkeypatch, capsys):
    monkeypatch.setattr(
        "quantize.engine.cost.timing.throughput", lambda kind, compute: 1e5 if kind == FORWARD else float("inf")
    )
    arguments = ["plan", f"model={model('llama')}", "recipe=nvfp4", "recipe.calibrator=max", *DATA]
    planned = job(model("llama"))
    expected = count_operations(planned.plan, planned.settings)["calibrate"][FORWARD] / 1e5
    assert main([*arguments, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["estimates"]["seconds"] == {"calibrate": expected, "write": 0}
    assert main(arguments) == 0
    assert f"about {expected / 3600:.1f} h on this device" in capsys.readouterr().out


@pytest.mark.parametrize(
    "settings",
    [
        ("recipe=nvfp4", "recipe.calibrator=[awq,gptq]"),
        ("recipe=nvfp4", "recipe.calibrator=best"),
        ("recipe=fp8",),
        ("recipe=mxfp8",),
        ("recipe=int4", "recipe.calibrator=hessian"),
        ("recipe=auto",),
    ],
)
def test_every_kind_of_work_has_a_rate(model, monkeypatch, settings):
    monkeypatch.setattr("quantize.engine.cost.timing._SIDE", {"cpu": 128})
    seconds = prepare(run_settings([f"model={model('llama')}", "recipe.serve=[]", *settings])).estimate_seconds()
    assert list(seconds) == ["calibrate", "write", "score"] and all(0 < one < float("inf") for one in seconds.values())


def test_the_default_limit_leaves_room_for_the_rest_of_the_run(model, free):
    fixed = need(model("llama"))
    free(fixed + 1000)
    tight = job(model("llama"))
    assert tight.activation_limit == 1000 and tight.check_memory() == []


@pytest.mark.parametrize(
    ("given", "share", "named"),
    [(("memory_limit=1GB", "calib.samples=512"), 2, "memory_limit"), ((), 0.5, "calib.batch_size")],
)
def test_a_run_that_cannot_fit_is_refused_with_a_setting_that_does(model, run, free, given, share, named):
    source = model("llama")
    free(share * need(source))
    with pytest.raises(QuantizeError, match="The run needs about") as refusal:
        run("nvfp4", source, *DATA, *given)
    advice = re.search(r"It would fit with (.*)\.$", str(refusal.value))[1].split()
    assert [setting.partition("=")[0] for setting in advice] == [named]
    assert job(source, *given, *advice).check_memory() == []


def test_a_run_near_the_limit_is_warned_of_and_a_plan_is_never_refused(model, run, free, capsys):
    free(need(model("llama")) / 1.1)
    assert any("may not fit" in note for note in run("nvfp4", model("llama"), *DATA).metrics["warnings"])
    free(1000)
    assert main(["plan", f"model={model('llama')}", "recipe=nvfp4", *DATA, "recipe.calibrator=gptq"]) == 0
    assert "would be refused" in (printed := capsys.readouterr().out) and "recipe.calibrator=mse" in printed


def test_a_jobs_limit_counts_where_it_is_less_than_the_machines(tmp_path, monkeypatch):
    for group, limit in (("job", "5000"), ("job/step", "max")):
        (tmp_path / group).mkdir()
        (tmp_path / group / "memory.max").write_text(f"{limit}\n")
        (tmp_path / group / "memory.stat").write_text("anon 1200\nfile 3000\n")
    (tmp_path / "own").write_text("0::/job/step\n")
    monkeypatch.setattr(resources, "_OWN_GROUP", tmp_path / "own")
    monkeypatch.setattr(resources, "_GROUPS", tmp_path)
    assert resources.free_memory(torch.device("cpu")) == 3800


@pytest.mark.parametrize("extra", ["export.state=true", "export.summary=true"])
def test_modelopt_counts_in_the_process_but_not_against_the_device(model, extra):
    jobs = job(model("llama")), job(model("llama"), extra)
    without, with_it = (estimate(one.plan, one.settings, 0).memory for one in jobs)
    assert with_it - without > 150e6  # importing it takes about 190 MB
    assert need(model("llama"), extra) == need(model("llama"))


def test_the_plan_counts_gate_and_up_again_where_their_output_has_no_room(model):
    planned = job(model("llama", intermediate_size=448), "recipe.calibrator=gptq")
    roomy, tight = (count_operations(planned.plan, planned.settings, limit)["calibrate"] for limit in (2**40, 0))
    gate_and_up, layer = 2 * 448 * 128, (2 * 128 + 2 * 64 + 3 * 448) * 128
    assert tight[FORWARD] / roomy[FORWARD] == pytest.approx((2 + gate_and_up / layer) / 2)
