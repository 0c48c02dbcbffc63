"""Real models, from the hub's checkpoint to an answer from llama-server."""

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tests.engines.llama import programs
from tests.formats.gguf_models import corpus

pytestmark = [pytest.mark.real, pytest.mark.slow]


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_llama_server_answers_a_chat_request(run, model, tmp_path):
    checkpoint, text = run("gguf_q8_0", model, "recipe.calibrator=max").checkpoint, "\n".join(corpus())
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    assert programs.tokens(checkpoint, text, tmp_path) == tokenizer.encode(text).ids
    answer = programs.chat("What is the capital of France?", "-m", programs.first_file(checkpoint), "-c", 512)
    assert "Paris" in answer["choices"][0]["message"]["content"]
