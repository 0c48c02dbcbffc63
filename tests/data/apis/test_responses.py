"""Responses that were streamed, cut off or failed. The events are model-written, after each API's reference."""

import base64
import json

import pandas as pd
import pytest

from tests.data.apis.test_logs import COMPLETION, MESSAGE, OUTPUT, SAVED, Q
from tests.data.helpers import draw, jsonl, pool, read, write

REQUEST = {"model": "m", "messages": [Q]}
PIECES = ("Wa", "ter ", "boils.")
ANSWERED, UNANSWERED = ["user:q|assistant:Water boils."], ["user:q"]
ARGUMENTS = ('{"x"', ": 1}")


def openai(*deltas, finish_reason=None):
    return [{"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]} for delta in deltas]


def anthropic(index, block, *deltas):
    start = {"type": "content_block_start", "index": index, "content_block": block}
    return [start, *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)]


def gemini(*parts, **more):
    return [{"candidates": [{"content": {"role": "model", "parts": [part]}, **more}]} for part in parts]


def bedrock(index, *deltas):
    return [{"contentBlockDelta": {"contentBlockIndex": index, "delta": delta}} for delta in deltas]


def ollama(*messages, done=False):
    return [{"model": "m", "message": {"role": "assistant", "content": "", **more}, "done": done} for more in messages]


# For each API: the opening events, those of the three pieces of text, and the closing ones.
STREAMS = {
    "openai chat": (
        [{"choices": [], "prompt_filter_results": [{"prompt_index": 0}]}, *openai({"role": "assistant"})],
        openai(*({"content": piece} for piece in PIECES)),
        openai({"content": None}, finish_reason="stop"),
    ),
    "openai completions": (
        [],
        [{"choices": [{"index": 0, "text": piece}]} for piece in PIECES],
        [{"choices": [{"index": 0, "text": "", "finish_reason": "length"}]}],
    ),
    "responses": (
        [{"type": "response.created", "response": {"status": "in_progress"}}],
        [{"type": "response.output_text.delta", "output_index": 0, "delta": piece} for piece in PIECES],
        [{"type": "response.completed", "response": {"output": [{"role": "assistant", "content": "Water boils."}]}}],
    ),
    "anthropic": (
        [{"type": "message_start"}, *anthropic(0, {"type": "text", "text": ""}), {"type": "ping"}],
        anthropic(0, None, *({"type": "text_delta", "text": piece} for piece in PIECES))[1:],
        [{"type": "message_stop"}],
    ),
    "gemini": ([], gemini(*({"text": piece} for piece in PIECES)), gemini({"text": ""}, finishReason="STOP")),
    "bedrock": (
        [{"messageStart": {"role": "assistant"}}],
        bedrock(0, *({"text": piece} for piece in PIECES)),
        [{"messageStop": {"stopReason": "end_turn"}}],
    ),
    "ollama chat": ([], ollama(*({"content": piece} for piece in PIECES)), ollama({}, done=True)),
    "ollama generate": (
        [],
        [{"model": "m", "response": piece, "done": False} for piece in PIECES],
        [{"model": "m", "response": "", "done": True}],
    ),
}


def server_sent(events, end="\n"):
    return "".join(f"event: message{end}data: {json.dumps(event)}{end}{end}" for event in events)


def aws_frames(events):
    return "".join(f"\0\0\0\x9a\r:message-type\x07\0\x05event{json.dumps(event)}\ufffd{{k" for event in events)


def in_pieces(text):
    return [text[start : start + 37] for start in range(0, len(text), 37)]


AS_TEXT = {
    "server-sent": server_sent,
    "server-sent with CRLF and a comment": lambda events: ": waiting\r\n\r\n" + server_sent(events, "\r\n"),
    "lines of JSON": lambda events: "".join(json.dumps(event) + "\n" for event in events),
    "a JSON array": lambda events: json.dumps(events, indent=1),
    "AWS frames": aws_frames,
}
KEPT_AS = AS_TEXT | {
    "a list": list,
    "a list of lines": lambda events: server_sent(events).splitlines(),
    "a list of JSON texts": lambda events: [json.dumps(event) for event in events],
    "a list of network reads": lambda events: in_pieces(server_sent(events)),
    "named events": lambda events: [{"event": "message", "data": json.dumps(event)} for event in events],
    "encoded chunks": lambda events: [
        {"chunk": {"bytes": base64.b64encode(json.dumps(event).encode()).decode()}} for event in events
    ],
    "Python's bytes": lambda events: str(server_sent(events).encode()),
}
PLACES = {
    "response": lambda kept: {"request": REQUEST, "response": kept},
    "body": lambda kept: {"request": REQUEST, "response": {"status_code": 200, "body": kept}},
    "body beside the request": lambda kept: {"request": REQUEST, "status": 200, "body": kept},
    "stream": lambda kept: {"request": REQUEST, "response": {"stream": kept}},
    "events": lambda kept: {"prompt": "q", "events": kept},
    "chunks": lambda kept: {"messages": [Q], "chunks": kept},
}


def reading(path, **keys):
    """The rows, the counts of what went wrong with responses, and the unused columns."""
    rows = pool(path, **keys)
    faults = {name: count for name, count in rows.counts.items() if name not in ("read", "empty", "duplicate")}
    return read(path, **keys), faults, rows.unused


def logged(folder, response, **more):
    return reading(jsonl(folder / "log.jsonl", [{"request": REQUEST, "response": response, **more}]))


@pytest.mark.parametrize("api", STREAMS)
def test_a_stream_gives_its_whole_answer_however_it_was_kept(tmp_path, api):
    events = [event for stretch in STREAMS[api] for event in stretch]
    for form, keep in KEPT_AS.items():
        assert (form, logged(tmp_path, keep(events))) == (form, (ANSWERED, {}, {}))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("form", ["a list", "a list of lines", "lines of JSON"])
def test_a_stream_is_found_under_any_name_in_any_file(tmp_path, place, form):
    events = [event for stretch in STREAMS["ollama chat"] for event in stretch]
    for name, save in SAVED.items():
        path = write(tmp_path / name, save(PLACES[place](KEPT_AS[form](events))))
        assert (name, reading(path)) == (name, (ANSWERED, {}, {}))


@pytest.mark.parametrize("column", ["response", "response.body", "response.body.choices[0].message.content"])
def test_a_named_response_column_reads_streamed_and_failed_rows(tmp_path, column):
    bodies = [(502, "upstream died"), (200, server_sent(openai({"content": "b"}, finish_reason="stop")))]
    rows = [{"request": REQUEST, "response": {"status": status, "body": body}} for status, body in bodies]
    path = jsonl(tmp_path / "log.jsonl", rows)
    assert reading(path, response_column=column)[:2] == (["user:q", "user:q|assistant:b"], {"failed_requests": 1})


def test_pieces_of_text_are_joined_if_the_request_asked_for_a_stream(tmp_path):
    row = {"request": REQUEST | {"stream": True}, "response": PIECES}
    assert reading(jsonl(tmp_path / "log.jsonl", [row])) == (ANSWERED, {}, {})


@pytest.mark.parametrize(
    "response",
    [
        COMPLETION,
        MESSAGE | {"model": "m"},
        {"object": "response", "output": OUTPUT},
        {"output": {"message": {"role": "assistant", "content": [{"text": "a"}]}}},
        {"model": "m", "response": "a", "done": True},
    ],
)
def test_a_whole_response_is_read_from_a_list_or_from_text(tmp_path, response):
    retried = [{"error": {"message": "Overloaded"}}, response]
    for kept in ([response], retried, json.dumps(response), {"text": json.dumps(response)}):
        assert logged(tmp_path, kept) == (["user:q|assistant:a"], {}, {})


def test_whole_responses_in_a_list_are_not_joined(tmp_path):
    other = {"choices": [{"index": 0, "message": {"role": "assistant", "content": "other words"}}]}
    assert logged(tmp_path, [COMPLETION, other]) == (["user:q|assistant:a"], {}, {"response.1+": 1})


CALLING = {
    "openai": [
        *openai({"reasoning_content": "Hm"}, {"reasoning_content": "m."}),
        *openai({"tool_calls": [{"index": 0, "id": "c", "function": {"name": "f"}}]}),
        *openai(*({"tool_calls": [{"index": 0, "function": {"arguments": piece}}]} for piece in ARGUMENTS)),
    ],
    "openai's older functions": [
        *openai({"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hmm."}]}]}),
        *openai({"function_call": {"name": "f"}}, *({"function_call": {"arguments": piece}} for piece in ARGUMENTS)),
    ],
    "responses": [
        {"type": "response.output_item.done", "item": {"type": "reasoning", "summary": [{"text": "Hmm."}]}},
        {"type": "response.function_call_arguments.delta", "delta": ARGUMENTS[0]},
        {"type": "response.output_item.done", "item": {"type": "function_call", "name": "f", "arguments": '{"x": 1}'}},
    ],
    "anthropic": [
        *anthropic(0, {"type": "thinking", "thinking": ""}, {"thinking": "Hm"}, {"thinking": "m."}, {"signature": "s"}),
        *anthropic(1, {"type": "tool_use", "name": "f", "input": {}}, *({"partial_json": p} for p in ARGUMENTS)),
    ],
    "gemini": gemini(
        {"text": "Hm", "thought": True},
        {"text": "m.", "thought": True},
        {"functionCall": {"name": "f", "args": {"x": 1}}, "thoughtSignature": "s"},
    ),
    "bedrock": [
        *bedrock(0, {"reasoningContent": {"text": "Hm"}}, {"reasoningContent": {"text": "m."}}),
        {"contentBlockStart": {"contentBlockIndex": 1, "start": {"toolUse": {"toolUseId": "c", "name": "f"}}}},
        *bedrock(1, *({"toolUse": {"input": piece}} for piece in ARGUMENTS)),
    ],
    "ollama": ollama(
        {"thinking": "Hm"}, {"thinking": "m."}, {"tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}]}
    ),
}


