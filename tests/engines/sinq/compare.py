"""Our SINQ against the stock package. `make test-sinq` runs it; its name keeps a plain pytest from collecting it."""

import itertools
import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open

import calibrators
import quantize
from calibrators.formats.sinq import WORDS
from calibrators.numerics import references_only
from quantize.config.compose import scoring_settings
from quantize.families import FAMILIES
from quantize.formats.sinq import META, loader, tensors
from quantize.runs.scoring.evaluating import evaluate
from tests import tiny

PYTHON = Path(__file__).resolve().parents[3] / ".venv-sinq/bin/python"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL = ("7.self_attn.v_proj", "0.self_attn.k_proj")
SETTINGS = [
    {"bits": bits, "group_size": 64, "tiling": tiling, "aux": aux}
    for bits, tiling, aux in itertools.product(WORDS, ("1D", "2D"), (True, False))
]
IDS = tiny.token_ids()


def label(options):
    return "-".join(map(str, options.values()))


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """Return a function that runs jobs in one process of stock SINQ, and gives a lookup of their results by name."""

    def run_jobs(jobs):
        folder = tmp_path_factory.mktemp("stock")
        torch.save(jobs, folder / "jobs")
        command = [PYTHON, Path(__file__).with_name("stock.py"), folder / "jobs", folder / "results"]
        subprocess.run(command, check=True, env=os.environ | {"SINQ_AUTO_PATCH": "0"})
        results = torch.load(folder / "results")
        return lambda name: pytest.fail(results[name], False) if isinstance(results[name], str) else results[name]

    return run_jobs


def our_logits(folder):
    with torch.no_grad():
        return quantize.load(folder)(IDS).logits


# Bytes


@pytest.fixture(scope="module")
def matrices():
    """Return a real matrix on each side of SINQ's kurtosis threshold, and one with a dead row and a dead column."""
    with safe_open(hf_hub_download(SMOLLM2, "model.safetensors"), "pt") as file:
        balanced, heavy = (file.get_tensor(f"model.layers.{name}.weight") for name in REAL)
    dead = balanced.clone()
    dead[5], dead[:, 70] = 0, 0
    return {"balanced": balanced, "heavy": heavy, "dead": dead}


@pytest.fixture(scope="module")
def encoded(stock, matrices):
    cases = itertools.product(matrices.items(), SETTINGS)
    return stock({(name, label(one)): ("encode", {"weight": weight} | one) for (name, weight), one in cases})


@pytest.mark.parametrize("options", SETTINGS, ids=label)
@pytest.mark.parametrize("name", ["balanced", "heavy", "dead"])
def test_the_reference_gives_stock_bytes_and_the_kernel_its_error(encoded, matrices, name, options):
    weight, (theirs, decoded) = matrices[name], encoded((name, label(options)))
    with references_only():
        reference = calibrators.encode(weight, scheme="int", calibrator="sinq", **options)
    ours = tensors.store(reference)
    assert (theirs["meta.scale2"] == 1).all() == (name == "heavy")
    assert ours.keys() == theirs.keys()
    for leaf, tensor in theirs.items():
        assert (ours[leaf].dtype, ours[leaf].shape) == (tensor.dtype, tensor.shape), leaf
        assert torch.equal(ours[leaf].view(torch.uint8), tensor.contiguous().view(torch.uint8)), leaf
    assert torch.equal(reference.dequantize(), decoded)
    fast = calibrators.encode(weight, scheme="int", calibrator="sinq", **options).dequantize()
    # With a dead row, a tile's imbalance is its largest spread alone, so the order of a sum can decide which pass is
    # kept. On a Xeon with AMX, two tiles of nine come out otherwise, and the kernel's error is 0.3% below stock's.
    tolerance = 5e-3 if name == "dead" else 2e-3
    assert (fast - weight).norm().item() == pytest.approx((decoded - weight).norm().item(), rel=tolerance)


# Stock SINQ loads what we write

