import hydra
import pytest
from hydra.core.config_store import ConfigStore
from hypothesis import given, settings
from hypothesis import strategies as st

from quantize import QuantizeError
from quantize.cli import main
from quantize.config.compose import run_settings
from quantize.config.locations import CONF, shipped


@pytest.mark.parametrize(
    ("group", "name"), [(group, name) for group in ("data", "eval", "export") for name in shipped(CONF / group)]
)
def test_every_shipped_preset_composes(group, name):
    composed = run_settings(["recipe=fp8", f"{group}={name}"])
    assert composed.export_name == (name if group == "export" else "modelopt")
    assert composed.eval.enabled == (name != "none")


def test_any_key_of_a_recipe_can_be_overridden():
    overrides = ["recipe.calibrator=[awq,mse]", "recipe.rules.experts.layers=[0,'4..7',-1]", "recipe.serve=[]"]
    recipe = run_settings(["recipe=nvfp4_moe", *overrides, "recipe.rules.attention=null"]).recipe
    assert (recipe.calibrator, recipe.serve, list(recipe.rules)) == (("awq", "mse"), (), ["experts"])
    assert recipe.rules["experts"].layers == (0, "4..7", -1)


def test_a_path_can_stand_for_a_group_and_take_options(tmp_path):
    rows = tmp_path / "données (1), b.csv"
    rows.write_text("body\nhello\n")
    composed = run_settings(["recipe=fp8", f"data={rows}", "data.column=body", "revision=12e4567", "shard_size=1MB"])
    (task,) = composed.data.tasks.values()
    assert (task.path, task.column, composed.revision, composed.shard_size) == (str(rows), "body", "12e4567", 10**6)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.text(st.sampled_from("aé字1e. ,=:[]{}()$\\/'\"#*~"), min_size=1, max_size=12))
def test_text_reaches_the_settings_as_it_was_typed(text):
    assert run_settings(["recipe=fp8", f"out=x{text}"]).out == f"x{text}"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a recipe"),
        (["recipe=fp8", "modle=x"], "unknown key modle. Did you mean model"),
        (["recipe=fp8", "calib.samples=0"], "calib.samples: .*greater than 0"),
        (["recipe=fp8", "data=absent.txt"], "data=absent.txt is not known"),
        (["recipe=fp8", "data=~absent.txt"], "data=~absent.txt is not known"),
        (["recipe=~absent.yaml"], "There is no recipe '~absent.yaml'"),
        (["recipe=fp8", "export=modelop"], "Did you mean modelopt"),
        (["recipe=fp8", "recipe.calibrator=max,mse"], "multirun"),
        (["recipe=fp8", "stray"], "key=value"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(QuantizeError, match=message):
        run_settings(arguments)


def test_composing_leaves_a_callers_own_hydra_in_place(tmp_path):
    (tmp_path / "theirs.yaml").write_text("answer: 42")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert run_settings(["recipe=fp8"]).recipe_name == "fp8"
        assert hydra.compose("theirs").answer == 42


def test_no_recipe_stays_in_hydras_store_to_slow_the_next_call():
    store = ConfigStore.instance()
    store.store(group="data", name="the_callers", node={})
    try:
        run_settings(["recipe=fp8"])
        assert main(["recipe=int4", "--cfg", "job"]) == 0
        assert "recipe" not in store.repo and store.list("data") == ["the_callers.yaml"]
    finally:
        del store.repo["data"]
