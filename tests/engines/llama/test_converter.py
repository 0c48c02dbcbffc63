"""Our keys and tensors against those of llama.cpp's own converter, and our reader on its files."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

import quantize
from tests import tiny, variations
from tests.formats import gguf_models
from tests.formats.gguf_edits import keys_of

CONVERTER = Path(os.environ.get("LLAMA_CONVERTER") or Path(__file__).resolve().parents[3] / ".venv-llama-converter")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CONVERTER.exists(), reason="needs llama.cpp's converter, which `make test-llama` fetches"),
]
# `recurrent_layers` only repeats `full_attention_interval`, since `plan` refuses irregular layers.
OWN_WAY = (
    "general.name",
    "general.file_type",
    "qwen35.attention.recurrent_layers",
    "qwen35moe.attention.recurrent_layers",
)
OWN_WAY += ("qwen35.expert_feed_forward_length",)  # from a stray key in the config of the tiny dense model
# The converter joins these for builds that are newer than ours. Those builds load them apart too.
JOINED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
AS_RELEASED = {"deepseek_v3": {"scoring_func": "sigmoid"}}  # without it, the converter routes unlike transformers
CASES = [(family, "plain") for family in variations.FAMILIES]
CASES += [("llama", "llama3 rope"), ("llama", "attention biases"), ("qwen2", "yarn"), ("gemma3", "linear rope")]
CASES += [("granite", "multipliers"), ("qwen3_5", "other linear heads"), ("gpt_oss", "yarn")]
CASES += [("deepseek_v3", name) for name in ("yarn, equal mscales", "groups of experts", "other latent sizes")]


def full_tokenizer():
    """The converter adds a token that Qwen's class expects, and cuts the rows of Gemma's table that have none."""
    tokenizer = copy.deepcopy(gguf_models.tokenizer("smollm"))
    spare = [f"<|spare_{number}|>" for number in range(tokenizer.get_vocab_size() + 1, gguf_models.WORDS)]
    tokenizer.add_special_tokens(["<|endoftext|>", *spare])
    return tokenizer


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folders = {case: tmp_path_factory.mktemp(case[0]) for case in CASES}
    for case, folder in folders.items():
        variations.save(folder, *case, vocab_size=gguf_models.WORDS, **AS_RELEASED.get(case[0], {}))
        gguf_models.save_tokenizer(folder, full_tokenizer())
    command = [sys.executable, "-P", Path(__file__).with_name("convert.py"), CONVERTER, *folders.values()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return folders


def tensors_of(file):
    tensors = gguf.GGUFReader(file).tensors
    return {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type).squeeze() for tensor in tensors}


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_our_file_has_the_converters_keys_and_tensors(sources, case, run):
    ours, theirs = run("gguf_f16", sources[case]).checkpoint / "model.gguf", sources[case] / "upstream.gguf"
    our_tensors, their_tensors = tensors_of(ours), tensors_of(theirs)
    for name in their_tensors.keys() - our_tensors.keys():
        module = name.split(".")[2]
        our_tensors[name] = np.concatenate([our_tensors.pop(name.replace(module, part)) for part in JOINED[module]])
    assert our_tensors.keys() == their_tensors.keys()
    for name, values in their_tensors.items():  # float16 holds a bfloat16 exactly, unless it is very small
        np.testing.assert_allclose(our_tensors[name], values, rtol=1e-6, atol=6e-8, err_msg=name)
    our_keys, their_keys = keys_of(ours), keys_of(theirs)
    differing = {key: (our_keys.get(key), value) for key, value in their_keys.items() if our_keys.get(key) != value}
    assert {key: pair for key, pair in differing.items() if key not in OWN_WAY} == {}


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_the_converters_file_is_loaded_as_its_source(sources, case):
    file, ids = sources[case] / "upstream.gguf", tiny.token_ids()
    assert [error for error in quantize.verify(file).errors if "no quantized module" not in error] == []
    with torch.no_grad():
        torch.testing.assert_close(
            quantize.load(file)(ids).logits, tiny.stock(sources[case])(ids).logits, atol=2e-4, rtol=0
        )
