"""Reading a model from the hub, when it is busy, refuses, or is out of reach."""

import hashlib
import shutil
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import close_session, constants

import quantize
from quantize import QuantizeError
from quantize.runs.sweeping import execute_sweep
from quantize.source.files import locate
from quantize.source.hub import download, require_as_published
from tests.runs.test_integrity import flip
from tests.runs.test_reading import SCORED
from tests.runs.test_sweeping import GPTQ, NO_DATA, RANGES, outcome, settings_of
from tests.source.mock_hub import COMMIT, MODEL, STALL, Hub
from tests.source.test_lora import train

STORED = Path(__file__).parents[1] / "stored/v1"
SHARD = "model.safetensors"
BUSY = (429, {"RateLimit": '"resolvers";r=0;t=55', "RateLimit-Policy": '"fixed window";"resolvers";q=3000;w=300'})
DOWN = (503, {})
GATED = (403, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Your request to access this model awaits review."})


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    with Hub(model("llama")) as server:
        server.waits = []
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        clock = SimpleNamespace(**vars(time) | {"sleep": server.waits.append})
        monkeypatch.setattr("huggingface_hub.utils._http.time", clock)
        monkeypatch.setattr("quantize.source.hub.time", clock)
        close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.closing.set()
        server.shutdown()
    close_session()


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_plan_fetches_headers_and_no_weights(hub, is_mirror, tmp_path):
    hub.lists_sizes = hub.honours_ranges = not is_mirror
    assert quantize.plan("fp8", MODEL).output_bytes == quantize.plan("fp8", hub.folder).output_bytes
    assert [span for method, path, span in hub.requests if method == "GET" and SHARD in path] == ["bytes=0-262143"]
    assert not list(tmp_path.rglob(SHARD))
    assert locate(MODEL).head(SHARD, 100) == (hub.folder / SHARD).read_bytes()[:100]


@pytest.mark.parametrize(
    ("request_", "then"),
    [(("GET", "/api/models"), DOWN), (("HEAD", SHARD), DOWN), (("GET", SHARD), DOWN), (("GET", "config.json"), BUSY)],
)
def test_a_busy_hub_is_asked_again_after_the_wait_that_it_names(hub, request_, then):
    hub.lists_sizes, hub.faults = False, {request_: [BUSY, then]}
    assert quantize.plan("fp8", MODEL).output_bytes == quantize.plan("fp8", hub.folder).output_bytes
    assert len(hub.waits) == 2 and hub.waits[0] >= 55


def test_a_download_outlasts_a_server_error(hub):
    hub.faults = {("GET", SHARD): [DOWN, (500, {})]}
    assert download(MODEL, SHARD, None).read_bytes() == (hub.folder / SHARD).read_bytes()
    assert hub.waits == [1, 2]


@pytest.mark.parametrize(("method", "fault", "waits"), [("GET", DOWN, 5), ("HEAD", DOWN, 5), ("GET", GATED, 0)])
def test_a_download_that_keeps_failing_is_given_up(hub, method, fault, waits):
    hub.faults = {(method, SHARD): [fault] * 99}
    with pytest.raises(QuantizeError, match=f"{SHARD} of {MODEL} .*{fault[0]}"):
        download(MODEL, SHARD, None)
    assert len(hub.waits) == waits


def test_a_read_that_stalls_is_given_up(hub, monkeypatch):
    files = locate(MODEL)
    hub.faults = {("GET", SHARD): [STALL] * 99}
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.05)
    with pytest.raises(QuantizeError, match=f"{SHARD} of {MODEL} .*Timeout"):
        files.head(SHARD, 100)
    assert len(hub.waits) == 5


@pytest.mark.parametrize("request_", [("GET", "/api/models"), ("HEAD", "config.json"), ("GET", SHARD)])
@pytest.mark.parametrize(
    ("fault", "message"),
    [(GATED, "awaits review.*hf auth login"), (BUSY, r"Retry after 55 seconds.*Try again later\.$")],
)
def test_the_hubs_own_explanation_is_kept(hub, request_, fault, message, tmp_path, monkeypatch):
    hub.faults = {request_: [fault] * 99}
    (tmp_path / "owner").mkdir()  # a local folder with the owner's name hides nothing
    monkeypatch.chdir(tmp_path)
    with pytest.raises(QuantizeError, match=message):
        quantize.plan("fp8", MODEL)


def test_a_mistyped_folder_gets_a_suggestion_beside_the_hubs_answer(hub, tmp_path, monkeypatch):
    (tmp_path / "models/llama").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(QuantizeError, match=r"no folder models/lama. Did you mean llama\?.*No such repository"):
        locate("models/lama")


