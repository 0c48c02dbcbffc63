"""Input that is deep, or small yet huge once decoded, is refused by name before it is expanded."""

import bz2
import gzip
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import quantize
from quantize import QuantizeError
from quantize.cli import main
from quantize.config.compose import run_settings
from quantize.data import Encoder, scoring
from tests import tiny
from tests.data.helpers import read

RULES = "rules: {a: {roles: [mlp], scheme: fp8}}\n"


def nested(depth):
    return "[" * depth + "]" * depth


def tower(first, next_level):
    return "\n".join(
        [f"a0: &a0 {first}", *(f"a{i + 1}: &a{i + 1} {next_level.format(', '.join([f'*a{i}'] * 9))}" for i in range(9))]
    )


YAML = {
    "lists": (f"x: {nested(200)}", "nested more than 32"),
    "unclosed": ("x: " + "{a: " * 100_000, "nested more than 32"),
    "block": ("x:\n " + "- " * 5000 + "a", "nested more than 32"),
    "deep by aliases": ("a0: &a0 1\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(99)), "nested more"),
    "aliases": (tower("[x]", "[{}]"), "over 50,000 values"),
    "merges": (tower("{x: 1}", "{{<<: [{}]}}"), "over 50,000 values"),
    "long text": (f"a: &a {'x' * 10**5}\nb: [{'*a, ' * 999}]", "over 50,000 values"),
    "itself": ("x: &a [*a]", "inside what it stands for"),
    "base 60": ("x: 1" + ":1" * 10**5, "over 200 digits"),
    "interpolations": ("x: '" + "${" * 2000 + "a" + "}" * 2000 + "'", "over 32 interpolations"),
}


@pytest.mark.parametrize("name", YAML)
def test_every_reader_of_yaml_refuses_it(name, model, tmp_path):
    (text, message), path = YAML[name], tmp_path / "mine.yaml"
    for opening, reader in [
        (RULES, lambda: run_settings([f"recipe={path}"])),
        ("quantize: {}\n", lambda: run_settings([f"recipe={path}"])),
        ("", lambda: run_settings(["recipe=fp8", f"data={path}"])),
        ("", lambda: scoring(str(path), Encoder(model("llama")), samples=1, seq_len=8)),
    ]:
        path.write_text(opening + text)
        with pytest.raises(QuantizeError, match=rf"mine.yaml, line \d+: .*{message}"):
            reader()


def test_aliases_and_interpolations_within_the_limits_work(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "description: ${recipe.rules.${recipe.export}.scheme} ${.export} ${recipe.rules.b.names[0]} \\${kept${seed}}\n"
        "rules: {modelopt: &a {names: [up_proj], scheme: fp8}, b: {<<: *a, layers: [0]}}"
    )
    recipe = run_settings([f"recipe={tmp_path / 'mine.yaml'}"]).recipe
    assert recipe.description == "fp8 modelopt up_proj ${kept0}" and recipe.rules["b"].names == ("up_proj",)


@pytest.mark.parametrize(
    "level",
    [
        lambda below: f"${{data.processor.a{below}}}" * 9,
        lambda below: [f"${{..a{below}}}"] * 9,
        lambda below: f"${{data.${{data.column}}.a{below}}}" * 9,
    ],
    ids=["text", "lists", "built keys"],
)
def test_interpolations_that_multiply_are_refused(level, tmp_path):
    processor = {"a0": "x"} | {f"a{below + 1}": level(below) for below in range(12)}
    (tmp_path / "mix.yaml").write_text(json.dumps({"path": "a.txt", "column": "processor", "processor": processor}))
    with pytest.raises(QuantizeError, match=r"data.processor.a\d.*over 50,000 values"):
        run_settings(["recipe=fp8", f"data={tmp_path / 'mix.yaml'}"])


def test_a_long_chain_of_recipes_is_refused(tmp_path):
    for number in range(1200):
        (tmp_path / f"{number}.yaml").write_text(f"extends: {number + 1}.yaml")
    with pytest.raises(QuantizeError, match=r"/0.yaml extends a chain of over 32"):
        run_settings([f"recipe={tmp_path / '0.yaml'}"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([f"seed={nested(3000)}"], "seed is nested more than 32"),
        (["a." * 3000 + "path=1"], "is nested more than 32"),
        (["seed=" + "9" * 5000], "seed has a number of over 200 digits"),
        (["-m", "seed=range(0,1000000000)"], "seed takes the sweep past 10,000 runs"),
        (["-m", "seed=range(0,1000)", "tp=range(1,99)"], "tp takes the sweep past 10,000 runs"),
    ],
    ids=["value", "key", "number", "range", "product"],
)
def test_the_command_line_has_limits_too(arguments, message, capsys):
    assert main(["recipe=fp8", *arguments]) == 2
    error = capsys.readouterr().err
    assert message in error and len(error) < 400


@pytest.mark.parametrize("depth", [101, 100_000])
@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "tokenizer_config.json"])
def test_a_deep_file_of_a_source_is_refused(file, depth, own_model, run):
    path = own_model("llama") / file
    path.write_text(f'{{"deep": {nested(depth)}, {path.read_text()[1:]}')
    with pytest.raises(QuantizeError, match=f"/{file} .*nested more than 100 levels"):
        run("nvfp4_w4a16", path.parent)


