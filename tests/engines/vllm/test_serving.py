"""What vLLM computes from a tiny checkpoint, against what `quantize.load` computes: prompts, and then decoding."""

import shutil
from fnmatch import fnmatch
from functools import cache
from itertools import product
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import quantize
from quantize.config.files import load_recipe
from quantize.serving.vllm import is_checked
from tests import tiny
from tests.engines.vllm import pictures
from tests.engines.vllm.cases import CHANGES, EXPORTS, PLAIN_FP8, export_of, named, recipe, rule, shipped_recipes
from tests.engines.vllm.stand_ins import GPU

# Dense, two kinds of experts, latent attention, linear attention, and two vision models.
FAMILIES = ("llama", "qwen3_moe", "granitemoe", "deepseek_v3", "qwen3_5_moe_text", *pictures.FAMILIES)
# Of unequal lengths, so that a batch has to be taken apart rightly.
PROMPTS = [ids[: 6 + index] for index, ids in enumerate(tiny.token_ids(12, 18))]
DECODED = 6
# Float32 noise is 1e-6. Now and then it tips a rounding, which moves that position and those after it by up to 0.1,
# so a gap is the 75th percentile over positions. A wrong scale moves them all.
EQUAL, DIFFERENT = 1e-4, 1e-3

# Every case that is not served, by "recipe-export-family", with the plan's own reason.
NOT_SERVED = {
    "int4_asym-modelopt-*": "symmetric is for the compressed_tensors export",
    "int4_asym-compressed_tensors-qwen3_5_*": "each has a multiple of 8 rows",
    "int4*-modelopt-*": "but not int",
    "mxfp4*-modelopt-*": "but not mxfp4",
    "fp8_dynamic*-modelopt-*": "but not fp8_dynamic",
    "int8-modelopt-*": "but not int8",
    "w4a8-modelopt-*": "but not w4a8",
    "w4a8-*-qwen3_5_*": "w4a8 needs experts whose sides are multiples of 256",
    "w4a8-*-deepseek_v3": "w4a8 needs a multiple of 128 outputs",
    "mxfp8-compressed_tensors-*": "but not mxfp8",
    "mixed_precision-compressed_tensors-*": "cannot store packed scales",
    "fp8_block-*-qwen3_5_*": "in_proj_ba, so in block FP8 each needs a multiple of 128 rows",
    "nvfp4_moe*-llama": "'experts' is required but selects nothing",
    "nvfp4_moe*-idefics3": "'experts' is required but selects nothing",
    "nvfp4_moe*-compressed_tensors-*": "its loaders expect KV scales",
    # vLLM's CPU platform refuses this too.
    "nvfp4_moe*-modelopt-deepseek_v3": "unknown: an FP8 KV cache was not checked with latent attention",
    "nvfp4_kv-*-deepseek_v3": "not known for latent attention",
    "nvfp4_kv-modelopt-*": "unknown: its NVFP4 KV cache needs FlashInfer",
    "nvfp4_kv-compressed_tensors-*": "rejects a 4-bit KV cache",
}
QUICK = (
    *(f"{name}-modelopt-qwen3_moe" for name in ("auto", "fp8", "fp8_block", "mixed_precision", "mxfp8", "nvfp4_awq")),
    *(f"{name}-compressed_tensors-llama" for name in ("fp8", "int4_awq", "mxfp4", "nvfp4", "nvfp4_w4a16")),
    *(f"{name}-compressed_tensors-qwen3_moe" for name in ("fp8_dynamic", "int4_asym", "int8", "mxfp4_w4a4", "w4a8")),
    "fp8_block_plain-fp8-qwen3_moe",
    "nvfp4_moe-modelopt-*",
    "nvfp4-*-deepseek_v3",
    "fp8-modelopt-idefics3",
)
WIDER = {"w4a8": {"hidden_size": 256}}  # its experts need sides that are multiples of 256
GPUS = {"w4a8": "hopper", "mxfp4_w4a4": "blackwell"}  # the GPU whose kernels the stand-ins imitate


class Gaps(NamedTuple):
    """The largest difference in log-probability over the vocabulary, in the prompt and in decoding."""

    prompt: float
    decoding: float


@pytest.fixture(scope="module")
def source(model, tmp_path_factory):
    @cache
    def saved(family, **changes):
        changes = changes if family in ("qwen3_moe", "granitemoe") else {}
        folder = model(family, **CHANGES.get(family, {}) | changes)
        if family in pictures.FAMILIES:
            folder = shutil.copytree(folder, tmp_path_factory.mktemp(family) / "source")
            pictures.add_processor(folder, family)
        return folder

    return saved


