"""With no data named, the request fits the model and the recipe, and its text comes from where there is enough."""

import json
import os
import socket
import threading

import datasets
import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub import constants

import quantize
from quantize import QuantizeError
from quantize.cli import main
from quantize.config.compose import run_settings
from quantize.config.data import DataSettings
from quantize.data.builtin import text
from quantize.formats.staging import StagingWriter
from quantize.runs.preparing.preparation import prepare
from tests.config.test_data import preset
from tests.conftest import NO_STATE
from tests.data.local_hub import lay_out, serve
from tests.headers import meta_shapes, save_headers
from tests.source.mock_hub import STALL, Hub

ASK_THE_HUB = huggingface_hub.dataset_info  # before `serve` replaces it
PRODUCTION = DataSettings(**preset("production"))
ONE_LAYER = {"num_hidden_layers": 1, "max_position_embeddings": 8192, "num_attention_heads": 8, "vocab_size": 512}
CONFIGS = {
    "smollm2": transformers.LlamaConfig(hidden_size=576, intermediate_size=1536, **ONE_LAYER),
    "1.7b": transformers.LlamaConfig(hidden_size=2048, intermediate_size=8192, **ONE_LAYER),
    "70b": transformers.LlamaConfig(hidden_size=8192, intermediate_size=28672, **ONE_LAYER),
    "granite": transformers.GraniteMoeConfig(
        hidden_size=1024, intermediate_size=512, num_local_experts=32, num_experts_per_tok=8, **ONE_LAYER
    ),
    "sparse": transformers.Qwen3MoeConfig(
        hidden_size=4096, num_experts=128, num_experts_per_tok=2, moe_intermediate_size=512, **ONE_LAYER
    ),
}


@pytest.fixture(scope="module")
def headers(tmp_path_factory):
    return {name: save_headers(tmp_path_factory.mktemp("m"), meta_shapes(c), c) for name, c in CONFIGS.items()}


def settled(source, *words):
    common = ["recipe=nvfp4", "recipe.calibrator=gptq", "recipe.serve=[]", "compute_dtype=float32"]
    return prepare(run_settings([f"model={source}", *common, *words])).settings


@pytest.mark.parametrize(
    ("name", "device", "calibrator", "tokens", "is_builtin"),
    [
        ("smollm2", "cpu", "best", 8192, True),
        ("granite", "cpu", "best", 8192, True),
        ("1.7b", "cpu", "gptq", 4 * 8192, True),
        ("70b", "cpu", "gptq", 4 * 28672, False),
        ("70b", "cpu", "max", 8192, True),
        ("sparse", "cpu", "max", 320 * 64, True),
        ("sparse", "cpu", "gptq", 2 * 4096 * 64, False),
        ("smollm2", "cuda", "gptq", 32 * 1536, True),
        ("granite", "cuda", "gptq", 16 * 1024 * 4, False),
        ("70b", "cuda", "gptq", 32 * 28672, False),
        ("70b", "cuda", "mse", 32768, True),
        ("sparse", "cuda", "gptq", 2**20, False),
    ],
)
def test_the_request_follows_the_widest_input_and_the_experts(
    headers, monkeypatch, name, device, calibrator, tokens, is_builtin
):
    monkeypatch.setattr("quantize.runs.preparing.preparation.pick_device", lambda _: torch.device(device))
    settings = settled(headers[name], f"recipe.calibrator={calibrator}")
    assert settings.calib.tokens == tokens
    assert settings.data.tasks == (DataSettings() if is_builtin else PRODUCTION).tasks


@pytest.mark.parametrize(
    ("word", "tasks", "samples"),
    [
        ("data=builtin", list(DataSettings().tasks), 448),
        ("data.tasks.prose=null", ["code", "maths", "chat", "languages"], 448),
        ("data.path=mine.txt", ["data"], 448),
        ("data=production", list(PRODUCTION.tasks), 448),
        ("calib.samples=3", list(DataSettings().tasks), 3),
    ],
)
def test_what_the_user_names_is_obeyed(headers, word, tasks, samples):
    settings = settled(headers["70b"], word)
    assert (list(settings.data.tasks), settings.calib.samples, settings.data.may_fall_back) == (tasks, samples, False)


def test_the_plan_names_the_mix_and_the_reason_without_asking_the_hub(headers, capsys, monkeypatch):
    monkeypatch.setattr("quantize.engine.cost.timing.throughput", lambda kind, compute: 1e9)
    assert main(["plan", f"model={headers['70b']}", "recipe=int4", "recipe.calibrator=gptq"]) == 0
    out = capsys.readouterr().out
    assert "114,688 tokens (448 samples of 256) of the hub's `production` mix" in out
    assert "too small for a matrix with 28,672 inputs" in out and "With no network" in out


@pytest.mark.parametrize(("named", "warnings"), [((), 0), (("data=builtin",), 1)])
def test_a_short_last_sample_is_no_cause_for_a_tip_about_the_default(model, capsys, monkeypatch, named, warnings):
    def drawn(samples, *more):
        assert (
            main(["data", f"model={model('llama')}", "calib.seq_len=64", f"calib.samples={samples}", *more, "--json"])
            == 0
        )
        return json.loads(capsys.readouterr().out)

    monkeypatch.setattr(text, "_read", lambda name, purpose, read=text._read: read(name, purpose)[:600])
    samples = drawn(10**4, "data=builtin")["tokens"] // 64
    found = drawn(samples, *named)
    assert found["tokens"] < samples * 64 and not found.get("fell_back") and len(found["warnings"]) == warnings


