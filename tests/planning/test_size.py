"""`recipe.size` holds for the whole checkpoint folder, whatever is in the source beside its weights."""

import json
import re

import pytest

import quantize
from tests.formats import gguf_models

SLOW = pytest.mark.slow
RECIPES = [
    pytest.param("gguf_auto", [], id="gguf"),
    pytest.param("auto", [], id="modelopt", marks=SLOW),
    pytest.param("gguf_auto", ["shard_size=1kB"], id="gguf in parts", marks=SLOW),
    pytest.param("auto", ["hardware=mi300x"], id="compressed_tensors", marks=SLOW),
    pytest.param("mlx_4bit", ["recipe.ladder=[mxfp8]"], id="mlx", marks=SLOW),
    pytest.param("fp8_block_plain", ["recipe.ladder=[]", "recipe.serve=[]"], id="fp8", marks=SLOW),
    pytest.param("sinq_4bit", ["recipe.ladder=[]"], id="sinq", marks=SLOW),
]


def on_one_line(file, **more):
    file.write_text(json.dumps(json.loads(file.read_text()) | more, separators=(",", ":")))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its config grows much when it is indented, and its vocabulary is larger in a GGUF than in its own file."""
    folder = gguf_models.save(tmp_path_factory.mktemp("source"), "qwen3", vocab_size=16384)
    on_one_line(folder / "tokenizer.json")
    on_one_line(folder / "config.json", layer_notes=[[[0]]] * 20_000)
    return folder


@pytest.mark.parametrize(("recipe", "words"), RECIPES)
def test_a_size_holds_from_the_smallest_that_is_accepted(source, plan, run, recipe, words):
    words = [*words, "recipe.calibrator=mse"] if recipe == "gguf_auto" else words
    with pytest.raises(quantize.QuantizeError, match="Raise it") as refusal:
        plan(recipe, source, *words, "recipe.size=1000")
    least = round(float(re.search(r"less than the (\S+) GB", str(refusal.value))[1]) * 1e9)
    for size in (least, least + 300_000):
        checkpoint = run(recipe, source, *words, f"recipe.size={size}").checkpoint
        written = sum(file.stat().st_size for file in checkpoint.rglob("*") if file.is_file())
        assert size - 350_000 < written <= size