@pytest.fixture(scope="module")
def gaps(serve, source, run):
    def measure(family, text, *overrides, folder=None):
        checkpoint = run(text, folder or source(family), *overrides).checkpoint
        sees = family in pictures.FAMILIES
        requests = [pictures.prompt(family, ids) for ids in PROMPTS] if sees else PROMPTS
        with pictures.no_videos(), serve(checkpoint, limit_mm_per_prompt={"image": 1, "video": 0}) as engine:
            answers = engine.answer(requests, 1 + DECODED, score_prompts=True)
        ours, prompts, decoded = quantize.load(checkpoint), [], []
        for request, answer in zip(requests, answers, strict=True):
            ids = answer.ids[None, :-1]
            with torch.no_grad():
                logits = ours(ids, **pictures.inputs(checkpoint, family, request, ids) if sees else {}).logits[0]
            gap = (torch.cat([answer.prompt_logprobs, answer.logprobs]) - logits.log_softmax(-1)).abs().amax(-1)
            prompts.append(gap[:-DECODED])
            decoded.append(gap[-DECODED:])
        return Gaps(*(torch.cat(part).quantile(0.75).item() for part in (prompts, decoded)))

    return measure


def is_equal(gap):
    return gap.prompt < EQUAL and gap.decoding < EQUAL


def shipped_cases(served):
    exports = {name: [PLAIN_FP8] if export_of(name) == PLAIN_FP8 else EXPORTS for name in shipped_recipes()}
    for case in (case for name in exports for case in product([name], exports[name], FAMILIES)):
        name = "-".join(case)
        reason = next((reason for pattern, reason in NOT_SERVED.items() if fnmatch(name, pattern)), None)
        marks = [pytest.mark.quick] if any(fnmatch(name, pattern) for pattern in QUICK) else []
        if served == (reason is None):
            yield pytest.param(*case, *([] if served else [reason]), id=name, marks=marks)


def obstacles(plan, *arguments):
    """Return why the export cannot store a plan or why vLLM's verdict is not "yes", or "" if neither holds."""
    try:
        verdict = plan(*arguments).verdicts["vllm"]
    except quantize.QuantizeError as error:
        return str(error)
    return "" if verdict.status == "yes" else f"{verdict.status}: {' '.join(verdict.reasons)}"


@pytest.mark.parametrize(("name", "export", "family"), list(shipped_cases(served=True)))
def test_a_shipped_recipe_is_served_as_it_is_scored(gaps, plan, source, name, export, family):
    folder = source(family, **WIDER.get(name, {}))
    assert not obstacles(plan, name, folder, f"export={export}")
    with mock.patch.dict(GPU, family=GPUS.get(name, GPU["family"])):
        as_shipped = f"recipe.calibrator=[{','.join(load_recipe(name).calibrator)}]"
        assert is_equal(gaps(family, name, f"export={export}", as_shipped, folder=folder))


def test_zero_points_are_served_in_linear_attention_only_in_whole_words(gaps, plan, model):
    family = "qwen3_5_moe_text"
    folder = model(family, **CHANGES.get(family, {}) | {"linear_num_value_heads": 8})
    verdict = plan("int4_asym", folder).verdicts["vllm"]
    assert (verdict.status, verdict.tp_sizes) == ("yes", (1,)) and 2 in plan("int4", folder).verdicts["vllm"].tp_sizes
    assert is_equal(gaps(family, "int4_asym", folder=folder))


@pytest.mark.parametrize(("name", "export", "family", "reason"), list(shipped_cases(served=False)))
def test_the_plan_does_not_vouch_for_the_rest(plan, source, name, export, family, reason):
    assert reason in obstacles(plan, name, source(family), f"export={export}")


@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize(
    "family", [pytest.param("llama", marks=pytest.mark.quick), "granitemoe", "qwen3_5_moe_text", *pictures.FAMILIES]
)
def test_a_calibrated_kv_cache_is_served_as_it_is_scored(gaps, family, export):
    assert is_equal(gaps(family, "fp8", f"export={export}", "recipe.kv_cache=fp8"))


@pytest.mark.parametrize("case", ["nvfp4", "int4_awq", "fp8 recipe.kv_cache=fp8"])
@pytest.mark.parametrize(
    "family", [name for name, (kind, _) in tiny.ARCHITECTURES.items() if is_checked(kind) and name not in FAMILIES]
)
def test_every_other_family_that_the_plan_vouches_for_is_served_as_it_is_scored(gaps, family, case):
    assert is_equal(gaps(family, *case.split()))


@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize("family", pictures.FAMILIES)
def test_a_quantized_vision_tower_is_served_as_it_is_scored(gaps, family, export):
    tower = rule("nvfp4_w4a16", "attention", "mlp", "projector", part="vision")
    assert is_equal(gaps(family, recipe(tower, export=export)))


