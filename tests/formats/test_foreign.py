import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import quantize
from quantize import CheckError, QuantizeError
from quantize.formats.registry import open_checkpoint
from tests import tiny

UP = "model.layers.0.mlp.up_proj"
GROUP = 32


def words(rows, bits, order=None):
    """Each row as int32 words, lowest bits first. In Python's integers, to share nothing with the reader."""
    packed = []
    for row in rows.tolist():
        row = [row[start + at] for start in range(0, len(row), 8) for at in order] if order else row
        number = sum(code << (bits * at) for at, code in enumerate(row))
        packed.append(torch.frombuffer(bytearray(number.to_bytes(len(row) * bits // 8, "little")), dtype=torch.int32))
    return torch.stack(packed)


def pack(folder, method, bits=4, zero_points=None, store_zeros=None, **declared):
    """Gives the folder's UP random codes, and returns the weight that they stand for.

    `store_zeros` makes GPTQ's qzeros out of the zero points, [groups, out].
    """
    noise = torch.Generator().manual_seed(0)
    codes, zeros = (
        torch.randint(2**bits, (128, 128), generator=noise),
        torch.randint(1, 2**bits, (128, 4), generator=noise),
    )
    zeros = zeros if zero_points is None else zero_points
    scales, groups = (torch.rand(128, 4, generator=noise) / 2**bits / 8).half(), torch.arange(128) // GROUP
    groups = groups[torch.randperm(128, generator=noise)] if declared.get("desc_act") else groups
    if method == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        own = {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order)}
    else:
        stored = zeros - int(declared.get("checkpoint_format") != "gptq_v2")
        qzeros = store_zeros(zeros.T) if store_zeros else words(stored.T, bits)
        own = {"qweight": words(codes, bits).T, "qzeros": qzeros, "g_idx": groups.int()}

    def change(tensors):
        del tensors[f"{UP}.weight"]
        tensors |= {f"{UP}.{leaf}": tensor for leaf, tensor in (own | {"scales": scales.T}).items()}

    tiny.edit(folder, change)
    section = {"quant_method": method, "bits": bits, "group_size": GROUP, **declared}
    tiny.edit_json(folder / "config.json", lambda config: config.update(quantization_config=section))
    return (codes - zeros[:, groups]) * scales.float()[:, groups]


@pytest.mark.parametrize(
    ("method", "options"),
    [
        *(("gptq", {"bits": bits, "desc_act": True}) for bits in (2, 3, 4, 8)),
        ("gptq", {"checkpoint_format": "gptq_v2"}),
        ("awq", {"version": "GEMM"}),
    ],
)
def test_a_checkpoint_loads_as_the_model_with_its_decoded_weights(own_model, method, options):
    folder, ids = own_model("llama"), tiny.token_ids(1, 8)
    expected = tiny.stock(folder)
    expected.get_submodule(UP).weight.data = pack(folder, method, **options)
    assert quantize.verify(folder).errors == ()
    torch.testing.assert_close(quantize.load(folder)(ids).logits, expected(ids).logits, atol=1e-4, rtol=0)


def less_in_each_word(bits, *offsets):
    """GPTQModel's way to the first format: it subtracts from whole words, taking the offsets in turn."""

    def store(zeros):
        packed = words(zeros, bits).long()
        return (packed - torch.tensor(offsets).repeat(packed.shape[1] // len(offsets))).int()

    return store


@pytest.mark.parametrize(("bits", "ones"), [(2, 0x55555555), (4, 0x11111111), (8, 0x01010101)])
def test_a_zero_point_of_zero_gives_back_what_it_borrowed(own_model, bits, ones):
    zeros = torch.randint(2**bits, (128, 4), generator=torch.Generator().manual_seed(1))
    zeros[::3], zeros[14:18] = 0, 0
    weight = pack(folder := own_model("llama"), "gptq", bits, zeros, less_in_each_word(bits, ones), sym=False)
    assert quantize.verify(folder).errors == ()
    assert torch.equal(quantize.load(folder).get_submodule(UP).weight, weight)


@pytest.mark.parametrize(
    "store",
    [lambda zeros: words((zeros - 1) % 8, 3), less_in_each_word(3, 0x24924924, 0x92492492, 0x49249249)],
    ids=["less one", "earlier offsets"],
)
def test_both_of_gptqmodels_forms_of_3_bit_zero_points_are_read(own_model, store):
    zeros = torch.randint(3, 6, (128, 4), generator=torch.Generator().manual_seed(1))
    zeros[5, 1] = 0
    weight = pack(folder := own_model("llama"), "gptq", 3, zeros, store, meta={"quantizer": ["gptqmodel:2.2.0"]})
    assert torch.equal(open_checkpoint(folder).weights.packed[UP].read(), weight)


@pytest.mark.parametrize(
    ("method", "zero_point", "declared", "message"),
    [
        ("gptq", 8, {"sym": True}, None),
        ("gptq", 9, {"sym": True}, "are 9, not 8, though sym is true"),  # the second format, said to be the first
        ("gptq", 7, {"sym": True, "checkpoint_format": "gptq_v2"}, "are 7, not 8"),
        ("gptq", 7, {"sym": True, "dynamic": {"+:.*up_proj": {"sym": False}}}, None),
        ("awq", 8, {"zero_point": False}, None),
        ("awq", 5, {"zero_point": False}, "are 5, not 8, though zero_point is false"),
    ],
)
def test_zero_points_that_contradict_the_config_are_named(own_model, method, zero_point, declared, message):
    pack(folder := own_model("llama"), method, zero_points=torch.full((128, 4), zero_point), **declared)
    errors = quantize.verify(folder).errors
    assert [message in error and "up_proj" in error for error in errors] == ([True] if message else [])
    if message:
        with pytest.raises(CheckError, match=message):
            quantize.load(folder)


def test_settings_may_lie_in_the_tools_own_file(own_model):
    folder = own_model("llama")
    weight = pack(folder, "gptq")
    tiny.edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": GROUP}))
    assert torch.equal(open_checkpoint(folder).weights.packed[UP].read(), weight)


@pytest.mark.parametrize(
    ("method", "key", "value"),
    [("gptq", "checkpoint_format", "marlin"), ("gptq", "rotation", "x"), ("awq", "version", "gemv")],
)
def test_other_layouts_are_refused(own_model, method, key, value):
    pack(folder := own_model("llama"), method, **{key: value})
    with pytest.raises(QuantizeError, match=f"with {key}.*not read"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t: t.pop(f"{UP}.qzeros"), "needs qzeros"),
        (lambda t: t.pop(f"{UP}.g_idx"), "needs g_idx"),
        (lambda t: t[f"{UP}.g_idx"].add_(1), "g_idx does not give"),
        (lambda t: t.update({f"{UP}.qweight": t[f"{UP}.qweight"][:, :64]}), "does not fit"),
    ],
)
def test_damage_is_named(own_model, damage, message):
    pack(folder := own_model("llama"), "gptq", desc_act=True)
    tiny.edit(folder, damage)
    assert any(message in error and "up_proj" in error for error in quantize.verify(folder).errors)


@pytest.mark.slow
def test_what_auto_round_exports_decodes_to_its_own_weights(model, tmp_path):
    """AUTO_ROUND_PYTHON may name another environment's Python."""
    python = os.environ.get("AUTO_ROUND_PYTHON") or (importlib.util.find_spec("auto_round") and sys.executable)
    if not python:
        pytest.skip("AutoRound is not installed")
    script = Path(__file__).with_name("auto_round_export.py")
    subprocess.run([python, script, model("llama", torch.float16), tmp_path], check=True, cwd=tmp_path)
    for name in ("gptq2", "gptq3", "gptq4", "gptq8", "awq"):
        checkpoint = open_checkpoint(next((tmp_path / name).rglob("config.json")).parent)
        expected = load_file(tmp_path / f"{name}.safetensors")
        assert checkpoint.format.name in name and len(checkpoint.weights.packed) == len(expected) == 14
        for module, packed in checkpoint.weights.packed.items():
            # AutoRound rounds each product to 16 bits.
            torch.testing.assert_close(packed.read(), expected[f"{module}.weight"], rtol=2**-8, atol=0)