WIDTHS = """
export: sinq
calibrator: sinq
rules:
  q: {names: [q_proj], scheme: int, bits: 2, group_size: 32}
  k: {names: [k_proj], scheme: int, bits: 3, group_size: 64}
  v: {names: [v_proj], scheme: int, bits: 4, group_size: 64}
  o: {names: [o_proj], scheme: int, bits: 5, group_size: 64}
  up: {names: [up_proj], scheme: int, bits: 6, group_size: 16}
  head: {roles: [lm_head], scheme: int, bits: 8, group_size: 64}
"""
YARN = {"rope_type": "yarn", "rope_theta": 5e5, "factor": 4.0, "original_max_position_embeddings": 256}
# name -> (recipe, architecture, changes to its config, overrides)
EXPORTS = {name: ("sinq_3bit", name, {}, []) for name, family in FAMILIES.items() if family.loads_in_sinq} | {
    "granitemoe": ("sinq_3bit", "granitemoe", {}, ["recipe.rules.experts=null"]),
    "tied": ("sinq_4bit", "llama", {"tie_word_embeddings": True}, ["shard_size=50KB"]),
    "untied by quantizing": (WIDTHS, "llama", {"tie_word_embeddings": True}, []),
    "yarn": ("sinq_4bit", "qwen3", {"rope_parameters": YARN}, []),
    "2D": (WIDTHS, "llama", {}, ["recipe.sinq.tiling=2D"]),
    "2D without aux": (WIDTHS, "llama", {}, ["recipe.sinq.tiling=2D", "recipe.sinq.aux=false"]),
    "without aux": (WIDTHS, "llama", {}, ["recipe.sinq.aux=false"]),
    "A-SINQ": ("sinq_3bit", "qwen3_moe", {}, ["recipe.calibrator=[awq,sinq]"]),
}


@pytest.fixture(scope="module")
def exports(run, tmp_path_factory):
    return {
        name: run(recipe, tiny.save(tmp_path_factory.mktemp("source"), architecture, **changes), *overrides).checkpoint
        for name, (recipe, architecture, changes, overrides) in EXPORTS.items()
    }


@pytest.fixture(scope="module")
def loaded(stock, exports):
    jobs = {name: ("logits", {"folder": str(folder), "ids": IDS}) for name, folder in exports.items()}
    return stock(jobs | {"bfloat16": ("logits", jobs["qwen2"][1] | {"dtype": torch.bfloat16})})


@pytest.mark.parametrize("name", EXPORTS)
def test_stock_gives_our_logits(exports, loaded, name):
    torch.testing.assert_close(loaded(name), our_logits(exports[name]), rtol=1e-4, atol=1e-4)


def test_stock_gives_our_logits_for_smollm2(stock, run):
    folder = run("sinq_4bit", SMOLLM2).checkpoint
    result = stock({"real": ("logits", {"folder": str(folder), "ids": IDS})})
    torch.testing.assert_close(result("real"), our_logits(folder), rtol=1e-4, atol=1e-4)


def test_stock_runs_in_the_dtype_that_the_folder_names(exports, loaded):
    ours = our_logits(exports["qwen2"])
    assert (loaded("bfloat16") - ours).norm() < 0.03 * ours.norm()


# We read what stock SINQ writes

# name -> (architecture, changes to its config, settings)
WRITTEN = {
    "llama": ("llama", {"tie_word_embeddings": True}, SETTINGS[4]),
    "2D without aux": ("qwen2", {}, SETTINGS[11]),
    "halved groups": ("llama", {"intermediate_size": 96}, SETTINGS[8]),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 16}, SETTINGS[4]),
}


@pytest.fixture(scope="module")
def written(stock, tmp_path_factory):
    jobs = {}
    for name, (architecture, changes, _) in WRITTEN.items():
        source = tiny.save(tmp_path_factory.mktemp("source"), architecture, torch.float32, **changes)
        tiny.edit_json(source / "config.json", lambda config: config.update(loader.for_both_releases(config)))
        jobs[name] = {"source": str(source), "folder": str(tmp_path_factory.mktemp("written"))}
    result = stock({name: ("write", job | {"ids": IDS} | WRITTEN[name][2]) for name, job in jobs.items()})
    return lambda name: (jobs[name]["source"], Path(jobs[name]["folder"]), result(name))


@pytest.mark.parametrize("name", WRITTEN)
def test_we_verify_and_load_stock_folders(written, name):
    _, folder, logits = written(name)
    assert quantize.verify(folder).errors == ()
    torch.testing.assert_close(our_logits(folder), logits, rtol=1e-4, atol=1e-4)


def test_we_score_a_stock_folder(written):
    source, folder, _ = written("llama")
    settings = scoring_settings([f"model={source}", "eval.samples=2", "eval.seq_len=32", "eval.fixtures=false"])
    assert 0 < evaluate(str(folder), settings).scores.kl < 0.1


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_our_folder_holds_what_stock_writes(written, run, name):
    source, folder, _ = written(name)
    with references_only():
        ours = run("sinq_3bit", source).checkpoint
    mine, theirs = tiny.tensors(ours), tiny.tensors(folder)
    del mine["model.rotary_emb.original_inv_freq"]
    torch.testing.assert_close(mine, theirs, rtol=0, atol=0)
    earlier = {"quant_scale": False, "quant_zero": False}
    entries = {
        module: {"meta": one["meta"] | earlier} for module, one in json.loads((folder / META).read_text()).items()
    }
    assert json.loads((ours / META).read_text()) == entries
