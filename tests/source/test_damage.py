"""A source that cannot be used is refused, with the file or tensor and the remedy."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors import SafetensorError
from safetensors.torch import load, save

import quantize
from quantize import QuantizeError
from quantize.source.files import locate
from quantize.source.headers import read_headers
from tests import tiny

WEIGHT = "model.layers.1.mlp.up_proj.weight"
INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize("name", [WEIGHT, "model.norm.weight"])
def test_a_nan_is_named_before_anything_is_quantized(own_model, tmp_path, name):
    source = own_model("llama")
    tiny.edit(source, lambda tensors: tensors[name].view(-1)[5].fill_(torch.nan))
    with pytest.raises(QuantizeError, match=f"{name} in model.safetensors holds NaN.*download it again"):
        quantize.run("nvfp4_w4a16", source, out=tmp_path / "out", overrides=["eval=none"])
    assert not list((tmp_path / "out").rglob("*.safetensors")) and not (tmp_path / "out" / "checkpoint").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-100]), "model.safetensors .* is cut off.*again"),
        (lambda file: file.write_bytes(b""), "model.safetensors .* is cut off"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"), "git lfs pull"),
        (lambda file: file.rename(file.with_name("pytorch_model.bin")), "pytorch_model.bin.*never loaded"),
        (lambda file: file.with_name("config.json").unlink(), "no config.json"),
        (lambda file: file.with_name("config.json").write_text("{"), "config.json is not valid JSON"),
    ],
)
def test_a_damaged_file_is_named(own_model, damage, message):
    source = own_model("llama")
    damage(source / "model.safetensors")
    with pytest.raises(QuantizeError, match=message):
        quantize.plan("fp8", source)


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("model-00009.safetensors", "names model-00009.safetensors, which is absent"),
        ("../outside.safetensors", "outside the model's folder"),
        ("/outside.safetensors", "outside the model's folder"),
    ],
)
def test_an_index_may_name_only_shards_in_its_folder(tmp_path, shard, message):
    source = tiny.save(tmp_path / "source", "llama", shard_size="200KB")
    (tmp_path / "outside.safetensors").write_bytes(save({WEIGHT: torch.ones(128, 128)}))
    tiny.edit_json(source / INDEX, lambda index: index["weight_map"].update({WEIGHT: shard}))
    with pytest.raises(QuantizeError, match=message):
        quantize.plan("fp8", source)


def test_a_source_in_a_packed_form_that_is_not_read_is_refused(model, run):
    source = run("mlx_4bit", model("llama")).checkpoint
    tiny.edit_json(source / "config.json", lambda config: config.pop("quantization"))  # which would name its format
    with pytest.raises(QuantizeError, match=r"already quantized: .*weight .uint32..*Start from"):
        quantize.plan("fp8", source)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("llama", WEIGHT, f"no tensor fills {WEIGHT}"),
        ("qwen3_moe", "model.layers.0.mlp.experts.2.up_proj.weight", "expert 2"),
    ],
)
def test_a_missing_tensor_is_named(own_model, run, name, tensor, message):
    source = own_model(name)
    tiny.edit(source, lambda tensors: tensors.pop(tensor))
    with pytest.raises(QuantizeError, match=message):
        run("nvfp4_w4a16", source, "recipe.serve=[]")


@pytest.mark.parametrize("inner", [".", "quantized", ".."])
def test_out_may_not_overlap_the_source(own_model, inner):
    source = own_model("llama")
    before = sorted(source.parent.rglob("*"))
    with pytest.raises(QuantizeError, match="overlap"):
        quantize.run("nvfp4_w4a16", source, out=source / inner, overrides=["overwrite=true"])
    assert sorted(source.parent.rglob("*")) == before


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(st.integers(0, 130), st.sampled_from(b'0129-"[],:{}aF \x00\xff'))
def test_a_header_with_a_changed_byte_is_refused_or_read_as_safetensors_reads_it(tmp_path, position, value):
    data = bytearray(save({"a": torch.arange(6.0).view(2, 3), "b": torch.ones(4, dtype=torch.bfloat16)}))
    data[position] = value
    (tmp_path / "model.safetensors").write_bytes(data)
    try:
        ours = {name: tensor.read() for name, tensor in read_headers(locate(str(tmp_path))).items()}
    except QuantizeError:
        with pytest.raises(SafetensorError):
            load(bytes(data))
    else:
        torch.testing.assert_close(ours, load(bytes(data)), rtol=0, atol=0, equal_nan=True)
