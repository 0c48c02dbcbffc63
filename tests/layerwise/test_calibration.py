import os
import subprocess
import sys
import weakref

import pytest
import torch

import quantize
from quantize.data import Batch
from quantize.engine.calibration import quantize_weights
from quantize.engine.compute import CPU
from quantize.engine.layers.feeds import BatchFeed
from quantize.engine.model.meta_model import MetaModel
from quantize.formats.registry import open_checkpoint
from quantize.source.weights import Weights
from tests import tiny
from tests.conftest import NO_STATE, SMALL

CALIBRATORS = ["max", "mse", "awq", "hessian", "gptq", "best"]


class Discard:
    def __getattr__(self, name):
        return lambda *args: {}


def calibrate(plan, batches):
    return quantize_weights(plan, Discard(), CPU, BatchFeed(MetaModel(plan.source), batches))


def assert_same_statistics(a, b):
    assert {name: m.tokens for name, m in a.items()} == {name: m.tokens for name, m in b.items()}
    assert [m.input_amax for m in a.values()] == pytest.approx([b[name].input_amax for name in a], rel=1e-5)


@pytest.mark.parametrize("calibrator", CALIBRATORS)
def test_fused_matrices_share_their_tensor_and_input_scales(own_model, run, calibrator):
    def unbalance(tensors):
        for name in tensors:
            if name.endswith(("up_proj.weight", "v_proj.weight", "in_proj_z.weight")):
                tensors[name].mul_(8)

    source = own_model("qwen3_5_moe_text")
    tiny.edit(source, unbalance)
    written = tiny.tensors(run("nvfp4", source, f"recipe.calibrator={calibrator}", "calib.samples=2").checkpoint)
    groups = [
        [f"3.self_attn.{part}_proj" for part in "qkv"],
        ["0.linear_attn.in_proj_qkv", "0.linear_attn.in_proj_z"],
        ["0.linear_attn.in_proj_a", "0.linear_attn.in_proj_b"],
        ["1.mlp.shared_expert.gate_proj", "1.mlp.shared_expert.up_proj"],
        *([f"2.mlp.experts.{expert}.{part}_proj" for part in ("gate", "up")] for expert in range(4)),
    ]
    for scale in ("weight_scale_2", "input_scale"):
        assert all(len({written[f"model.layers.{name}.{scale}"].item() for name in group}) == 1 for group in groups)
    assert len({written[f"model.layers.2.mlp.experts.{e}.down_proj.input_scale"].item() for e in range(4)}) == 1


@pytest.mark.parametrize("recipe", ["nvfp4", "fp8", "mxfp8", "fp8_block"])
def test_degenerate_weights_give_finite_positive_scales(own_model, run, recipe):
    def degrade(tensors):
        tensors["model.layers.0.mlp.down_proj.weight"].zero_()
        tensors["model.layers.0.mlp.up_proj.weight"][0, :16] = 0
        tensors["model.layers.0.mlp.gate_proj.weight"][0, :16] = 1e-9
        tensors["model.layers.1.self_attn.o_proj.weight"][3, 3] = 1e4

    source = own_model("llama")
    tiny.edit(source, degrade)
    checkpoint = run(recipe, source, "recipe.calibrator=mse", "recipe.serve=[]").checkpoint
    packed = open_checkpoint(checkpoint).weights.packed
    assert not packed["model.layers.0.mlp.down_proj"].read().any()
    assert not packed["model.layers.0.mlp.up_proj"].read()[0, :16].any()
    for name, tensor in tiny.tensors(checkpoint).items():
        assert tensor.float().isfinite().all()
        if "_scale" in name and tensor.is_floating_point():
            assert tensor.float().min() >= (2**-6 if tensor.dtype == torch.float8_e4m3fn else 2**-126), name


@pytest.mark.parametrize("calibrator", CALIBRATORS)
def test_an_expert_that_is_never_picked_keeps_its_weights_and_is_reported(own_model, run, calibrator):
    source = own_model("gpt_oss")
    tiny.edit(source, lambda tensors: tensors["model.layers.1.mlp.router.bias"][2].fill_(-100))
    done = run("nvfp4_moe", source, f"recipe.calibrator={calibrator}", "recipe.serve=[]")
    expert = "model.layers.1.mlp.experts.2"
    module = done.manifest["modules"][f"{expert}.down_proj"]
    assert module["tokens"] == {} and "no tokens" in module["fallback"] and module["error"] < 0.1
    assert done.manifest["calibration"]["experts_with_few_tokens"][expert] == 0
    assert any(expert in warning and "no tokens" in warning for warning in done.metrics["warnings"])
    original = tiny.tensors(source)["model.layers.1.mlp.experts.down_proj"][2].T.float()
    packed = open_checkpoint(done.checkpoint).weights.packed[f"{expert}.down_proj"]
    assert (packed.read() - original).norm() < 0.1 * original.norm() and 0 < packed.input_scale < 1


