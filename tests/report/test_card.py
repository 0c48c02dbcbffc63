"""The model card, as the hub's library and a CommonMark parser read it."""

import pytest
from huggingface_hub import ModelCard
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from quantize.config.files import load_recipe
from quantize.config.recipe import UNCORRECTED
from quantize.report.card import write_card
from quantize.source.files import locate
from quantize.source.licence import Licence, read_licence
from tests.report import records
from tests.report.records import MARKUP, STORED


def parsed(folder):
    """The front matter, each paragraph's or cell's text, the kinds of inline token, and the code by language."""
    card = ModelCard.load(folder / "README.md")
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(card.text)
    assert [token.type for token in tokens].count("html_block") == 1  # the closing comment
    inline = [token.children for token in tokens if token.type == "inline"]
    texts = ["".join(child.content for child in children) for children in inline]
    kinds = {child.type for children in inline for child in children}
    return card.data, texts, kinds, {token.info: token.content for token in tokens if token.type == "fence"}


def test_the_card_has_recipe_scores_command_and_licence(tmp_path):
    manifest, metrics, _ = records.read(STORED / "modelopt")
    manifest["source"] |= {"model": "owner/name", "revision": "abc123"}
    metrics["eval"] = records.scores(0.0625)
    write_card(tmp_path, *records.typed(manifest, metrics), Licence(("mit",), files=("LICENSE",)))
    data, texts, _, code = parsed(tmp_path)
    assert (data.license, data.base_model, code["sh"]) == ("mit", "owner/name", "vllm serve .\n")
    assert "0.0625" in texts and "[LICENSE](LICENSE)" in (tmp_path / "README.md").read_text()
    (tmp_path / "again.yaml").write_text(code["yaml"])
    assert load_recipe(str(tmp_path / "again.yaml")) == load_recipe(str(STORED / "recipe.yaml")).model_copy(
        update=UNCORRECTED
    )


def test_markup_stays_text_and_a_local_path_stays_private(tmp_path):
    manifest, metrics, _ = records.marked_up()
    write_card(tmp_path, *records.typed(manifest, metrics), Licence((MARKUP,), MARKUP))
    data, texts, kinds, code = parsed(tmp_path)
    assert kinds == {"text", "code_inline"} and set(code) == {"sh", "python", "yaml"}
    assert texts[0].startswith(f"Quantized model: {MARKUP}") and MARKUP in texts and f"Note: {MARKUP}" in texts
    assert data.license is None and "/models/" not in (tmp_path / "README.md").read_text("utf-8")


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.text("ab1 _*`\\|<>[]()!&;#~:/.-=$", min_size=1).filter(lambda name: name == name.strip()))
def test_any_task_name_reads_back_from_its_cell(tmp_path_factory, name):
    folder = tmp_path_factory.getbasetemp()
    manifest, metrics, _ = records.read(STORED / "mlx")
    write_card(folder, *records.typed(manifest, metrics | {"eval": records.scores(0.1, name)}), Licence())
    texts = parsed(folder)[1]
    assert texts[texts.index("1,270") - 1] == name


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        (b"---\nlicense: apache-2.0\n---\n# A model", Licence(("apache-2.0",))),
        (b"\xef\xbb\xbf---\r\nlicense: [mit, cc0-1.0]\r\n---", Licence(("mit", "cc0-1.0"))),
        (
            b"---\nlicense: other\nlicense_name: own\nlicense_link: https://example.org/terms\n---\n",
            Licence(("other",), "own", "https://example.org/terms"),
        ),
        (b"---\nlicense: other\nlicense_link: javascript:alert(1)\n---\n", Licence(("other",))),
        (b"# A model\n---\nlicense: mit\n---\n", Licence()),
        (b"---\nlicense: {a: b}\n---\n", Licence()),
        (b"---\n- a list\n---\n", Licence()),
    ],
)
def test_the_licence_comes_from_the_front_matter(card, expected, tmp_path):
    (tmp_path / "README.md").write_bytes(card)
    assert read_licence(locate(str(tmp_path))) == expected


def test_a_licence_file_counts_when_the_card_cannot_be_read(tmp_path, caplog):
    (tmp_path / "README.md").write_text("---\nlicense: [\n---\n")
    (tmp_path / "LICENSE.txt").write_text("Terms")
    assert read_licence(locate(str(tmp_path))) == Licence(files=("LICENSE.txt",))
    assert "could not be read" in caplog.text


def test_the_card_describes_the_run_as_it_was_made(model, run):
    done = run("nvfp4_w4a16", model("llama"), "recipe.calibrator=gptq", "calib.seq_len=64")
    _, texts, _, code = parsed(done.checkpoint)
    fitted = sum(module["calibrator"] == "gptq" for module in done.manifest["modules"].values())
    assert "no data" not in (done.checkpoint / "README.md").read_text()
    assert "description: nvfp4_w4a16, with calibrator changed" in code["yaml"]
    assert any(text.startswith("Matrices:") and f"{fitted} nvfp4_w4a16 by gptq" in text for text in texts)


@pytest.mark.parametrize("matter", ["x: " + "[" * 5000, "x: &a [*a]", "1: one"], ids=["deep", "circular", "number"])
def test_front_matter_past_the_limits_costs_only_the_licence(matter, tmp_path, caplog):
    (tmp_path / "README.md").write_text(f"---\nlicense: mit\n{matter}\n---\n")
    assert read_licence(locate(str(tmp_path))) == Licence() and "could not be read" in caplog.text
