"""Our keys and tensors against those of llama.cpp's own converter, and our reader on its files."""

import copy
import shutil

import gguf
import numpy as np
import pytest
import torch

import quantize
from tests import tiny, variations
from tests.engines.llama import programs, released
from tests.formats import gguf_models, mtp_layers
from tests.formats.gguf_edits import keys_of

pytestmark = [pytest.mark.slow, programs.needs_converter]
# Keys of the converter's that say nothing new, without their architecture. `plan` refuses what would make them matter.
REDUNDANT = ("attention.recurrent_layers", "attention.rope_pattern")
GRANITE_3 = ("attention.head_count_kv", *(f"ssm.{key}" for key in ("conv_kernel", "state_size", "group_count")))
GRANITE_3 += ("ssm.inner_size", "ssm.time_step_rank")  # it lists the key heads by layer, and writes Mamba's sizes
DENSE = ("expert_count", "expert_used_count", "expert_shared_feed_forward_length")
# The keys that differ in one family, or in one case.
OWN_WAY = {
    "qwen3_5": ("expert_feed_forward_length",),  # from a stray key in the config of the tiny dense model
    "olmo3": ("rope.freq_base_swa", "attention.sliding_window_pattern"),  # both are llama.cpp's defaults
    "phi3": ("attention.sliding_window", "rope.scaling.original_context_length"),  # no window; unused without LongRoPE
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), ("rope.dimension_count",)),  # it rotates nothing
    ("deepseek_v4", "MTP"): ("attention.compress_ratios",),  # it lists the MTP layer's, which this file lacks
    ("granite4", "no experts"): DENSE,
    ("granite4", "no Mamba"): GRANITE_3,
    ("granite4", "no Mamba and no experts"): GRANITE_3 + DENSE,
}
# The converter joins these for builds that are newer than ours. Those builds load them apart too.
JOINED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
JOINED |= {"ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps")}
JOINED |= {f"hc_{at}_down_inject": (f"hc_{at}_down", f"hc_{at}_inject") for at in ("attn", "ffn")}
CASES = [(family, "plain") for family in variations.FAMILIES]
CASES += [("llama", "llama3 rope"), ("llama", "attention biases"), ("qwen2", "yarn"), ("gemma3", "linear rope")]
CASES += [("granite", "multipliers"), ("qwen3_5", "other linear heads"), ("gpt_oss", "yarn")]
CASES += [("deepseek_v3", name) for name in ("yarn, equal mscales", "groups of experts", "other latent sizes")]
CASES += [("gemma4", "shared cache, wide MLPs"), ("qwen4", "other linear heads"), ("qwen3_next", "other linear heads")]
CASES += [("glm4_moe", "head norms"), ("glm_moe_dsa", "shared indexer"), ("llama4", "llama3 rope, no band")]
CASES += [("granite4", name) for name in ("no experts", "no Mamba", "no Mamba and no experts")]
CASES += [("nemotron_h_moe", "latent experts"), ("phi3", "short factors"), ("olmo3", "yarn")]
CASES += [(family, "MTP") for family in mtp_layers.FAMILIES]
DRAFTER = ("deepseek_v4", "MTP alone")


def full_tokenizer():
    """The converter adds a token that Qwen's class expects, and cuts the rows of Gemma's table that have none."""
    tokenizer = copy.deepcopy(gguf_models.tokenizer("smollm"))
    spare = [f"<|spare_{number}|>" for number in range(tokenizer.get_vocab_size() + 1, gguf_models.WORDS)]
    tokenizer.add_special_tokens(["<|endoftext|>", *spare])
    return tokenizer


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folders = {}
    for family, name in (*CASES, DRAFTER):
        mtp = {"MTP": "with-mtp", "MTP alone": "only-mtp"}.get(name, "")
        words = f"{mtp} " + "as-written" * (family not in variations.FIRST)
        folder = folders[family, name] = tmp_path_factory.mktemp(family) / f"source {words}"
        variations.save(folder, family, "plain" if mtp else name, vocab_size=gguf_models.WORDS)
        if mtp:
            mtp_layers.add(folder, family)
        gguf_models.save_tokenizer(released.rewrite(folder, family, bool(mtp)), full_tokenizer())
    programs.convert(*folders.values())
    return folders


def tensors_of(file):
    tensors = gguf.GGUFReader(file).tensors
    return {tensor.name: values_of(tensor).squeeze() for tensor in tensors}


def values_of(tensor):
    return tensor.data if tensor.data.dtype == np.int32 else gguf.dequantize(tensor.data, tensor.tensor_type)


@pytest.mark.parametrize("case", [*CASES, DRAFTER], ids=" ".join)
def test_our_file_has_the_converters_keys_and_tensors(sources, case, run):
    ours = run("gguf_f16", sources[case]).checkpoint / ("mtp-model.gguf" if case == DRAFTER else "model.gguf")
    theirs = sources[case] / "upstream.gguf"
    our_tensors, their_tensors = tensors_of(ours), tensors_of(theirs)
    for name in their_tensors.keys() - our_tensors.keys():
        module = name.split(".")[2]
        parts = [np.atleast_2d(our_tensors.pop(name.replace(module, part))) for part in JOINED[module]]
        our_tensors[name] = np.concatenate(parts, -2)
    if case == DRAFTER:  # the converter always rounds this one
        name, kind = "blk.3.nextn.eh_proj.weight", gguf.GGMLQuantizationType.Q8_0
        our_tensors[name] = gguf.dequantize(gguf.quantize(our_tensors[name], kind), kind)
    assert our_tensors.keys() == their_tensors.keys()
    for name, values in their_tensors.items():  # float16 holds a bfloat16 exactly, unless it is very small
        np.testing.assert_allclose(our_tensors[name], values, rtol=1e-6, atol=6e-8, err_msg=name)
    our_keys, their_keys = keys_of(ours), keys_of(theirs)
    differing = {key: (our_keys.get(key), value) for key, value in their_keys.items() if our_keys.get(key) != value}
    allowed = ("name", "file_type", *REDUNDANT, *OWN_WAY.get(case[0], ()), *OWN_WAY.get(case, ()))
    assert {key: pair for key, pair in differing.items() if key.partition(".")[2] not in allowed} == {}


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_the_converters_file_is_loaded_as_its_source(sources, case):
    file, ids = sources[case] / "upstream.gguf", tiny.token_ids()
    assert [error for error in quantize.verify(file).errors if "no quantized module" not in error] == []
    decoded = sources[case].with_name("decoded")  # if the release has packed experts
    with torch.no_grad():
        expected = tiny.stock(decoded if decoded.exists() else sources[case])(ids).logits
        torch.testing.assert_close(quantize.load(file)(ids).logits, expected, atol=2e-4, rtol=0)


def test_the_converters_drafter_is_verified_with_its_model_and_kept_by_a_run(sources, run, tmp_path):
    shutil.copy(sources["deepseek_v4", "MTP"] / "upstream.gguf", model := tmp_path / "V4.gguf")
    shutil.copy(sources[DRAFTER] / "upstream.gguf", theirs := tmp_path / "mtp-V4.gguf")
    checked = quantize.verify(model)
    assert checked.ok and [entry["file"] for entry in checked.report["files"]] == [model.name, theirs.name]
    ours = tensors_of(run("gguf_f16", model).checkpoint / "mtp-model.gguf")
    assert ours.keys() == tensors_of(theirs).keys()
    for name, values in tensors_of(theirs).items():  # its one matrix in Q8_0 is decoded, and written in bfloat16
        np.testing.assert_allclose(ours[name], values, rtol=2**-8, atol=6e-8, err_msg=name)
