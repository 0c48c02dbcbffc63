"""AWQ's factors are folded away completely, and help."""

import json

import pytest
import torch
from safetensors.torch import save_file

import calibrators
import quantize
from quantize.engine.layers.layer import Layer
from quantize.formats.registry import open_checkpoint
from quantize.formats.sources import open_source
from tests import tiny

AWQ = ("recipe.calibrator=awq", "recipe.serve=[]")


def with_outliers(source):
    """Norm gains that differ widely between channels, as in trained models."""

    def change(tensors):
        noise = torch.Generator().manual_seed(0)
        for name, tensor in tensors.items():
            if tensor.ndim == 1 and name.endswith("weight") and len(tensor) == 128:
                tensor.mul_(0.2).add_(torch.rand(128, generator=noise) ** 16 * 3)

    tiny.edit(source, change)
    return source


@pytest.fixture
def unrounded(monkeypatch, run, tmp_path):
    """Runs AWQ, and gives the stock model that holds the folded weights before any rounding."""

    def stock(source, *overrides):
        weights, rescaled = {}, Layer.weight

        def keep(self, matrix, read):
            weights[matrix] = rescaled(self, matrix, read)
            return weights[matrix]

        monkeypatch.setattr(Layer, "weight", keep)
        done = run("nvfp4_w4a16", source, *AWQ, *overrides)
        tensors = {name: tensor.clone() for name, tensor in tiny.tensors(source).items()}
        written = tiny.tensors(done.checkpoint)
        tensors |= {
            name: written[name] for name, entry in done.manifest["tensors"].items() if entry["fate"] == "rescaled"
        }
        for matrix, weight in weights.items():
            view = tensors[matrix.tensor][matrix.expert.index] if matrix.stacked else tensors[matrix.tensor]
            (view.T if matrix.transposed else view)[slice(*matrix.stacked or [None])] = weight
        twin = tmp_path / "folded"
        twin.mkdir()
        (twin / "config.json").write_text((source / "config.json").read_text())
        save_file(tensors, twin / "model.safetensors", {"format": "pt"})
        return done, tiny.stock(twin)

    return stock


# For each architecture, matrices that must be rescaled and matrices that cannot be.
FOLDS = {
    "llama": (["self_attn.k_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"], []),
    "qwen2": (["self_attn.v_proj", "self_attn.o_proj"], []),
    "gemma3": (["self_attn.q_proj", "mlp.gate_proj"], []),
    "gpt2": (["attn.c_attn", "mlp.c_fc"], ["mlp.c_proj"]),
    "starcoder2": (["self_attn.q_proj", "mlp.c_fc"], ["mlp.c_proj"]),
    "phi3": (["self_attn.qkv_proj", "mlp.down_proj"], []),
    "olmo2": (["mlp.down_proj"], ["self_attn.q_proj", "mlp.up_proj"]),
    "granitemoe": (["experts.0.gate_proj", "experts.3.up_proj", "experts.1.down_proj"], []),
    "qwen3_5_moe_text": (["in_proj_qkv", "in_proj_a", "shared_expert.up_proj", "experts.0.up_proj"], []),
    "deepseek_v3": (["kv_a_proj_with_mqa", "q_b_proj", "shared_experts.gate_proj", "experts.0.up_proj"], []),
    "llama4": (["experts.0.up_proj", "shared_expert.up_proj"], []),
    "gpt_oss": (["experts.0.up_proj"], ["experts.0.down_proj"]),
    "glm5_next": (["self_attn.q_proj", "q_a_proj", "experts.0.up_proj"], ["down_proj"]),  # its MLPs clamp
}


QUICK = ("llama", "gpt2", "gemma3", "granitemoe")  # plain norms, biases and [in, out], 1 + weight, and experts


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in FOLDS])
def test_with_rounding_off_the_logits_are_unchanged(own_model, unrounded, monkeypatch, name):
    noise = torch.Generator().manual_seed(0)

    def at_random(consumers, inputs, last, storable):
        return storable(2 ** (4 * torch.rand(len(inputs.mean_abs), generator=noise) - 2))

    monkeypatch.setattr("calibrators.solvers.awq.search", at_random)
    source = with_outliers(own_model(name, torch.float32))
    done, folded = unrounded(source)
    ids = tiny.token_ids()
    torch.testing.assert_close(folded(ids).logits, tiny.stock(source)(ids).logits, atol=1e-4, rtol=0)
    used = {key: module["calibrator"] for key, module in done.manifest["modules"].items()}
    folds, cannot = FOLDS[name]
    assert all("awq" in {how for key, how in used.items() if key.endswith(end)} for end in folds)
    assert all({how for key, how in used.items() if key.endswith(end)} == {"mse"} for end in cannot)


