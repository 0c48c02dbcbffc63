"""Our fused groups and never-quantized modules, against the model that vLLM builds for each family."""

from collections import defaultdict
from itertools import product

import pytest
import torch
import transformers
from huggingface_hub.errors import StrictDataclassClassValidationError
from transformers.models.auto import modeling_auto

from quantize.formats.registry import open_checkpoint
from quantize.formats.sources import open_source
from tests import headers
from tests.engines.vllm import declared, structure
from tests.engines.vllm.declared import NEVER_QUANTIZED_TOGETHER
from tests.families import configs, deepseek, sweep, table

# The architecture that a family's releases name, where vLLM knows it only by that.
RELEASED_AS = {
    "bailing_hybrid": "BailingMoeV3ForCausalLM",
    "deepseek_ocr2": "DeepseekOCR2ForCausalLM",
    "hyperclovax_vision_v2": "HCXVisionV2ForCausalLM",
    "kimi_k25": "KimiK25ForConditionalGeneration",
    "lighton_ocr": "LightOnOCRForConditionalGeneration",
    "unlimited_ocr": "UnlimitedOCRForCausalLM",
    "whisper": "WhisperForConditionalGeneration",
}


@pytest.mark.parametrize("family", configs.FAMILIES)
def test_what_vllm_fuses_is_one_group_and_what_it_never_quantizes_is_kept(load, family, tmp_path):
    try:
        source = sweep.save(tmp_path / "source", family)
        if family == "deepseek_v4":
            deepseek.rename(source)
        layers = structure.layers(load, source, tmp_path / "marked")
    except Exception:  # the table says which families this may happen to
        layers = []
    if not layers:
        table.require("Fused groups", family, compare_without_building(family))
        return
    table.require("Fused groups", family, "Compared with the model that vLLM builds")
    matrices = open_source(str(source)).matrices
    for layer in layers:
        taken = [matrices[name] for name in layer.matrices if matrices[name].role not in (None, "router")]
        if layer.is_quantizable:
            assert not taken or len({matrices[name].group for name in layer.matrices}) == 1, layer
        else:
            assert all(matrix.keep for matrix in taken), layer


def compare_without_building(family):
    """Compare our groups for the family with what vLLM would fuse, and return how vLLM's were found."""
    from vllm.model_executor.models.registry import _VLLM_MODELS

    architecture = configs.SEEING.get(family) or modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]
    served_as = RELEASED_AS.get(family, architecture)
    module = _VLLM_MODELS[served_as][0] if served_as in _VLLM_MODELS else "transformers"
    if module == "transformers" and not getattr(transformers, architecture).is_backend_compatible():
        return "vLLM has no model for it"
    try:
        config = configs.config(family)
        shapes = headers.meta_shapes(config, configs.auto_class(family))
    except (ImportError, ValueError, AttributeError, StrictDataclassClassValidationError):
        return "Not compared, since no tiny model of it can be made here"
    if module == "transformers":
        groups, how = fallback_groups(config, family), "Compared with what vLLM would fuse in transformers' model"
    else:
        files = declared.files_of(module)
        pairs = (pair for file in files for pair in declared.groups_in(file).items())
        groups = {parts for fused, parts in pairs if fused not in NEVER_QUANTIZED_TOGETHER}
        how = "Compared with what vLLM's source declares"
    siblings = defaultdict(dict)
    for matrix in declared.matrices(shapes, config.to_dict()).values():
        siblings[matrix.parent][matrix.leaf] = matrix
    for leaves, parts in product(siblings.values(), groups):
        if parts <= leaves.keys() and not all(leaves[part].keep for part in parts):
            assert len({leaves[part].group for part in parts}) == 1, [leaves[part].name for part in parts]
    return how


def fallback_groups(config, family):
    """Return the groups that vLLM's tracer fuses in a family for which it runs transformers' model."""
    from vllm.model_executor.models.transformers.fuser import get_fusers

    with torch.device("meta"):
        model = configs.auto_class(family).from_config(config)
    kinds = {type(module): module for module in model.modules()}.values()
    holders = (module for module in kinds if any(isinstance(child, torch.nn.Linear) for child in module.children()))
    fusers = (fuser for module in holders for fuser in get_fusers(module) if hasattr(fuser, "shards"))
    return {frozenset(name for name, _ in fuser.shards) for fuser in fusers}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Return a Gemma 4 whose last two layers read the caches of the first two, and whose layer 1 has no v_proj."""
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
