"""What a run holds, spills and sends, counted on one rank. test_ranks.py counts what ranks share."""

from collections import Counter
from contextvars import ContextVar
from unittest import mock

import pytest
import torch

import quantize
from calibrators import numerics
from calibrators.solvers.gptq import Gptq
from calibrators.solvers.moments import MomentSums
from quantize import QuantizeError
from quantize.engine.layers import probing
from quantize.engine.passes.dispatch import TokenDispatch
from quantize.formats.sources import open_source
from tests import tiny
from tests.counts import Launches, Live, Products
from tests.gpu.pretend import pretend_gpu

DATA = ("calib.samples=6", "calib.seq_len=96", "calib.batch_size=1", "recipe.serve=[]")


def copy_bytes(done):
    """One float32 copy of the activations."""
    return 4 * tiny.BASE["hidden_size"] * done.manifest["calibration"]["tokens"]


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(numerics, "_references_only", ContextVar("references_only", default=True))
    with pretend_gpu() as pretend:
        yield pretend


@pytest.mark.parametrize(
    ("family", "calibrator", "copies"),
    # `gptq` keeps the source's outputs of attention and of the MLP, and its own input and output of attention.
    [("llama", "max", 1), ("llama", "gptq", 2 + 4), ("granitemoe", "mse", 4), ("granitemoe", "gptq", 8 + 3)],
)
def test_a_layer_spills_one_copy_for_each_stream_and_four_in_an_moe(model, run, family, calibrator, copies):
    options = (*DATA, "memory_limit=0", f"recipe.calibrator={calibrator}")
    one, two = (run("nvfp4", model(family, num_hidden_layers=n, intermediate_size=272), *options) for n in (1, 2))
    assert two.metrics["spilled_bytes"] - one.metrics["spilled_bytes"] == copies * copy_bytes(two)


@pytest.mark.parametrize("chain", ["gptq", "descent"])
@pytest.mark.parametrize(("limit", "gate_and_up"), [("1GB", 2), ("0", 3)])
def test_each_stream_runs_each_matrix_once_and_gate_and_up_again_if_nothing_fits(model, run, chain, limit, gate_and_up):
    """At Llama 70B's widths gate and up are 0.55 of a layer, so that is 2 passes, or 2.55."""
    calls, source = Counter(), model("llama", num_hidden_layers=1, intermediate_size=272)

    def counted(x, weight, bias=None):
        calls[tuple(weight.shape)] += 0 if x.is_meta else x.shape[:-1].numel()
        return linear(x, weight, bias)

    linear = torch.nn.functional.linear
    # The gradients of attention take a fixed number of tokens, however many there are.
    with mock.patch("torch.nn.functional.linear", counted), mock.patch.object(probing, "gradients", lambda *_: {}):
        done = run("nvfp4_w4a16", source, *DATA, f"memory_limit={limit}", f"recipe.calibrator={chain}")
    runs = {
        shape: calls[shape] / done.manifest["calibration"]["tokens"]
        for shape in ((128, 128), (64, 128), (272, 128), (128, 272))
    }
    assert runs == {(128, 128): 2 * 2, (64, 128): 2 * 2, (272, 128): 2 * gate_and_up, (128, 272): 2}


@pytest.mark.parametrize("known", ["source", "output"])
def test_a_batch_is_one_accumulating_product_for_each_of_its_moments(known):
    sums, x = MomentSums(), torch.ones(40, 96)
    sums.add(x, **{known: x})
    with Products() as products, Live(lambda tensor: tensor.shape == (96, 96) and tensor._base is None) as live:
        sums.add(x, **{known: x})
    assert len(products.seen) == 2 and live.peak == 2  # the sums themselves


@pytest.mark.parametrize(
    ("chain", "over", "most"), [("gptq", 2, 3), ("[awq,gptq]", 2, 5), ("descent", 4, 5), ("admm", 4, 8)]
)
def test_only_so_many_matrices_of_the_widest_inputs_moments_are_held(model, run, chain, over, most):
    source = model("llama", num_hidden_layers=1, intermediate_size=272)
    with Live(lambda tensor: tensor.shape == (272, 272) and 0 not in tensor.stride()) as live:
        done = run("nvfp4", source, *DATA, "calib.samples=10", f"recipe.calibrator={chain}")
    assert done.manifest["modules"]["model.layers.0.mlp.down_proj"]["calibrator"].endswith(
        chain.strip("[]").split(",")[-1]
    )
    assert over < live.peak <= most


def test_llama4_stores_only_the_rows_that_are_routed(model, run, monkeypatch):
    stored, waves = [], TokenDispatch.waves
    monkeypatch.setattr(TokenDispatch, "waves", lambda self: stored.append(len(self._inputs)) or waves(self))
    done = run("nvfp4", model("llama4", num_experts_per_tok=2), *DATA)
    assert stored == [2 * done.manifest["calibration"]["tokens"]] * 2


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_beside_a_gpu_nothing_goes_to_the_disk_while_the_host_has_room(model, run, gpu, monkeypatch, family):
    options = (model(family, num_hidden_layers=1), *DATA, "device=cuda", "memory_limit=0", "compute_dtype=float32")
    on_host = run("fp8", *options)
    monkeypatch.setattr("quantize.runs.preparing.inputs.host_limit", lambda: 0)
    on_disk = run("fp8", *options)
    assert on_host.metrics["spilled_bytes"] == 0 < on_disk.metrics["spilled_bytes"]
    assert on_host.manifest["files"] == on_disk.manifest["files"]


