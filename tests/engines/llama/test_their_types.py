"""Files from llama.cpp's own quantizer, in types that are read here and never written."""

import gguf
import pytest
import torch

import quantize
from quantize.cli import main
from quantize.formats.sources import open_source
from tests.engines.llama.programs import call
from tests.formats import gguf_models

UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize("kind", ["TQ2_0", "BF16"])
def test_a_file_of_another_type_is_loaded_scored_and_a_source(run, tmp_path, kind):
    source, file = gguf_models.save(tmp_path / "source", "llama"), tmp_path / "theirs.gguf"
    call("quantize", run("gguf_f16", source).checkpoint / "model.gguf", file, kind)
    stored = next(tensor for tensor in gguf.GGUFReader(file).tensors if tensor.name == "blk.0.ffn_up.weight")
    expected = torch.from_numpy(gguf.dequantize(stored.data, stored.tensor_type).copy())
    assert torch.equal(open_source(str(file)).tensors[f"{UP}.weight"].read().float(), expected)
    assert torch.equal(quantize.load(file).get_submodule(UP).weight, expected)
    run("gguf_q8_0", file)
    assert quantize.verify(file).ok == (kind != "BF16")  # that one holds nothing quantized
    if kind != "BF16":
        short = ["eval.samples=2", "eval.seq_len=16", "eval.fixtures=false", "eval.max_kl=null"]
        assert main(["eval", str(file), f"model={source}", *short]) == 0
