"""Two ranks on gloo, started once: they do several runs, and one of them dies in the last."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import quantize
from quantize.engine.ranks import _has_chosen_threads
from quantize.formats.gguf.imatrix.reader import read_imatrix
from tests import tiny
from tests.conftest import NO_STATE, SMALL, simply
from tests.formats import gguf_models

COMMON = (*SMALL, "calib.samples=16", "calib.seq_len=64", "recipe.serve=[]")
STATE_SHARD = 4000  # bytes, so that a tiny model's state has many
ONLY_SCORES = ("eval=quick", "eval.fixtures=false", "eval.losses=false")
SWEPT = (*(word for word in COMMON if word != "eval=none"), *ONLY_SCORES, "eval.samples=2", "eval.seq_len=16")
EXACT = {
    "mse": ("nvfp4_moe", "granitemoe", *NO_STATE, "recipe.kv_cache=fp8"),
    "max": ("nvfp4", "qwen3_5_moe_text", *NO_STATE, "memory_limit=0"),
    "one_batch": ("nvfp4", "granitemoe", *NO_STATE, "calib.samples=1"),
    "many_batches": ("nvfp4_moe", "granitemoe", *NO_STATE, "recipe.kv_cache=fp8", "calib.batch_size=1"),
    "shallow": ("nvfp4_moe", "granitemoe", *NO_STATE, "recipe.kv_cache=fp8"),
    "many_shards": ("int4", "llama", "shard_size=40KB"),
    "gguf": ("gguf_q4_k_m", "granitemoe", "recipe.calibrator=mse", "shard_size=900KB"),
    "no_data": ("mlx_nvfp4", "qwen3_moe"),
    "auto": ("auto", "llama", *NO_STATE),
    "dump_and_scores": ("nvfp4_moe", "granitemoe", "eval=quick", "eval.samples=2", "eval.seq_len=32"),
    "read_twice": ("nvfp4_moe", "granitemoe", *NO_STATE, *ONLY_SCORES, "eval.seq_len=16"),
    "many_scored": ("int4", "llama", "eval=quick", "eval.samples=12", "eval.seq_len=512", "eval.fixtures=false"),
    "own_text": ("fp8", "llama", *NO_STATE, "data=self", "calib.samples=2", "calib.seq_len=16"),
    "modelopt_recipe": ("modelopt:general/ptq/fp8_default-kv_fp8", "llama", *NO_STATE),
}
CLOSE = {
    "awq": ("int4_awq", "qwen3_moe"),
    "gptq": ("nvfp4_w4a16", "granitemoe", *NO_STATE, "recipe.calibrator=[awq,gptq]"),
    "dense_gptq": ("nvfp4", "llama", *NO_STATE, "recipe.calibrator=gptq"),
    "best": ("nvfp4", "llama", *NO_STATE, "recipe.calibrator=best"),
    "gguf_gptq": ("gguf_q4_k_m", "granitemoe"),
    "tuned": ("int4", "granitemoe", "recipe.tune=4096"),
    "hessian": ("nvfp4_w4a16", "llama", *NO_STATE, "recipe.calibrator=hessian"),
}


@pytest.fixture(scope="module")
def arguments(model, tmp_path_factory):
    wide = gguf_models.save(tmp_path_factory.mktemp("gguf"), "granitemoe")

    def of(name):
        recipe, family, *more = (EXACT | CLOSE)[name]
        source = wide if "gguf" in name else model(family, num_hidden_layers=2 if name == "shallow" else 4)
        return [recipe, str(source), *COMMON, *simply(recipe, *more)]

    return of


@pytest.fixture(scope="module")
def ranks(arguments, tmp_path_factory):
    """Their folder, and each one's exit status and stderr."""
    folder, (recipe, source, *rest) = tmp_path_factory.mktemp("ranks"), arguments("mse")
    runs = [["refused", arguments("mse")], *([name, arguments(name)] for name in EXACT | CLOSE)]
    runs += [["sweep", ["-m", "recipe=int4_gptq,mxfp4,mxfp8", f"model={source}", *SWEPT, "recipe.calibrator=gptq"]]]
    runs += [["in_no_sweep", ["int4_gptq", source, *SWEPT]]]
    last = [f"recipe={recipe}", f"model={source}", *rest, f"out={folder / 'killed'}"]
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.runs.worker", folder, json.dumps([*runs, last]), str(STATE_SHARD)],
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
def alone(arguments, monkeypatch):
    monkeypatch.setattr("quantize.formats.modelopt.state._SHARD_BYTES", STATE_SHARD)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield lambda name, out: quantize.run(*arguments(name)[:2], out=out, overrides=arguments(name)[2:])
    torch.set_num_threads(threads)


