"""The gguf export, without llama.cpp: tests/engines/llama has that."""

import json
import shutil
import struct
from functools import cache
from types import SimpleNamespace

import gguf
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, pre_tokenizers

import quantize
from calibrators.formats import SCHEMES
from quantize import QuantizeError
from quantize.cli import main
from quantize.formats.gguf.header import GgufTensor, read_gguf
from quantize.source.files import Files
from tests import tiny
from tests.calibrators.samples import quick
from tests.formats import gguf_models
from tests.source import releases


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return cache(lambda case, **changes: gguf_models.save(tmp_path_factory.mktemp(case), case, **changes))


@pytest.fixture(scope="module")
def made(source, run):
    return run("gguf_q4_k_m", source("granitemoe"), "recipe.calibrator=mse")


def test_the_gguf_package_reads_what_we_read(made, source, plan):
    theirs = gguf.GGUFReader(file := made.checkpoint / "model.gguf")
    ours = read_gguf(Files(str(file.parent), {file.name: file.stat().st_size}), file.name)
    assert {name: theirs.get_field(name).contents() for name in ours.metadata} == ours.metadata
    assert [(t.name, t.data_offset, t.tensor_type.name.lower()) for t in theirs.tensors] == [
        (name, one.stored.offset, one.kind) for name, one in ours.tensors.items()
    ]
    assert ours.metadata["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_K_M
    assert "m.role" in ours.metadata["tokenizer.chat_template"] and ours.metadata["tokenizer.ggml.eos_token_id"] == 2
    planned = plan("gguf_q4_k_m", source("granitemoe"))
    assert file.stat().st_size == planned.output_bytes
    assert sum(int(tensor.n_bytes) for tensor in theirs.tensors) * 8 / planned.parameters == planned.bits_per_weight
    assert {rule.scheme for rule in planned.rules} == {"q4_k", "q6_k"}


def test_a_model_in_parts_is_the_same_model_and_a_missing_part_is_named(made, source, run, tmp_path):
    parts = run("gguf_q4_k_m", source("granitemoe"), "recipe.calibrator=mse", "shard_size=400kB").checkpoint
    first, second, *_ = sorted(parts.glob("*.gguf"))
    ids = tiny.token_ids()
    assert torch.equal(quantize.load(second)(ids).logits, quantize.load(made.checkpoint)(ids).logits)
    second.unlink()
    with pytest.raises(quantize.CheckError, match=f"lacks {second.name}"):
        quantize.verify(first)


def test_one_of_several_models_in_a_folder_has_to_be_named(made, tmp_path, capsys):
    for name in ("a.gguf", "b é.gguf", "mmproj-a.gguf"):
        shutil.copy(made.checkpoint / "model.gguf", tmp_path / name)
    with pytest.raises(QuantizeError, match="holds several models"):
        quantize.verify(tmp_path)
    assert quantize.verify(tmp_path / "b é.gguf").ok
    assert main(["inspect", str(tmp_path / "a.gguf")]) == 0 and "q4_k" in capsys.readouterr().out


def test_a_changed_byte_fails_verify(made, tmp_path):
    file = shutil.copytree(made.checkpoint, tmp_path / "copy") / "model.gguf"
    content = bytearray(file.read_bytes())
    content[-1000] ^= 1
    file.write_bytes(content)
    assert any("model.gguf has changed" in error for error in quantize.verify(file.parent).errors)


@quick(60)
@given(place=st.integers(0, 16_000), damage=st.sampled_from([b"", b"\xff" * 8, b"\0" * 4, struct.pack("<Q", 2**40)]))
def test_a_damaged_header_is_read_or_refused_by_name(made, tmp_path_factory, place, damage):
    whole, folder = (made.checkpoint / "model.gguf").read_bytes(), tmp_path_factory.getbasetemp()
    place = place % 1500 if place % 2 else place  # the keys come first, and the tensors' entries last
    content = whole[:place] + (damage + whole[place + len(damage) :] if damage else b"")
    (folder / "damaged.gguf").write_bytes(content)
    try:
        header = read_gguf(Files(str(folder), {"damaged.gguf": len(content)}), "damaged.gguf")
    except QuantizeError as error:
        assert "damaged.gguf" in str(error)
    else:
        assert damage and all(one.stored.offset < len(content) for one in header.tensors.values())


def test_awq_rescales_the_norms_that_are_written(source, run):
    ids, folder = tiny.token_ids(), source("gemma3")
    done = run("gguf_q8_0", folder, "recipe.calibrator=awq")
    exact = tiny.stock(folder)(ids).logits
    assert "rescaled" in {entry["fate"] for entry in done.manifest["tensors"].values()}
    assert (quantize.load(done.checkpoint)(ids).logits - exact).norm() < 0.05 * exact.norm()


def test_a_size_is_spent_tensor_by_tensor_and_on_the_table_too(source, run):
    folder = source("granitemoe")
    done = run("gguf_auto", folder, "recipe.size=1.6MB", "recipe.calibrator=mse")
    assert 1.3e6 < sum(file.stat().st_size for file in done.checkpoint.iterdir()) <= 1.6e6
    schemes = {name: module["scheme"] for name, module in done.manifest["modules"].items()}
    assert len(set(schemes.values())) > 2 and schemes["model.embed_tokens"] != "q2_k"


def test_the_plan_gives_llama_cpps_command(source, capsys):
    assert main(["plan", "recipe=gguf_q8_0", f"model={source('llama')}", "hardware=mac", "context=512", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["serve_command"] == "llama-server -m CHECKPOINT/model.gguf -c 512"


def test_an_unknown_pre_tokenizer_is_refused_unless_it_is_named(source, plan, tmp_path):
    folder = shutil.copytree(source("qwen3"), tmp_path / "source")
    odd = Tokenizer.from_file(str(folder / "tokenizer.json"))
    odd.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Punctuation(), pre_tokenizers.ByteLevel(False)])
    odd.save(str(folder / "tokenizer.json"))
    with pytest.raises(QuantizeError, match=r"export\.pre_tokenizer"):
        plan("gguf_q8_0", folder)
    assert plan("gguf_q8_0", folder, "export.pre_tokenizer=falcon").export == "gguf"
    (folder / "tokenizer.json").unlink()
    with pytest.raises(QuantizeError, match=r"no tokenizer\.json"):
        plan("gguf_q8_0", folder)


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("qwen3_moe", {"norm_topk_prob": False}, "takes norm_topk_prob to be True"),
        ("gemma3", {"query_pre_attn_scalar": 100}, "takes query_pre_attn_scalar to be 64"),
        ("llama", {"hidden_act": "gelu"}, "takes hidden_act to be silu"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "rope_parameters"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1, "sliding_window": 8}, "sliding_window"),
    ],
)
def test_a_setting_that_llama_cpp_would_not_honour_is_refused(plan, tmp_path, case, changes, message):
    with pytest.raises(QuantizeError, match=message):
        plan("gguf_f16", gguf_models.save(tmp_path, case, **changes))


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("olmoe", [], "model_type olmoe has no tested mapping"),
        ("llama", ["recipe.kv_cache=fp8"], "no KV scales"),
        ("llama", ["recipe.rules.all.scheme=mxfp4"], "mix is for"),
        ("llama", ["export=mlx"], "the mlx export has no mixes"),
        ("mixtral", ["recipe.rules.one.names=[experts.1.w2]", "recipe.rules.one.scheme=q4_0"], "one tensor"),
    ],
)
def test_what_gguf_cannot_hold_is_refused(plan, model, family, overrides, message):
    with pytest.raises(QuantizeError, match=message):
        plan("gguf_q8_0", model(family), *overrides)


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_what_only_the_tokenizers_settings_say_reaches_the_file(source, run, tmp_path):
    folder = shutil.copytree(source("qwen3"), tmp_path / "source")
    last = json.loads((folder / "config.json").read_text())["vocab_size"] - 1
    edit(folder / "tokenizer_config.json", add_bos_token=True, added_tokens_decoder={last: {"content": "<muse>"}})
    edit(folder / "config.json", mlp_only_layers=[])  # a key that this family ignores
    found = gguf.GGUFReader(run("gguf_f16", folder).checkpoint / "model.gguf").fields
    assert found["tokenizer.ggml.tokens"].contents(last) == "<muse>"
    assert found["tokenizer.ggml.token_type"].contents(last) == gguf.TokenType.USER_DEFINED
    assert found["tokenizer.ggml.add_bos_token"].contents() is True


