"""Memory follows a layer, or the limit that is given, and not the model."""

import shutil
import weakref
from concurrent.futures import Executor, Future

import huggingface_hub
import pytest

import quantize
from quantize import QuantizeError
from quantize.source.tensors import Stored
from tests import tiny
from tests.conftest import NO_STATE, SMALL

SCORED = ("eval=quick", "eval.seq_len=16", "eval.fixtures=false", "recipe.serve=[]", "calib.seq_len=64")


@pytest.mark.parametrize(
    ("name", "chain"),
    [
        ("llama", "[awq,gptq]"),
        ("granitemoe", "[awq,gptq]"),
        ("llama4", "gptq"),
        ("deepseek_v3", "best"),
        ("gpt2", "awq"),
        ("qwen3_5_moe", "hessian"),
        ("glm5_next", "mse"),
        ("gemma3", "max"),
    ],
)
@pytest.mark.slow
def test_activations_on_disk_give_the_same_checkpoint_and_scores(name, chain, model, run):
    options = (*SCORED, f"recipe.calibrator={chain}")
    held, spilled = (run("nvfp4", model(name), *options, f"memory_limit={limit}") for limit in ("1GB", 0))
    assert held.metrics["spilled_bytes"] == 0 < spilled.metrics["spilled_bytes"]
    assert spilled.manifest["files"] == held.manifest["files"]
    assert spilled.metrics["eval"]["scores"] == held.metrics["eval"]["scores"]


class AtOnce(Executor):
    """Does the work as it is handed over, so that no race decides what is held."""

    def submit(self, work, *arguments):
        future = Future()
        future.set_result(work(*arguments))
        return future


@pytest.mark.parametrize("chain", ["mse", "[awq,gptq]"])
@pytest.mark.slow
def test_ten_times_the_layers_hold_no_more_of_what_is_read(chain, model, run, monkeypatch):
    """Every tensor that comes from a file, in any stage, is counted for as long as its memory lives."""
    held, peaks, read = {}, [], Stored.read

    def counted(self, rows=None):
        values = read(self, rows)
        held[key := object()] = values.nbytes
        weakref.finalize(values.untyped_storage(), held.pop, key)
        peaks[-1] = max(peaks[-1], sum(held.copy().values()))
        return values

    sources = [model("granitemoe", num_hidden_layers=layers) for layers in (2, 20)]
    monkeypatch.setattr(Stored, "read", counted)
    for module in ("engine.model.ahead", "source.watch"):
        monkeypatch.setattr(f"quantize.{module}.ThreadPoolExecutor", lambda _: AtOnce())
    for source in sources:
        held.update(dict.fromkeys(held, 0))
        peaks.append(0)
        run("nvfp4_moe", source, *SCORED, "calib.samples=2", f"recipe.calibrator={chain}")
    assert 0 < peaks[1] <= 1.5 * peaks[0]  # one layer more would double it


@pytest.fixture
def served(monkeypatch):
    """Serves a folder as a repository. It notes each download, and how many shards were on the disk after it."""

    def serve(folder):
        def download(name, file, revision, local_dir):
            if not file.endswith(".safetensors"):
                return folder / file
            shutil.copy(folder / file, local_dir / file)
            downloads.append((file, len(list(local_dir.glob("*.safetensors")))))
            return local_dir / file

        sizes, downloads = {path.name: path.stat().st_size for path in sorted(folder.iterdir())}, []
        monkeypatch.setattr("quantize.source.hub.listing", lambda *_: ("a" * 40, sizes))
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(
            "quantize.source.files.HubFiles.head", lambda _, file, count: (folder / file).read_bytes()[:count]
        )
        return folder, downloads

    return serve


@pytest.fixture
def hub(tmp_path, served):
    return served(tiny.save(tmp_path / "repository", "llama", shard_size="150KB", num_hidden_layers=8))


@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4_w4a16"])
def test_a_hub_source_is_held_a_few_shards_at_a_time(recipe, hub, run):
    folder, downloads = hub
    rolled, whole = run(recipe, "someone/model", "keep_source=false").manifest, run(recipe, folder).manifest
    assert rolled["files"] == whole["files"] and rolled["source"]["files"] == whole["source"]["files"]
    shards = sorted(path.name for path in folder.glob("*.safetensors"))
    assert len(downloads) <= len(shards) + 1  # the last holds the final norm, which the model needs from the start
    assert max(count for _, count in downloads) <= len(shards) / 2


def test_a_download_that_cannot_fit_is_refused_with_the_way_out(hub, tmp_path, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1000))
    with pytest.raises(QuantizeError, match="keep_source=false"):
        quantize.run("nvfp4", "someone/model", out=tmp_path / "out", overrides=[*SMALL, *NO_STATE])
    assert not hub[1]


def test_shards_are_released_while_writing_and_when_scoring_later(hub, tmp_path):
    folder, downloads = hub
    options = [*SMALL, *NO_STATE, "keep_source=false", "recipe.bits=12"]
    for more in ((), SCORED[:3]):
        done = quantize.run("auto", "someone/model", out=tmp_path / "out", overrides=[*options, *more])
    assert done.metrics["eval"]["scores"]["kl"] > 0 and not (tmp_path / "out/.quantize-work").exists()
    assert max(count for _, count in downloads) <= len(list(folder.glob("*.safetensors"))) / 2


@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4_w4a16"])
def test_a_run_that_is_scored_fetches_no_layer_again(recipe, hub, run):
    folder, downloads = hub
    rolled = run(recipe, "someone/model", "keep_source=false", *SCORED, "eval.losses=false")
    shards = list(folder.glob("*.safetensors"))
    assert len(downloads) <= len(shards) + 1 and max(count for _, count in downloads) <= len(shards) / 2
    assert rolled.metrics["eval"] == run(recipe, folder, *SCORED, "eval.losses=false").metrics["eval"]