@pytest.mark.parametrize("key", ["num_hidden_layers", "num_local_experts", "num_labels", "head_dim"])
def test_a_config_that_asks_for_billions_is_refused(key, own_model):
    source = own_model("granitemoe")
    tiny.edit_json(source / "config.json", lambda config: config.update({key: 10**10}))
    with pytest.raises(QuantizeError, match=f"config.json in .* gives {key} over the limit"):
        quantize.plan("fp8", source)


def entry(name, shape):
    return json.dumps({name: {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}})


HEADERS = {
    "nested more than 100": nested(100_000),
    "no values, yet axes": entry("mlp.experts.down_proj", [10**9, 0, 0]),
    "over 32 axes": entry("a", [10**100] * 9999 + [0]),
    "a name of over 1,000": entry("a." + "9" * 5000 + ".b", [0, 1]),
}


@pytest.mark.parametrize("message", HEADERS)
def test_so_is_a_header(message, own_model):
    source, header = own_model("llama"), HEADERS[message].encode()
    (source / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(QuantizeError, match=f"model.safetensors in .*{message}"):
        quantize.plan("fp8", source)


@pytest.mark.parametrize(
    ("name", "packer", "unit"),
    [("a.jsonl.gz", gzip, b"\n"), ("a.json.bz2", bz2, b" "), ("a.csv.xz", lzma, b" " * 999 + b"\n")],
    ids=["lines", "spaces", "blank rows"],
)
def test_data_that_unpacks_without_end_is_refused(name, packer, unit, tmp_path):
    (tmp_path / name).write_bytes(packer.compress(unit * (2**22 // len(unit))) * 200)
    with pytest.raises(QuantizeError, match=f"{name}( expands past the limit|, line .*the blank rows so far)"):
        read(tmp_path / name)


def test_so_is_a_table_that_does(tmp_path):
    pq.write_table(
        pa.table({"text": ["a" * 2**27]}), tmp_path / "a.parquet", compression="zstd", write_statistics=False
    )
    with pytest.raises(QuantizeError, match=r"a.parquet expands past the limit"):
        read(tmp_path / "a.parquet")
    turns = pa.ListArray.from_arrays([0, 10**6], pa.nulls(10**6, pa.string()))
    pq.write_table(pa.table({"messages": turns}), tmp_path / "a.parquet")
    with pytest.raises(QuantizeError, match="lists of over 262,144 items"):
        read(tmp_path / "a.parquet")


def test_a_deep_row_is_refused_unless_its_depth_is_in_a_column_that_is_not_read(tmp_path):
    path = tmp_path / "a.json"
    path.write_text(f'[{{"messages": [{{"role": "user", "content": "a"}}], "tools": [{{"a": {nested(500)}}}]}}]')
    with pytest.raises(QuantizeError, match=r"a.json, line 1: this row is nested more than 100"):
        read(path)
    path.write_text(f'{{"data": [{{"text": "a", "trace": {nested(500)}}}]}}')
    assert read(path) == ["a"]


def test_a_published_file_that_unpacks_hugely_is_refused(tmp_path, capsys):
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(b"[]," * 2**20) * 60)
    assert main(["inspect", str(tmp_path / "a.json.gz")]) == 2
    assert "a.json.gz expands past the limit" in capsys.readouterr().err