class Job:
    """A small run that the built-in text, which is cut short for the purpose, is too small for."""

    def __init__(self, source, folder, monkeypatch):
        self.source, self.out, self._patch = source, folder / "out", monkeypatch
        self.words = ["calib.samples=48", "calib.seq_len=64", "eval=none", "recipe.calibrator=max", *NO_STATE]
        for task in PRODUCTION.tasks.values():
            lay_out(folder / "hub", task)
        self.streamed = serve(folder / "hub", monkeypatch)
        monkeypatch.setattr(text, "_read", lambda name, purpose, read=text._read: read(name, purpose)[:300])
        monkeypatch.setattr("quantize.runs.workspace.reporting.write_report", lambda *_: None)

    def run(self, *more, online, out=None):
        self._patch.setattr(constants, "HF_HUB_OFFLINE", not online)
        return quantize.run("fp8", self.source, out=out or self.out, overrides=[*self.words, *more])

    def stop_after_a_layer(self, online):
        def fail(writer, matrix, *rest, store=StagingWriter.weight):
            if matrix.layer == 1:
                raise KeyboardInterrupt
            store(writer, matrix, *rest)

        with self._patch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(StagingWriter, "weight", fail)
            self.run(online=online)


@pytest.fixture
def job(model, tmp_path, monkeypatch):
    return Job(model("llama"), tmp_path, monkeypatch)


def fell_back(run):
    calibration = json.loads((run.checkpoint / "manifest.json").read_text())["calibration"]
    assert ("prose" in calibration["tasks"]) == calibration.get("fell_back", False)
    return "prose" in calibration["tasks"]


def test_with_the_network_a_run_says_so_first_and_gets_all_that_it_asks_for(job, caplog):
    done = job.run(online=True)
    assert not fell_back(done) and done.manifest["calibration"]["tokens"] == 48 * 64
    assert caplog.text.index("of the hub's `production` mix") < caplog.text.index("Calibrating and quantizing")
    assert job.run(online=False).manifest == done.manifest


def test_without_it_a_run_goes_on_says_the_cost_and_is_not_redone_unasked(job, tmp_path, capsys):
    done = job.run(online=False)
    (note,) = (note for note in done.manifest["warnings"] if "built-in" in note)
    assert fell_back(done) and not job.streamed and "HF_HUB_OFFLINE" in note and "higher KL" in note
    assert f"{done.manifest['calibration']['tokens']:,} tokens" in note and "of the 3,072" in note
    assert "stood in for" in (done.checkpoint / "README.md").read_text()

    assert job.run(online=True).manifest == done.manifest
    assert main(["reproduce", str(job.out), f"out={tmp_path / 'again'}"]) == 0 and not job.streamed
    with pytest.raises(QuantizeError, match="other settings"):
        job.run("data=production", online=True)
    assert not fell_back(job.run("overwrite=true", online=True))


def test_the_offline_switch_of_datasets_is_obeyed_too(job, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda *_, **__: pytest.fail("The hub was asked."))
    done = job.run(online=True)
    assert fell_back(done) and not job.streamed and "HF_DATASETS_OFFLINE is set" in str(done.manifest["warnings"])


def test_that_switch_keeps_this_suite_and_its_child_processes_from_the_hubs_data():
    assert os.environ["HF_DATASETS_OFFLINE"] == "1" and datasets.config.HF_HUB_OFFLINE


def test_a_set_that_fails_after_the_hub_has_answered_gives_way_too(job, monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: (job.out / "absent").read_bytes())
    assert fell_back(job.run(online=True))
    with pytest.raises(QuantizeError, match="Cannot read the dataset"):
        job.run("data=production", "overwrite=true", online=True)


def test_a_run_that_began_without_the_network_ends_as_it_began(job, tmp_path):
    job.stop_after_a_layer(online=False)
    resumed, unbroken = job.run(online=True), job.run(online=False, out=tmp_path / "whole")
    assert resumed.manifest["resumed_layers"] == 1 and fell_back(resumed) and not job.streamed
    assert resumed.manifest["files"] == unbroken.manifest["files"]


def test_a_run_that_began_with_the_network_keeps_its_layers_until_that_is_back(job):
    job.stop_after_a_layer(online=True)
    with pytest.raises(QuantizeError, match=r"unfinished run on the hub's.*overwrite=true"):
        job.run(online=False)
    resumed = job.run(online=True)
    assert resumed.manifest["resumed_layers"] == 1 and not fell_back(resumed)


def test_overwrite_starts_such_a_run_again_on_the_builtin_text(job):
    job.stop_after_a_layer(online=True)
    again = job.run("overwrite=true", online=False)
    assert again.manifest["resumed_layers"] == 0 and fell_back(again)


@pytest.mark.parametrize("answer", ["refused", STALL, (503, {}), (404, {})])
def test_a_hub_that_is_out_of_reach_is_asked_only_once(job, answer, tmp_path, monkeypatch, capsys):
    with Hub(tmp_path) as hub, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}" if answer == "refused" else hub.url
        hub.faults["GET", "/api/datasets/"] = [answer] * 9
        monkeypatch.setattr(huggingface_hub, "dataset_info", ASK_THE_HUB)
        monkeypatch.setattr(ASK_THE_HUB.__self__, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("quantize.data.readers.hub._SECONDS_TO_ANSWER", 0.2 if answer == STALL else 60)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        huggingface_hub.close_session()
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            status = main(["data", f"model={job.source}", *job.words[:2], "--json"])
        finally:
            hub.closing.set()
            hub.shutdown()
            huggingface_hub.close_session()
    assert status == 0 and json.loads(capsys.readouterr().out)["fell_back"]
    assert len(hub.requests) <= (answer != "refused") and not job.streamed
