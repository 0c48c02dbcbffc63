"""Wrappers that run llama.cpp's programs."""

import json
import os
import shutil
import socket
import struct
import subprocess
import sys
import time
from functools import cache
from pathlib import Path
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pytest
import torch

_HOME = os.environ.get("LLAMA_CPP") or str(Path(__file__).resolve().parents[3] / ".venv-llama/bin")
CONVERTER = Path(os.environ.get("LLAMA_CONVERTER") or Path(__file__).resolve().parents[3] / ".venv-llama-converter")
needs_converter = pytest.mark.skipif(
    not CONVERTER.exists(), reason="needs llama.cpp's converter, which `make test-llama` fetches"
)
AFTER_9222 = ("qwen4", "deepseek_v32", "deepseek_v4", "glm_moe_dsa")
_OPEN = build_opener(ProxyHandler({})).open


def find(program):
    return shutil.which(f"llama-{program}", path=f"{_HOME}{os.pathsep}{os.environ.get('PATH', '')}")


class StoppedError(AssertionError):
    """A program has ended with an error."""


def call(program, *arguments):
    command, quiet = [find(program), *map(str, arguments)], os.environ | {"GGML_NO_BACKTRACE": "1"}
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=quiet)
    if done.returncode:
        raise StoppedError(done.stderr[-3000:])
    return done.stdout + done.stderr


def convert(*arguments):
    """Give these to convert.py, which writes upstream.gguf into each source's folder."""
    command = [sys.executable, "-P", Path(__file__).with_name("convert.py"), CONVERTER, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def libraries():
    home = Path(find("perplexity")).resolve().parent
    return next(folder for folder in (home, home.parent / "lib") if (folder / "libllama.so").exists())


@cache
def is_9222():
    """Tell conda-forge's build from the later one that `make test-llama` compiles."""
    return not find("perplexity") or b"qwen4exp" not in (libraries() / "libllama.so").read_bytes()


def run_here(families):
    """Return those of the families in tests/variations.py that this build runs."""
    return [family for family in families if not (is_9222() and family in AFTER_9222)]


def first_file(checkpoint):
    return min(file for file in Path(checkpoint).glob("*.gguf") if not file.name.startswith(("mmproj", "mtp-")))


def tokens(checkpoint, text, folder):
    (file := folder / "text.txt").write_bytes(text.encode())
    output = call("tokenize", "-m", first_file(checkpoint), "-f", file, "--ids", "--no-escape", "--log-disable")
    return json.loads(next(line for line in output.splitlines() if line.startswith("[")))


def log_probabilities(checkpoint, text, folder, length=64):
    """Return the first `length` tokens, and llama.cpp's log-probabilities for their second half.

    llama-perplexity stores those in 16 bits, and leaves out the last position.
    """
    (file := folder / "text.txt").write_bytes(text.encode())
    exact = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--threads", 1, "--no-warmup")
    scored = ("-f", file, "-c", length, "-b", length, "--chunks", 1, "--no-escape")
    call("perplexity", "-m", first_file(checkpoint), *scored, "--kl-divergence-base", folder / "base", *exact)
    content = (folder / "base").read_bytes()
    _, _, words, _ = struct.unpack_from("<8siii", content)
    ids = np.frombuffer(content, np.int32, length, 20)
    rows = np.frombuffer(content, np.uint16, offset=20 + 4 * length).reshape(length // 2 - 1, -1)
    step, least = np.ascontiguousarray(rows[:, :4]).view(np.float32).T[..., None]
    return torch.tensor(ids).long(), torch.tensor(least + step * rows[:, 4 : 4 + words])


def gap(served, logits):
    """Return the RMS difference in log-probability, relative to their spread, at the median position.

    The median ignores the few positions at which rounding changes a router's choice.
    """
    expected = logits[0, -len(served) - 1 : -1].log_softmax(-1)
    return ((served - expected).square().mean(-1).sqrt() / expected.std(-1)).median().item()


def chat(question, *options, **more):
    body = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 12} | more
    return ask("v1/chat/completions", body, *options)


def ask(route, body, *options):
    """Start llama-server on a free local port, and return its answer."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [find("server"), *map(str, (*options, "--port", port, "--threads", 1, "--no-warmup"))]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            while not _is_up(address := f"http://127.0.0.1:{port}"):
                assert process.poll() is None, "llama-server has ended"
                time.sleep(0.2)
            kind = {"Content-Type": "application/json"}
            return json.load(_OPEN(Request(f"{address}/{route}", json.dumps(body).encode(), kind)))
        finally:
            process.terminate()


def _is_up(address):
    try:
        return _OPEN(f"{address}/health").status == 200
    except URLError:
        return False
