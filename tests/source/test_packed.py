"""Sources that are released quantized."""

import json
from functools import partial

import pytest
import torch

import quantize
from quantize import QuantizeError
from quantize.formats.registry import open_checkpoint
from quantize.formats.sources import open_source
from tests import tiny
from tests.source import releases
from tests.source.releases import integer_config, release, release_gpt_oss

Q = "model.layers.0.self_attn.q_proj"
STACK = "model.layers.0.mlp.experts.gate_up_proj"
FORMS = {
    "deepseek_mxfp4": (releases.deepseek_mxfp4, None),
    "compressed_mxfp4": (releases.compressed_mxfp4, None),
    "modelopt_nvfp4": (releases.modelopt_nvfp4, None),
    "compressed_nvfp4": (releases.compressed_nvfp4, None),
    "int4": (releases.integers, integer_config(4)),
    "int4_by_row": (partial(releases.integers, group=None), integer_config(4)),
    "int4_zero_points": (partial(releases.integers, symmetric=False), integer_config(4)),
    "int3_zero_points": (partial(releases.integers, bits=3, symmetric=False), integer_config(3)),
    "int8_among_int4": (partial(releases.integers, bits=8, group=64), integer_config(4, 8)),
    "int8_unpacked": (partial(releases.integers, bits=8, packed=False), None),
    "int8_unpacked_zero_points": (partial(releases.integers, bits=8, group=None, symmetric=False, packed=False), None),
    "deepseek_fp8": (partial(releases.fp8, tile=(64, 128)), {"weight_block_size": [64, 128]}),
    "small_tiles": (partial(releases.fp8, tile=(32, 32)), {"weight_block_size": [32, 32]}),
    "mxfp8": (partial(releases.fp8, tile=(1, 32), leaf="weight_scale"), None),
    "mistral_fp8": (partial(releases.fp8, tile=None, leaf="qscale_weight", dtype=torch.float32), None),
}


def rule(scheme, names="*_proj", more=""):
    return f"serve: []\n{more}\nrules:\n  all: {{names: ['{names}'], scheme: {scheme}}}"


def changed_weights(done, twin):
    """By matrix, how many weights are not the source's."""
    written, source = open_checkpoint(done.checkpoint).weights, open_source(str(twin))
    return {name: int((one.read() != source.read(source.matrices[name])).sum()) for name, one in written.packed.items()}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_decodes_as_its_maker_says_whole_and_in_pieces(own_model, form):
    source = own_model("llama")
    expected = tiny.tensors(release(source, *FORMS[form]))
    tensors = open_source(str(source)).tensors
    assert tensors.keys() == expected.keys()
    for name, values in expected.items():
        assert tensors[name].shape == values.shape and torch.equal(tensors[name].read(), values), name
        assert torch.equal(tensors[name].read(slice(5, 37)), values[5:37]), name


@pytest.mark.parametrize("form", ["deepseek_mxfp4", "compressed_nvfp4", "int4"])
@pytest.mark.slow
def test_packed_experts_calibrate_as_their_values_do_and_the_untaken_become_bfloat16(own_model, run, form):
    source = own_model("deepseek_v3")
    twin = release(source, *FORMS[form], word=".experts.")
    recipe = "serve: []\nrules: {a: {roles: [shared_expert, attention], scheme: fp8}}"
    done, expected = run(recipe, source), tiny.tensors(run(recipe, twin).checkpoint)
    written = tiny.tensors(done.checkpoint)
    assert written.keys() == expected.keys()
    for name, values in expected.items():
        values = values.bfloat16() if ".experts." in name else values
        assert written[name].dtype == values.dtype and torch.equal(written[name].float(), values.float()), name
    assert done.manifest["tensors"].keys() >= tiny.tensors(source).keys()
    assert "Written as bfloat16" in " ".join(done.manifest["warnings"])
    assert json.loads((done.checkpoint / "config.json").read_text())["quantization_config"]["quant_algo"] == "FP8"


@pytest.mark.parametrize("export", ["modelopt", "compressed_tensors"])
def test_gpt_oss_as_released_goes_to_nvfp4_with_the_same_logits(own_model, run, export):
    source = own_model("gpt_oss", intermediate_size=64)
    twin = release_gpt_oss(source)
    done = run(rule("nvfp4_w4a16", "experts.*"), source, f"export={export}")
    assert {(one["calibrator"], one["rounded_blocks"]) for one in done.manifest["modules"].values()} == {("kept", 0)}
    codes = open_checkpoint(done.checkpoint).weights.packed["model.layers.0.mlp.experts.2.up_proj"].load().codes
    assert torch.equal(codes, tiny.tensors(source)[f"{STACK}_blocks"][2, 1::2].flatten(1))
    ours, theirs = (model(tiny.token_ids()).logits for model in (quantize.load(done.checkpoint), tiny.stock(twin)))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("floor", "lost"), [("true", 3), ("false", 1)])
def test_blocks_too_small_for_nvfp4_are_counted_and_no_other_changes(own_model, run, floor, lost):
    def spread(stacks):
        blocks, scales = stacks[f"{STACK}_blocks"][0], stacks[f"{STACK}_scales"][0]
        scales[1, 0] = 125  # an up row sets the top for the gate rows too
        scales[0] = 125 - torch.tensor([14, 15, 17, 18])
        scales[2, :2], blocks[2, :2] = torch.tensor([200, 0]), 0x88  # zeros count for nothing

    source = own_model("gpt_oss")
    twin = release_gpt_oss(source, spread)
    done = run(rule("nvfp4_w4a16", "experts.*"), source, f"recipe.scale_floor={floor}")
    gate = "model.layers.0.mlp.experts.0.gate_proj"
    assert {
        n: one["rounded_blocks"] for n, one in done.manifest["modules"].items() if one["error"] or one["rounded_blocks"]
    } == {gate: lost}
    changed = changed_weights(done, twin)
    assert 32 * (lost - 1) / 2 < changed.pop(gate) <= 32 * lost and not any(changed.values())
    assert f"{lost} blocks have scales too small" in " ".join(done.manifest["warnings"])


