import gzip
import json
import re
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantize import QuantizeError
from quantize.cli import main
from quantize.inspection.dump import read_dump
from quantize.inspection.overview import overview
from quantize.inspection.reading import describe, describe_json, parse_json
from quantize.source.files import Files, HubFiles, locate
from tests import tiny

STORED = Path(__file__).resolve().parents[1] / "stored" / "v1"
CONFIG, DUMP, REPORT = (
    STORED / "modelopt/checkpoint" / name for name in ("hf_quant_config.json", "quant_summary.txt", "validation.json")
)
META = STORED / "state_dict/checkpoint/nvfp4_meta.json"
SINQ = STORED / "sinq/checkpoint/model.safetensors.index.json.meta.json"


def schemes(content):
    return {(row["part"], row["role"], row["scheme"]): (row["layers"], row["modules"]) for row in content["schemes"]}


@pytest.mark.parametrize(
    ("file", "counts", "row", "placed", "suspect"),
    [
        (
            "quant_summary.txt",
            {"quantizers": 4376, "experts in a layer": 8},
            *(("text", "routed_expert", "nvfp4 (mse)"), ("0..91", 276)),
            r"2 quantizers have ranges that all print as zero: .*layers.3.*gate_up.*\.4, .*layers.3.*down.*\.4$",
        ),
        (
            "hf_quant_config.json",
            {"quantized modules": 494},
            *(("text", "routed_expert", "nvfp4+csf_32x2_v1"), ("3..44", 42)),
            "scales are packed",
        ),
        (
            "nvfp4_meta.pasted.txt",
            {"quantized modules": 504, "with AWQ": 360},
            *(("text", "mlp", "nvfp4_w4a16 (max)"), ("0..35", 72)),
            None,
        ),
        (
            "sinq.meta.json.gz",
            {"quantized modules": 36_566},
            *(("text", "router", "int3/g64 (sinq)"), ("0..93", 94)),
            "routers in under 8 bits",
        ),
        (
            "mlx_validation.json",
            {"quantized modules": 512, "tensors": 1325},
            *(("text", "router", "int8/g64"), ("0..39", 80)),
            None,
        ),
    ],
)
def test_each_published_file_is_read_as_it_lies(as_json, shared, file, counts, row, placed, suspect):
    found = as_json("inspect", shared(f"published/{file}"))
    assert counts.items() <= found["counts"].items() and schemes(found)[row] == placed
    assert re.search(suspect, found["suspects"][0]) if suspect else not found["suspects"]