def manifest(folder):
    return json.loads((folder / "checkpoint/manifest.json").read_text())


def written(folder):
    """What lies beside the checkpoint."""
    state = {path.name: path.read_bytes() for path in folder.glob("quantizer_state/*.safetensors")}
    state |= {path.name: torch.load(path, weights_only=False) for path in folder.glob("quantizer_state/*.pth")}
    return state, (json.loads((folder / "metrics.json").read_text())["eval"] or {}).get("scores")


@pytest.mark.parametrize("name", EXACT)
def test_two_ranks_write_the_bytes_of_one(name, ranks, alone, tmp_path):
    two, one = manifest(ranks[0] / name), alone(name, tmp_path).manifest
    assert (two["machine"]["ranks"], one["machine"]["ranks"]) == (2, 1)
    assert all(two[key] == one[key] for key in ("files", "modules", "calibration", "kv_amax"))
    assert written(ranks[0] / name) == written(tmp_path)


@pytest.mark.parametrize("name", CLOSE)
def test_two_ranks_fit_as_well_as_one(name, ranks, arguments, alone, tmp_path):
    # Any change of rounding moves the KL of a W4A4 model: by up to 21% on 512 tokens, and 6% on these.
    one, ids = alone(name, tmp_path), tiny.token_ids(64, 64)
    exact = tiny.stock(arguments(name)[1])(ids).logits.log_softmax(-1)
    kls = [
        (exact.exp() * (exact - quantize.load(path)(ids).logits.log_softmax(-1))).sum().item()
        for path in (one.checkpoint, ranks[0] / name)
    ]
    assert kls[1] == pytest.approx(kls[0], rel=0.15)
    two = manifest(ranks[0] / name)["modules"]
    agreeing = [two[module]["calibrator"] == entry["calibrator"] for module, entry in one.manifest["modules"].items()]
    assert sum(agreeing) > 0.85 * len(agreeing)


def test_two_ranks_sum_the_importance_matrix_of_one(ranks, alone, tmp_path):
    runs = alone("gguf_gptq", tmp_path).checkpoint.parent, ranks[0] / "gguf_gptq"
    one, two = (read_imatrix(run / "imatrix.gguf")[0] for run in runs)
    assert one.keys() == two.keys() >= {"blk.1.ffn_down_exps.weight", "token_embd.weight"}
    for name, entry in one.items():
        assert two[name].tokens == entry.tokens
        torch.testing.assert_close(two[name].values.read(), entry.values.read(), rtol=1e-3, atol=0)


def test_two_ranks_share_each_step_of_a_tuning_and_take_the_steps_of_one(ranks, alone, tmp_path):
    two, one = manifest(ranks[0] / "tuned")["tuning"], alone("tuned", tmp_path).manifest["tuning"]
    assert counts(ranks, "tuned", "tokens trained on") == [2048, 2048]
    assert min(counts(ranks, "tuned", "samples taught")) > 0
    assert two["kept_kl"] < two["start_kl"]
    assert [check["kl"] for check in two["checks"]] == pytest.approx([check["kl"] for check in one["checks"]], rel=5e-3)


def counts(ranks, name, key):
    return [json.loads((ranks[0] / f"counts-{rank}.json").read_text())[name].get(key, 0) for rank in "01"]


def test_a_rank_holds_its_own_tokens_and_sends_each_pick_there_and_back(ranks):
    tokens = 4 * manifest(ranks[0] / "many_batches")["calibration"]["tokens"]  # in each of four layers
    held, sent = (counts(ranks, "many_batches", key) for key in ("rows held", "rows sent"))
    assert sum(held) == tokens and max(held) < 0.55 * tokens
    assert sum(sent) == 2 * tiny.TOP2["num_experts_per_tok"] * tokens


def test_collectives_do_not_grow_with_the_batches(ranks):
    assert counts(ranks, "many_batches", "collectives") == counts(ranks, "mse", "collectives")
    deeper, shallower = (counts(ranks, name, "collectives")[0] for name in ("mse", "shallow"))
    assert 0 < (deeper - shallower) / 2 <= 3 + 10  # for each layer, which has one wave