def test_what_an_architecture_does_not_load_is_refused(source, plan, tmp_path):
    with pytest.raises(QuantizeError, match=r"no place for .*o_proj\.bias"):
        plan("gguf_f16", source("qwen3", attention_bias=True))
    folder = shutil.copytree(source("qwen3"), tmp_path / "source")
    edit(folder / "config.json", rope_parameters=gguf_models.CASES["llama"][1]["rope_parameters"])
    with pytest.raises(QuantizeError, match="as Llama 3 does"):
        plan("gguf_f16", folder)


def test_the_converters_mtp_layer_is_passed_over(made, tmp_path):
    ours, theirs = gguf.GGUFReader(made.checkpoint / "model.gguf"), gguf.GGUFWriter(tmp_path / "m.gguf", "granitemoe")
    for key, field in list(ours.fields.items())[3:]:
        if key != "general.architecture":
            value = field.contents() + 1 if key.endswith("block_count") else field.contents()
            theirs.add_key_value(key, value, field.types[0], field.types[-1])
    theirs.add_nextn_predict_layers(1)
    for tensor in ours.tensors:
        theirs.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    last = ours.fields["granitemoe.block_count"].contents()
    theirs.add_tensor(f"blk.{last}.nextn.eh_proj.weight", torch.ones(32, 32).numpy())
    for write in (
        theirs.write_header_to_file,
        theirs.write_kv_data_to_file,
        theirs.write_tensors_to_file,
        theirs.close,
    ):
        write()
    ids = tiny.token_ids()
    assert torch.equal(quantize.load(tmp_path / "m.gguf")(ids).logits, quantize.load(made.checkpoint)(ids).logits)


