import pytest

from quantize.cli import main
from quantize.config.compose import run_settings
from quantize.data.prompts import read_prompts, typed_prompt
from quantize.errors import QuantizeError
from tests.data.helpers import jsonl, read, write

PROMPTS = ["Name a river.", "Sum 1,200 and 5."]
FILES = {
    "p.csv": 'prompt,expected\nName a river.,Nile\n"Sum 1,200 and 5.",1205\n',
    "one column.csv": 'prompt\nName a river.\n"Sum 1,200 and 5."\n',
    "p.tsv": "prompt\texpected\nName a river.\tNile\nSum 1,200 and 5.\t1205\n",
    "p.jsonl": '{"prompt": "Name a river."}\n{"prompt": "Sum 1,200 and 5."}\n',
    "p.json": '[{"prompt": "Name a river."},\n {"prompt": "Sum 1,200 and 5."}]\n',
}


def prompts_in(path, encoder, warnings=None):
    return [prompt.text for prompt in read_prompts(str(path), encoder, warnings)]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("pasted", ["```data\n{}```\n", "~~~\n{}~~~", "{}```\n"])
def test_a_fence_is_neither_a_prompt_nor_data(tmp_path, encoder, name, pasted):
    path = write(tmp_path / name, pasted.format(FILES[name]))
    assert prompts_in(path, encoder) == PROMPTS
    assert read(path) == [f"user:{prompt}" for prompt in PROMPTS]


def test_a_fence_around_lines_of_text_is_no_prompt(tmp_path, encoder):
    assert prompts_in(write(tmp_path / "p.txt", "\n".join(["```text", *PROMPTS, "```"])), encoder) == PROMPTS


def test_a_fence_inside_a_cell_is_kept_and_text_after_the_table_is_refused(tmp_path, encoder):
    table = '```csv\nprompt,expected\n"Fix:\n```\nx = \n```",1\n```\n'
    assert prompts_in(write(tmp_path / "p.csv", table), encoder) == ["Fix:\n```\nx = \n```"]
    with pytest.raises(QuantizeError, match="line 8: this text follows the fence"):
        prompts_in(write(tmp_path / "p.csv", table + "Ask if you need more.\n"), encoder)


def test_a_data_config_picks_the_column_and_the_encoding(tmp_path, encoder):
    path = write(tmp_path / "p.csv", "frage;notiz\nWie groß?;\n".encode("cp1252"))
    with pytest.raises(QuantizeError, match=r"`encoding: cp1252` in a data \.yaml"):
        prompts_in(path, encoder)
    config = write(tmp_path / "p.yaml", f"path: {path}\nencoding: cp1252\ncolumn: frage\n")
    assert prompts_in(config, encoder) == ["Wie groß?"]


def test_what_was_passed_over_is_counted_without_its_names(tmp_path, encoder):
    write(tmp_path / "p.csv", "prompt,expected,remarks\nName a river.,the Nile,asked by Ann\n,an orphan,\n")
    write(tmp_path / "more.xlsx", "x")
    warnings = []
    assert prompts_in(tmp_path, encoder, warnings) == PROMPTS[:1]
    assert [warning.count("(1 in all)") for warning in warnings] == [1, 1, 1]
    assert "remarks" not in str(warnings) and "xlsx" not in str(warnings)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "\ud83d"},
        {"prompt": "q", "expected": "\ud83d"},
        {"prompt": "q", "tools": [{"name": "\ud83d"}]},
        {"messages": [{"role": "user", "content": "q", "name": "\udce9"}]},
    ],
)
def test_half_a_character_in_a_row_is_refused(tmp_path, encoder, row):
    with pytest.raises(QuantizeError, match="line 1: this row has half of a character"):
        prompts_in(jsonl(tmp_path / "p.jsonl", [row]), encoder)


@pytest.mark.parametrize(
    "arguments",
    [["generate", "run", "caf\udce9"], ["verify", "caf\udce9"], ["recipe=fp8", "out=caf\udce9"], ["caf\udce9"]],
)
def test_an_argument_that_is_not_utf8_is_refused(capsys, arguments):
    assert main(arguments) == 2
    assert "caf?' is not UTF-8 text" in capsys.readouterr().err


def test_strings_and_settings_files_that_are_not_text_are_refused(tmp_path, encoder):
    with pytest.raises(QuantizeError, match="not UTF-8"):
        typed_prompt("caf\udce9", encoder)
    with pytest.raises(QuantizeError, match="not UTF-8"):
        run_settings(["recipe=fp8", "recipe.description=caf\udce9"])
    recipe = write(tmp_path / "r.yaml", 'extends: fp8\ndescription: "\\ud83d"\n')
    with pytest.raises(QuantizeError, match="line 2: this value has half of a character"):
        run_settings([f"recipe={recipe}"])


def test_a_huge_prompt_is_refused_before_it_is_encoded(tmp_path, encoder, monkeypatch):
    monkeypatch.setattr(encoder, "encode", None)
    with pytest.raises(QuantizeError, match="line 1 has over 1,048,576 characters"):
        prompts_in(write(tmp_path / "p.txt", "word " * 2**18), encoder)
