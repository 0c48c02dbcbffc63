"""mmproj.gguf in plans, manifests, budgets and `verify`. tests/engines/llama holds its values to llama.cpp."""

import shutil

import gguf
import numpy as np
import pytest
import transformers

import quantize
from quantize import QuantizeError
from quantize.cli import main
from quantize.report.serving import command_for
from tests import tiny
from tests.formats import gguf_edits, vision_models

TOWER = "model.vision_model.post_layernorm.weight"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return vision_models.save(tmp_path_factory.mktemp("smolvlm"), "smolvlm")


@pytest.fixture(scope="module")
def made(run, source):
    return run("gguf_q8_0", source, "eval=quick", "eval.samples=2", "eval.seq_len=32", "eval.losses=true")


def size_of(checkpoint):
    return sum(file.stat().st_size for file in checkpoint.glob("*.gguf"))


def test_it_is_in_the_size_the_manifest_and_the_command(made, plan, source):
    assert plan("gguf_q8_0", source).output_bytes == size_of(made.checkpoint)
    assert quantize.verify(made.checkpoint).report["weight_bytes"] == size_of(made.checkpoint)
    assert made.manifest["tensors"][TOWER]["reason"] == "it goes into mmproj.gguf"
    command = command_for("gguf", made.manifest["files"], {}, None, "out")
    assert command == "llama-server -m out/model.gguf --mmproj out/mmproj.gguf"


@pytest.mark.parametrize(("case", "kind"), [("mistral3", "q8_0"), ("smolvlm", "none")])
def test_the_plan_has_its_size_to_the_byte_in_other_types(run, plan, tmp_path, case, kind):
    source = vision_models.save(tmp_path, case)
    checkpoint = run("gguf_f16", source, f"export.projector={kind}").checkpoint
    assert (checkpoint / "mmproj.gguf").exists() == (kind != "none")
    assert plan("gguf_f16", source, f"export.projector={kind}").output_bytes == size_of(checkpoint)
    assert size_of(checkpoint) < plan("gguf_f16", source).output_bytes


def test_the_loss_is_traced_to_the_decoders_layers_although_the_file_names_them_otherwise(made):
    groups = made.metrics["eval"]["losses"]["groups"]
    assert sum(group["weights"] for group in groups) == pytest.approx(1, abs=1e-3)
    assert all(group["weights"] > 0 for group in groups if group["layer"] is not None)


def test_the_plan_says_how_much_of_the_size_it_is(plan, tmp_path):
    source = vision_models.save(tmp_path, "smolvlm", vision={"intermediate_size": 4096})
    planned = plan("gguf_f16", source)
    megabytes = (planned.output_bytes - plan("gguf_f16", source, "export.projector=none").output_bytes) / 1e6
    assert megabytes > 3 and f"{megabytes:.0f} MB in mmproj.gguf" in " ".join(planned.warnings)


def test_mistral_needs_no_image_processor(run, tmp_path):
    without_processor(source := vision_models.save(tmp_path, "mistral3"))
    keys = gguf_edits.keys_of(run("gguf_f16", source).checkpoint / "mmproj.gguf")
    processor = transformers.PixtralImageProcessorPil
    assert keys["clip.vision.image_mean"] == pytest.approx(processor.image_mean)
    assert keys["clip.vision.image_std"] == pytest.approx(processor.image_std)


def test_a_tower_that_the_config_does_not_describe_is_left_out(plan, tmp_path):
    source = vision_models.save(tmp_path, "gemma4")
    tiny.edit_json(source / "config.json", lambda config: config.update(vision_config=None))
    assert "reads text only: config.json has no vision_config" in " ".join(plan("gguf_f16", source).warnings)


def test_verify_misses_neither_the_second_frame_nor_a_deepstack_merger(run, tmp_path, tmp_path_factory):
    checkpoint = run("gguf_f16", vision_models.save(tmp_path_factory.mktemp("source"), "qwen3_vl")).checkpoint
    lost = ("v.patch_embd.weight.1", "v.deepstack.1.fc1.weight")
    file = gguf_edits.edited(checkpoint / "mmproj.gguf", tmp_path / "edited", dict.fromkeys(lost))
    shutil.copy(checkpoint / "model.gguf", file.rename(tmp_path / "mmproj.gguf").parent)
    (error,) = quantize.verify(tmp_path).errors
    assert "v.patch_embd.weight.1" in error and "v.deepstack.1.fc1" in error


def test_its_tensors_are_not_said_to_be_copied(plan, source):
    assert "Copied" not in str(plan("gguf_q8_0", source).warnings)