def test_padding_and_batch_size_leave_no_trace(own_model, run, tmp_path):
    source = own_model("qwen3_moe")
    rows = tmp_path / "rows.jsonl"
    rows.write_text(
        "".join(
            f'{{"text": "{text}"}}\n'
            for text in ("short", "sixty letters " * 4 + "long", "sixty others. " * 4 + "long")
        )
    )

    def modules(batch_size):
        manifest = run("nvfp4", source, f"data={rows}", "calib.seq_len=60", f"calib.batch_size={batch_size}").manifest
        return {
            name: (module["tokens"], pytest.approx(module["input_amax"], rel=1e-5))
            for name, module in manifest["modules"].items()
        }

    expected = modules(1)
    tiny.edit(source, lambda tensors: tensors["model.embed_tokens.weight"][0, 0].fill_(1e4))  # the pad token's
    for side, batch_size in (("left", 2), ("right", 2), ("left", 1)):
        tiny.edit_json(source / "tokenizer_config.json", lambda config, side=side: config.update(padding_side=side))
        assert {name: (tokens, amax.expected) for name, (tokens, amax) in modules(batch_size).items()} == expected


@pytest.mark.parametrize("calibrator", ["max", "awq"])
def test_the_order_of_unequal_batches_does_not_matter(plan, model, calibrator):
    planned = plan("nvfp4", model("qwen3_moe"), f"recipe.calibrator={calibrator}")
    batches = [
        Batch("a", {"input_ids": tiny.token_ids(1, 5)}),
        Batch("b", {"input_ids": tiny.token_ids(2, 60, seed=1)}),
    ]
    forward, backward = (calibrate(planned, order).modules for order in (batches, batches[::-1]))
    assert_same_statistics(forward, backward)
    assert forward["model.layers.0.self_attn.q_proj"].tokens == {"a": 5, "b": 120}


def test_expert_counts_are_the_stock_routers(plan, model):
    ids, source = tiny.token_ids(2, 30), model("qwen3_moe")
    record = calibrate(plan("nvfp4", source), [Batch("a", {"input_ids": row[None]}) for row in ids])
    picks = tiny.stock(source)(ids, output_router_logits=True).router_logits[1].topk(2).indices
    counts = [record.modules[f"model.layers.1.mlp.experts.{expert}.down_proj"].tokens["a"] for expert in range(4)]
    assert counts == picks.flatten().bincount().tolist()


def test_one_layer_one_expert_and_the_next_are_in_memory_at_a_time(plan, model, monkeypatch):
    planned = plan("nvfp4_moe", model("granitemoe", num_hidden_layers=4))
    meta_model, alive, reads, read = MetaModel(planned.source), weakref.WeakValueDictionary(), [], Weights.fetch

    def watched(self, matrix):
        values = read(self, matrix)
        if matrix.expert:
            alive[matrix.name] = values
            reads.append(matrix.name)
            previous = f"{matrix.expert.block}.{matrix.expert.index - 1}"
            assert {name.rpartition(".")[0] for name in list(alive)} <= {matrix.parent, previous}
            loaded = [not layer.self_attn.q_proj.weight.isnan().any() for layer in meta_model.layers]
            assert loaded == [index == matrix.layer for index in range(4)]
        return values

    monkeypatch.setattr(Weights, "fetch", watched)
    batches = [Batch("a", {"input_ids": tiny.token_ids(seed=seed)}) for seed in range(3)]
    quantize_weights(planned, Discard(), CPU, BatchFeed(meta_model, batches))
    assert len(reads) == len(set(reads)) == 4 * 4 * 3


def test_a_vision_tower_runs_once_for_each_image_and_only_images_reach_it(plan, model):
    planned = plan(
        "rules: {v: {part: vision, scheme: fp8}, t: {roles: [mlp], scheme: fp8}}\nserve: []", model("idefics3")
    )
    batches = [Batch("text", {"input_ids": tiny.token_ids(1, 9)}), Batch("pictures", *tiny.image_inputs("idefics3"))]
    modules = calibrate(planned, batches).modules
    assert modules["model.vision_model.encoder.layers.0.mlp.fc1"].tokens == {"pictures": 16}
    assert modules["model.connector.modality_projection.proj"].tokens == {"pictures": 4}
    assert modules["model.text_model.layers.1.mlp.up_proj"].tokens == {"text": 9, "pictures": 16}


@pytest.mark.slow
def test_fresh_processes_with_other_hash_seeds_write_the_same_shards(model, tmp_path):
    hashes = []
    for seed in "12":
        command = [
            sys.executable,
            "-m",
            "quantize",
            "recipe=nvfp4_moe",
            f"model={model('granitemoe')}",
            f"out={tmp_path / seed}",
        ]
        subprocess.run([*command, *SMALL, *NO_STATE], check=True, env=os.environ | {"PYTHONHASHSEED": seed})
        hashes.append(quantize.verify(tmp_path / seed).report["files"])
    assert hashes[0] == hashes[1]
