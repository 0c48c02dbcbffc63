"""Models that transformers does not know."""

import copy
import json

import pytest
import torch
from torch import nn

import quantize
from examples import two_tower
from quantize import QuantizeError
from quantize.cli import main
from tests import tiny


def meta(checkpoint):
    return json.loads((checkpoint / "nvfp4_meta.json").read_text())


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    model, tasks = two_tower.build()
    before = copy.deepcopy(model.state_dict())
    return model, before, quantize.run("nvfp4_awq", model, tasks=tasks, out=tmp_path_factory.mktemp("two_tower"))


def test_the_example_has_the_published_counts_and_leaves_the_module_as_it_was(example):
    model, before, done = example
    found = meta(done.checkpoint)
    assert (found["awq_linears"], found["plain_linears"], found["tasks_calibrated"]) == (360, 144, ["task_2", "task_1"])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and not any(m._forward_pre_hooks or m._forward_hooks for m in model.modules())


def test_the_example_has_the_published_keys(example, shared):
    lines = shared("published/nvfp4_meta.pasted.txt").read_text().splitlines()
    published, ours = json.loads("".join(line.strip("| ") for line in lines)), meta(example[2].checkpoint)
    assert list(ours) == list(published)
    for content in (ours, published):
        for entry in content["per_weight"].values():
            entry["shape"] = len(entry["shape"])
    assert ours == published | {"tasks_calibrated": ["task_2", "task_1"]}  # the names of a user's tasks are private


def test_load_fills_a_fresh_module_with_what_the_layout_describes(example):
    model, _, done = example
    written, by_hand = tiny.tensors(done.checkpoint), two_tower.TwoTower()
    values = torch.tensor(meta(done.checkpoint)["fp4_lut_pos"])
    for name, parameter in by_hand.state_dict().items():
        module = name.removesuffix(".weight")
        if name not in written:
            codes = (
                torch.stack([written[f"{module}.qweight"] & 15, written[f"{module}.qweight"] >> 4], -1)
                .flatten(1)
                .long()
            )
            scales = written[f"{module}.scales_bf16"].float().repeat_interleave(16, 1)
            written[name] = values[codes & 7] * (1 - 2 * (codes >> 3)) * scales
        parameter.copy_(written[name])
    loaded, x = quantize.load(done.checkpoint, into=two_tower.TwoTower()), torch.randn(1, 8, two_tower.WIDTH)
    for task in two_tower.TOWERS:
        torch.testing.assert_close(loaded(x, task), by_hand(x, task))
        assert (loaded(x, task) - model(x, task)).norm() < 0.35 * model(x, task).norm()
    assert quantize.verify(done.checkpoint).ok


def test_a_module_that_does_not_fit_is_refused_untouched(example):
    small = two_tower.TwoTower(layers=2)
    before = copy.deepcopy(small.state_dict())
    with pytest.raises(QuantizeError, match="is not in the module"):
        quantize.load(example[2].checkpoint, into=small)
    torch.testing.assert_close(small.state_dict(), before)
    with pytest.raises(QuantizeError, match="into=model"):
        quantize.load(example[2].checkpoint)


def test_with_a_task_left_out_the_command_names_the_tower_that_saw_no_data(tmp_path, capsys):
    factory = ["custom._target_=examples.two_tower.build", "custom.tasks=[x2t_image]", "custom.layers=2"]
    assert main(["recipe=nvfp4_awq", "export=state_dict", *factory, f"out={tmp_path}"]) == 0
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "saw no calibration data" in line)
    assert "14 matrices" in line and "mlp_moe_gen" in line and "q_proj_moe_gen" in line and "q_proj," not in line
    assert (meta(tmp_path / "checkpoint")["awq_linears"], meta(tmp_path / "checkpoint")["plain_linears"]) == (10, 18)


class SharedNorm(nn.Module):
    def __init__(self, leak=False):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.a, self.b, self.leak = (
            two_tower.norm(),
            two_tower.linear(64, 64),
            two_tower.linear(64, 64),
            leak,
        )

    def forward(self, x, head):
        x = self.norm(x)
        return getattr(self, head)(x) + x * self.leak


@pytest.mark.parametrize(("heads", "leak", "rescaled"), [("ab", False, 2), ("a", False, 0), ("ab", True, 0)])
def test_a_norm_is_rescaled_only_if_all_of_its_readers_are_known(tmp_path, heads, leak, rescaled):
    model, x = SharedNorm(leak), torch.randn(100, 64)
    tasks = {head: lambda model, head=head: model(x, head) for head in heads}
    checkpoint = quantize.run("nvfp4_awq", model, tasks=tasks, out=tmp_path).checkpoint
    assert meta(checkpoint)["awq_linears"] == rescaled
    loaded = quantize.load(checkpoint, into=SharedNorm(leak))
    assert all((loaded(x, head) - model(x, head)).norm() < 0.12 * model(x, head).norm() for head in "ab")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Give tasks="),
        ({"tasks": {"a": 3}}, "must map each task's name to a function"),
        ({"overrides": ["export=modelopt"]}, "Use export=state_dict"),
        ({"data": "gsm8k"}, "brings its own"),
    ],
)
def test_a_mistaken_call_is_refused(tmp_path, arguments, message):
    with pytest.raises(QuantizeError, match=message):
        quantize.run("nvfp4_awq", SharedNorm(), out=tmp_path, **arguments)


def test_a_transformers_checkpoint_can_be_a_state_dict_too(model, run):
    checkpoint = run("nvfp4_awq", model("llama"), "export=state_dict").checkpoint
    ids = tiny.token_ids()
    torch.testing.assert_close(
        quantize.load(checkpoint, into=tiny.build("llama"))(ids).logits, quantize.load(checkpoint)(ids).logits
    )


def test_weights_too_small_for_a_format_without_a_tensor_scale_are_reported(tmp_path):
    model = SharedNorm()
    model.b.weight.data *= 0.004
    done = quantize.run("nvfp4_w4a16", model, out=tmp_path, overrides=["recipe.calibrator=mse"])
    (warning,) = (w for w in done.metrics["warnings"] if "Underflow" in w)
    assert "the weights of b are too small" in warning


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.main, self.late, self.late_norm = (
            norm,
            *(two_tower.linear(64, 64) for _ in "ab"),
            two_tower.norm(),
        )

    def forward(self, x, late):
        x = self.norm(x)
        return self.main(x) + (self.late_norm(self.late(x)) if late else 0)


class Tangled(nn.Module):
    def __init__(self, how):
        super().__init__()
        torch.manual_seed(0)
        norms = [two_tower.norm()] * 2 if how == "shared" else [two_tower.norm(), two_tower.norm()]
        self.layers, self.how = nn.ModuleList(map(Block, norms)), how

    def forward(self, x, late=True):
        return sum(layer(x, late) + (self.how == "used outside" and layer.norm(x)) for layer in self.layers)


@pytest.mark.parametrize("how", ["plain", "shared", "used outside", "late branch"])
def test_a_norm_with_readers_that_tracing_cannot_see_is_left_alone(tmp_path, how):
    model, x = Tangled(how), torch.randn(100, 64)
    tasks = {"only": lambda model: [model(x, late=how != "late branch"), model(x)]}
    checkpoint = quantize.run("nvfp4_awq", model, tasks=tasks, out=tmp_path).checkpoint
    assert meta(checkpoint)["awq_linears"] == (4 if how == "plain" else 0)
    assert (quantize.load(checkpoint, into=Tangled(how))(x) - model(x)).norm() < 0.12 * model(x).norm()
