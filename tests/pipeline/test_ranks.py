"""Two ranks on gloo, started once: they do several runs, and one of them dies in the last."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch

import quantize
from tests import tiny
from tests.conftest import NO_STATE, SMALL

COMMON = (*SMALL, "calib.samples=16", "calib.seq_len=64", "recipe.serve=[]")
EXACT = {
    "mse": ("nvfp4_moe", "granitemoe", *NO_STATE, "recipe.kv_cache=fp8"),
    "max": ("nvfp4", "qwen3_5_moe_text", *NO_STATE, "memory_limit=0"),
    "one_batch": ("nvfp4", "granitemoe", *NO_STATE, "calib.samples=1"),
    "no_data": ("mlx_nvfp4", "qwen3_moe"),
    "auto": ("auto", "llama", *NO_STATE),
    "dump_and_scores": ("nvfp4_moe", "granitemoe", "eval=quick", "eval.samples=2", "eval.seq_len=32"),
    "modelopt_recipe": ("modelopt:general/ptq/fp8_default-kv_fp8", "llama", *NO_STATE),
}
CLOSE = {
    "awq": ("int4_awq", "qwen3_moe"),
    "gptq": ("nvfp4_w4a16", "granitemoe", *NO_STATE, "recipe.calibrator=[awq,gptq]"),
    "hessian": ("nvfp4_w4a16", "llama", *NO_STATE, "recipe.calibrator=hessian"),
}


@pytest.fixture(scope="module")
def arguments(model):
    def of(name):
        recipe, family, *more = (EXACT | CLOSE)[name]
        return [recipe, str(model(family, num_hidden_layers=4)), *COMMON, *more]

    return of


@pytest.fixture(scope="module")
def ranks(arguments, tmp_path_factory):
    """Their folder, and each one's exit status and stderr."""
    folder, (recipe, source, *rest) = tmp_path_factory.mktemp("ranks"), arguments("mse")
    runs = [["refused", arguments("mse")], *([name, arguments(name)] for name in EXACT | CLOSE)]
    last = [f"recipe={recipe}", f"model={source}", *rest, f"out={folder / 'killed'}"]
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.pipeline.worker", folder, json.dumps([*runs, last])],
            env=os.environ | place | {"WORLD_SIZE": "2", "RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": "1"},
            stderr=(folder / f"stderr-{rank}").open("w"),
        )
        for rank in "01"
    ]
    try:
        statuses = [process.wait(timeout=400) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return folder, statuses, [(folder / f"stderr-{rank}").read_text() for rank in "01"]


@pytest.fixture
def alone(arguments):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield lambda name, out: quantize.run(*arguments(name)[:2], out=out, overrides=arguments(name)[2:])
    torch.set_num_threads(threads)


def manifest(folder):
    return json.loads((folder / "checkpoint/manifest.json").read_text())


def written(folder):
    """What lies beside the checkpoint."""
    state = {path.name: path.read_bytes() for path in folder.glob("quantizer_state/*.safetensors")}
    return state, (json.loads((folder / "metrics.json").read_text())["eval"] or {}).get("scores")


@pytest.mark.parametrize("name", EXACT)
def test_two_ranks_write_the_bytes_of_one(name, ranks, alone, tmp_path):
    two, one = manifest(ranks[0] / name), alone(name, tmp_path).manifest
    assert (two["machine"]["ranks"], one["machine"]["ranks"]) == (2, 1)
    assert all(two[key] == one[key] for key in ("files", "modules", "calibration", "kv_amax"))
    assert written(ranks[0] / name) == written(tmp_path)


@pytest.mark.parametrize("name", CLOSE)
def test_two_ranks_fit_as_well_as_one(name, ranks, arguments, alone, tmp_path):
    one, ids = alone(name, tmp_path), tiny.token_ids(8, 64)
    exact = tiny.stock(arguments(name)[1])(ids).logits.log_softmax(-1)
    kls = [
        (exact.exp() * (exact - quantize.load(path)(ids).logits.log_softmax(-1))).sum().item()
        for path in (one.checkpoint, ranks[0] / name)
    ]
    assert kls[1] == pytest.approx(kls[0], rel=0.15)
    two = manifest(ranks[0] / name)["modules"]
    agreeing = [two[module]["calibrator"] == entry["calibrator"] for module, entry in one.manifest["modules"].items()]
    assert sum(agreeing) > 0.85 * len(agreeing)


def test_one_ranks_error_is_raised_on_both(ranks):
    errors = [json.loads((ranks[0] / f"errors-{rank}.json").read_text()) for rank in "01"]
    assert errors == [
        {"refused": "Rank 1 failed: this rank alone sees a fault"},
        {"refused": "this rank alone sees a fault"},
    ]


def test_a_dead_rank_ends_the_job_and_one_process_resumes_it(ranks, alone):
    folder, statuses, messages = ranks
    assert statuses == [2, -9] and "Rank 0 lost another rank" in messages[0] and "Traceback" not in messages[0]
    done = alone("mse", folder / "killed").manifest
    assert done["resumed_layers"] in (1, 2)  # the dead rank may not have made the second safe
    assert all(done[key] == manifest(folder / "mse")[key] for key in ("files", "modules"))
