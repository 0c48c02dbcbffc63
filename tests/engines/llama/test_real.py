"""Real models, from the hub's checkpoint to an answer from llama-server."""

import json
import socket
import subprocess
import time
from contextlib import contextmanager
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tests.engines.llama import programs
from tests.export.gguf_models import corpus

pytestmark = [pytest.mark.real, pytest.mark.slow]
_OPEN = build_opener(ProxyHandler({})).open


@contextmanager
def server(checkpoint):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ("-m", programs.first_file(checkpoint), "--port", port, "-c", 512, "--threads", 1, "--no-warmup")
    with subprocess.Popen([programs.find("server"), *map(str, options)], stderr=subprocess.DEVNULL) as process:
        try:
            while not _is_up(address := f"http://127.0.0.1:{port}"):
                assert process.poll() is None, "llama-server has ended"
                time.sleep(0.2)
            yield address
        finally:
            process.terminate()


def _is_up(address):
    try:
        return _OPEN(f"{address}/health").status == 200
    except URLError:
        return False


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_llama_server_answers_a_chat_request(run, model, tmp_path):
    checkpoint, text = run("gguf_q8_0", model, "recipe.calibrator=max").checkpoint, "\n".join(corpus())
    own = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    assert programs.tokens(checkpoint, text, tmp_path) == own.encode(text).ids
    question = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
    with server(checkpoint) as address:
        body, kind = json.dumps(question | {"max_tokens": 12}).encode(), {"Content-Type": "application/json"}
        answer = json.load(_OPEN(Request(f"{address}/v1/chat/completions", body, kind)))
    assert "Paris" in answer["choices"][0]["message"]["content"]
