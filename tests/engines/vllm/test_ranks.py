"""The plan's tensor-parallel sizes against vLLM's constructor and weight loader, one pretended rank at a time."""

import pytest

from tests.engines.vllm.cases import CHANGES
from tests.engines.vllm.compare import misfits

SIZES = (2, 3, 4, 8)
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
HYBRID = {"num_attention_heads": 8, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
# A width of 192 gives 2, 4 and 8 ranks shares of 96, 48 and 24: whole blocks of 32, only of 16, and of neither.
# A width of 512 gives up to 4 ranks whole tiles.
SHAPES = {
    "dense": ("llama", HEADS | {"intermediate_size": 192}),
    "wide dense": ("llama", HEADS | {"intermediate_size": 512}),
    "narrow heads": ("llama", HEADS | {"num_key_value_heads": 8, "head_dim": 32, "intermediate_size": 1024}),
    "odd KV heads": ("llama", {"hidden_size": 192, "num_attention_heads": 12, "num_key_value_heads": 3}),
    "experts": ("qwen3_moe", HEADS | {"num_experts": 8, "moe_intermediate_size": 192}),
    "wide experts": ("qwen3_moe", HEADS | {"num_experts": 8, "moe_intermediate_size": 256}),
    "few experts": ("qwen3_moe", HEADS),
    "granite": ("granitemoe", {"hidden_size": 256, "num_attention_heads": 8, "intermediate_size": 192}),
    "latent": ("deepseek_v3", {"num_attention_heads": 8, "num_key_value_heads": 8, "moe_intermediate_size": 192}),
    "hybrid": ("qwen3_5_moe_text", HYBRID | {"num_experts": 8}),
    "hybrid, few experts": ("qwen3_5_moe_text", HYBRID | {"linear_num_key_heads": 8}),
}
COMPRESSED = "export=compressed_tensors"
RECIPES = [("fp8",), ("nvfp4",), ("mxfp8",), ("int4",), ("mxfp4",), ("nvfp4", COMPRESSED), ("fp8", COMPRESSED)]
CASES = [
    *((shape, *recipe) for shape in ("dense", "experts") for recipe in RECIPES),
    *((shape, "fp8_block") for shape in ("wide dense", "narrow heads", "wide experts")),
    *((shape, "fp8") for shape in ("odd KV heads", "few experts", "hybrid, few experts")),
    *((shape, "nvfp4") for shape in ("granite", "latent", "hybrid")),
]


def failure(load, checkpoint, size):
    """Return the error of the first rank that fails to load its share, or None if all load."""
    for rank in range(size):
        try:
            model, _ = load(checkpoint, rank, size)
        except (AssertionError, RuntimeError, ValueError) as error:
            return repr(error)
        if misfit := next(misfits(model), None):
            return f"rank {rank}: {misfit}"
    return None


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_listed_sizes_load_on_every_rank_and_refused_ones_do_not(load, model, run, plan, case):
    shape, recipe, *overrides = case
    family, changes = SHAPES[shape]
    source = model(family, **CHANGES[family] | changes)
    checkpoint = run(recipe, source, *overrides).checkpoint
    listed = plan(recipe, source, *overrides).verdicts["vllm"].tp_sizes
    for size in SIZES:
        verdict = plan(recipe, source, *overrides, f"tp={size}", "recipe.serve=[]").verdicts["vllm"]
        assert (verdict.status == "yes") == (size in listed)
        if verdict.status != "unknown":
            error = failure(load, checkpoint, size)
            assert (error is None) == (size in listed), (size, error, verdict.reasons)
