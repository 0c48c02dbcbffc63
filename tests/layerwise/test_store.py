"""Activations within a limit, and the passes that hold them."""

from contextlib import nullcontext

import pytest
import torch

from quantize.engine.passes.pause import Pass, PausedForwards, Stream
from quantize.engine.ranks import ALONE
from quantize.engine.store.activations import ActivationStore

SIZE = 4096
BYTES = 4 * SIZE


def values(start=0):
    return torch.arange(start, start + SIZE, dtype=torch.float32)


def test_an_offloaded_tensor_raises_when_read_and_comes_back_with_its_views(tmp_path):
    store, whole, shared = ActivationStore(0, tmp_path), values(), torch.ones(SIZE)
    store.shared, view = lambda: [shared], whole[2:]
    store.put("frames", [{"view": (view,)}, shared])
    assert [tensor.numel() for tensor in (whole, view, shared)] == [0, 0, SIZE]
    with pytest.raises(IndexError):
        view[0]
    with store.borrow("frames"):
        view[0] = -1
        assert whole[:4].tolist() == [0, 1, -1, 3]
    with store.borrow("frames"):
        assert whole[2] == -1
    store.close()
    assert not any(tmp_path.iterdir())


def test_a_tensor_is_written_once_unless_it_changes(tmp_path):
    store, x = ActivationStore(0, tmp_path), values()
    store.put("first", x)
    for _ in range(3):
        with store.borrow("first"):
            store.put("second", (x, None))
    assert store.spilled == BYTES
    with store.borrow("second"):
        x += 1
    store.drop("first")
    with store.borrow("second"):
        assert torch.equal(x, values(1))
    assert store.spilled == 2 * BYTES


def test_batches_that_take_turns_keep_as_many_in_memory_as_fit(tmp_path):
    store, tensors = ActivationStore(3 * BYTES, tmp_path), [values(batch) for batch in range(6)]
    for batch, tensor in enumerate(tensors):
        store.put(batch, tensor)
    for batch in [*range(6)] * 2:
        with store.borrow(batch) as tensor:
            assert torch.equal(tensor, values(batch))
        assert sum(tensor.numel() for tensor in tensors) == 3 * SIZE


def test_the_cache_gives_way_first_and_never_returns_what_has_changed(tmp_path):
    store, x = ActivationStore(2 * BYTES, tmp_path), values()
    store.cache("changed", (x, None))
    assert store.cached("changed")[0] is x
    x.neg_()
    assert store.cached("changed") is None
    store.cache("evicted", values())
    store.put("activations", [values(), values()])
    assert store.cached("evicted") is None and not store.spilled


@pytest.mark.parametrize("limit", [0, 1.5 * BYTES, 10 * BYTES])
def test_rows_are_the_same_in_memory_and_in_a_file(tmp_path, limit):
    parts = [values(start).view(-1, 64) for start in (0, 7, 9)]
    store = ActivationStore(limit, tmp_path)
    rows, picked = store.concatenate(iter(parts), torch.empty(0, 64)), torch.tensor([190, 0, 64])
    assert torch.equal(rows.take(picked), torch.cat(parts)[picked]) and store.spilled == 3 * BYTES * (limit < 3 * BYTES)


def test_a_paused_pass_keeps_its_grad_mode_and_autocast_to_itself():
    layer, seen = torch.nn.Identity(), {}

    def modes():
        return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")

    def special():
        with torch.no_grad(), torch.autocast("cpu"):
            layer(torch.ones(1))
            seen["special"] = modes()

    def ordinary():
        layer(torch.ones(1))
        seen["ordinary"] = modes()

    keys = [Pass(Stream.SOURCE, batch) for batch in range(2)]
    forwards = dict(zip(keys, (special, ordinary), strict=True))
    paused = PausedForwards(forwards, [layer], ActivationStore(), ALONE, lambda key: nullcontext())
    assert modes() == (True, False) and not paused.waiting[keys[0]].modes.grad
    for key in reversed(keys):
        paused.answer(key, None)
    assert seen == {"special": (False, True), "ordinary": (True, False)} and modes() == (True, False)
