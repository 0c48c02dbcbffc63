"""Request logs as they are kept. The exchanges are model-written."""

import json

import pandas as pd
import pytest

from quantize.config.compose import run_settings
from quantize.data import scoring
from quantize.errors import QuantizeError
from tests.data.helpers import TURNS, byte_encoder, draw, jsonl, pool, read, texts, write

Q, A = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
S = {"role": "system", "content": "s"}
COMPLETION = {"id": "chatcmpl-1", "model": "m", "choices": [{"index": 0, "message": A, "finish_reason": "stop"}]}
MESSAGE = {"id": "msg_1", "type": "message", "role": "assistant", "content": [{"type": "text", "text": "a"}]}
OUTPUT = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "a"}]}]
CHUNKS = [{"choices": [{"index": 0, "delta": delta}]} for delta in ({"role": "assistant"}, {"content": "a"}, {})]
EVENTS = [
    {"type": "message_start", "message": {"role": "assistant", "content": []}},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "a"}},
]
LOGS = {
    "text": {"messages": [S, Q], "response": "a"},
    "choices": {"messages": [S, Q], **COMPLETION},
    "response": {"messages": [S, Q], "response": COMPLETION},
    "repeated": {"messages": [S, Q, A], "response": "a", "prompt": "q"},
    "wrapped": {"time": "2025-01-15 12:00", "user": "u-17", "request": {"messages": [S, Q]}, "response": COMPLETION},
    "http": {"req": {"body": json.dumps({"messages": [S, Q]})}, "res": {"status": 200, "body": json.dumps(COMPLETION)}},
    "traced": {"inputs": {"messages": [S, Q]}, "outputs": COMPLETION},
    "chunks": {"request": {"messages": [S, Q]}, "response": CHUNKS},
    "sse": {"messages": [S, Q], "response": "".join(f"data: {json.dumps(c)}\n\n" for c in CHUNKS) + "data: [DONE]"},
    "completions": {"system": "s", "prompt": "q", "choices": [{"text": "a", "index": 0}]},
    "responses": {"model": "m", "user": "u", "instructions": "s", "input": "q", "output": OUTPUT, "text": {"x": 1}},
    "responses wrapped": {
        "user": "u-17",
        "request": {"instructions": "s", "input": [{"role": "user", "content": [{"type": "input_text", "text": "q"}]}]},
        "response": {"instructions": "s", "output": OUTPUT, "output_text": "a"},
    },
    "anthropic": {"system": [{"type": "text", "text": "s"}], "messages": [Q], **MESSAGE},
    "anthropic batch": {"custom_id": "1", "params": {"system": "s", "messages": [Q]}, "result": {"message": MESSAGE}},
    "anthropic events": {"request": {"system": "s", "messages": [Q]}, "response": EVENTS},
    "gemini": {
        "request": {"systemInstruction": {"parts": [{"text": "s"}]}, "contents": [{"parts": [{"text": "q"}]}]},
        "response": {"candidates": [{"content": {"role": "model", "parts": [{"text": "a"}]}, "finishReason": "STOP"}]},
    },
    "bedrock": {
        "input": {"inputBodyJson": {"system": [{"text": "s"}], "messages": [{**Q, "content": [{"text": "q"}]}]}},
        "output": {"outputBodyJson": {"output": {"message": {**A, "content": [{"text": "a"}]}}}},
    },
    "ollama": {"messages": [S, Q], "message": A},
    "sharegpt": {
        "system": "s",
        "conversations": [{"from": "human", "value": "q"}],
        "chosen": {"from": "gpt", "value": "a"},
    },
    "preference": {"system": "s", "prompt": "q", "chosen": "a"},
    "preference whole": {"prompt": "q", "chosen": [S, Q, A]},
    "preference alone": {"chosen": [S, Q, A]},
    "preference openai": {"input": {"messages": [S, Q]}, "preferred_output": [A]},
    "spreadsheet": {"System Prompt": "s", "User message": "q", "Assistant response": "a"},
}


def as_strings(row):
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in row.items()}


SAVED = {
    "one.jsonl": json.dumps,
    "windows.jsonl": lambda row: ((json.dumps(row) + "\r\n") * 2).encode("utf-16"),
    "pretty.json": lambda row: json.dumps(row, indent=2),
    "excel.csv": lambda row: pd.DataFrame([as_strings(row)]).to_csv(sep=";", lineterminator="\r\n").encode("utf-8-sig"),
    "pandas.csv": lambda row: pd.DataFrame([row]).to_csv(),
    "flattened.csv": lambda row: pd.json_normalize(row).to_csv(index=False),
    "table.parquet": lambda row: pd.DataFrame([row]).to_parquet(),
}


