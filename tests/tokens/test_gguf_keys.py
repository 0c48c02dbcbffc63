"""Tokenizers that cannot go into a GGUF file, and answers from a file with nothing beside it."""

import json
import shutil

import pytest
import torch
from tokenizers import normalizers

from quantize.cli import main
from quantize.errors import QuantizeError
from tests import tiny
from tests.tokens import vocabularies as made
from tests.tokens.vocabularies import CHATML, trained, write_json

MARKS = ["<|im_start|>", "<|im_end|>"]


def lower_case(folder):
    tokenizer = trained()
    tokenizer.normalizer = normalizers.Lowercase()
    made.save(folder, tokenizer)


@pytest.mark.parametrize(
    ("rows", "save", "cause"),
    [
        (500, lambda folder: made.save(folder, trained()), "gives token 503 for plain text or chats"),
        (505, lambda folder: made.save(folder, trained(special=MARKS), chat_template=CHATML), "gives token 505"),
        (1024, lower_case, "would give ordinary words other tokens"),
        (1024, lambda folder: made.save_sentencepiece(folder, byte_fallback=False), "no token for each byte"),
        (1024, lambda folder: made.save(folder, trained(), chat_template="{{ 'a' * 10 ** 6 }}"), "writes far more"),
    ],
)
def test_a_tokenizer_that_would_not_work_in_the_file_is_refused(plan, tmp_path, rows, save, cause):
    save(folder := made.bare_model(tmp_path / "source", rows=rows))
    with pytest.raises(QuantizeError, match=cause):
        plan("gguf_f16", folder)


def test_a_tokenizer_with_code_of_its_own_is_written_from_its_vocabulary_and_that_is_said(plan, tmp_path):
    own_class = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["tokenization_own.Own", None]}}
    folder = made.save(made.bare_model(tmp_path / "source"), trained(), **own_class)
    (folder / "tokenization_own.py").write_text("raise SystemExit('it was run')")
    assert "does not run the tokenizer's own code" in " ".join(plan("gguf_f16", folder).warnings)


@pytest.mark.parametrize("splitter", ["qwen2", pytest.param("default", marks=pytest.mark.slow)])
def test_a_lone_file_answers_with_its_own_tokenizer_template_and_stop_tokens(run, tmp_path, capsys, splitter):
    folder = made.bare_model(tmp_path / "source", rows=512)
    made.save(folder, true := trained(splitter, special=MARKS), chat_template=CHATML)
    prompt = true.encode("<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n", add_special_tokens=False).ids
    model, ids = tiny.stock(folder), torch.tensor([prompt])
    written = model.generate(ids, do_sample=False, max_new_tokens=4)[0, len(prompt) :].tolist()
    write_json(folder / "generation_config.json", {"eos_token_id": [2, written[-1]]})
    written = written[: written.index(written[-1]) + 1]
    # The tokenizer beside it is another model's.
    tiny.save_tokenizer(elsewhere := tmp_path / "elsewhere")
    file = shutil.copy(run("gguf_f16", folder).checkpoint / "model.gguf", elsewhere)
    capsys.readouterr()
    assert main(["generate", str(file), "hi", "tokens=12", "--json"]) == 0
    expected = {"content": true.decode(written).strip(), "tokens": len(written), "finish_reason": "stop"}
    assert json.loads(capsys.readouterr().out)["checkpoint"] == expected
