import pytest

from quantize import QuantizeError
from quantize.config.compose import run_settings
from quantize.config.files import load_recipe
from quantize.config.locations import RECIPES, shipped

RECIPE = "description: données\nrules:\n  all: {roles: [mlp], scheme: fp8}\n"


def recipe(tmp_path, text, name="recipe.yaml"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_recipe(str(tmp_path / name))


@pytest.mark.parametrize("name", shipped(RECIPES))
def test_every_shipped_recipe_is_valid_and_described(name):
    assert load_recipe(name).description


def test_only_rules_is_mandatory(tmp_path):
    loaded = recipe(tmp_path, "rules: {a: {scheme: fp8}}")
    assert (loaded.export, loaded.calibrator, loaded.kv_cache, loaded.scale_floor) == (
        "modelopt",
        ("max",),
        "none",
        True,
    )


@pytest.mark.parametrize(
    "saved",
    [
        RECIPE.encode("utf-8-sig"),
        RECIPE.encode("utf-16"),
        RECIPE.replace("\n", "\r\n").encode(),
        f"\n\n{RECIPE}\n".encode(),
    ],
)
def test_a_recipe_reads_the_same_however_it_was_saved(tmp_path, saved):
    assert recipe(tmp_path, saved) == recipe(tmp_path, RECIPE, "clean.yaml")


def test_a_child_rule_replaces_its_namesake_whole_and_moves_last(tmp_path):
    child = recipe(tmp_path, "extends: nvfp4_moe\nrules:\n  attention: {roles: attention, scheme: mxfp8}")
    assert list(child.rules) == ["experts", "attention"]
    assert (child.rules["attention"].calibrator, child.kv_cache) == (None, "fp8_cast")


def test_null_deletes_a_rule_of_a_parent_that_lies_beside_the_child(tmp_path):
    recipe(tmp_path, "extends: nvfp4_moe\nkv_cache: none", "parent.yaml")
    child = recipe(tmp_path, "extends: parent.yaml\nrules: {attention: null}")
    assert (list(child.rules), child.kv_cache) == (["experts"], "none")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "rules is missing"),
        ("- a\n- b", "mapping"),
        ("rules: {a: {scheme: fp8}}\ncalibrater: mse", "unknown key calibrater. Did you mean calibrator"),
        ("rules: {a: {scheme: fp8, role: mlp}}", "unknown key rules.a.role. Did you mean roles"),
        ("rules: {a: {scheme: nvfp5}}", "rules.a.scheme: unknown scheme 'nvfp5'"),
        ("rules: {a: {scheme: fp8, roles: [mpl]}}", "rules.a.roles: .*'mlp'.* not 'mpl'"),
        ("rules: {a: {scheme: fp8, layers: ['4-7']}}", '"4..7"'),
        ("rules: {a: {scheme: fp8, bits: 4}}", "belong to scheme int"),
        ("rules:\n  a: {scheme: fp8}\n  a: {scheme: nvfp4}", "line 3.*duplicate key"),
        ("rules:\n  a:\n    names: [*.q_proj]", "line 3.*Quote globs"),
        ("extends: recipe.yaml", "extends itself"),
        ("extends: nvfp4_mo", "Did you mean nvfp4_moe"),
        ("extends: nvfp4_moe\nrules: {expert: null}", "deletes rule 'expert'"),
        ("description: ${oc.env:HOME}\nrules: {a: {scheme: fp8}}", "calls a resolver"),
        ("rules: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_a_bad_recipe_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(QuantizeError, match=message):
        recipe(tmp_path, text)


@pytest.mark.parametrize(
    ("overrides", "description"),
    [
        (["recipe.calibrator=gptq"], "int4, with calibrator changed"),
        (["recipe.rules.linear.bits=8", "export=mlx"], "int4, with export, rules changed"),
        (["recipe.calibrator=gptq", "recipe.description=mine"], "mine"),
        (["recipe.calibrator=best", "recipe.serve=[]", "seed=1"], load_recipe("int4").description),
    ],
)
def test_a_description_is_not_passed_on_to_a_recipe_that_overrides_change(overrides, description):
    assert run_settings(["recipe=int4", *overrides]).recipe.description == description


def test_nor_to_one_that_extends_and_changes_it(tmp_path):
    for added, description in {
        "calibrator: gptq": "int4, with calibrator changed",
        "calibrator: gptq\ndescription: mine": "mine",
        "demo_model: a/b": load_recipe("int4").description,
    }.items():
        (tmp_path / "mine.yaml").write_text(f"extends: int4\n{added}")
        assert load_recipe(str(tmp_path / "mine.yaml")).description == description
