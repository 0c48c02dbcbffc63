"""What a notebook shows of a run, and the commands that can be called from Python."""

import builtins
import json

import pandas
import pytest
import transformers
from IPython.core.formatters import DisplayFormatter
from PIL import Image

import quantize
from quantize import QuantizeError, progress
from quantize.cli import main
from quantize.data import Encoder
from tests import tiny
from tests.data.helpers import real_folder
from tests.python.conftest import SCORED
from tests.python.test_models import slow


@pytest.fixture(scope="module")
def runs(model, call, tmp_path_factory):
    folder, overrides = tmp_path_factory.mktemp("runs"), SCORED | {"recipe.calibrator": "max"}
    return [call(name, model("llama"), overrides, out=folder / f"<b>{name}") for name in ("fp8_dynamic", "int4")]


@pytest.fixture
def shown(monkeypatch):
    """Pass for a notebook's kernel, and return the list of what is displayed, as plain text."""
    monkeypatch.setattr(builtins, "get_ipython", type("ZMQInteractiveShell", (), {}), raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    texts = []

    def display(thing, raw=False, **options):
        texts.append((thing if raw else DisplayFormatter().format(thing)[0])["text/plain"])

    monkeypatch.setattr("IPython.core.display_functions.display", display)
    return texts


def printed_json(capsys, *words):
    capsys.readouterr()
    assert main([*map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_scores_are_a_row_for_each_task(runs):
    frame, scores = pandas.DataFrame(runs[1].scores), runs[1].metrics["eval"]["scores"]
    assert sorted(frame.task) == ["chat", "code", "languages", "maths", "prose"]
    assert (frame.kl * frame.tokens).sum() / frame.tokens.sum() == pytest.approx(scores["kl"])


def test_a_run_is_a_line_and_in_a_cell_its_summary(runs, shown):
    run = runs[1]
    assert len(repr(run)) < len(str(run.checkpoint)) + 70 and f"KL {run.metrics['eval']['scores']['kl']:.4f}" in repr(
        run
    )
    bundle, _ = DisplayFormatter().format(run)
    assert "bits a weight" in bundle["text/plain"] and "perplexity" in bundle["text/plain"] and shown == []
    assert "&lt;b&gt;int4" in bundle["text/html"] and "<b>" not in bundle["text/html"]
    assert "\x1b" not in bundle["text/html"]


def test_a_notebook_gets_the_stages_and_a_bar_that_moves(model, call, shown, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_DRAWINGS", 0)
    call("int4_gptq", model("llama"))
    assert "[1/4] Preparing" in capsys.readouterr().err
    assert any("layer 2 of 2" in text and "%" in text for text in shown) and shown[-1] == ""


def test_compare_gives_the_commands_rows_and_writes_nothing(runs, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = quantize.compare(runs[0], runs[1].checkpoint.parent)
    assert not any(tmp_path.iterdir()) and list(pandas.DataFrame(rows).recipe) == ["int4", "fp8_dynamic"]
    assert rows == printed_json(capsys, "compare", *(run.checkpoint for run in runs))["runs"]
    with pytest.raises(QuantizeError, match=r"compare\(\*runs\)"):
        quantize.compare(runs)


def test_compare_scores_afresh_against_a_model_in_memory(runs, model, tokenizer):
    texts = [f"Account {number} owes {number * 37} crowns." for number in range(40)]
    source, small = tiny.stock(model("llama")).bfloat16(), {"eval.samples": 12, "eval.seq_len": 32}
    first, second = quantize.compare(*runs, model=source, tokenizer=tokenizer, eval_data=texts, overrides=small)
    assert first["kl"] < second["kl"] and first["tokens"] == 12 * 31
    assert (first["first_is_closer"], second["first_is_closer"]) == (None, "yes")


@pytest.mark.slow
def test_advice_on_a_model_in_memory_is_that_on_its_folder(model, tokenizer):
    live = tiny.stock(model("llama")).bfloat16()
    ours = pandas.DataFrame(quantize.advise(live, "h100", tokenizer=tokenizer))
    theirs = pandas.DataFrame(quantize.advise(model("llama"), "h100"))
    assert len(ours) > 1 and ours[["recipe", "fit"]].equals(theirs[["recipe", "fit"]]) and ours.command.isna().all()


def summary(run):
    return DisplayFormatter().format(run)[0]["text/plain"], (run.checkpoint / "README.md").read_text()


@pytest.mark.parametrize(
    ("family", "recipe", "said"),
    [
        ("llama", "int4", "loads it with from"),
        ("llama", "mlx_4bit", "export, from recipe=int4 or"),
        ("granitemoe", "fp8_dynamic", "nor any export"),
        slow("llama", "fp8_block_plain", "loads it with from"),
        slow("llama", "nvfp4_w4a16", "export, from recipe=int4 or"),
        slow("llama", "sinq_4bit", "export, from recipe=int4 or"),
        slow("qwen3_moe", "mxfp8", "export, from recipe=fp8"),
        slow("gpt2", "int4", "nor any export"),
    ],
)
def test_the_summary_and_the_card_say_what_stock_transformers_loads(model, call, family, recipe, said):
    def is_loaded(run):
        try:
            _, loading = transformers.AutoModelForCausalLM.from_pretrained(run.checkpoint, output_loading_info=True)
        except (ValueError, RuntimeError, OSError):
            return False
        return not loading["missing_keys"]

    plain = {"recipe.calibrator": "max", "recipe.serve": []}
    done = call(recipe, model(family), {} if "sinq" in recipe else plain)
    stock = done.metrics["transformers"]
    assert all(said in page for page in summary(done)) and is_loaded(done) == stock["loads"]
    assert all(is_loaded(call(other, model(family), plain)) for other in stock["instead"])


def test_a_vision_models_scores_say_that_no_image_was_among_them(model, call, runs):
    done = call("fp8_dynamic", model("idefics3"), SCORED)
    assert all("with no images" in page for page in summary(done)) and {row["images"] for row in done.scores} == {0}
    assert "image" not in summary(runs[0])[1] and "images" not in runs[0].scores[0]


@pytest.mark.real
@pytest.mark.slow
def test_a_vision_model_in_memory_is_scored_on_pictures_in_memory(call):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    processor = Encoder(real_folder(name)).processor
    processor.image_processor.do_image_splitting = False
    config = transformers.AutoConfig.from_pretrained(name)
    config.text_config.num_hidden_layers = config.vision_config.num_hidden_layers = 1
    live = transformers.AutoModelForImageTextToText.from_config(config)
    rows = [{"image": Image.new("RGB", (64, 64), hue), "question": "Which?", "answer": hue} for hue in ("red", "blue")]
    done = call("fp8_dynamic", live, SCORED | {"eval.seq_len": 128}, tokenizer=processor, eval_data=rows)
    assert all("with 2 images" in page for page in summary(done)) and done.scores[0]["images"] == 2