@pytest.mark.parametrize("scheme", ["nvfp4_w4a16", "int", "mxfp4"])
def test_kv_b_proj_is_served_as_it_is_scored_when_only_its_weights_are_quantized(gaps, scheme):
    assert is_equal(gaps("deepseek_v3", recipe(named(scheme, "kv_b_proj"), export="compressed_tensors")))


def test_w4a8_scales_that_the_kernel_rounds_are_served_as_they_are_scored(gaps):
    with mock.patch.dict(GPU, family="hopper"):
        assert is_equal(gaps("llama", "w4a8", "recipe.calibrator=max"))


# The controls: each undoes one thing that makes the two agree.


@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize("family", [pytest.param("llama", marks=pytest.mark.quick), "qwen3_moe"])
def test_separate_fp8_scales_are_requantized_and_so_differ(gaps, family, export):
    fused = rule("fp8", "attention" if family == "llama" else "routed_expert")
    assert min(gaps(family, recipe(fused, export=export), "recipe.share_fp8_scales=false")) > DIFFERENT


@pytest.mark.parametrize("scheme", [pytest.param("fp8", marks=pytest.mark.quick), "nvfp4"])
def test_kv_b_proj_with_a_static_input_scale_differs_only_in_decoding(gaps, plan, source, scheme):
    text = recipe(named(scheme, "kv_b_proj"))
    gap = gaps("deepseek_v3", text)
    assert gap.prompt < EQUAL < DIFFERENT < gap.decoding
    assert obstacles(plan, text, source("deepseek_v3")).startswith("no:")


@pytest.mark.parametrize("scheme", ["fp8_block", "mxfp8"])
def test_kv_b_proj_with_dynamic_input_scales_differs_in_decoding_as_the_verdict_notes(gaps, plan, source, scheme):
    text = recipe(named(scheme, "kv_b_proj"))
    gap = gaps("deepseek_v3", text)
    assert gap.prompt < EQUAL < DIFFERENT < gap.decoding
    assert "only in a prompt" in plan(text, source("deepseek_v3")).verdicts["vllm"].notes[0]


def test_deepseek_routes_as_scored_unless_its_config_asks_for_softmax(gaps, plan, model):
    assert max(gaps("deepseek_v3", "nvfp4_w4a16", folder=model("deepseek_v3"))) < EQUAL
    softmax = model("deepseek_v3", scoring_func="softmax")
    assert min(gaps("deepseek_v3", "nvfp4_w4a16", "recipe.serve=[]", folder=softmax)) > DIFFERENT
    assert "scoring_func" in obstacles(plan, "nvfp4_w4a16", softmax)


@pytest.mark.quick
def test_a_backend_that_leaves_queries_unrounded_differs(gaps):
    with mock.patch("vllm.v1.attention.backends.cpu_attn.CPUAttentionBackendImpl.supports_quant_query_input", False):
        assert min(gaps("llama", "fp8", "recipe.kv_cache=fp8")) > DIFFERENT


@pytest.mark.parametrize("family", pictures.FAMILIES)
def test_another_picture_differs(gaps, family):
    def mirrored(*arguments, real=pictures.inputs):
        inputs = real(*arguments)
        return inputs | {"pixel_values": inputs["pixel_values"].flip(-1)}

    with mock.patch.object(pictures, "inputs", mirrored):
        assert min(gaps(family, "nvfp4_w4a16")) > DIFFERENT


@pytest.mark.quick
@pytest.mark.parametrize("powers_of_two", [True, False])
def test_deepgemms_requantizing_changes_block_fp8_only_without_powers_of_two(serve, source, run, powers_of_two):
    from vllm.model_executor.layers.quantization.utils.fp8_utils import requant_weight_ue8m0_inplace

    from tests.engines.vllm.stand_ins.formats import fp8_block_weight

    overrides = [] if powers_of_two else ["recipe.power_of_two_scales=false"]
    with serve(run("fp8_block", source("qwen3_moe"), *overrides).checkpoint) as engine:
        held = dict(engine.model.named_parameters())
    unchanged = []
    for name in (name for name, tensor in held.items() if tensor.dtype == torch.float8_e4m3fn):
        codes, scales = held[name].data, held.get(f"{name}_scale", held.get(f"{name}_scale_inv")).data
        before = fp8_block_weight(codes, scales)
        requant_weight_ue8m0_inplace(codes, scales)
        unchanged.append(torch.equal(fp8_block_weight(codes, scales), before))
    assert unchanged == [powers_of_two] * 8  # two layers of qkv, o, and the experts' two stacks
