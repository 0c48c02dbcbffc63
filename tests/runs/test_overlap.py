"""What a run copies to and from a GPU, and how often it waits for one, counted on the pretend GPU."""

import threading
from collections import Counter
from contextvars import ContextVar

import pytest
import torch

from calibrators import numerics
from quantize.engine.copies import lane
from quantize.engine.layers.single_stream import SingleStreamLayer
from quantize.engine.store import schedule
from quantize.engine.store.activations import ActivationStore
from quantize.engine.store.host import HostCopy
from quantize.engine.store.rows import Rows
from quantize.source.tensors import Stored
from tests import tiny
from tests.gpu.pretend import CUDA, pretend_gpu

DATA = ("calib.seq_len=64", "calib.batch_size=1", "recipe.serve=[]", "device=cuda", "compute_dtype=float32")
WIDTH, MIB = tiny.BASE["hidden_size"], 2**20
# These move tokens, weights and results. The rest of the engine decides how matrices are rounded.
PLUMBING = ("quantize/engine/passes", "quantize/engine/model", "quantize/engine/store", "quantize/formats/staging.py")


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(numerics, "_references_only", ContextVar("references_only", default=True))
    with pretend_gpu() as pretend:
        yield pretend


@pytest.fixture
def waits(model, run, gpu):
    """Return a function that gives a run's waits by line."""

    def count(calibrator, batches, experts=None):
        sizes = {"num_local_experts": experts} if experts else {}
        source = model("granitemoe" if experts else "llama", num_hidden_layers=1, **sizes)
        gpu.sites.clear()
        run(
            "nvfp4", source, *DATA, f"calib.samples={batches}", f"recipe.calibrator={calibrator}", "recipe.kv_cache=fp8"
        )
        return Counter(gpu.sites)

    return count


def test_the_pretend_gpu_refuses_a_tensor_that_another_stream_may_still_be_filling(gpu):
    arriving = lane(CUDA, "weights").bring(lambda: torch.ones(4).to(CUDA))
    with pytest.raises(RuntimeError, match="does not wait"):
        arriving._values.sum()
    torch.cuda.current_stream().wait_event(arriving._filled)
    with pytest.raises(RuntimeError, match="without record_stream"):
        arriving._values.sum()
    assert arriving.take().sum() == 4


@pytest.mark.parametrize(("calibrator", "experts"), [("max", None), ("max", 4), ("gptq", 2)])
def test_waits_do_not_grow_with_the_batches(waits, calibrator, experts):
    few, many = (waits(calibrator, batches, experts) for batches in (5, 10))
    # transformers looks at each batch's positions once, before the first layer.
    grown = {site: count for site, count in (many - few).items() if not site.startswith("quantize/engine/passes/forw")}
    assert few and not grown
    assert (many - few).total() == 5 * (2 if calibrator == "gptq" else 1)


@pytest.mark.parametrize("calibrator", ["max", "gptq"])
def test_moving_experts_and_their_tokens_waits_no_more_for_more_experts(waits, calibrator):
    few, many = (waits(calibrator, 5, experts) for experts in (2, 6))
    assert any(site.startswith(PLUMBING) for site in few)
    assert not [site for site in many - few if site.startswith(PLUMBING)]


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_only_beside_a_gpu_is_the_next_layer_read_while_this_one_computes(model, run, gpu, monkeypatch, device):
    def noted(self, *rest):
        readers[self.offset] = threading.current_thread()
        return read(self, *rest)

    def advance(self):
        if self.index is not None:
            for coming in self._forwards._ahead._coming.values():
                coming.result()
            following = (t for name, t in self.run.source.tensors.items() if f"layers.{self.index + 1}." in name)
            ahead.append({readers.get(t.offset) not in (None, threading.main_thread()) for t in following})
        else:
            readers.clear()  # checking the source has read everything
        hand_on(self)

    readers, ahead, read, hand_on = {}, [], Stored.read, SingleStreamLayer.advance
    monkeypatch.setattr(Stored, "read", noted)
    monkeypatch.setattr(SingleStreamLayer, "advance", advance)
    run("fp8", model("llama", num_hidden_layers=3), *DATA, f"device={device}")
    assert ahead == [{device == "cuda"}, {device == "cuda"}, set()]