def test_q2_0_is_written_though_the_gguf_package_lacks_it(source, run):
    checkpoint = run("gguf_f16", source("granitemoe"), "recipe.rules.all.scheme=q2_0").checkpoint
    header = read_gguf(Files(str(checkpoint), {"model.gguf": (checkpoint / "model.gguf").stat().st_size}), "model.gguf")
    assert header.tensors["blk.0.ffn_up_exps.weight"].kind == "q2_0" and quantize.verify(checkpoint).ok


def test_q2_0_is_decoded_where_it_is_no_matrix_of_transformers():
    """The `gguf` package lacks it, and llama-quantize gives it to the stacked halves of latent attention."""
    quantized = SCHEMES["q2_0"].plain(torch.randn(6, 128, generator=torch.Generator().manual_seed(0)), 9.0)
    stored = SimpleNamespace(read=lambda: quantized.codes.view(2, 3, -1))
    assert torch.equal(GgufTensor("q2_0", (2, 3, 128), stored).values().flatten(0, 1), quantized.dequantize())


def test_the_plan_says_when_mxfp4_experts_stay_larger_than_the_mix(plan, tmp_path):
    folder = gguf_models.save(tmp_path / "source", "qwen3_moe")
    releases.release(folder, releases.deepseek_mxfp4, word=".experts.")

    def outcome(*arguments):
        planned = plan(arguments[0], folder, *arguments[1:])
        return "mxfp4" in {rule.scheme for rule in planned.rules}, "recipe.keep_codes=false" in str(planned.warnings)

    assert outcome("gguf_iq2_xs") == (True, True)
    assert outcome("gguf_iq2_xs", "recipe.keep_codes=false") == (False, False)
    assert outcome("gguf_q4_k_m") == (True, False)