FORMS = {
    "one line": lambda text: " ".join(text.split()).encode(),
    "bars": lambda text: "\n".join(f"| {line.strip()} |" for line in text.splitlines()).encode(),
    "table": lambda text: ("| |\n| --- |\n" + " ".join(f"|\xa0{line} |" for line in text.splitlines())).encode(),
    "fenced": lambda text: f"```json\n{text}\n```\n".encode(),
    "gzip": lambda text: gzip.compress(text.encode(), mtime=0),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("clean", [CONFIG, DUMP, REPORT, META, SINQ], ids=lambda path: path.name)
def test_a_file_reads_the_same_in_every_form_and_under_any_name(tmp_path, clean):
    expected = describe(clean)
    assert len(expected.modules) == 7
    for name, form in FORMS.items():
        (tmp_path / "file").write_bytes(form(clean.read_text()))
        assert replace(describe(tmp_path / "file"), origin=expected.origin) == expected, name


@pytest.mark.parametrize("export", ["modelopt", "compressed_tensors", "mlx", "sinq", "state_dict"])
def test_a_checkpoint_agrees_with_its_manifest_and_its_report(as_json, export):
    manifest = json.loads((STORED / export / "checkpoint/manifest.json").read_text())
    found = as_json("inspect", STORED / export, STORED / export / "checkpoint/validation.json")
    assert found["first"]["kind"] == f"checkpoint ({export})"
    assert found["assignment"]["equal"] == found["assignment"]["compared"] == len(manifest["modules"])
    assert found["tensors"]["compared"] and not found["tensors"]["differences"]


def test_no_shard_of_a_hub_checkpoint_is_downloaded(as_json, monkeypatch):
    local = locate(str(STORED / "modelopt/checkpoint"))

    class Hub(HubFiles):
        def path(self, file):
            assert not file.endswith(".safetensors")
            return local.path(file)

        def head(self, file, count):
            return Files.head(local, file, count)

    monkeypatch.setattr("quantize.source.files._on_hub", lambda model, revision: Hub(model, local.sizes, "abc"))
    found = as_json("inspect", "owner/name")
    assert schemes(found)["text", "attention", "fp8"] == ("0", 4) and found["kv_cache"] == "fp8"


def test_two_files_show_their_differences(cli, as_json, tmp_path):
    other = shutil.copy(CONFIG, tmp_path)
    layer = "model.layers.0.self_attn"
    tiny.edit_json(other, lambda content: content["quantization"]["quantized_layers"].pop(f"{layer}.k_proj"))
    (difference,) = as_json("inspect", DUMP, other)["assignment"]["differences"]
    assert difference == {"first": "fp8 (max)", "second": "none", "count": 1, "names": [f"{layer}.k_proj"]}
    assert "6 of 7 quantized modules are equal" in cli("inspect", CONFIG, other)[1]

    doubled = re.sub(r"(o_proj.input_q.*amax=)(\S+)", lambda m: f"{m[1]}{2 * float(m[2])}", DUMP.read_text())
    (tmp_path / "doubled").write_text(doubled)
    inputs = as_json("inspect", DUMP, "doubled")["ranges"]["inputs"]
    assert (inputs["equal"], inputs["worst_ratio"], inputs["worst"]) == (5, 2, f"{layer}.o_proj.input_quantizer")


def test_what_is_suspect_is_named(as_json, tmp_path):
    lines = DUMP.read_text().splitlines()
    (tmp_path / "dump").write_text(re.sub(r"(q_proj.weight.*amax=)\S+", r"\1nan", "\n".join(lines[1:])))
    lost, damaged = as_json("inspect", "dump")["suspects"]
    assert "counts 31 quantizers and lists 30" in lost and "NaN" in damaged and "q_proj.weight_quantizer" in damaged

    folder = shutil.copytree(STORED / "modelopt/checkpoint", tmp_path / "checkpoint")

    def move(config):
        layers = config["quantization_config"]["quantized_layers"]
        layers["lm_head"] = layers.pop("model.layers.0.self_attn.v_proj")

    tiny.edit_json(folder / "config.json", move)
    suspects = "\n".join(as_json("inspect", folder)["suspects"])
    assert "v_proj: stored quantized, but the config gives it no scheme" in suspects
    assert "lm_head: quantized according to the config" in suspects and "qkv_proj: vLLM fuses" in suspects


def test_names_stay_text(cli, tmp_path):
    layers = {"model.layers.0.mlp.[red]\x1b[2J|x": {"quant_algo": "[bold]W3"}}
    (tmp_path / "a").write_text(f"| {json.dumps({'quant_algo': 'MIXED_PRECISION', 'quantized_layers': layers})} |")
    status, out, _ = cli("inspect", "a")
    assert status == 0 and r"[red]\x1b[2J|x" in out and "made here: ModelOpt's [bold]W3" in out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no known kind"),
        (b'{"model_type": "llama"}', "no known kind"),
        (b"// copied\n" + CONFIG.read_bytes(), "not valid JSON .*line 1"),
        (CONFIG.read_bytes()[:200], "not valid JSON"),
        (gzip.compress(CONFIG.read_bytes(), mtime=0)[:99], "Compressed file ended"),
        (DUMP.read_bytes()[:450], "cannot be read, near .*q_proj"),
        (b"a.weight_quantizer TensorQuantizer(disabled) a.weight_quantizer TensorQuantizer(8 bit)", "twice"),
        (b'{"quant_algo": "FP8", "quant_algo": "NVFP4"}', "'quant_algo' twice"),
        (b'{"per_weight": {"a": {"shape": [1, 16]}}}', "per_weight.a.block_size is missing"),
        (b"\x80\x03\xff" * 9, "not UTF-8 text.*give their folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "file",
)
def test_a_bad_file_is_refused_with_its_cause(refused, tmp_path, content, message):
    (tmp_path / "file.json").write_bytes(content)
    assert re.search(f"file.json.*{message}", refused("inspect", "file.json"))


def test_a_missing_file_is_not_looked_for_on_the_hub(refused):
    assert "There is no file absent.json" in refused("inspect", "absent.json")


JUNK = st.sampled_from([None, True, -1, 0, 1.5, "", "x", [], [0], [[]], {}, {"meta": 1}, {"": {"quant_algo": "FP8"}}])


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.sampled_from([CONFIG, REPORT, META, SINQ]), st.lists(st.integers(0, 99), min_size=1, max_size=4), JUNK)
def test_any_value_anywhere_is_read_or_refused(file, path, junk):
    content = node = json.loads(file.read_text())
    for step in path:
        if isinstance(node, dict | list) and node:
            parent, key = node, list(node if isinstance(node, dict) else range(len(node)))[step % len(node)]
            node = parent[key]
    parent[key] = junk
    with suppress(QuantizeError):
        found = describe_json(parse_json(json.dumps(content), "file"), "file")
        assert found is None or overview(found)["kind"] == found.kind


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.integers(0, 4000), st.integers(0, 200), st.text("() =[],.{}e0a", max_size=4))
def test_a_damaged_dump_is_read_or_refused(start, length, junk):
    text = DUMP.read_text()
    with suppress(QuantizeError):
        found = overview(read_dump(text[:start] + junk + text[start + length :], "file"))
        assert found["counts"]["quantizers"] == 31 or found["suspects"]


def test_inspect_and_the_plan_agree_on_who_reads_packed_scales(model, run, capsys):
    done = run("rules: {mlp: {roles: [mlp], scheme: nvfp4_w4a16, scale_encoding: csf_32x2_v1}}", model("llama"))
    verdicts = {engine: one["status"] for engine, one in done.metrics["serving"].items()}
    assert verdicts == {"vllm": "yes", "sglang": "no", "tensorrt_llm": "no"}
    assert main(["inspect", str(done.checkpoint), "--json"]) == 0
    (suspect,) = json.loads(capsys.readouterr().out)["suspects"]
    assert "vLLM reads, but SGLang and TensorRT-LLM do not" in suspect