@pytest.mark.parametrize("kind", LOGS)
def test_every_log_gives_the_whole_exchange_however_it_was_saved(tmp_path, kind):
    for name, save in SAVED.items():
        path = write(tmp_path / name, save(LOGS[kind]))
        assert (name, read(path), pool(path).unused) == (name, ["system:s|user:q|assistant:a"], {})


CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
SCHEMA = {"type": "object"}
WITH_TOOLS = {
    "openai": {
        "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
        "messages": [
            Q,
            {"role": "assistant", "content": None, "reasoning": "t", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "c", "content": "r"},
        ],
        "response": COMPLETION,
    },
    "anthropic": {
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "messages": [
            Q,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "t", "signature": "x"},
                    {"type": "tool_use", "id": "c", "name": "f", "input": {"x": 1}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "r"}]},
        ],
        "response": MESSAGE,
    },
    "responses": {
        "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}],
        "input": [
            Q,
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "t"}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"x": 1}'},
            {"type": "function_call_output", "call_id": "c", "output": "r"},
        ],
        "output": OUTPUT,
    },
}
TOOL_TEMPLATE = (
    "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}"
    "{% for m in messages %}<t>{{ m.role }}:{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}"
    "{{ m.content }}{% for c in m.tool_calls %}!{{ c.function.name }}"
    "{% for k, v in c.function.arguments | items %} {{ k }}={{ v }}{% endfor %}{% endfor %}</t>{% endfor %}"
    "{% if add_generation_prompt %}<t>assistant:{% endif %}"
)


@pytest.fixture(scope="module")
def tool_encoder(tmp_path_factory):
    return byte_encoder(tmp_path_factory.mktemp("tools"), TOOL_TEMPLATE, bos=False)


def drawn(encoder, folder, row, **keys):
    samples = draw(encoder, 1, 256, path=jsonl(folder / "a.jsonl", [row]), **keys)
    return texts(samples, encoder)[0], samples.record["tasks"]["data"], " ".join(samples.warnings)


@pytest.mark.parametrize("api", WITH_TOOLS)
def test_each_apis_reasoning_calls_and_results_give_the_same_tokens(tmp_path, tool_encoder, api):
    text, task, _ = drawn(tool_encoder, tmp_path, WITH_TOOLS[api])
    assert text == "[f]<t>user:q</t><t>assistant:(t)!f x=1</t><t>tool:r</t><t>assistant:a</t>"
    assert task["unused"] == {"columns": {}, "by_template": {}}
    assert {role: task["roles"][role] for role in ("user", "assistant", "tool")} == {
        "user": 1,
        "assistant": len("(t)!f x=1") + len("a") + 2,
        "tool": 1,
    }


@pytest.mark.parametrize(
    ("call", "shown"),
    [
        ({"function": {"name": "f", "arguments": ""}}, "!f"),
        ({"function": {"name": "f", "arguments": None}}, "!f"),
        ({"function": {"name": "f"}}, "!f"),
        ({"name": "f", "arguments": '{"x": 1}'}, "!f x=1"),
        ({"name": "f", "arguments": json.dumps('{"x": 1}')}, "!f x=1"),
        ({"name": "f", "arguments": '{"x": '}, '!f input={"x": '),
    ],
)
@pytest.mark.parametrize("key", ["tool_calls", "function_call"])
def test_arguments_become_a_mapping(tmp_path, tool_encoder, key, call, shown):
    turn = {"role": "assistant", key: [call] if key == "tool_calls" else call}
    assert drawn(tool_encoder, tmp_path, {"messages": [Q, turn]})[0] == f"<t>user:q</t><t>assistant:{shown}</t>"


def test_what_a_template_ignores_is_kept_as_text_or_counted(tmp_path, encoder):
    text, task, warnings = drawn(encoder, tmp_path, WITH_TOOLS["anthropic"])
    assert '<t>assistant:t\n\n{"name": "f", "arguments": {"x": 1}}</t><t>tool:r</t>' in text
    assert task["unused"]["by_template"] == {"tool_definitions": 1}
    assert all(f"does not show {what}" in warnings for what in ("tool calls", "reasoning", "tool definitions"))


