"""Our fused groups against every one that vLLM's source declares, for architectures that transformers lacks too."""

import pytest

from tests.engines.vllm import declared

# Where a file is not named for the model_type of its decoder.
MODEL_TYPES = {"bailing_moe_v3": "bailing_hybrid", "glm4v": "chatglm", "kimi_k3": "kimi_linear"}
# The module that holds the parts, where the rules depend on it.
PARENTS = {
    "fused_wkv_wgate": "attn.compressor",
    "input_mix_weight_down_block_inject": "attn_hyper_connection",
    "key_projection": "self_attn.indexer",
    "qkvr": "attn",
    "wkv_index": "self_attn.indexer",
}
# A file may fill one layer from either of two sets of names.
SPELLINGS = ({"fc1", "fc3"}, {"w1", "w3"}, {"wq", "wk", "wv"}, {"query", "key", "value"})
SPELLINGS += ({"query_net", "key_net", "value_net"},)
RENAMED = {"output_gate_proj": "gate_proj"}  # by vLLM, as it loads


def _cases():
    for file in declared.model_files():
        for fused, parts in declared.groups_in(file).items():
            for names in (parts.difference(*SPELLINGS), *(parts & spelling for spelling in SPELLINGS)):
                if len(names) > 1 and fused not in declared.NEVER_QUANTIZED_TOGETHER:
                    yield declared.label(file), fused, tuple(sorted(RENAMED.get(name, name) for name in names))


CASES = sorted(set(_cases()))


def test_each_way_of_declaring_a_group_is_read():
    assert ("llama", "qkv_proj", ("k_proj", "q_proj", "v_proj")) in CASES
    assert ("bailing_moe_v3", "qkvb_proj", ("b_proj", "k_proj", "q_proj", "v_proj")) in CASES
    assert ("minimax_m3", "qkv_proj", ("index_k_proj", "index_q_proj", "k_proj", "q_proj", "v_proj")) in CASES
    assert len({label for label, _, _ in CASES}) > 150


@pytest.mark.parametrize(("label", "fused", "parts"), CASES, ids=[f"{label}-{fused}" for label, fused, _ in CASES])
def test_the_parts_of_a_declared_layer_are_one_group_or_are_all_kept(label, fused, parts):
    parent = f"model.layers.0.{PARENTS.get(fused, 'self_attn')}"
    shapes = {f"{parent}.{part}.weight": (32, 32) for part in parts}
    matrices = declared.matrices(shapes, {"model_type": MODEL_TYPES.get(label, label)}).values()
    assert len({matrix.group for matrix in matrices}) == 1 or all(matrix.keep for matrix in matrices)
