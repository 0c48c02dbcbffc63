"""Our projectors in llama.cpp against transformers, and against the files of llama.cpp's converter."""

import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont

import quantize
from tests import tiny
from tests.engines.llama import programs
from tests.engines.llama.test_converter import tensors_of
from tests.formats import gguf_models, vision_models
from tests.formats.gguf_edits import keys_of
from tests.formats.vision_models import CASES, picture

slow = pytest.mark.slow
QUICK = ("idefics3", "qwen3_5")
AFTER_9222 = ("gemma4_unified",)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return cache(lambda case: vision_models.save(tmp_path_factory.mktemp(case), case))


def served(checkpoint, image, width, folder):
    np.save(pixels := folder / "pixels.npy", image.numpy())
    files = checkpoint / "model.gguf", checkpoint / "mmproj.gguf", pixels, folder / "out.npy"
    command = [
        sys.executable,
        "-P",
        Path(__file__).with_name("encode_picture.py"),
        programs.libraries(),
        *files,
        str(width),
    ]
    quiet = os.environ | {"GGML_NO_BACKTRACE": "1"}
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=quiet)
    if done.returncode:
        raise programs.StoppedError(done.stderr[-3000:])
    return torch.from_numpy(np.load(folder / "out.npy"))


def error_of(result, folder, case, scratch):
    """Return the relative error of the embeddings, after allowing for each departure that the run has named."""
    said, is_old = " ".join(result.manifest["warnings"]), programs.is_9222()
    # Positions are not interpolated for a picture of the table's own size.
    image = picture(case, (96, 96)) if is_old and "places a picture's patches" in said else picture(case)
    expected = vision_models.embeddings(folder, case, image)
    if is_old and "rescales Gemma 4's embeddings" in said:
        expected = F.rms_norm(expected, expected.shape[1:])
    if "column by column" in said:
        expected = expected.unflatten(0, (2, 2)).transpose(0, 1).flatten(0, 1)
    got = served(result.checkpoint, image, expected.shape[1], scratch)
    assert got.shape == expected.shape
    return ((got - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("case", [case if case in QUICK else pytest.param(case, marks=slow) for case in CASES])
def test_its_embeddings_are_those_of_transformers(source, run, case, tmp_path):
    result = run("gguf_f16", source(case))
    if case in AFTER_9222 and programs.is_9222():
        assert "Build 9222 of llama.cpp does not know this vision tower" in " ".join(result.manifest["warnings"])
    else:
        assert error_of(result, source(case), case, tmp_path) < 0.005  # float16's rounding leaves up to 0.002


@slow
@pytest.mark.parametrize("case", [case for case in CASES if case not in AFTER_9222])
def test_in_eight_bits_they_are_near_them(source, run, case, tmp_path):
    result = run("gguf_f16", source(case), "export.projector=q8_0")
    assert 0.005 < error_of(result, source(case), case, tmp_path) < 0.06


@slow
@pytest.mark.parametrize("case", ["idefics3", "smolvlm"])
def test_a_decoder_that_comes_only_with_a_tower_has_the_logits_of_transformers(source, run, case, tmp_path):
    checkpoint = run("gguf_f16", source(case)).checkpoint
    ids, log_probabilities = programs.log_probabilities(checkpoint, gguf_models.TEXT, tmp_path)
    with torch.no_grad():
        for model in (tiny.stock(source(case)), quantize.load(checkpoint).float()):
            assert programs.gap(log_probabilities, model(ids[None]).logits) < 0.005


@slow
def test_verify_fails_the_projector_of_a_wider_model_as_llama_cpp_does(source, run, tmp_path):
    narrow = vision_models.save(
        tmp_path / "narrow", "qwen3_5", text={"hidden_size": 64}, vision={"out_hidden_size": 64}
    )
    (folder := tmp_path / "mixed").mkdir()
    shutil.copy(run("gguf_f16", narrow).checkpoint / "model.gguf", folder)
    shutil.copy(run("gguf_f16", source("qwen3_5")).checkpoint / "mmproj.gguf", folder)
    assert "are 128 wide, and the language model's 64" in " ".join(quantize.verify(folder).errors)
    with pytest.raises(programs.StoppedError, match="mismatch"):
        served(folder, picture("qwen3_5"), 64, tmp_path)


# The converter writes three keys for Kimi that nothing reads.
OWN_WAY = ("general.name", "general.file_type", "general.size_label", "general.basename", "general.finetune")
OWN_WAY_IN = {"kimi_k25": [f"vision.pos_emb_{axis}" for axis in ("height", "width", "time")]}
OWN_WAY_IN["gemma4_unified"] = ["clip.use_gelu"]  # it has no MLP
RENAMED = {"clip.vision.projector_type": "clip.projector_type"}  # llama.cpp reads either


@pytest.fixture(scope="module")
def converted(source):
    programs.convert("--mmproj", *map(source, CASES))
    return lambda case: source(case) / "upstream.gguf"


@slow
@programs.needs_converter
@pytest.mark.parametrize("case", CASES)
def test_our_file_has_the_converters_keys_and_tensors_and_its_file_verifies(source, converted, run, case, tmp_path):
    checkpoint = run("gguf_f16", source(case)).checkpoint
    ours, theirs = tensors_of(checkpoint / "mmproj.gguf"), tensors_of(converted(case))
    # The converter skips Mistral 3's embedding table, and so loses the row of it that ends each row of a picture.
    lost = ["v.token_embd.img_break"] if case == "mistral3" else []
    theirs = {name: values for name, values in theirs.items() if not name.startswith("mm.a.")}  # no audio is written
    if case == "llama4":  # it also takes Llama 4's second norms for Gemma 4's, which llama.cpp applies elsewhere
        theirs = {name.replace("attn_post_norm", "ln2"): values for name, values in theirs.items()}
    assert ours.keys() == {*theirs, *lost}
    for name, values in theirs.items():  # float16 holds a bfloat16 exactly, unless it is very small
        np.testing.assert_allclose(ours[name], values, rtol=1e-6, atol=6e-8, err_msg=name)
    our_keys, their_keys = keys_of(checkpoint / "mmproj.gguf"), keys_of(converted(case))
    pairs = {
        key: (our_keys.get(RENAMED.get(key, key)), value) for key, value in their_keys.items() if "audio" not in key
    }
    excused = (*OWN_WAY, *OWN_WAY_IN.get(case, ()))
    assert {key: pair for key, pair in pairs.items() if pair[0] != pair[1] and key not in excused} == {}
    shutil.copy(checkpoint / "model.gguf", tmp_path)
    shutil.copy(converted(case), tmp_path / "mmproj-F32.gguf")
    lacking = [error.partition("it lacks ")[2].partition(",")[0] for error in quantize.verify(tmp_path).errors]
    assert lacking == (["v.blk.0.ln2.weight"] if case == "llama4" else lost)


@slow
@pytest.mark.real
def test_llama_mtmd_cli_describes_a_picture_with_smolvlm(run, tmp_path):
    """A wide picture makes few tiles, each of which takes seconds."""
    image = Image.new("RGB", (1024, 256), "white")
    (drawing := ImageDraw.Draw(image)).ellipse((40, 28, 240, 228), "red")
    drawing.text((330, 50), "BAKERY", "black", ImageFont.load_default(140))
    image.save(file := tmp_path / "picture.png")
    checkpoint = run("gguf_q8_0", "HuggingFaceTB/SmolVLM-256M-Instruct", "recipe.calibrator=max").checkpoint
    files = "-m", checkpoint / "model.gguf", "--mmproj", checkpoint / "mmproj.gguf", "--image", file
    options = "--temp", 0, "-n", 60, "-c", 1024, "--threads", 1, "--no-warmup"
    command = [programs.find("mtmd-cli"), *map(str, (*files, "-p", "Describe this image.", *options))]
    answer = subprocess.run(command, capture_output=True, text=True, check=True).stdout.lower()
    assert all(word in answer for word in ("red", "circle", "bakery")), answer
