"""Each family's kind of vocabulary, and the real ones that come with llama.cpp's source, in llama.cpp."""

import json
import re
import unicodedata

import gguf
import pytest
from tokenizers import Tokenizer, models

import quantize
from quantize.formats.gguf.header import read_gguf
from quantize.formats.gguf.stored_vocabulary import stored_tokens
from quantize.source.files import locate
from quantize.tokens import read_tokens
from tests import tiny
from tests.engines.llama import programs
from tests.engines.llama.test_tokens import about_llama, llama_tokens
from tests.formats.gguf_models import corpus
from tests.tokens import published
from tests.tokens import vocabularies as made

slow = pytest.mark.slow
QUICK = ("Gemma 4", "Kimi K2.5", "Phi-3")
REAL = programs.CONVERTER / "models"
BETWEEN = "\n__ggml_vocab_test__\n"


def keys_in(checkpoint):
    return read_gguf(locate(str(checkpoint)), "model.gguf").metadata


def without_marks(text):
    return "".join(sign for sign in text if not unicodedata.category(sign).startswith("M"))


@pytest.mark.parametrize("family", [f if f in QUICK else pytest.param(f, marks=slow) for f in published.FAMILIES])
def test_each_familys_vocabulary_gives_its_own_tokens(run, tmp_path, family):
    save, kind = published.FAMILIES[family]
    true = save(folder := made.bare_model(tmp_path / "source"))
    added = [token.content for token in true.get_added_tokens_decoder().values() if "reserved" not in token.content]
    text = "\n".join(corpus()) + "".join(f"a{token}b" for token in added) + " <|end|>\n  c" * (family == "Phi-3")
    assert read_tokens(folder).tokenizer(text)["input_ids"] == true.encode(text).ids
    result = run("gguf_f16", folder)
    keys, said = keys_in(result.checkpoint), " ".join(about_llama(result))
    assert f"{keys['tokenizer.ggml.model']} {keys['tokenizer.ggml.pre']}" == kind
    if "combining marks" in said and (programs.is_9222() or "later ones do not" not in said):
        text = without_marks(text)
    if "camelCase" in said:
        text = re.sub(r"(?<=\w)[A-Z]", lambda match: f" {match[0]}", text)
    assert llama_tokens(result.checkpoint, text, tmp_path) == true.encode(text).ids


@slow
def test_mistrals_own_file_is_enough(run, tmp_path):
    encode = published.tekken_alone(folder := made.bare_model(tmp_path / "source", "mistral"))
    text = without_marks("\n".join(corpus()))
    assert llama_tokens(run("gguf_f16", folder).checkpoint, text, tmp_path) == encode(text)


def test_mistrals_own_pattern_counts_where_tokenizer_json_has_another(run, tmp_path):
    encode = published.tekken_beside_another_pattern(folder := made.bare_model(tmp_path / "source", "mistral"))
    text = without_marks("\n".join(corpus()))
    assert encode(text)[1:] != read_tokens(folder).encode(text)
    result = run("gguf_f16", folder)
    assert llama_tokens(result.checkpoint, text, tmp_path) == encode(text)
    assert "llama.cpp follows tekken.json" in " ".join(about_llama(result))


@slow
def test_gemma_4s_channels_show_in_an_answer_and_its_suppressed_tokens_are_named(run, tmp_path):
    true = published.gemma_4(folder := made.bare_model(tmp_path / "source"))
    made.write_json(folder / "generation_config.json", {"suppress_tokens": [7, 10**6]})
    keys = keys_in(run("gguf_f16", folder).checkpoint)
    kinds = [keys["tokenizer.ggml.token_type"][true.token_to_id(text)] for text in ("<|channel>", "<|turn>")]
    assert kinds == [gguf.TokenType.USER_DEFINED, gguf.TokenType.CONTROL]
    assert keys["tokenizer.ggml.suppress_tokens"] == [7]


@slow
def test_words_that_only_the_source_takes_whole_are_reported(run, tmp_path):
    tokenizer = made.trained("qwen2")
    model = json.loads(tokenizer.to_str())["model"]
    whole = models.BPE(model["vocab"] | {"zqzq": 504}, [*map(tuple, model["merges"])], ignore_merges=True)
    tokenizer.model = whole
    made.save(folder := made.bare_model(tmp_path / "source"), Tokenizer.from_str(tokenizer.to_str()))
    result = run("gguf_f16", folder)
    assert llama_tokens(result.checkpoint, "zqzq", tmp_path) != tokenizer.encode("zqzq").ids == [504]
    assert "words: 'zqzq'" in " ".join(about_llama(result))


def test_a_chat_format_that_is_only_code_is_reported(plan, tmp_path):
    made.save(folder := made.bare_model(tmp_path / "source"), made.trained("deepseek-v3"))
    (folder / "encoding").mkdir()
    (folder / "encoding/encoding_dsv32.py").touch()
    assert "--chat-template-file" in " ".join(plan("gguf_f16", folder).warnings)


@slow
def test_verify_fails_a_name_for_which_llama_cpp_needs_phi_3s_tokens(run, tmp_path):
    published.phi_4(folder := made.bare_model(tmp_path / "source"))
    content = (run("gguf_f16", folder).checkpoint / "model.gguf").read_bytes()
    (file := tmp_path / "renamed.gguf").write_bytes(re.sub(rb"llama (?=\d)", b"phi-3 ", content, count=1))
    with pytest.raises(programs.StoppedError):
        programs.call("tokenize", "-m", file, "-p", "a")
    assert "makes it a Phi-3" in " ".join(quantize.verify(file).errors)


@slow
@pytest.mark.skipif(not REAL.exists(), reason="needs llama.cpp's vocabularies, which `make test-llama` fetches")
@pytest.mark.parametrize("name", ["gemma-4", "qwen35", "phi-3"])
def test_a_real_vocabulary_gives_the_tokens_that_its_publishers_tokenizer_gave(run, tmp_path, name):
    """The vocabulary goes from llama.cpp's file to a tokenizer.json, and from there into a file of ours."""
    file = f"ggml-vocab-{name}.gguf"
    texts = (REAL / f"{file}.inp").read_bytes().decode().removesuffix(BETWEEN).split(BETWEEN)
    expected = [[*map(int, line.split())] for line in (REAL / f"{file}.out").read_text().splitlines()]
    keys = read_gguf(locate(str(REAL), depth=1), file).metadata
    source = stored_tokens(keys)
    assert [source.encode(text) for text in texts] == expected

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = tiny.build("llama", vocab_size=len(keys["tokenizer.ggml.tokens"]), tie_word_embeddings=True, **sizes)
    model.save_pretrained(folder := tmp_path / "source")
    source.tokenizer.save_pretrained(folder)
    checkpoint, mark = run("gguf_f16", folder, "eval=none").checkpoint, source.tokenizer.eos_token
    assert keys_in(checkpoint)["tokenizer.ggml.model"] == keys["tokenizer.ggml.model"]
    joined = [index for ids in expected for index in (*ids, source.tokenizer.eos_token_id)]
    assert programs.tokens(checkpoint, mark.join([*texts, ""]), tmp_path) == [*source.frame[0], *joined]