def test_routing_is_unchanged_when_a_norm_also_feeds_the_router_and_the_shared_experts_gate(own_model, unrounded):
    source = with_outliers(own_model("qwen3_5_moe_text", torch.float32))
    done, folded = unrounded(source)
    for tensor in ("post_attention_layernorm", "mlp.gate", "mlp.shared_expert_gate"):
        assert done.manifest["tensors"][f"model.layers.0.{tensor}.weight"]["fate"] == "rescaled"
    ours, theirs = (m(tiny.token_ids(), output_router_logits=True).router_logits for m in (folded, tiny.stock(source)))
    assert all(torch.equal(a.topk(2).indices, b.topk(2).indices) for a, b in zip(ours, theirs, strict=True))


def test_input_scales_are_those_of_the_rescaled_inputs(own_model, unrounded):
    source = with_outliers(own_model("llama", torch.float32))
    done, folded = unrounded(source, "recipe.rules.linear.scheme=nvfp4")
    seen = {name: [] for name in done.manifest["modules"]}
    for name, peaks in seen.items():
        folded.get_submodule(name).register_forward_pre_hook(
            lambda _, args, peaks=peaks: peaks.append(args[0].abs().max().item())
        )
    for ids in tiny.tensors(done.checkpoint.parent).values():
        folded(ids.long())
    assert {name: max(peaks) for name, peaks in seen.items()} == pytest.approx(
        {name: module["input_amax"] for name, module in done.manifest["modules"].items()}, rel=1e-4
    )


def test_a_plain_nvfp4_reader_gives_the_simulated_logits(own_model, run):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    source = with_outliers(own_model("llama"))
    checkpoint = run("nvfp4_awq", source).checkpoint
    written, stock = tiny.tensors(checkpoint), tiny.stock(source)
    assert json.loads((checkpoint / "config.json").read_text())["quantization_config"]["quant_algo"] == "W4A16_NVFP4"
    for name, parameter in stock.state_dict().items():
        values = written.pop(name)
        if values.dtype == torch.uint8:
            scales = {"scale": written.pop(f"{name}_scale"), "double_scale": written.pop(f"{name}_scale_2")}
            values = NVFP4QTensor(parameter.shape, torch.float32, values).dequantize(block_sizes={-1: 16}, **scales)
        parameter.copy_(values)
    assert not written
    ids = tiny.token_ids()
    torch.testing.assert_close(quantize.load(checkpoint)(ids).logits, stock(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("recipe", ["nvfp4_awq", "int4_awq"])
def test_awq_has_less_error_than_max_on_other_tokens(own_model, run, recipe):
    source = with_outliers(own_model("llama"))
    ids = tiny.token_ids(4, 32)
    exact = tiny.stock(source)(ids).logits
    with_awq, with_max = (
        quantize.load(run(recipe, source, *o).checkpoint)(ids).logits for o in ([], ["recipe.calibrator=max"])
    )
    assert (with_awq - exact).norm() < 0.95 * (with_max - exact).norm()


@pytest.mark.parametrize("scheme", ["nvfp4", "int"])
@pytest.mark.parametrize("case", ["dead channel", "beyond float16", "singular", "overflowing"])
def test_awkward_inputs_leave_awq_no_worse_than_mse(scheme, case):
    torch.manual_seed(0)
    weight, inputs = torch.randn(64, 64), torch.randn(200, 64) * torch.randn(64).exp()
    if case == "dead channel":
        inputs[:, 3] = 0
    elif case == "singular":
        inputs = inputs[:, :1].expand(-1, 64)
    else:
        inputs[:, 3] *= 1e6 if case == "beyond float16" else 1e25
    errors = [
        (
            inputs.double()
            @ (calibrators.encode(weight, scheme=scheme, calibrator=c, inputs=inputs).dequantize() - weight).double().T
        ).norm()
        for c in ("awq", "mse")
    ]
    assert errors[0] <= errors[1] * (1 + 1e-6)


def test_a_run_on_awkward_inputs_finishes_and_says_where_it_fell_back(own_model, run):
    def spoil(tensors):
        tensors["model.layers.0.input_layernorm.weight"][:4] = 0  # dead channels
        tensors["model.layers.0.post_attention_layernorm.weight"][5] = 3e5  # beyond float16
        tensors["model.layers.1.input_layernorm.weight"][7] = 1e25  # its square is beyond float32
        for part in "qkv":
            tensors[f"model.layers.1.self_attn.{part}_proj.weight"][:, 7] = 0

    source = own_model("llama")
    tiny.edit(source, spoil)
    done = run("nvfp4_w4a16", source, *AWQ, "calib.samples=2")  # fewer tokens than channels: a singular Hessian
    module = done.manifest["modules"]["model.layers.1.self_attn.q_proj"]
    assert (module["calibrator"], module["fallback"]) == ("mse", "its inputs are too large to measure")
    assert any("mse in place of awq" in w and "model.layers.1.self_attn" in w for w in done.metrics["warnings"])
    assert quantize.load(done.checkpoint)(tiny.token_ids()).logits.isfinite().all()
    dead = open_checkpoint(done.checkpoint).weights.packed["model.layers.0.self_attn.q_proj"].read()[:, :4]
    original = open_source(str(source)).tensors["model.layers.0.self_attn.q_proj.weight"].read()[:, :4]
    assert (dead - original).norm() < 0.5 * original.norm()
