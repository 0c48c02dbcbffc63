"""Which chat template is used, and templates that would never end."""

import pytest
import transformers

from quantize.data import Encoder
from quantize.errors import QuantizeError
from tests.data.helpers import TEMPLATE, TURNS, byte_encoder, draw, jsonl, texts
from tests.tokens.vocabularies import HI

TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}]
# Like published ones, it fails when there are no tools.
TOOL_USE = (
    "{% for tool in tools %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}<t>{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}!{{ call.function.name }}{% endfor %}</t>{% endfor %}"
    "{% if add_generation_prompt %}<t>assistant:{% endif %}"
)
CALL = {"id": "a", "type": "function", "function": {"name": "add", "arguments": {}}}
CALLING = [*HI, {"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "3"}]


def test_the_jinja_file_wins_over_the_template_in_the_settings(tmp_path):
    (tmp_path / "chat_template.jinja").write_text("new" + TURNS)
    encoder = byte_encoder(tmp_path, "old" + TURNS)
    assert encoder.spelling(encoder.prompt(HI)) == "new<t>user:hi</t>"


@pytest.mark.parametrize("in_files", [False, True])
def test_conversations_with_tools_take_the_template_that_transformers_picks(tmp_path, in_files):
    named = [{"name": "tool_use", "template": TOOL_USE}, {"name": "default", "template": TURNS}]
    encoder = byte_encoder(folder := tmp_path / "model", named, bos=False)
    stock = transformers.AutoTokenizer.from_pretrained(folder)
    if in_files:
        stock.save_pretrained(folder)
        encoder = Encoder(folder)
    for tools in (TOOLS, None):
        expected = stock.apply_chat_template(HI, tools=tools, add_generation_prompt=True)["input_ids"]
        assert encoder.prompt(HI, tools or ()) == expected
    samples = draw(encoder, 1, 128, path=jsonl(tmp_path / "a.jsonl", [{"messages": CALLING, "tools": TOOLS}]))
    assert texts(samples, encoder) == [stock.apply_chat_template(CALLING, tools=TOOLS, tokenize=False)]
    assert not [warning for warning in samples.warnings if "template" in warning]


def test_a_template_for_another_purpose_is_not_taken_for_the_default(tmp_path):
    encoder = byte_encoder(tmp_path, [{"name": "rag", "template": "documents" + TURNS}], bos=False)
    assert encoder.spelling(encoder.prompt(HI)) == "User: hi\n\nAssistant:"


NESTED = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
DOUBLING = "{% set n = namespace(t='ab') %}{% for _ in range(60) %}{% set n.t = n.t ~ n.t %}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (NESTED.replace("BODY", ""), "does not come to an end"),
        pytest.param("{{ 9 ** (9 ** 99) }}", "does not come to an end", marks=pytest.mark.slow),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "does not come to an end"),
        ("{% for a in range(10 ** 9) %}{% endfor %}", "does not come to an end"),
        (NESTED.replace("BODY", "words " * 20), "writes far more"),
        ("{{ messages[0].content * 10 ** 6 }}", "writes far more"),
        ("{{ messages[0].content * 10 ** 11 }}", "1 GiB of memory"),
        pytest.param(DOUBLING, "1 GiB of memory|does not come to an end", marks=pytest.mark.slow),
        ("\n{% for m in messages %}{% endif %}", r"not valid Jinja \(line 2"),
    ],
)
def test_a_runaway_or_broken_template_is_refused_and_the_next_one_works(tmp_path, template, cause):
    with pytest.raises(QuantizeError, match=cause):
        byte_encoder(tmp_path, template).prompt(HI)
    encoder = byte_encoder(tmp_path, TEMPLATE)
    assert encoder.spelling(encoder.prompt(HI)) == "<s><t>user:hi</t><t>assistant:"


def test_a_template_that_runs_away_on_one_conversation_alone_is_refused(tmp_path):
    """What it needs of transformers comes first, and must not end the trial early."""
    needs = "{% generation %}{{ messages | tojson(indent=1) }}{% endgeneration %}{{ strftime_now('%Y') + bos_token }}"
    loop = "{% if messages[0].content == 'now' %}" + NESTED.replace("BODY", "words " * 20) + "{% endif %}"
    encoder = byte_encoder(tmp_path, needs + loop)
    assert encoder.spelling(encoder.prompt(HI)).endswith("2025<s>")
    with pytest.raises(QuantizeError, match="writes far more"):
        encoder.prompt([{"role": "user", "content": "now"}])


def test_a_long_conversation_is_no_runaway(tmp_path):
    turns = [{"role": "user", "content": "word " * 100}] * 1000
    assert byte_encoder(tmp_path, TURNS).template.render(turns) == (f"<t>user:{'word ' * 100}</t>" * 1000, None)
