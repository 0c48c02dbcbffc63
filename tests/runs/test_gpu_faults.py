"""What would fail a run on GPUs, or mislead its user. The GPU is the pretend one, and NCCL and the driver are mocks."""

from contextvars import ContextVar
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from calibrators import numerics
from quantize import QuantizeError
from quantize.cli import main
from quantize.engine import ranks
from quantize.engine.model import attention
from quantize.runs.workspace import machine
from tests import tiny
from tests.gpu.pretend import CUDA, pretend_gpu

FULL = "CUDA out of memory. Tried to allocate 69.00 GiB. GPU 0 has a total capacity of 79.11 GiB of which 2 GiB is free"
NCCL = "NCCL error in: ProcessGroupNCCL.cpp:1970, unhandled system error\nLast error:\nNo space left in /dev/shm"


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(numerics, "_references_only", ContextVar("references_only", default=True))
    with pretend_gpu():
        yield


def test_torchs_idle_cache_is_free_memory(gpu):
    held = {"memory_reserved": lambda device: 900, "memory_allocated": lambda device: 200}
    with mock.patch.multiple(torch.cuda, mem_get_info=lambda device: (100, 1000), **held):
        assert machine.free_memory(CUDA) == machine.free_for_rank(CUDA) == 800


@pytest.mark.parametrize("group", ["slurm/job", ""], ids=["a node", "a container, which sees only its own group"])
def test_a_limit_of_cgroup_v1_counts(tmp_path, monkeypatch, group):
    for path, limit in (("slurm/job/step", 2**63 - 4096), (group, 5000)):
        (folder := tmp_path / "memory" / path).mkdir(parents=True, exist_ok=True)
        (folder / "memory.limit_in_bytes").write_text(f"{limit}\n")
        (folder / "memory.stat").write_text("cache 3000\nrss 0\ntotal_rss 1200\n")
    (tmp_path / "own").write_text("11:cpu,cpuacct:/other\n4:memory:/slurm/job/step\n0::/init.scope\n")
    monkeypatch.setattr(machine, "_OWN_GROUP", tmp_path / "own")
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    assert machine.free_memory(torch.device("cpu")) == 3800