@pytest.mark.parametrize("key", ["bytes written", "weights decoded"])
def test_ranks_share_the_writing_and_verifying(ranks, key):
    first, second = counts(ranks, "many_shards", key)
    assert 0.4 < first / (first + second) < 0.6


@pytest.mark.parametrize("key", ["scales read", "state written"])
def test_ranks_share_modelopts_state(ranks, key):
    first, second = counts(ranks, "dump_and_scores", key)
    assert 0.4 < first / (first + second) < 0.6


def test_ranks_read_no_expert_again_to_score_the_source(ranks, arguments):
    """Beside an unscored run, each reads the table and the head once more, and the norms."""
    tensors = tiny.tensors(Path(arguments("read_twice")[1]))
    outside = sum(tensor.nbytes for name, tensor in tensors.items() if ".layers." not in name or tensor.ndim == 1)
    for scored, unscored in zip(*(counts(ranks, name, "source read") for name in ("read_twice", "mse")), strict=True):
        assert 0 < scored <= unscored + 2 * outside


def test_ranks_share_the_matrices_that_a_budget_measures(ranks):
    first, second = counts(ranks, "auto", "matrices measured")
    assert 0.4 < first / (first + second) < 0.6


def test_rank_0_alone_draws_the_calibration_and_scoring_data(ranks):
    assert counts(ranks, "dump_and_scores", "data drawn") == [2, 0]


def test_ranks_share_the_hashing_but_for_one_shard(ranks, arguments):
    source = Path(arguments("many_shards")[1], "model.safetensors").stat().st_size
    first, second = counts(ranks, "many_shards", "bytes hashed")
    assert 0.4 < (first - source) / (first - source + second) < 0.6


def test_ranks_share_the_rows_of_a_dense_solve(ranks):
    rows = sum(module["shape"][0] for module in manifest(ranks[0] / "dense_gptq")["modules"].values())
    assert counts(ranks, "dense_gptq", "rows solved") == [rows / 2] * 2


@pytest.mark.parametrize(
    ("own", "launchers", "is_chosen"),
    [
        ({}, {}, False),
        ({"OMP_NUM_THREADS": "1"}, {}, False),
        ({"OMP_NUM_THREADS": "1"}, {"OMP_NUM_THREADS": "1"}, True),
    ],
)
def test_the_one_thread_that_a_launcher_sets_is_not_the_users_choice(monkeypatch, own, launchers, is_chosen):
    monkeypatch.setattr(os, "environ", own | {"TORCHELASTIC_RUN_ID": "none"})
    monkeypatch.setattr("psutil.Process.environ", lambda self: launchers)
    assert _has_chosen_threads() == is_chosen


def test_one_ranks_error_is_raised_on_both(ranks):
    errors = [json.loads((ranks[0] / f"errors-{rank}.json").read_text()) for rank in "01"]
    assert errors == [
        {"refused": "Rank 1 failed: this rank alone sees a fault"},
        {"refused": "this rank alone sees a fault"},
    ]


def test_ranks_make_a_sweep_in_one_pass_and_one_ranks_failure_ends_only_its_run(ranks):
    made = {manifest(path.parent)["recipe_name"]: path.parent for path in ranks[0].glob("sweep/*/checkpoint")}
    assert counts(ranks, "sweep", "status") == [2, 2] and made.keys() == {"int4_gptq", "mxfp8"}
    assert "Rank 1 failed: this rank alone sees a fault" in next(ranks[0].glob("sweep/*mxfp4*/*.log")).read_text()
    assert manifest(made["int4_gptq"])["files"] == manifest(ranks[0] / "in_no_sweep")["files"]
    assert written(made["int4_gptq"]) == written(ranks[0] / "in_no_sweep")
    for swept, one in zip(*(counts(ranks, name, "source read") for name in ("sweep", "in_no_sweep")), strict=True):
        assert 0 < swept <= one


def test_a_dead_rank_ends_the_job_and_one_process_resumes_it(ranks, alone):
    folder, statuses, messages = ranks
    assert statuses == [2, -9] and "Rank 0 lost another rank" in messages[0] and "Traceback" not in messages[0]
    done = alone("mse", folder / "killed").manifest
    assert done["resumed_layers"] in (1, 2)  # the dead rank may not have made the second safe
    assert all(done[key] == manifest(folder / "mse")[key] for key in ("files", "modules"))
