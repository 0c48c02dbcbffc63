from datetime import datetime

import pytest

from quantize.data import Encoder, overlap, scoring
from quantize.errors import QuantizeError
from tests.data.helpers import TEMPLATE, TURNS, byte_encoder, draw, jsonl, real_folder, texts, write

HI = [{"role": "user", "content": "hi"}]
WITH_SYSTEM = [{"role": "system", "content": "s"}, *HI, {"role": "assistant", "content": "a"}]
DEFAULT_SYSTEM = (
    "{{ bos_token }}{% if messages[0].role != 'system' %}<t>system:Today is {{ strftime_now('%Y-%m-%d') }}. "
    "Be kind, brief and just.</t>{% endif %}" + TURNS
)


def prompt(encoder):
    return encoder.tokenizer.decode(encoder.prompt(HI))


def chats(name):
    return [[{"role": "user", "content": f"{at}{name}" * 70}] for at in range(30)]


def test_a_prompt_has_one_bos_and_ends_where_the_assistant_begins(encoder):
    assert encoder.template.source
    assert prompt(encoder) == "<s><t>user:hi</t><t>assistant:"


def test_a_prompt_switches_thinking_off(tmp_path):
    encoder = byte_encoder(tmp_path, TURNS + "{% if enable_thinking is not false %}think{% endif %}")
    assert prompt(encoder) == "<t>user:hi</t>"


def test_a_template_that_wants_lists_of_parts_gets_them(tmp_path):
    encoder = byte_encoder(
        tmp_path, "{% for m in messages %}{% for p in m.content %}[{{ p.text }}]{% endfor %}{% endfor %}"
    )
    assert prompt(encoder) == "[hi]"


def test_with_no_template_chats_are_plain_text_and_the_run_says_so(tmp_path):
    encoder = byte_encoder(tmp_path, None)
    assert not encoder.template.source
    assert prompt(encoder) == "<s>User: hi\n\nAssistant:"
    assert "Task chat: the model has no chat template" in draw(encoder, 5, 64).warnings[0]


@pytest.mark.parametrize(
    "template",
    [
        "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + TEMPLATE,
        TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
    ],
    ids=["raises", "drops it"],
)
def test_a_system_turn_that_the_template_does_not_take_joins_the_first_user_turn(tmp_path, template):
    encoder = byte_encoder(tmp_path / "model", template)
    samples = draw(encoder, 1, 64, path=jsonl(tmp_path / "a.jsonl", [WITH_SYSTEM]))
    assert texts(samples, encoder) == ["<s><t>user:s\n\nhi</t><t>assistant:a</t>"]
    assert "takes no system turn" in samples.warnings[0]


def test_a_conversation_that_the_template_rejects_is_reported(tmp_path):
    encoder = byte_encoder(tmp_path / "model", "{% if messages[1] %}{{ raise_exception('no') }}{% endif %}" + TEMPLATE)
    samples = draw(encoder, 1, 64, path=jsonl(tmp_path / "a.jsonl", [HI * 2]))
    assert texts(samples, encoder) == ["<s>User: hi\n\nUser: hi\n\n"]
    assert "rejected some conversations" in samples.warnings[0]


def test_every_sample_has_one_bos_at_its_start(tmp_path, encoder):
    rows = [WITH_SYSTEM, HI, "<s>rendered beforehand", "plain " * 30]
    for text in texts(draw(encoder, 9, 40, path=jsonl(tmp_path / "a.jsonl", rows)), encoder):
        assert text.rfind("<s>") == 0


def test_a_default_system_prompt_has_a_fixed_date_and_a_tenth_of_the_tokens(tmp_path):
    encoder = byte_encoder(tmp_path / "model", DEFAULT_SYSTEM)
    samples = draw(encoder, 20, 128, path=jsonl(tmp_path / "a.jsonl", chats("x")))
    with_prompt = [text for text in texts(samples, encoder) if "Today is 2025-01-15." in text]
    assert 0.07 < len(with_prompt) * len(samples.preamble) / samples.record["tokens"] <= 0.1
    assert all(text.startswith("<s><t>user:") for text in set(texts(samples, encoder)) - set(with_prompt))


@pytest.mark.parametrize("start", ["", "\n", "  {% if true %}{% endif %}"])
@pytest.mark.parametrize("form", ["%d %b %Y", "%A, %B %-d, %Y", "%F %H:%M:%S"])
def test_the_fixed_date_takes_any_form_and_leaves_white_space_alone(tmp_path, start, form):
    dated = start + "{% set form = '" + form + "' %}{{ strftime_now(form) }}" + TURNS
    encoder, written_out = byte_encoder(tmp_path, dated), f"{start}{datetime(2025, 1, 15, 12):{form}}{TURNS}"
    options = {"chat_template": written_out, "tokenize": False, "add_generation_prompt": True}
    assert prompt(encoder).removeprefix("<s>") == encoder.tokenizer.apply_chat_template(HI, **options)


def test_a_default_system_prompt_is_not_overlap(tmp_path):
    encoder = byte_encoder(tmp_path / "model", DEFAULT_SYSTEM)
    calibrated = draw(encoder, 2, 128, path=jsonl(tmp_path / "a.jsonl", chats("x")))
    scored = scoring(str(jsonl(tmp_path / "b.jsonl", chats("y"))), encoder, samples=2, seq_len=128)
    assert "Today" in texts(calibrated, encoder)[0]
    assert "Today" in texts(scored, encoder)[0]
    assert overlap(calibrated, scored) == 0


@pytest.mark.parametrize("files", [{}, {"config.json": '{"model_type": "llama"}'}, {"tokenizer.json": "{"}])
def test_a_folder_with_no_sound_tokenizer_is_refused(tmp_path, files):
    for name, content in files.items():
        write(tmp_path / name, content)
    with pytest.raises(QuantizeError, match="tokenizer"):
        Encoder(tmp_path)


@pytest.mark.real
@pytest.mark.parametrize("name", ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_templates_give_the_tokens_of_apply_chat_template(tmp_path, name):
    encoder = Encoder(real_folder(name))
    apply = encoder.tokenizer.apply_chat_template
    (batch,) = draw(encoder, 1, 256, path=jsonl(tmp_path / "a.jsonl", [WITH_SYSTEM])).batches
    assert batch.inputs["input_ids"][0].tolist() == apply(WITH_SYSTEM)["input_ids"]
    fixed = {"strftime_now": lambda _: "January 15, 2025"}
    (batch,) = draw(encoder, 1, 256, path=jsonl(tmp_path / "a.jsonl", [HI])).batches
    assert batch.inputs["input_ids"][0].tolist() == apply(HI, **fixed)["input_ids"]
    assert encoder.prompt(HI) == apply(HI, add_generation_prompt=True, **fixed)["input_ids"]
