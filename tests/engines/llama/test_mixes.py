"""Our mixes, against the types that `llama-quantize` gives each tensor."""

import re

import gguf
import pytest

from quantize.config.locations import RECIPES, shipped
from quantize.config.settings import ExportSettings
from quantize.formats.gguf.mixes import MIXES
from quantize.formats.registry import get_export
from tests.engines.llama import programs
from tests.engines.llama.test_tiny import slow_except, types
from tests.formats import gguf_models

MODELS = {
    "deep": ("llama", {"num_hidden_layers": 16, "num_key_value_heads": 1, "intermediate_size": 288}),
    "wide": ("llama", {"num_hidden_layers": 9, "tie_word_embeddings": True}),
    "eight experts": ("mixtral", {"num_local_experts": 8}),
    "shared experts": ("qwen3_5_moe", {"num_hidden_layers": 16, "layer_types": None}),
    **{case: (case, {}) for case in ("qwen3_5_moe", "granitemoe", "deepseek_v3", "gpt_oss")},
}
IN_EVERY_BUILD = [mix for mix in MIXES if mix != "q2_0"]
NEED_DATA = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "iq3_xxs", "iq3_xs", "q2_k_s")


def their_types(exact, mix, *options):
    listed = programs.call("quantize", "--dry-run", *options, exact, mix, 1)
    return dict(re.findall(r"\] (\S+) +- \[.* -> .*\((\w+)\)", listed.lower()))


@pytest.mark.parametrize(
    ("name", "mixes"),
    [("deep", ("q4_k_m", "iq2_m")), *(pytest.param(name, IN_EVERY_BUILD, marks=pytest.mark.slow) for name in MODELS)],
)
def test_each_tensor_has_the_type_that_llama_quantize_gives_it(run, plan, name, mixes, tmp_path):
    folder = gguf_models.save(tmp_path / "source", MODELS[name][0], **MODELS[name][1])
    exact, matrix = programs.first_file(run("gguf_f16", folder).checkpoint), tmp_path / "imatrix.gguf"
    (text := tmp_path / "text.txt").write_text(gguf_models.TEXT)
    programs.call("imatrix", "-m", exact, "-f", text, "-o", matrix, "-c", 32, "--chunks", 1, "--no-ppl", "--threads", 1)
    for mix, scheme in ((mix, MIXES[mix]) for mix in mixes):
        for calibrator in ("imatrix",) if mix in NEED_DATA else ("imatrix", "max"):
            keys = f"recipe.rules.all.scheme={scheme}", f"recipe.rules.all.mix={mix}", f"recipe.calibrator={calibrator}"
            planned = plan("gguf_q4_k_m", folder, *keys)
            unit_of, matrices = get_export("gguf", ExportSettings()).unit_of, planned.source.matrices
            ours = {unit_of(planned.source, matrices[one]): c.scheme.name for one, c in planned.choices.items()}
            theirs = their_types(exact, mix, *(("--imatrix", matrix) if calibrator == "imatrix" else ()))
            theirs = {one: kind for one, kind in theirs.items() if not re.search("attn_[kv]_b", one)}
            assert len(theirs) > 5 and {one: kind for one, kind in ours.items() if kind != "f16"} == theirs, keys


@pytest.mark.parametrize("mix", slow_except([mix for mix in MIXES if f"gguf_{mix}" in shipped(RECIPES)], "iq3_m"))
def test_a_recipe_writes_the_mix_that_it_is_named_for(run, mix, tmp_path):
    folder = gguf_models.save(tmp_path / "source", "llama")
    exact = programs.first_file(run("gguf_f16", folder).checkpoint)
    ours = programs.first_file(run(f"gguf_{mix}", folder, "recipe.calibrator=max").checkpoint)
    assert (
        gguf.GGUFReader(ours).get_field("general.file_type").contents() == gguf.LlamaFileType[f"MOSTLY_{mix.upper()}"]
    )
    assert their_types(exact, mix).items() <= {name: kind.lower() for name, kind in types(ours).items()}.items()