def reasoning_and_calls(folder, response):
    (row,) = pool(jsonl(folder / "log.jsonl", [{"request": REQUEST, "response": response}])).rows
    _, answer = row.messages
    return answer.get("reasoning_content"), [call["function"] for call in answer.get("tool_calls", ())]


@pytest.mark.parametrize("api", CALLING)
def test_streamed_reasoning_and_calls_are_read_and_half_a_call_is_not(tmp_path, api):
    call = {"name": "f", "arguments": {"x": 1}}
    assert reasoning_and_calls(tmp_path, server_sent(CALLING[api])) == ("Hmm.", [call])
    assert reasoning_and_calls(tmp_path, server_sent(CALLING[api][:-1])) == ("Hmm.", [])


def test_calls_that_share_an_index_are_told_apart_by_id(tmp_path):
    calls = [{"name": name, "arguments": {"x": 1}} for name in "fg"]
    events = openai(*({"tool_calls": [{"index": 0, "id": call["name"], "function": call}]} for call in calls))
    assert reasoning_and_calls(tmp_path, events) == (None, calls)


def test_bedrocks_reasoning_cache_points_and_tools_are_read(tmp_path):
    tool = {"toolSpec": {"name": "f", "inputSchema": {"json": {"type": "object"}}}}
    content = [{"reasoningContent": {"reasoningText": {"text": "Hmm.", "signature": "s"}}}, {"text": "a"}]
    request = {
        "messages": [{"role": "user", "content": [{"text": "q"}, {"cachePoint": {"type": "default"}}]}],
        "toolConfig": {"tools": [tool]},
    }
    log = {"request": request, "response": {"output": {"message": {"role": "assistant", "content": content}}}}
    path = jsonl(tmp_path / "log.jsonl", [log])
    (row,) = pool(path).rows
    assert reading(path) == (["user:q|assistant:a"], {}, {}) and row.messages[1]["reasoning_content"] == "Hmm."
    assert row.tools == ({"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}},)


def test_the_reasoning_of_ollamas_generate_is_read(tmp_path):
    assert reasoning_and_calls(tmp_path, {"response": "a", "thinking": "Hmm.", "done": True}) == ("Hmm.", [])


@pytest.mark.parametrize("api", STREAMS)
def test_a_cut_stream_gives_what_arrived_whole_and_is_counted(tmp_path, api):
    opening, texts, _ = STREAMS[api]
    expected = (["user:q|assistant:Water"], {"cut_responses": 1}, {})
    for form, keep in AS_TEXT.items():
        text = keep([*opening, *texts])
        assert (form, logged(tmp_path, text[: text.index("boils") + 3])) == (form, expected)
    arrived = [*opening, *texts[:2]]
    error = {"type": "error", "error": {"message": "The server is overloaded"}}
    for kept in (arrived, [*arrived, error], server_sent([*arrived, error]) + "data: [DONE]"):
        assert logged(tmp_path, kept, status=500) == expected


def test_no_place_of_a_cut_lets_the_wire_format_through(tmp_path):
    text = server_sent([event for stretch in STREAMS["anthropic"] for event in stretch]).rstrip()
    cuts = range(text.index("{") + 1, len(text))
    path = jsonl(tmp_path / "log.jsonl", [{"request": REQUEST, "response": text[:cut]} for cut in cuts])
    rows, faults, _ = reading(path)
    assert rows == ["user:q", *(f"user:q|assistant:{words}" for words in ("Wa", "Water", "Water boils."))]
    assert faults == {"cut_responses": len(cuts)}


@pytest.mark.parametrize("response", [COMPLETION, MESSAGE, gemini({"text": "a"})[0], ollama({"content": "a"})[0]])
def test_a_response_in_one_piece_that_was_cut_is_no_answer(tmp_path, response):
    assert logged(tmp_path, json.dumps(response)[:-4]) == (UNANSWERED, {"cut_responses": 1}, {})


def test_the_stream_of_an_unknown_api_is_no_answer(tmp_path):
    stream = server_sent([{"token": {"piece": piece}} for piece in PIECES])
    assert logged(tmp_path, stream) == (UNANSWERED, {"unknown_streams": 1}, {})


PAGE = "<!DOCTYPE html>\n<html><head><title>504 Gateway Time-out</title></head><body>nginx</body></html>"
ERRORS = [
    {"error": {"message": "You are over your quota", "type": "insufficient_quota"}},
    {"type": "error", "error": {"type": "overloaded_error", "message": "Try later"}, "request_id": "r"},
    [{"error": {"code": 429, "message": "Quota is used up", "status": "RESOURCE_EXHAUSTED"}}],
    {"promptFeedback": {"blockReason": "SAFETY"}},
    {"error": "model 'm' is not loaded"},
    {"object": "error", "message": "The prompt is too long", "code": 400},
    {"message": "Too many requests, wait a while."},
    {"detail": "Not Found"},
    [{"throttlingException": {"message": "Slow down"}}],
]
FAILED = [
    *({"response": error} for error in ERRORS),
    *({"response": json.dumps(error)} for error in ERRORS),
    *({"response": {"body": json.dumps(error)}} for error in ERRORS),
    {"response": server_sent(ERRORS[1:2])},
    {"response": PAGE},
    {"response": "Internal Server Error"},
    {"response": "Error code: 429 - {'error': 'slow down'}"},
    {"response": {"body": "<html><title>One moment</title></html>"}},
    {"response": {"status_code": 503, "body": "try again soon"}},
    {"response": {"statusCode": "429", "text": "try again soon"}},
    {"response": {"status": "failed", "output": [], "error": {"message": "It broke down"}}},
    {"response": "try again soon", "http_status": 500},
    {"status": 502, "body": "try again soon"},
    {"response": None, "error": "the connection was reset"},
]


@pytest.mark.parametrize("failure", FAILED)
def test_an_error_is_no_answer_and_is_counted(tmp_path, failure):
    for name in ("one.jsonl", "excel.csv", "pandas.csv", "flattened.csv"):
        path = write(tmp_path / name, SAVED[name]({"request": REQUEST, **failure}))
        assert (name, reading(path)) == (name, (UNANSWERED, {"failed_requests": 1}, {}))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Write an HTML page for a timeout.", "response": PAGE},
        {"prompt": "What does HTTP 500 mean?", "response": "Internal Server Error"},
        {"prompt": "Make a shop.", "response": "<html><title>Shop</title></html>"},
        {"prompt": "q", "response": '{"total": 3, "error": "none was found"}'},
        {"prompt": "q", "response": '{"city": "Oslo"}\n{"city": "Lima"}'},
        {"prompt": "q", "response": '{"city": "Os'},
        {"prompt": "q", "response": '{"response": "yes", "done": true}'},
        {"prompt": "q", "response": '{"choices": [{"text": "red"}], "candidates": [{"content": "Ann"}]}'},
        {"prompt": "q", "response": json.dumps(COMPLETION) + " is what the server returns."},
        {"prompt": "q", "response": "data: {x: 1}"},
        {"prompt": "q", "response": "print(x)", "error": "x is not defined", "status": "failed"},
        {"prompt": "q", "response": "print(x)", "result": {"status": "failed", "error": "x is not defined"}},
        {"prompt": server_sent(STREAMS["gemini"][1]).strip(), "response": "a", "status": 200, "error": None},
    ],
)
def test_an_answer_that_only_resembles_a_stream_or_an_error_is_kept(tmp_path, row):
    expected = [f"user:{row['prompt']}|assistant:{row['response']}"]
    assert reading(jsonl(tmp_path / "a.jsonl", [row]))[:2] == (expected, {})