@pytest.mark.parametrize(
    ("form", "scheme", "settings"),
    [
        ("deepseek_mxfp4", "nvfp4", "calibrator: gptq"),
        ("deepseek_mxfp4", "mxfp4", "export: compressed_tensors"),
        ("compressed_mxfp4", "mxfp4", "export: mlx"),
        ("modelopt_nvfp4", "nvfp4", "calibrator: max"),
        ("compressed_nvfp4", "nvfp4_w4a16", "calibrator: mse"),
        ("int4", "int", "export: compressed_tensors"),
        ("int8_unpacked", "int, bits: 8", "export: compressed_tensors"),
        ("mxfp8", "mxfp8", ""),
    ],
)
def test_a_matrix_in_its_target_scheme_keeps_its_codes(own_model, run, form, scheme, settings):
    source = own_model("llama")
    twin = release(source, *FORMS[form])
    done = run(rule(scheme, more=settings), source)
    assert {one["calibrator"] for one in done.manifest["modules"].values()} == {"kept"}
    assert len(changed := changed_weights(done, twin)) == 14 and not any(changed.values())
    assert not [warning for warning in done.manifest["warnings"] if "second time" in warning]


@pytest.mark.parametrize(
    ("encode", "scheme", "why", "way_out"),
    [
        (partial(releases.fp8, dtype=torch.float32), "fp8_block", "no powers of two", "power_of_two_scales"),
        (FORMS["mistral_fp8"][0], "fp8", "one positive tensor scale", "share_fp8_scales"),
        (partial(releases.modelopt_nvfp4, shared=None), "nvfp4_w4a16", "one positive tensor scale", None),
    ],
)
def test_scales_that_an_engine_would_change_are_not_kept_and_the_run_says_so(
    own_model, run, encode, scheme, why, way_out
):
    source = own_model("llama", num_key_value_heads=4, intermediate_size=256, head_dim=64)
    twin = release(source, encode)
    done = run(rule(scheme), source)
    assert done.manifest["modules"][Q]["calibrator"] == "max" and why in done.manifest["modules"][Q]["fallback"]
    assert any("rounded a second time" in warning and why in warning for warning in done.manifest["warnings"])
    if way_out:
        assert not any(changed_weights(run(rule(scheme), source, f"recipe.{way_out}=false"), twin).values())


@pytest.mark.parametrize(
    ("form", "more"), [("int4", ""), ("deepseek_mxfp4", "keep_codes: false"), ("modelopt_nvfp4", "calibrator: awq")]
)
def test_the_plan_warns_of_four_bits_that_are_rounded_again(own_model, plan, form, more):
    source = own_model("llama")
    release(source, *FORMS[form])
    assert any("Rounded a second time" in warning for warning in plan(rule("nvfp4", more=more), source).warnings)


@pytest.mark.parametrize("scheme", ["nvfp4_w4a16, scale_encoding: csf_32x2_v1", "fp8_block"])
@pytest.mark.slow
def test_our_own_checkpoint_as_a_source_gives_the_same_shards(model, run, scheme):
    first = run(rule(scheme, more="calibrator: mse"), model("mixtral", num_key_value_heads=4))
    second = run(rule(scheme), first.checkpoint, state=True)
    assert [name for name, sha in first.manifest["files"].items() if second.manifest["files"][name] != sha] == []


@pytest.mark.parametrize(
    ("form", "change", "message"),
    [
        ("int4", lambda t: t.update({f"{Q}.weight_g_idx": torch.arange(128)}), "weight_g_idx.*out of order"),
        ("int4", lambda t: t[f"{Q}.weight_shape"].sub_(4), r"q_proj.weight .*weight_shape of \[124, 124\]"),
        ("int4", lambda t: t.pop(f"{Q}.weight_scale"), "q_proj.weight_packed .int32. hold packed integers"),
        ("int4", lambda t: t.update({f"{Q}.weight": torch.ones(128, 128)}), "both plain and packed"),
        ("modelopt_nvfp4", lambda t: t.update({f"{Q}.pre_quant_scale": torch.ones(128)}), "rescales a module's"),
        ("compressed_nvfp4", lambda t: t[f"{Q}.weight_global_scale"].zero_(), "q_proj.* tensor scale of inf"),
        ("compressed_mxfp4", lambda t: t[f"{Q}.weight_scale"][3].fill_(255), "q_proj.weight in .* holds NaN"),
        ("compressed_mxfp4", lambda t: t[f"{Q}.weight_scale"][3].fill_(254), "q_proj.weight in .* holds NaN"),
    ],
)
def test_what_would_decode_wrongly_is_refused(own_model, run, form, change, message):
    source = own_model("llama")
    release(source, *FORMS[form])
    tiny.edit(source, change)
    with pytest.raises(QuantizeError, match=message):
        run("nvfp4_w4a16", source)


def test_a_source_that_is_not_kept_copies_out_no_codes_of_what_is_quantized(own_model):
    source = own_model("llama")
    release(source, *FORMS["int4"])
    assert not [name for name in quantize.plan("nvfp4_w4a16", source).unquantized_tensors if "_proj" in name]