@pytest.mark.parametrize(
    ("place", "error"),
    [
        ("torch.nn.functional.scaled_dot_product_attention", torch.OutOfMemoryError(FULL)),
        ("calibrators.solvers.mse.Mse.encode", RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling")),
    ],
    ids=["in the model's code", "in ours"],
)
def test_a_full_gpu_is_named_with_the_ways_out(model, run, place, error):
    with mock.patch(place, side_effect=error), pytest.raises(QuantizeError) as raised:
        run("nvfp4", model("llama", num_hidden_layers=1), "recipe.calibrator=mse")
    message = str(raised.value)
    assert message.startswith(f"The GPU ran out of memory ({error})") and "memory_limit" in message


def test_no_command_gives_a_traceback_for_a_full_gpu(capsys):
    with mock.patch("quantize.cli.commands.dispatch", side_effect=torch.OutOfMemoryError(FULL)):
        assert main(["generate", "anywhere"]) == 2
    assert "The GPU ran out of memory" in capsys.readouterr().err


def test_the_gpus_peak_is_recorded_beside_the_hosts(model, run, gpu):
    source = model("llama", num_hidden_layers=1)
    with mock.patch.object(torch.cuda, "max_memory_reserved", lambda device: 12345):
        assert run("int4", source, "device=cuda").metrics["peak_gpu_memory_bytes"] == 12345
        assert "peak_gpu_memory_bytes" not in run("int4", source, "device=cpu").metrics


@pytest.fixture
def launched(monkeypatch):
    """Rank 0 of two on GPUs. Gives the mocks of accelerate's state, which makes NCCL's group, and of `new_group`."""
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    answers = {"is_initialized": lambda: True, "get_rank": lambda: 0, "get_world_size": lambda: 2}
    with (
        mock.patch("accelerate.PartialState") as state,
        mock.patch.multiple(dist, new_group=mock.DEFAULT, all_gather_object=mock.DEFAULT, **answers) as mocks,
    ):
        monkeypatch.setattr(ranks, "_join", ranks._join.__wrapped__)
        yield state, mocks["new_group"]


def test_one_numbered_gpu_is_refused_for_many_ranks(gpu, launched):
    with pytest.raises(QuantizeError, match=r"device=cuda:0 would put all.*CUDA_VISIBLE_DEVICES"):
        ranks.join(torch.device("cuda:0"))


def test_only_gloos_messages_wait_for_long(gpu, launched):
    state, new_group = launched
    ranks.join(torch.device("cuda"))
    assert state.call_args.kwargs["backend"] == "nccl"
    by_nccl, joining, messages = (call.kwargs["timeout"] for call in (state.call_args, *new_group.call_args_list))
    assert max(by_nccl, joining) < timedelta(hours=1) and messages > timedelta(days=1)


def test_gloo_that_cannot_connect_names_its_interface(gpu, launched):
    launched[1].side_effect = RuntimeError("Gloo connectFullMesh failed with Connection refused")
    with pytest.raises(QuantizeError, match=r"Connection refused.*GLOO_SOCKET_IFNAME"):
        ranks.join(torch.device("cuda"))


@pytest.mark.parametrize(
    ("device", "error", "message"),
    [
        ("cuda", dist.DistBackendError(NCCL), "NCCL failed on rank 0.*No space left in /dev/shm.*NCCL_DEBUG"),
        ("cuda", dist.DistBackendError(f"{NCCL}\nCuda failure 2 'out of memory'"), "The GPU ran out of memory"),
        ("cpu", RuntimeError("[pair.cc:1] Connection closed by peer"), "lost another rank.*closed by peer"),
    ],
)
def test_a_failed_collective_gives_its_own_cause(gpu, launched, device, error, message):
    joined = ranks.join(torch.device("cuda"))
    failing = mock.patch.object(dist, "all_reduce", side_effect=error)
    with failing, pytest.raises(QuantizeError, match=message), joined.together():
        joined.reduce(torch.ones(2, device=device))


@pytest.mark.parametrize(
    ("device", "dtype", "is_expanded"),
    [("cuda", torch.float32, True), ("cuda", torch.bfloat16, False), ("cpu", torch.float32, False)],
)
def test_float32_attention_on_a_gpu_has_no_grouped_heads(model, gpu, device, dtype, is_expanded):
    def attend(query, key, value, **options):
        seen.add((query.shape[1] == key.shape[1] == value.shape[1], options.get("enable_gqa", False)))
        return stock(query, key, value, **options)

    network, ids = tiny.stock(model("llama", num_hidden_layers=1)).to(dtype), tiny.token_ids(1, 8)
    seen, stock, expected = set(), torch.nn.functional.scaled_dot_product_attention, network(ids).logits
    attention.speed_up_sdpa()
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", attend):
        logits = network.to(device)(ids.to(device)).logits
    assert seen == {(is_expanded, not is_expanded)}
    torch.testing.assert_close(logits.cpu(), expected)


def test_a_runs_attention_is_the_one_that_expands_heads(model, run, gpu):
    stock = torch.nn.functional.scaled_dot_product_attention
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", side_effect=stock) as attend:
        run("fp8", model("llama", num_hidden_layers=1), "device=cuda", "compute_dtype=float32")
    assert {call.args[1].shape[1] for call in attend.call_args_list} == {tiny.BASE["num_attention_heads"]}


def test_the_plan_names_the_kernels_that_linear_attention_lacks(model, plan, gpu, monkeypatch):
    def is_named(family, device):
        return "flash-linear-attention" in " ".join(plan("nvfp4", model(family), f"device={device}").warnings)

    monkeypatch.setattr(attention, "find_spec", lambda name: None)
    assert is_named("qwen3_5_moe_text", "cuda")
    assert not is_named("qwen3_5_moe_text", "cpu") and not is_named("llama", "cuda")
    monkeypatch.setattr(attention, "find_spec", lambda name: name == "fla")
    assert not is_named("qwen3_5_moe_text", "cuda")
