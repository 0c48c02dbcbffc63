"""What an engine would round again is written so that nothing changes, or else is scored."""

import pytest
import torch

import quantize
from quantize.cli import main
from quantize.formats.registry import open_checkpoint
from tests import tiny


@pytest.mark.parametrize("calibrator", ["max", "mse", "awq"])
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "mixtral", "deepseek_v3"])
def test_a_fused_group_has_one_fp8_scale(model, run, family, calibrator):
    done = run("fp8", model(family), f"recipe.calibrator={calibrator}")
    weights, scales = open_checkpoint(done.checkpoint).weights, {}
    for name, module in weights.packed.items():
        scales.setdefault(weights.matrices[name].group, set()).add(module.load().scales.item())
    assert len(scales) < len(weights.packed) and {len(one) for one in scales.values()} == {1}
    assert max(module["error"] for module in done.manifest["modules"].values()) < 0.03
    assert not quantize.verify(done.checkpoint).warnings


def test_parts_with_different_calibrators_still_share_it(model, run):
    done = run("extends: fp8\nrules: {k: {names: [k_proj], scheme: fp8, calibrator: mse}}", model("llama"))
    q = done.manifest["modules"]["model.layers.0.self_attn.q_proj"]
    assert q["calibrator"] == "mse" and "shares its one scale" in q["fallback"]
    assert not quantize.verify(done.checkpoint).warnings


@pytest.mark.parametrize(("recipe", "key"), [("fp8", "share_fp8_scales"), ("fp8_block", "power_of_two_scales")])
def test_scales_that_an_engine_would_change_are_reported(model, run, capsys, recipe, key):
    source = model("llama", head_dim=64)
    assert not quantize.verify(run(recipe, source, "recipe.calibrator=mse").checkpoint).warnings
    done = run(recipe, source, f"recipe.{key}=false")
    assert any(key in warning for warning in done.metrics["warnings"])
    assert main(["eval", str(done.checkpoint), "eval.seq_len=8", "eval.fixtures=false"]) == 0
    assert key in capsys.readouterr().out


@pytest.mark.parametrize("export", ["modelopt", "compressed_tensors"])
def test_kv_scales_have_headroom_and_survive_the_models_dtype(model, run, export):
    for options, low, high in (((), 4, 8), (("recipe.kv_headroom=null",), 0.999, 1.001)):
        done = run("nvfp4", model("llama"), f"export={export}", "recipe.kv_cache=fp8", *options)
        for block, scales in open_checkpoint(done.checkpoint).weights.kv_scales.items():
            for scale, amax in zip(scales, done.manifest["kv_amax"][block].values(), strict=True):
                assert low <= 448 * scale / amax < high
                assert options or torch.tensor(scale).bfloat16().item() == torch.tensor(scale).half().item() == scale


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt_oss", "qwen3_5_moe_text"])
def test_queries_are_rounded_beside_an_fp8_cache(model, run, monkeypatch, family):
    seen, matmul, attend = [], torch.matmul, torch.nn.functional.scaled_dot_product_attention

    def noted(function):
        return lambda queries, *rest, **options: seen.append(queries) or function(queries, *rest, **options)

    def are_rounded(kv_cache):
        loaded = quantize.load(run("nvfp4_w4a16", model(family), kv_cache, "recipe.serve=[]").checkpoint)
        seen.clear()
        with monkeypatch.context() as patch:
            patch.setattr(torch.nn.functional, "scaled_dot_product_attention", noted(attend))
            if family == "gpt_oss":  # its attention is eager
                patch.setattr(torch, "matmul", noted(matmul))
            loaded(tiny.token_ids())
        return torch.equal(seen[0], seen[0].to(torch.float8_e4m3fn).float())

    assert are_rounded("recipe.kv_cache=fp8_cast") and not are_rounded("recipe.kv_cache=none")
