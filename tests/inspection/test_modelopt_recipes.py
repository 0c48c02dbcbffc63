import copy
import re
from pathlib import Path

import pytest

import quantize
from quantize import QuantizeError
from quantize.config.compose import run_settings
from quantize.config.files import find_modelopt_recipe
from tests import tiny

SHIPPED = "modelopt:general/ptq/"
DOCS = (Path(__file__).resolve().parents[2] / "docs/recipes.md").read_text()
ROWS = re.findall(r"^\| (`.*`) \| (yes|no) \|(.*)\|$", DOCS.partition("## ModelOpt's recipes")[2], re.MULTILINE)
RUN = [name for names, runs, _ in ROWS if runs == "yes" for name in re.findall(r"`(.+?)`", names)]
REFUSED = {name: note.split("`")[1] for names, runs, note in ROWS if runs == "no" for name in names.split("`")[1::2]}
FILE = """\
# modelopt-schema: modelopt.recipe.config.ModelOptPTQRecipe
imports: {fp8: configs/numerics/fp8}
metadata: {description: "données ${oc.env:PRIVATE}"}
quantize:
  algorithm: max
  quant_cfg:
    - {quantizer_name: "*", enable: false}
    - {quantizer_name: "*layers.1.mlp.*weight_quantizer", cfg: {$import: fp8}}
    - {quantizer_name: "*layers.1.mlp.*input_quantizer", cfg: {$import: fp8}}
"""


def test_the_table_lists_every_shipped_general_recipe():
    folder = find_modelopt_recipe(SHIPPED + RUN[0]).parent
    assert sorted([*RUN, *REFUSED]) == sorted(path.stem for path in folder.iterdir())


@pytest.fixture(scope="module")
def moe(model):
    source = model("qwen3_5_moe_text", num_hidden_layers=2, full_attention_interval=2)
    return source, tiny.stock(source)


def made_by_modelopt(model, name):
    """Each matrix's scheme, and the KV cache, from the quantizers' own attributes."""
    import modelopt.torch.quantization as mtq
    from modelopt.recipe import load_recipe

    entries = load_recipe(f"general/ptq/{name}").quantize.quant_cfg
    modules = dict(mtq.quantize(copy.deepcopy(model), {"quant_cfg": entries, "algorithm": None}).named_modules())
    schemes = {}
    for path, weight in modules.items():
        match = re.fullmatch(r"(.+)\.(?:(gate_up|down)_proj_)?weight_quantizer(?:s\.(\d+))?", path)
        if match and weight.is_enabled:
            parent, stack, expert = match.groups()
            inputs = modules[f"{parent}.{stack}_proj_input_quantizer" if stack else f"{parent}.input_quantizer"]
            scheme = {
                ((2, 1), 16, True): "nvfp4",
                ((2, 1), 16, False): "nvfp4_w4a16",
                ((2, 1), 32, False): "mxfp4",
                ((4, 3), None, True): "fp8",
                (4, 128, False): "int4/g128",
            }[weight.num_bits, (weight.block_sizes or {}).get(-1), inputs.is_enabled]
            names = [f"{parent}.{expert}.{part}_proj" for part in stack.split("_")] if stack else [parent]
            schemes |= dict.fromkeys(names, scheme)
    keys = modules["model.layers.1.self_attn.k_bmm_quantizer"]
    kv_cache = {(4, 3): "fp8", (2, 1): "nvfp4"}.get(keys.num_bits, "") + "_cast" * keys._use_constant_amax
    return schemes, kv_cache if keys.is_enabled else "none"


@pytest.mark.parametrize("name", RUN)
@pytest.mark.slow
def test_a_shipped_recipe_gives_modelopts_assignment(moe, name):
    plan = quantize.plan(SHIPPED + name, moe[0])
    ours = {matrix: choice.scheme.label for matrix, choice in plan.choices.items()}
    assert (ours, plan.recipe.kv_cache) == made_by_modelopt(moe[1], name)
    searched = re.search("mse|hessian|gptq", name)
    assert {choice.chain.label for choice in plan.choices.values()} == {searched[0] if searched else "max"}


@pytest.mark.parametrize("name", REFUSED)
def test_the_others_are_refused_by_name(moe, name):
    with pytest.raises(QuantizeError, match=f"cannot be made here: .*{REFUSED[name]}"):
        quantize.plan(SHIPPED + name, moe[0])


def test_a_file_runs_with_overrides_and_reads_no_environment(cli, as_json, model, tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVATE", "hidden-value")
    (tmp_path / "theirs.yaml").write_bytes(FILE.replace("\n", "\r\n").encode("utf-16"))
    little = ("calib.samples=2", "calib.seq_len=16", "eval=none", "export.state=false", "export.summary=false")
    assert cli("recipe=theirs.yaml", f"model={model('llama')}", "recipe.calibrator=mse", "out=run", *little)[0] == 0
    report = as_json("reproduce", "run")
    assert (
        "{roles: [mlp], layers: [1], scheme: fp8}" in report["recipe"]["text"] and "[mse]" in report["recipe"]["text"]
    )
    assert "hidden-value" not in (tmp_path / "run/checkpoint/manifest.json").read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("algorithm: max", "algorithm: smoothquant", "algorithm smoothquant"),
        ("algorithm: max", "algorithm: mse", "without fp8_scale_sweep"),
        ("algorithm: max", "algorithm: {method: max, sync_expert_weight_amax: true}", "sync_expert_weight_amax"),
        ("{$import: fp8}", "{$import: fp8, axis: 0}", "axis=0"),
        ("{$import: fp8}", "{$import: fp8, rotate: true}", "rotate="),
        ("mlp.*input", "mlp.*output", "output_quantizer"),
        ("layers.1", "layers.9", "nothing would be quantized"),
        ("modelopt.recipe.config.ModelOptPTQRecipe", "os.getcwd", "ModelOpt rejects .*theirs.yaml"),
        ("algorithm: max", "algorithm: !!python/object/apply:os.getcwd []", "ModelOpt rejects"),
    ],
)
def test_what_a_file_asks_for_in_vain_is_named(model, tmp_path, old, new, message):
    (tmp_path / "theirs.yaml").write_text(FILE.replace(old, new), "utf-8")
    with pytest.raises(QuantizeError, match=message):
        quantize.plan(tmp_path / "theirs.yaml", model("llama"))


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(QuantizeError, match="Did you mean modelopt:general/ptq/fp8_default-kv_fp8"):
        quantize.plan(SHIPPED + "fp8_default-kvfp8")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (r"description: \\${oc.env:PRIVATE}", "calls a resolver"),
        ("demo_model: oc.env\ndescription: ${${recipe.demo_model}:PRIVATE}", "calls a resolver"),
        ("custom: {_target_: os.getcwd}", "unknown key custom"),
        ("_target_: os.getcwd", "unknown key _target_"),
        ("trust_remote_code: true", "unknown key trust_remote_code"),
    ],
)
def test_a_recipe_of_ours_runs_no_code_and_reads_no_environment(tmp_path, text, message):
    (tmp_path / "theirs.yaml").write_text(f"extends: fp8\n{text}")
    with pytest.raises(QuantizeError, match=message):
        run_settings([f"recipe={tmp_path / 'theirs.yaml'}"])


def test_a_recipes_file_name_stays_text(tmp_path):
    path = tmp_path / "${oc.env:HOME}.yaml"
    path.write_text("extends: fp8")
    assert run_settings([f"recipe={path}"]).recipe_name == path.stem
