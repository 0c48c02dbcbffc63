"""The runs of a sweep share the source's passes, and come out as they would alone."""

from collections import Counter

import pytest

from quantize.config.compose import run_settings
from quantize.engine.passes.forwards import Forwards
from quantize.runs.running import execute
from tests.conftest import NO_STATE, SMALL, simply


@pytest.mark.slow
def test_the_source_is_run_once_wherever_that_gives_the_same(model, tmp_path, monkeypatch):
    passes, run = Counter(), Forwards.loaded

    def counted(self, unit, *rest):
        passes["checkpoint" if self.meta_model.weights.packed else "source"] += unit is self.meta_model.layers[0]
        return run(self, unit, *rest)

    def made(out, *overrides, in_sweep):
        common = [f"model={model('granitemoe')}", *SMALL, *NO_STATE, "eval=quick", "eval.seq_len=16"]
        common += ["eval.losses=false"]  # tracing goes through the source again for each checkpoint
        common += simply(overrides[0].removeprefix("recipe="), *overrides)
        passes.clear()
        return execute(run_settings([*common, f"out={tmp_path / out}"]), in_sweep=in_sweep)

    monkeypatch.setattr(Forwards, "loaded", counted)
    for number, (overrides, source_passes) in enumerate(
        [
            (["recipe=nvfp4_moe"], 2),
            (["recipe=nvfp4"], 0),
            (["recipe=fp8", "recipe.kv_cache=fp8"], 1),
            (["recipe=nvfp4", "recipe.kv_cache=fp8", "recipe.calibrator=mse"], 0),
            (["recipe=nvfp4", "seed=1"], 1),
            (["recipe=nvfp4", "recipe.calibrator=awq"], 1),
        ]
    ):
        shared = made("sweep", *overrides, in_sweep=True)
        assert (passes["source"], passes["checkpoint"]) == (source_passes, 1), overrides
        if not source_passes:
            alone = made(str(number), *overrides, in_sweep=False)
            assert shared.manifest == alone.manifest and shared.metrics["eval"] == alone.metrics["eval"]


def test_a_matrix_with_no_role_is_calibrated_though_an_earlier_run_left_it_out(model, tmp_path):
    common = [f"model={model('opt', word_embed_proj_dim=64)}", "recipe=fp8", "recipe.serve=[]", *SMALL, *NO_STATE]
    for rule in ((), ("recipe.rules.more.names=[project_in]", "recipe.rules.more.scheme=fp8")):
        done = execute(run_settings([*common, *rule, f"out={tmp_path}"]), in_sweep=True)
    assert done.manifest["modules"]["model.decoder.project_in"]["input_amax"] > 0
