"""Our fused groups and never-quantized modules, against the model that vLLM builds for each family."""

import pytest

from quantize.export.registry import open_checkpoint
from quantize.source.opening import open_source
from tests.engines.vllm import structure
from tests.families import configs, deepseek, sweep, table


@pytest.mark.parametrize("family", configs.FAMILIES)
def test_what_vllm_fuses_is_one_group_and_what_it_never_quantizes_is_kept(load, family, tmp_path):
    try:
        source = sweep.save(tmp_path / "source", family)
        if family == "deepseek_v4":
            deepseek.rename(source)
        layers = structure.layers(load, source, tmp_path / "marked")
    except Exception:  # the table says which families this may happen to
        layers = []
    table.require("Fused groups", family, "Equal to vLLM's, or wider" if layers else "Not compared")
    matrices = open_source(str(source)).matrices if layers else {}
    for layer in layers:
        taken = [matrices[name] for name in layer.matrices if matrices[name].role not in (None, "router")]
        if layer.is_quantizable:
            assert not taken or len({matrices[name].group for name in layer.matrices}) == 1, layer
        else:
            assert all(matrix.keep for matrix in taken), layer


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Its last two layers read the caches of the first two, and layer 1 has no v_proj."""
    return sweep.save(tmp_path_factory.mktemp("gemma"), "gemma4_text", enable_moe_block=False, attention_k_eq_v=True)


@pytest.mark.parametrize("export", ["modelopt", "compressed_tensors"])
@pytest.mark.parametrize("scheme", ["none", "fp8", "nvfp4"])
def test_values_that_are_filled_from_the_keys_get_the_keys_scheme(load, run, gemma, export, scheme):
    rules = f"rules: {{mlp: {{roles: [mlp], scheme: nvfp4}}, attention: {{roles: [attention], scheme: {scheme}}}}}"
    model, _ = load(run(rules, gemma, f"export={export}").checkpoint)
    fused = dict(model.model.layers[1].self_attn.qkv_proj.named_parameters())
    assert ("weight_scale" in fused) == (scheme != "none")
    assert not any(tensor.float().isnan().any() for tensor in fused.values())


@pytest.mark.parametrize("export", ["modelopt", "compressed_tensors"])
def test_a_layer_that_reads_anothers_cache_is_given_its_scales(load, run, gemma, export):
    checkpoint = run("nvfp4", gemma, "recipe.kv_cache=fp8", f"export={export}").checkpoint
    model, _ = load(checkpoint)
    loaded = [
        (layer.self_attn.attn.k_scale.item(), layer.self_attn.attn.v_scale.item()) for layer in model.model.layers
    ]
    assert loaded == list(open_checkpoint(checkpoint).weights.kv_scales.values()) and loaded[2:] == loaded[:2]
