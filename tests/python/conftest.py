from unittest import mock

import pytest
import transformers

import quantize

SMALL = {"calib": {"samples": 5, "seq_len": 32}, "eval": "none"}
SCORED = {"eval": "quick", "eval.samples": 5, "eval.seq_len": 32, "eval.fixtures": False, "eval.losses": False}


@pytest.fixture(scope="session")
def tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model("llama"))


@pytest.fixture(scope="session")
def call(tmp_path_factory):
    """Return `quantize.run` with little data, a fresh folder and no report, which takes longer to draw than the run."""

    def quick(recipe, source, overrides=None, **arguments):
        arguments.setdefault("out", tmp_path_factory.mktemp("run") / "out")
        with mock.patch("quantize.runs.workspace.reporting.write_report"):
            return quantize.run(recipe, source, overrides=SMALL | (overrides or {}), **arguments)

    return quick
