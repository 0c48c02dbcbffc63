"""Matrices that vLLM runs as one. tests/engines/vllm compares every such group with vLLM's own."""

import json

import pytest

from quantize import QuantizeError
from tests import tiny
from tests.families import sweep

QKV = ("q_proj", "k_proj", "v_proj")
SPARSE = {"layer_types": ["full_attention", "minimax_m3_sparse"] * 2}


@pytest.mark.parametrize(
    ("family", "changes", "block", "parts"),
    [
        ("bailing_hybrid", {}, "0.attention", (*QKV, "b_proj")),
        ("minimax_m3_vl", SPARSE, "1.self_attn", (*QKV, "index_q_proj", "index_k_proj")),
        ("recurrent_gemma", {}, "0.temporal_block", ("linear_x", "linear_y")),
    ],
)
def test_the_parts_of_a_fused_layer_share_their_scales(run, tmp_path, family, changes, block, parts):
    source = sweep.save(tmp_path / "source", family, **changes)
    tensors = tiny.tensors(run("nvfp4", source, "recipe.misfit=copy").checkpoint)
    for scale in ("weight_scale_2", "input_scale"):
        endings = tuple(f".layers.{block}.{part}.{scale}" for part in parts)
        values = [tensor.item() for name, tensor in tensors.items() if name.endswith(endings)]
        assert len(values) == len(parts) and len(set(values)) == 1


def test_b_proj_may_differ_from_its_group_only_in_the_fp8_export(plan, tmp_path):
    source = sweep.save(tmp_path / "source", "bailing_hybrid")

    def without_b_proj(scheme, export):
        rules = {"qkv": {"scheme": scheme, "names": [f"layers.0.attention.{part}" for part in QKV]}}
        return plan(json.dumps({"rules": rules, "export": export}), source)

    assert without_b_proj("fp8_block", "fp8").verdicts["vllm"].status == "unknown"
    with pytest.raises(QuantizeError, match=r"fuses matrices into model\.layers\.0\.attention\.qkvb_proj"):
        without_b_proj("nvfp4", "modelopt")
