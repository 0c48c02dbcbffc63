"""Importance matrices: ours in llama.cpp's programs, and theirs in our runs."""

import json
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch

import quantize
from quantize.runs.workspace.batches import load_tokens
from tests.engines.llama import programs
from tests.formats import gguf_models

LENGTH, CHUNKS = 64, 4
OTHERS = [pytest.param(case, marks=pytest.mark.slow) for case in ("llama", "qwen3_5_moe", "deepseek_v3", "gpt_oss")]


def entries(path):
    tensors = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}
    names = [name.removesuffix(".in_sum2") for name in tensors if name.endswith(".in_sum2")]
    return {name: (tensors[f"{name}.in_sum2"].ravel(), tensors[f"{name}.counts"].ravel()) for name in names}


@pytest.fixture(scope="module")
def made(run, tmp_path_factory):
    """Return a function that gives a tiny model, our fitted run, and llama.cpp's matrices of the same tokens."""

    @cache
    def make(case):
        folder = tmp_path_factory.mktemp(case)
        source = gguf_models.save(folder / "source", case)
        plain = programs.first_file(run("gguf_f16", source).checkpoint)
        text = " ".join(gguf_models.TEXT.split())
        tokens = torch.tensor(programs.tokens(plain.parent, text, folder)[: CHUNKS * LENGTH]).view(CHUNKS, LENGTH)
        if gguf.GGUFReader(plain).get_field("tokenizer.ggml.add_bos_token").contents():
            tokens[:, 0] = tokens[0, 0].item()  # llama.cpp begins every chunk so
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("quantize.data.calibration", with_tokens(tokens))
            ours = run("gguf_q4_k_m", source, "recipe.calibrator=best").checkpoint.parent
        assert torch.equal(torch.cat([batch.inputs["input_ids"] for batch in load_tokens(ours).batches]), tokens)
        options = ("-m", plain, "-f", folder / "text.txt", "-c", LENGTH, "-b", LENGTH, "--chunks", CHUNKS, "-t", 1)
        exact = ("--no-escape", "-ctk", "f32", "-ctv", "f32", "--flash-attn", "off")
        programs.call("imatrix", *options, *exact, "--process-output", "-o", folder / "theirs.gguf")
        programs.call("imatrix", *options, *exact, "--output-format", "dat", "-o", folder / "theirs.dat")
        return SimpleNamespace(folder=folder, source=source, plain=plain, ours=ours / "imatrix.gguf")

    return make


def with_tokens(tokens):
    draw = quantize.data.calibration

    def drawn(*arguments, **options):
        samples = draw(*arguments, **options)
        batches = (quantize.data.Batch(samples.batches[0].task, {"input_ids": ids}) for ids in tokens.split(2))
        return type(samples)(tuple(batches), samples.record, samples.warnings)

    return drawn


@pytest.mark.parametrize("case", ["granitemoe", *OTHERS])
def test_ours_has_the_values_of_llama_imatrix(made, case):
    ours, theirs = entries(made(case).ours), entries(made(case).folder / "theirs.gguf")
    # Routers are never quantized, and llama.cpp computes the halves of DeepSeek's kv_b_proj from other inputs.
    compared = [name for name in theirs if not any(word in name for word in ("gate_inp", "attn_k_b", "attn_v_b"))]
    assert len(compared) >= 14 and [name for name in compared if name not in ours] == []
    for name in compared:
        (sums, counts), (their_sums, their_counts) = ours[name], theirs[name]
        assert counts.sum() == their_counts.sum() and np.abs(counts - their_counts).max() <= 2, name  # near ties
        assert np.linalg.norm(sums - their_sums) < 0.02 * np.linalg.norm(their_sums), name


@pytest.mark.parametrize("case", ["granitemoe", *OTHERS])
def test_llama_quantize_takes_ours_for_a_type_that_needs_one(made, case, tmp_path):
    output = programs.call("quantize", "--imatrix", made(case).ours, made(case).plain, tmp_path / "q.gguf", "Q2_K_S", 1)
    unweighted = [line.split()[-1] for line in output.splitlines() if "did not find weights" in line]
    assert "importance matrix entries" in output
    assert [name for name in unweighted if name != "token_embd.weight" and "attn_k_b" not in name] == []


@pytest.mark.parametrize("case", ["granitemoe", *OTHERS])
def test_a_run_takes_either_of_their_forms_and_finds_in_it_what_ours_holds(made, plan, run, case):
    files = made(case).ours, made(case).folder / "theirs.gguf", made(case).folder / "theirs.dat"
    ours, *plans = (plan("gguf_q4_k_m", made(case).source, f"calib.imatrix={file}") for file in files)
    matrices = [matrix for name, matrix in ours.source.matrices.items() if name in ours.choices]
    for theirs in plans:
        for matrix in (matrix for matrix in matrices if matrix.layer is not None):
            (tokens, expected), (_, energy) = ours.importance.energy(matrix), theirs.importance.energy(matrix)
            assert tokens < 32 or (energy - expected).norm() < 0.05 * expected.norm(), matrix.name
    done = run("gguf_q4_k_m", made(case).source, f"calib.imatrix={files[2]}")
    assert (
        "imatrix" in json.dumps(done.manifest["modules"]) and not Path(done.checkpoint.parent / "imatrix.gguf").exists()
    )