def test_a_layer_of_512_experts_is_solved_in_under_150000_launches(model, run, gpu, monkeypatch):
    """Experts of 8192 x 2048. Their sides are a sixteenth here, as are those of the pieces that they are cut into.

    A panel takes five launches, which is three more than with the Hessian's inverse, and spares computing that.
    """

    def encode(*arguments):
        with launches:
            return whole(*arguments)

    launches, whole = Launches(), Gptq.encode
    monkeypatch.setattr("calibrators.solvers.feedback._PANEL_IN_ONE_LAUNCH", 512 // 16)
    monkeypatch.setattr("calibrators.formats.weights._LARGE_SLAB", 2**24 // 16**2)
    monkeypatch.setattr("calibrators.kernels.gpu._Kernel.__call__", staticmethod(launches.kernel))
    monkeypatch.setattr(Gptq, "encode", encode)
    source = model("granitemoe", num_hidden_layers=1, hidden_size=512, intermediate_size=128, num_local_experts=2)
    done = run("nvfp4_moe", source, *DATA, "device=cuda", "recipe.calibrator=gptq")
    assert not any("few" in module.get("fallback", "") for module in done.manifest["modules"].values())
    assert 512 * (16 + 4) < 512 * launches.count / 2 < 150_000


def test_best_mixes_no_devices(model, run, gpu):
    options = (*DATA, "device=cuda", "recipe.calibrator=best")
    modules = run("nvfp4", model("llama", num_hidden_layers=1), *options).manifest["modules"]
    assert any(module["calibrator"] == "smooth+admm" for module in modules.values())


def test_an_fp8_weight_crosses_to_the_gpu_as_one_byte(own_model, gpu):
    def as_fp8(tensors):
        tensors[f"{name}.weight_scale_inv"] = torch.full((1, 1), 0.25)
        tensors[f"{name}.weight"] = (tensors[f"{name}.weight"] * 4).to(torch.float8_e4m3fn)

    source, name = own_model("llama"), "model.layers.0.mlp.up_proj"
    tiny.edit(source, as_fp8)
    weights = open_source(str(source))
    expected = weights.read(weights.matrices[name])
    decoded = weights.read(weights.matrices[name], torch.device("cuda"))
    assert sum(copy.nbytes for copy in gpu.copies) == expected.numel() + 4 and not gpu.waits
    assert decoded.is_cuda and torch.equal(decoded.cpu(), expected)


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_under_bfloat16_no_forward_product_is_float32(model, run, family):
    options = (model(family, num_hidden_layers=1), *DATA, "compute_dtype=bfloat16")
    with Products() as forward:
        done = run("fp8", *options)
    assert {dtype for dtype, _, _ in forward.seen} == {torch.bfloat16}
    assert done.manifest["settings"]["compute_dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("family", "recipe", "chain"),
    [
        ("llama", "nvfp4", "[awq,gptq]"),
        ("granitemoe", "nvfp4_moe", "gptq"),
        ("deepseek_v3", "auto", "mse"),
        ("llama", "nvfp4", "best"),
    ],
)
@pytest.mark.slow
def test_bfloat16_calibrates_about_as_well_as_float32(model, run, family, recipe, chain):
    source, ids = model(family), tiny.token_ids(8, 64)
    runs = [
        run(recipe, source, *DATA, f"recipe.calibrator={chain}", f"compute_dtype={one}") for one in ("auto", "bfloat16")
    ]
    assert [done.manifest["settings"]["compute_dtype"] for done in runs] == ["float32", "bfloat16"]
    misses = [
        (quantize.load(done.checkpoint)(ids).logits - tiny.stock(source)(ids).logits).norm().item() for done in runs
    ]
    assert misses[1] == pytest.approx(misses[0], rel=0.1) and misses[1] != misses[0]


def test_tf32_is_for_forward_products_alone(model, run, gpu, plan):
    source, options = model("llama", num_hidden_layers=1), (*DATA, "device=cuda")
    with Products() as forward:
        assert run("fp8", source, *options).manifest["settings"]["compute_dtype"] == "bfloat16"
    with Products() as fitting:
        run("int4", source, *options, "compute_dtype=tf32", "recipe.calibrator=hessian")
    assert [shape for _, shape, is_tf32 in fitting.seen if is_tf32] == [shape for _, shape, _ in forward.seen]
    assert len(fitting.seen) > len(forward.seen) and torch.backends.cuda.matmul.fp32_precision != "tf32"
    with pytest.raises(QuantizeError, match="tf32 is a mode of NVIDIA GPUs"):
        plan("fp8", source, "device=cpu", "compute_dtype=tf32")
