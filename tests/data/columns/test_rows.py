import json

import pandas as pd
import pytest

from quantize.errors import QuantizeError
from tests.data.helpers import jsonl, pool, read, write

CHAT = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]


@pytest.mark.parametrize(
    "row",
    [
        CHAT,
        {"messages": CHAT, "prompt": "q", "prompt_id": "7"},
        {"Conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
        {"messages": [{"Role": "User", "Content": [{"type": "text", "text": "q"}]}, CHAT[1]]},
        {"messages": json.dumps(CHAT)},
        {"dialog": ["q", "a"]},
        {"PROMPT": "q", "Response": "a"},
        {"question": "q", "answer": "a"},
        {"input": "q", "output": "a"},
        {"instruction": "q", "input": "", "output": "a", "text": "all in one"},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
    ],
)
def test_each_spelling_gives_the_same_conversation(tmp_path, row):
    assert read(jsonl(tmp_path / "a.jsonl", [row])) == ["user:q|assistant:a"]
    assert read(jsonl(tmp_path / "a.jsonl", [row, row])) == ["user:q|assistant:a"]


def test_messages_survive_pandas(tmp_path):
    frame = pd.DataFrame({"messages": [CHAT]})
    assert read(write(tmp_path / "a.csv", frame.to_csv())) == ["user:q|assistant:a"]
    assert read(write(tmp_path / "a.parquet", frame.to_parquet())) == ["user:q|assistant:a"]


def test_system_and_input_columns_join_the_conversation(tmp_path):
    row = {"system": "s", "instruction": "q", "input": "x", "output": 4}
    assert read(jsonl(tmp_path / "a.jsonl", [row])) == ["system:s|user:q\n\nx|assistant:4"]


def test_tool_calls_are_kept_in_the_form_that_templates_take(tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}]}
    tools = [{"type": "function", "function": {"name": "f"}}]
    (row,) = pool(jsonl(tmp_path / "a.jsonl", [{"messages": [CHAT[0], call], "tools": tools}])).rows
    assert row.messages[1]["tool_calls"][0]["function"]["arguments"] == {"x": 1}
    assert list(row.tools) == tools


@pytest.mark.parametrize("header", ["foo,bar", "text,content"])
def test_unclear_columns_are_listed_with_the_key_that_picks_one(tmp_path, header):
    path = write(tmp_path / "a.csv", f"{header}\nx,y\n")
    first, second = header.split(",")
    with pytest.raises(QuantizeError, match=rf"'{first}', '{second}'.*data\.column=NAME"):
        read(path)
    assert read(path, column=second.upper()) == ["y"]
    assert read(path, prompt_column=second, response_column=first) == ["user:y|assistant:x"]


def test_a_misspelt_column_gets_a_suggestion(tmp_path):
    with pytest.raises(QuantizeError, match=r"no column 'bdy'\. Did you mean body"):
        read(write(tmp_path / "a.csv", "id,body\n1,x\n"), column="bdy")


def test_a_lone_column_is_the_text(tmp_path):
    assert read(write(tmp_path / "a.csv", "review\nx\n")) == ["x"]


def test_running_text_keeps_rows_in_order(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [{"text": text} for text in ("c\n", "", "a\n", "b\n")])
    assert read(path, running_text=True) == ["c\na\nb"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [{"role": "narrator", "content": "x"}]}, "the role 'narrator'"),
        ({"messages": [{"role": "user"}]}, "no content"),
        ({"text": ["two", "sentences"]}, "neither text nor messages"),
        ({"messages": [{"role": "user", "content": [{"type": "audio"}]}]}, "type 'audio'"),
        ({"text": "x", "image": "https://example.invalid/a.png"}, "none is ever fetched"),
        ({"text": "<image><image>", "image": "a.png"}, "places for 2 images, but the row has 1"),
    ],
)
def test_a_bad_conversation_is_refused_with_its_line(tmp_path, row, message):
    with pytest.raises(QuantizeError, match=f"line 2: .*{message}"):
        read(jsonl(tmp_path / "a.jsonl", [{"text": "fine"}, row]))


def test_images_go_where_the_row_puts_them(tmp_path):
    rows = [
        {"image": "a.png", "question": "q", "answer": "a"},
        {"images": ["a.png", "b.png"], "conversations": [{"from": "human", "value": "x\n<image>\ny<image>"}]},
        {"messages": [{"role": "user", "content": ["z", {"type": "image_url", "image_url": {"url": "data:,AA=="}}]}]},
    ]
    assert read(jsonl(tmp_path / "a.jsonl", rows)) == ["user:@q|assistant:a", "user:x@y@", "user:z@"]
    assert read(jsonl(tmp_path / "a.jsonl", rows[:1]), image_column=False) == ["user:q|assistant:a"]


def test_a_folder_of_images_is_read_with_its_captions_or_its_metadata(tmp_path):
    for name in ("a.png", "b.JPG", "a.txt"):
        write(tmp_path / name, "cat")
    assert read(tmp_path) == ["user:@Describe this image.", "user:@cat"]
    write(tmp_path / "metadata.csv", "file_name,caption\nb.JPG,dog\n")
    assert read(tmp_path) == ["user:@dog"]