def test_a_template_that_drops_tool_turns_and_earlier_reasoning(tmp_path):
    template = TURNS.replace("in messages", "in messages if m.role != 'tool'").replace(
        "{{ m.content }}", "{{ m.reasoning_content if loop.last }}{{ m.content }}"
    )
    text, task, warnings = drawn(byte_encoder(tmp_path / "model", template), tmp_path, WITH_TOOLS["openai"])
    assert "<t>user:r</t>" in text and task["unused"]["by_template"]["reasoning"] == 1
    assert "reasoning of earlier turns, so that was not used (1 in all)" in warnings


def test_a_thought_inside_an_answer_is_the_assistants_or_is_counted(tmp_path):
    encoder = byte_encoder(tmp_path / "model", TURNS.replace("m.content", "m.content.split('</think>')[-1].strip()"))
    text, task, _ = drawn(encoder, tmp_path, {"prompt": "q", "response": "<think>t</think>\n\nab"})
    assert text == "<s><t>user:q</t><t>assistant:ab</t>"
    assert (task["roles"]["assistant"], task["unused"]["by_template"]) == (3, {"reasoning": 1})


def test_calls_that_a_template_refuses_are_text_in_its_own_turns(tmp_path):
    refusal = "{% if messages[1] and messages[1].tool_calls | length > 1 %}{{ raise_exception('one') }}{% endif %}"
    encoder = byte_encoder(tmp_path / "model", refusal + TOOL_TEMPLATE, bos=False)
    text = drawn(encoder, tmp_path, {"messages": [Q, {"role": "assistant", "tool_calls": [CALL, CALL]}]})[0]
    assert text.startswith("<t>user:q</t><t>assistant:") and text.count('"name": "f"') == 2


@pytest.mark.parametrize(
    ("row", "unused"),
    [
        ({"prompt": "q", "chosen": "a", "rejected": "worse"}, ["rejected"]),
        ({"chosen": [Q, A], "rejected": [Q, {**A, "content": "worse"}]}, ["rejected"]),
        ({"messages": [Q, A], "answer": "the ground truth", "id": "x", "lang": "en"}, ["answer"]),
        ({"messages": [Q], "choices": [{"message": A}, {"message": {**A, "content": "other"}}]}, ["choices.1+"]),
        (
            {"messages": [Q, {**A, "critique": "too short"}], "meta": {"a": ["很好的回答"]}},
            ["messages.critique", "meta"],
        ),
        ({"messages": [{**Q, "content": ["q", {"type": "file", "file": {}}]}, A]}, ["messages.file"]),
        ({"question": "q", "choices": ["one thing", "another"], "answer": "a"}, ["choices"]),
        ({"prompt": "q", "response": "a", "a key that is itself a user's sentence": "yes"}, ["other columns"]),
    ],
)
def test_text_that_is_not_used_is_named_in_the_record_and_a_warning(tmp_path, encoder, row, unused):
    text, task, warnings = drawn(encoder, tmp_path, row)
    assert text == "<s><t>user:q</t><t>assistant:a</t>"
    assert task["unused"]["columns"] == dict.fromkeys(unused, 1)
    assert all(f"{name} (1 of 1 rows)" in warnings for name in unused)


@pytest.mark.parametrize("name", ["excel.csv", "table.parquet"])
def test_a_tables_unused_text_is_reported(tmp_path, name):
    row = {"text": "x", " summary ": "70 ℃, 26 µm, 24 m", "n": 3, "when": "1/15/2025 9:30 AM"}
    assert pool(write(tmp_path / name, SAVED[name](row))).unused == {"summary": 1}


@pytest.mark.parametrize(
    "keys",
    [
        {"column": "request.messages"},
        {"column": "request"},
        {"prompt_column": "request", "response_column": "response"},
        {"prompt_column": "request.messages", "response_column": "response.choices[0].message.content"},
        {"response_column": "Response.choices.0.message"},
    ],
)
@pytest.mark.parametrize("name", ["one.jsonl", "excel.csv", "flattened.csv", "table.parquet"])
def test_column_keys_take_dotted_paths(tmp_path, name, keys):
    assert read(write(tmp_path / name, SAVED[name](LOGS["wrapped"])), **keys) == ["system:s|user:q|assistant:a"]