@pytest.mark.parametrize("revision", [(), ("revision=v1",), (f"revision={COMMIT}",)])
@pytest.mark.slow
def test_a_model_that_was_run_once_runs_offline_from_the_cache(hub, run, revision, monkeypatch):
    options = [*revision, "eval=quick", "eval.seq_len=16", "eval.fixtures=false"]
    online = run("nvfp4", MODEL, *options)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    offline = run("nvfp4", MODEL, *options)
    assert offline.manifest == online.manifest and offline.metrics["eval"] == online.metrics["eval"]
    assert offline.manifest["source"]["revision"] == COMMIT and not hub.requests


@pytest.mark.parametrize(("file", "keep_source"), [(SHARD, "true"), (SHARD, "false"), ("tokenizer.json", "true")])
def test_a_damaged_file_in_the_cache_is_refused_until_it_is_deleted(hub, run, file, keep_source):
    blob = download(MODEL, file, None).resolve()
    content = bytearray(blob.read_bytes())
    content[-4] ^= 1
    blob.chmod(0o644)
    blob.write_bytes(content)
    with pytest.raises(QuantizeError, match=f"{file} is damaged or was edited.*Delete {blob}"):
        run("nvfp4_w4a16", MODEL, f"keep_source={keep_source}")
    blob.unlink()
    done = run("nvfp4_w4a16", MODEL, f"keep_source={keep_source}")
    assert done.manifest["source"]["files"][SHARD] == hashlib.sha256((hub.folder / SHARD).read_bytes()).hexdigest()


def test_a_small_file_is_held_against_gits_hash_of_it(tmp_path):
    blob = tmp_path / "blobs/ce013625030ba8dba906f756967f9e9ca394464a"  # echo hello | git hash-object --stdin
    blob.parent.mkdir()
    blob.write_bytes(b"hello\n")
    (link := tmp_path / "config.json").symlink_to(blob)
    require_as_published(link, "")
    blob.write_bytes(b"jello\n")
    with pytest.raises(QuantizeError, match="damaged or was edited"):
        require_as_published(link, "")


def test_a_file_in_a_repositorys_subfolder_is_held_against_the_manifest_beside_it(hub, tmp_path):
    hub.folder = tmp_path / "repository"
    checkpoint = shutil.copytree(STORED / "gguf/checkpoint", hub.folder / "small")
    shutil.copy(checkpoint / "model.gguf", hub.folder / "other.gguf")
    flip(checkpoint / "model.gguf", -40)
    assert "model.gguf has changed" in quantize.verify(f"{MODEL}/small/model.gguf").errors[-1]


def test_offline_a_model_that_is_not_cached_is_refused(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(QuantizeError, match="offline mode is enabled"):
        quantize.plan("fp8", MODEL)


@pytest.mark.parametrize("keep_source", ["true", "false"])
def test_an_adapter_on_a_hub_model_gives_the_shards_of_one_on_a_folder(hub, run, tmp_path, keep_source):
    train(hub.folder, folder := tmp_path / "adapter", target_modules=["q_proj", "lm_head"])
    local, remote = run("nvfp4", folder), run("nvfp4", folder, f"base_model={MODEL}", f"keep_source={keep_source}")
    assert remote.manifest["files"] == local.manifest["files"]
    assert remote.manifest["source"] == local.manifest["source"] | {"base": {"model": MODEL, "revision": COMMIT}}
    assert bool(list((tmp_path / "cache").rglob(SHARD))) == (keep_source == "true")


@pytest.mark.slow
def test_a_sweep_fetches_a_source_that_is_not_kept_as_often_as_one_run(hub, tmp_path):
    def made(out, *runs):
        hub.requests.clear()
        common, outcomes = (*SCORED, "keep_source=false"), {}
        execute_sweep(
            {n: settings_of(MODEL, tmp_path / out, *run, *common) for n, run in enumerate(runs)}, outcomes.__setitem__
        )
        fetches = sum(method == "GET" and path.endswith(SHARD) and not span for method, path, span in hub.requests)
        return outcome(outcomes[0]), fetches, all(map(outcome, outcomes.values()))

    assert made("sweep", GPTQ, RANGES, NO_DATA) == made("one", GPTQ)
    assert not list(tmp_path.rglob(f"shards/{SHARD}")) and not list((tmp_path / "cache").rglob(SHARD))


def test_a_source_that_is_not_kept_is_tuned_to_the_same_bytes(hub, run):
    local, remote = (
        run("int4", hub.folder, "recipe.tune=512"),
        run("int4", MODEL, "recipe.tune=512", "keep_source=false"),
    )
    assert remote.manifest["tuning"] == local.manifest["tuning"]
    assert remote.manifest["files"] == local.manifest["files"]
