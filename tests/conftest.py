import gc
import os
import shutil
import uuid
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from hypothesis import HealthCheck, settings

import quantize
from tests import saving, tiny

pytest_plugins = ["tests.skips"]

SHARED = Path(__file__).resolve().parents[2] / "shared"
# Little data, no scores, and nothing that needs ModelOpt to be imported.
SMALL = ("calib.samples=5", "calib.seq_len=32", "eval=none")
NO_STATE = ("export.state=false", "export.summary=false")
# Most tests are about formats and files, which rounding shows more quickly and exactly than a fit. So `run` and `plan`
# give these recipes a simple calibrator. tests/runs/test_defaults.py runs every recipe as it is shipped.
SIMPLE = {
    **dict.fromkeys(("nvfp4", "nvfp4_kv", "fp8", "mixed_precision"), "max"),
    **dict.fromkeys(("nvfp4_moe", "nvfp4_w4a16", "int4", "int4_asym", "mxfp4", "auto", "gguf_q6_k"), "mse"),
    **dict.fromkeys(("mlx_4bit", "mlx_nvfp4"), "mse"),
    **dict.fromkeys(("sinq_3bit", "sinq_4bit"), "sinq"),
    **dict.fromkeys(("gguf_auto", "gguf_iq4_nl", "gguf_iq4_xs", "gguf_q3_k_m", "gguf_q4_k_m", "gguf_q5_k_m"), "gptq"),
    **{"w4a8": "gptq", "int8": "smooth", "mxfp4_w4a4": "[smooth,gptq]"},
}

# Tests expect the same arithmetic on every machine, so a processor's faster routes are left to test_products.py.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX512_CORE")
# No test, fixture or child process may fetch data from the hub, which the default data would for a wide model.
os.environ["HF_DATASETS_OFFLINE"] = "1"
transformers.logging.disable_progress_bar()
# Hypothesis times examples and their drawing, and would fail a test for the load on the machine.
settings.register_profile("timeless", deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("timeless")


@pytest.fixture(scope="session", autouse=True)
def _remote_code_cache(tmp_path_factory):
    """Give all tests one cache of remote code, since Python keeps looking in the first that it imported from."""
    with mock.patch("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path_factory.mktemp("modules"))):
        yield


@pytest.fixture(scope="session", autouse=True)
def _not_the_users_cache(tmp_path_factory):
    with mock.patch.dict(os.environ, QUANTIZE_CACHE=str(tmp_path_factory.mktemp("cache"))):
        yield


@pytest.fixture(scope="session", autouse=True)
def _no_clock():
    with saving.after_every_layer():
        yield


@pytest.fixture(autouse=True)
def _own_cache(_not_the_users_cache, monkeypatch):
    monkeypatch.setenv("QUANTIZE_CACHE", str(Path(os.environ["QUANTIZE_CACHE"]) / uuid.uuid4().hex))


@pytest.fixture(scope="module", autouse=True)
def _short_collections():
    """Freeze what pytest and the libraries hold, which each run's garbage collection would otherwise walk."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shared():
    """Return a function that finds a reference file, and skips the test if it is absent."""

    def find(name):
        if not (SHARED / name).exists():
            pytest.skip(f"the reference file {name} is not beside this checkout")
        return SHARED / name

    return find


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Return a function that gives a tiny model's folder. Tests share these folders, and must not change them."""

    @cache
    def saved(name, dtype=torch.bfloat16, **changes):
        return tiny.save(tmp_path_factory.mktemp(name), name, dtype, **changes)

    return saved


@pytest.fixture
def own_model(model, tmp_path):
    """Return a function that gives a copy of a tiny model, which the test may change."""
    return lambda *args, **changes: Path(shutil.copytree(model(*args, **changes), tmp_path / "source"))


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """Return a function that makes a quick run in a fresh folder. Its recipe is a name, a path or YAML text."""

    def quick(recipe, source, *overrides, state=False):
        folder = tmp_path_factory.mktemp("run")
        recipe, overrides = as_recipe(recipe, folder), simply(recipe, *overrides)
        is_modelopt = quantize.plan(recipe, source, overrides=overrides).export == "modelopt"
        options = [*SMALL, *(NO_STATE if is_modelopt and not state else ()), *overrides]
        with mock.patch("quantize.runs.workspace.reporting.write_report"):  # drawing takes longer than a tiny run
            return quantize.run(recipe, source, out=folder / "out", overrides=options)

    return quick


@pytest.fixture
def plan(tmp_path):
    def planned(recipe, source, *overrides):
        return quantize.plan(as_recipe(recipe, tmp_path), source, overrides=simply(recipe, *overrides))

    return planned


def simply(recipe, *overrides):
    """Add the recipe's simple calibrator to the overrides, unless they name one."""
    is_named = any(key.lstrip("+").startswith("recipe.calibrator=") for key in overrides)
    return overrides if is_named or str(recipe) not in SIMPLE else (f"recipe.calibrator={SIMPLE[recipe]}", *overrides)


def as_recipe(recipe, folder):
    if ":" not in str(recipe):
        return recipe
    (folder / "recipe.yaml").write_text(recipe, encoding="utf-8")
    return folder / "recipe.yaml"