def test_a_dotted_path_reaches_text_under_any_name(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [{"event": {"said": "q", "got": {"x": "a"}}}])
    assert read(path, prompt_column="event.said", response_column="event.got.x") == ["user:q|assistant:a"]
    with pytest.raises(QuantizeError, match=r"no column 'event\.sad'"):
        read(path, column="event.sad")


def test_a_broken_conversation_at_a_dotted_path_is_refused_with_its_line(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [{"meta": {"messages": json.dumps([Q, A])[:-9]}}])
    with pytest.raises(QuantizeError, match=r"line 1: the column 'meta\.messages' begins as JSON but is not valid"):
        read(path, column="meta.messages")


def test_a_failed_request_is_not_answered_by_its_error(tmp_path):
    row = {"request": {"messages": [Q]}, "response": {"error": {"message": "Rate limit reached"}}}
    for name in ("one.jsonl", "excel.csv"):
        path = write(tmp_path / name, SAVED[name](row))
        assert (read(path), pool(path).counts["failed_requests"]) == (["user:q"], 1)


def test_a_batchs_results_are_read_without_their_requests_and_say_so(tmp_path):
    failed = {"custom_id": "1", "response": None, "error": {"code": "expired"}}
    path = jsonl(tmp_path / "a.jsonl", [failed, {"custom_id": "2", "response": {"body": COMPLETION}, "error": None}])
    assert read(path) == ["assistant:a"] and "no user's turn" in " ".join(pool(path).warnings)


def test_history_goes_before_the_prompt_and_a_begun_answer_is_completed(tmp_path):
    rows = [
        {"history": [["h", "i"]], "instruction": "q", "output": "a"},
        {"messages": [Q, {**A, "content": "It is"}], "response": {**MESSAGE, "content": " blue."}},
    ]
    assert read(jsonl(tmp_path / "a.jsonl", rows)) == [
        "user:h|assistant:i|user:q|assistant:a",
        "user:q|assistant:It is\nblue.",
    ]


def test_an_answer_that_is_json_stays_text(tmp_path):
    answer = '{"content": "x", "output": [1]}'
    assert read(jsonl(tmp_path / "a.jsonl", [{"prompt": "q", "response": answer}])) == [f"user:q|assistant:{answer}"]


def test_a_conversation_that_a_spreadsheet_cut_short_is_refused(tmp_path):
    with pytest.raises(QuantizeError, match="line 2: the column 'messages' begins as JSON"):
        read(write(tmp_path / "a.csv", SAVED["excel.csv"]({"messages": json.dumps([Q, A])[:-9]})))


@pytest.mark.parametrize("content", ["", "# nothing yet\n", "{}", "tasks:\n", "weight: 2"])
def test_a_mix_that_names_no_data_is_refused(tmp_path, encoder, content):
    path = write(tmp_path / "mix.yaml", content)
    with pytest.raises(QuantizeError, match=r"mix\.yaml names no data"):
        run_settings(["recipe=fp8", f"data={path}"])
    with pytest.raises(QuantizeError, match=r"mix\.yaml names no data"):
        scoring(str(path), encoder, samples=1, seq_len=8)


def test_a_mixs_suffix_may_be_in_capitals(tmp_path):
    path = write(tmp_path / "mix.YAML", "tasks: {mine: {builtin: v1/code}}")
    assert list(run_settings(["recipe=fp8", f"data={path}"]).data.tasks) == ["mine"]


def test_of_a_saved_dataset_dict_only_train_is_read(tmp_path):
    import datasets

    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "all/both")
    datasets.DatasetDict(test=splits["test"]).save_to_disk(tmp_path / "one")
    assert read(tmp_path / "all/both") == read(tmp_path / "all") == ["train"]
    assert read(tmp_path / "all/both/test") == ["test"]
    with pytest.raises(QuantizeError, match=r"no train split\. It has test"):
        read(tmp_path / "one")


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize("more", [{}, {"attention_mask": [1, 1]}])
def test_token_ids_are_refused(tmp_path, name, more):
    with pytest.raises(QuantizeError, match="Token ids are not read"):
        read(write(tmp_path / name, SAVED[name]({"input_ids": [100, 101], **more})))


@pytest.mark.parametrize("row", [{"text": [1, 2]}, {"numbers": [1, 2]}, {"words": ["a", "b"]}, {"n": 7}])
def test_one_line_is_refused_as_several_are(tmp_path, row):
    for count in (1, 2):
        with pytest.raises(QuantizeError, match="line 1"):
            read(jsonl(tmp_path / "a.jsonl", [row] * count))