@pytest.mark.parametrize("name", ["log.csv", "log.parquet"])
def test_a_table_of_good_and_failed_requests(tmp_path, name):
    rows = [
        {"request": REQUEST, "response": {"status": 502, "body": PAGE, "error": {"message": "It broke down"}}},
        {"request": REQUEST, "response": {"status": 200, "body": json.dumps(COMPLETION)}},
        {"request": REQUEST, "response": {"body": "b"}},
    ]
    content = pd.json_normalize(rows).to_csv() if name == "log.csv" else pd.DataFrame(rows).to_parquet()
    expected = ["user:q", "user:q|assistant:a", "user:q|assistant:b"]
    assert reading(write(tmp_path / name, content)) == (expected, {"failed_requests": 1}, {})


def test_cut_and_failed_responses_are_in_the_record_and_the_warnings(tmp_path, encoder):
    responses = [server_sent(STREAMS["gemini"][1]), PAGE, ERRORS[0]]
    path = jsonl(tmp_path / "log.jsonl", [{"request": REQUEST, "response": response} for response in responses])
    samples = draw(encoder, 1, 256, path=path)
    rows, warnings = samples.record["tasks"]["data"]["rows"], " ".join(samples.warnings)
    assert (rows["cut_responses"], rows["failed_requests"]) == (1, 2)
    assert "as far as they had arrived whole (1 in all)" in warnings and "errors were left out (2 in all)" in warnings