def test_a_budget_has_to_hold_it(plan, source):
    def least(*overrides):
        with pytest.raises(QuantizeError, match="is less than the") as refusal:
            plan("gguf_auto", source, "recipe.size=1KB", *overrides)
        assert ("mmproj.gguf" in str(refusal.value)) == (not overrides)
        return float(str(refusal.value).partition("less than the ")[2].split()[0])

    assert least() > least("export.projector=none")


def test_audio_is_left_out_and_that_is_said(plan, tmp_path):
    planned = plan("gguf_f16", vision_models.save(tmp_path, "gemma4_unified"))
    assert planned.fates["model.embed_audio.embedding_projection.weight"].kind == "dropped"
    assert "takes no sound" in " ".join(planned.warnings) and planned.invocation.files == ("mmproj.gguf",)


def without_processor(folder):
    (folder / "preprocessor_config.json").unlink()


def setting(**changes):
    return lambda folder: tiny.edit_json(folder / "config.json", lambda config: config["vision_config"].update(changes))


def processor(**changes):
    return lambda folder: tiny.edit_json(folder / "preprocessor_config.json", lambda content: content.update(changes))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (without_processor, "no preprocessor_config.json or processor_config.json that gives"),
        (processor(image_std=[0, 1, 1]), "its image_std is"),
        (processor(image_mean=None), "cannot be used"),
        (processor(size={"longest_edge": None}), "its preproc_image_size would be None"),
        (setting(hidden_act="relu"), "takes its hidden_act to be gelu, and the model has relu"),
        (lambda folder: vision_models.save(folder, "smolvlm", vision={"intermediate_size": 64}), "swaps the two"),
    ],
)
def test_a_tower_that_cannot_be_written_is_left_out_with_the_cause_or_refused_if_asked_for(
    plan, source, tmp_path, change, cause
):
    change(folder := shutil.copytree(source, tmp_path / "source"))
    planned = plan("gguf_f16", folder)
    (warning,) = (warning for warning in planned.warnings if "reads text only" in warning)
    assert cause in warning and planned.fates[TOWER].kind == "dropped"
    with pytest.raises(QuantizeError, match=f"{cause}.*export.projector=none"):
        plan("gguf_f16", folder, "export.projector=f16")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"clip.vision.patch_size": None}, "lacks the key clip.vision.patch_size"),
        ({"clip.vision.image_size": gguf_edits.number(64.0)}, "must be UINT32"),
        ({"clip.vision.attention.head_count": gguf_edits.count(5)}, "5 heads do not divide"),
        ({"v.blk.1.attn_q.bias": None}, "lacks v.blk.1.attn_q.bias"),
        ({"mm.model.fc.weight": lambda values: values[:64]}, "64 wide, and the language model's 128"),
        ({"v.post_ln.bias": lambda values: values.astype(np.float16)}, "must be f32"),
        ({"v.post_ln.bias": lambda values: values * np.nan}, "holds NaN"),
    ],
)
def test_verify_names_a_fault_in_it_without_a_manifest(made, tmp_path, changes, words):
    gguf_edits.edited(made.checkpoint / "mmproj.gguf", tmp_path / "edited", changes).rename(
        tmp_path / "mmproj-mine.gguf"
    )
    shutil.copy(made.checkpoint / "model.gguf", tmp_path)
    assert words in " ".join(quantize.verify(tmp_path).errors)


def test_verify_fails_one_that_is_cut_off_or_missing(made, tmp_path):
    file = shutil.copytree(made.checkpoint, tmp_path / "copy") / "mmproj.gguf"
    file.write_bytes(file.read_bytes()[:-5000])
    assert "cut off" in " ".join(quantize.verify(file.parent).errors)
    file.unlink()
    assert quantize.verify(file.parent).errors == ("mmproj.gguf is in the manifest but not in the folder",)


def test_a_run_on_a_gguf_model_says_that_its_projector_stays_behind(made, plan):
    assert "mmproj.gguf is not copied" in " ".join(plan("gguf_q4_k_m", made.checkpoint).warnings)


def test_its_keys_hold_no_name_of_the_users(made, source):
    assert source.name not in str(
        [field.contents() for field in gguf.GGUFReader(made.checkpoint / "mmproj.gguf").fields.values()]
    )


def test_inspect_counts_it(run, source, capsys):
    checkpoint = run("gguf_q8_0", source).checkpoint
    assert main(["inspect", str(checkpoint), "--json"]) == 0
    printed = capsys.readouterr().out
    assert str(sum(file.stat().st_size for file in checkpoint.glob("*.gguf"))) in printed
