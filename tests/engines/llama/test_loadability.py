"""`verify` passes a file if llama.cpp runs it, and `quantize.load` then computes what llama.cpp does."""

from functools import cache

import gguf
import pytest
import torch

import quantize
from tests.engines.llama import programs
from tests.formats import gguf_edits, gguf_models
from tests.formats.gguf_edits import DAMAGES, edited

pytestmark = pytest.mark.slow
# llama.cpp runs a file without these keys, but then as a model that we do not read, or with other tokens.
NOT_READ = ("tokenizer.ggml.pre", "deepseek2.expert_gating_func")


@pytest.fixture(scope="module")
def file(run, tmp_path_factory):
    return cache(lambda family: gguf_edits.made(run, tmp_path_factory.mktemp(family), family))


def served(path):
    """Return the tokens and llama.cpp's log-probabilities, or None if llama.cpp fails on the file."""
    try:
        return programs.log_probabilities(path.parent, gguf_models.TEXT, path.parent)
    except programs.StoppedError:
        return None


@pytest.mark.parametrize("name", DAMAGES)
def test_llama_cpp_stops_at_each_file_that_verify_fails(file, name, tmp_path):
    family, changes, _ = DAMAGES[name]
    assert served(edited(file(family), tmp_path / "theirs", changes)) is None


@pytest.mark.parametrize(
    "family", ["llama", "qwen2_moe", "qwen3_5_moe", "gemma3", "granitemoe", "gpt_oss", "deepseek_v3"]
)
def test_without_any_one_key_verify_and_load_agree_with_llama_cpp(file, family, tmp_path):
    disagreements = {}
    for key in gguf_edits.keys_of(file(family)):
        if key.startswith("general.") or key in NOT_READ:
            continue
        result = served(path := edited(file(family), tmp_path / key, {key: None}))
        try:
            errors = quantize.verify(path).errors
        except quantize.QuantizeError as error:
            errors = (f"It was not read: {error}",) if result else ()
        if bool(errors) == bool(result):
            disagreements[key] = errors or "llama.cpp stops, and verify does not fail"
        elif result:
            with torch.no_grad():
                if (gap := programs.gap(result[1], quantize.load(path)(result[0][None]).logits)) > 3e-3:
                    disagreements[key] = gap
    assert disagreements == {}


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gpt_oss", "deepseek_v3"])
def test_verify_says_of_each_missing_tensor_whether_llama_cpp_needs_it(file, family, tmp_path):
    names = (tensor.name for tensor in gguf.GGUFReader(file(family)).tensors)
    for name in {name.split(".", 2)[-1] if name.startswith("blk.") else name: name for name in names}.values():
        path = edited(file(family), tmp_path / name, {name: None})
        is_rejected = any(error.startswith("llama.cpp would not load") for error in quantize.verify(path).errors)
        assert is_rejected == (served(path) is None), name