@pytest.mark.parametrize(
    ("family", "calibrator"),
    [("llama", "max"), pytest.param("llama", "gptq", marks=pytest.mark.slow), ("granitemoe", "max")],
)
def test_no_weight_or_batch_is_copied_while_the_gpu_waits(model, run, gpu, monkeypatch, family, calibrator):
    """The limit holds the tokens and sums of a block of experts, and little else."""
    unasked, bring, load = [], HostCopy.bring, ActivationStore._load

    def noted(self, buffer):
        unasked.append(isinstance(buffer.copy, HostCopy) and bool(buffer.geometry) and not buffer.arriving)
        load(self, buffer)

    brought = []
    monkeypatch.setattr(HostCopy, "bring", lambda self: brought.append(self._size) or bring(self))
    monkeypatch.setattr(ActivationStore, "_load", noted)
    batch, batches = 4 * 64 * WIDTH, 15
    limit = 2 * batches * batch if family == "granitemoe" else 0
    options = (*DATA, f"calib.samples={batches}", f"recipe.calibrator={calibrator}")
    done = run("nvfp4", model(family), *options, f"memory_limit={limit}")
    large = [copy for copy in gpu.copies if copy.nbytes >= 2 * WIDTH * WIDTH]
    assert not [copy for copy in large if copy.is_blocking and copy.to_gpu]
    assert sum(copy.is_blocking for copy in large) == tiny.BASE["num_hidden_layers"]  # each layer's results
    assert all(copy.is_beside for copy in large if copy.nbytes == batch and copy.dtype == torch.uint8)
    assert len(brought) > 2 * batches and sum(unasked) < 0.1 * len(brought)
    assert done.manifest["files"] == run("nvfp4", model(family), *options).manifest["files"]


@pytest.mark.parametrize("calibrator", ["max", "gptq"])
def test_a_weight_that_is_loaded_as_it_is_stored_crosses_to_the_gpu_once(model, run, gpu, calibrator):
    source = model("llama", torch.float32, num_hidden_layers=1, intermediate_size=272)
    run("nvfp4", source, *DATA, f"recipe.calibrator={calibrator}")
    assert sum(copy.to_gpu and copy.nbytes == 4 * 272 * WIDTH for copy in gpu.copies) == 3  # gate, up and down


@pytest.mark.parametrize("copies", [1, 2])
def test_the_experts_sums_are_float32_and_the_last_to_leave_the_gpu(model, run, gpu, monkeypatch, copies):
    """A limit of one copy of the activations holds only the sums. With two, the experts' tokens stay too."""
    places, add, take = set(), Rows.add, Rows.take

    def noted(kind, method):
        return lambda self, *rest: places.add((kind, self._values.dtype, self._values.is_cuda)) or method(self, *rest)

    monkeypatch.setattr(Rows, "add", noted("sums", add))
    monkeypatch.setattr(Rows, "take", noted("tokens", take))
    monkeypatch.setattr(schedule, "LEAST_SECONDS", 1)
    run("fp8", model("granitemoe"), *DATA, "calib.samples=10", f"memory_limit={(copies * 10 + 3) * 4 * 64 * WIDTH}")
    assert places == {("sums", torch.float32, True), ("tokens", torch.float32, copies == 2)}
    assert not [copy for copy in gpu.copies if copy.dtype == torch.float64]


def test_pinned_memory_stays_within_the_hosts_limit_as_torch_counts_it(gpu, tmp_path):
    """torch rounds each pinned allocation up to a power of two, and keeps it when it is freed."""
    store = ActivationStore(0, tmp_path, host_limit=20 * MIB)
    for size in (2 * MIB + 4, 9 * MIB, 4 * MIB + 4, 5 * MIB):
        values = [torch.arange(size // 4.0, device=CUDA) + batch for batch in range(2)]
        for batch, tensor in enumerate(values):
            store.put(batch, tensor)
        for batch in range(2):
            with store.borrow(batch) as tensor:
                assert torch.equal(tensor, torch.arange(size // 4.0, device=CUDA) + batch)
            store.drop(batch)
    assert not store.spilled and sum(1 << (size - 1).bit_length() for size in gpu.pinned) == 20 * MIB
    store.put("too much", torch.ones(6 * MIB, device=CUDA))
    assert store.spilled == 24 * MIB
