"""Which tokenizer a folder has, for calibration and for whoever loads the checkpoint."""

import json
import shutil

import pytest
import transformers
from safetensors.torch import load_file
from tokenizers import Regex, decoders, normalizers, pre_tokenizers

from quantize.data import Encoder
from quantize.errors import QuantizeError
from quantize.formats.tokenizers import tokenizer_difference
from quantize.source.files import locate
from quantize.tokens import corrected_files, read_tokens, tokenizer_warnings
from tests.formats.gguf_models import corpus
from tests.tokens import vocabularies as made
from tests.tokens.vocabularies import TEXT, plain_ids, trained, write_json


def stock(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def served(folder):
    """The tokenizer that transformers makes of the files that a checkpoint would get."""
    for name, content in corrected_files(locate(str(folder))).items():
        (folder / name).write_bytes(content)
    return stock(folder)


@pytest.mark.parametrize(
    ("splitter", "wrong_class"),
    [
        ("llama-bpe", "LlamaTokenizerFast"),
        ("gpt-2", "Qwen2Tokenizer"),
        ("smollm", "GPT2Tokenizer"),
        ("default", "GPT2TokenizerFast"),
        ("default, no prefix", "LlamaTokenizer"),
    ],
)
def test_the_tokens_are_those_of_tokenizer_json_whatever_class_is_named(tmp_path, splitter, wrong_class):
    folder = made.save(made.config_alone(tmp_path), true := trained(splitter), tokenizer_class=wrong_class)
    assert stock(folder).encode(TEXT, add_special_tokens=False) != plain_ids(true)
    assert Encoder(folder).encode(TEXT) == plain_ids(true)
    assert tokenizer_warnings(locate(str(folder))) == []
    assert served(folder).encode(TEXT) == true.encode(TEXT).ids


def test_a_run_calibrates_on_the_true_tokens_and_its_checkpoint_gives_them(tmp_path, run):
    folder = made.save(made.bare_model(tmp_path / "m"), true := trained(), tokenizer_class="LlamaTokenizerFast")
    (data := tmp_path / "a.txt").write_text("one two three " * 200)
    checkpoint = run("fp8", folder, f"data={data}").checkpoint
    (batch, *_) = load_file(checkpoint.parent / "calibration_tokens.safetensors").values()
    assert "one two three one" in true.decode(batch[0].tolist())
    assert stock(checkpoint).encode(TEXT) == true.encode(TEXT).ids


def test_files_that_transformers_reads_rightly_are_left_alone(tmp_path):
    folder = made.save(made.config_alone(tmp_path), trained("default"), tokenizer_class="LlamaTokenizer", legacy=False)
    assert corrected_files(locate(str(folder))) == {}
    assert read_tokens(folder).encode("<s>the end") == stock(folder).encode("<s>the end", add_special_tokens=False)


def test_a_class_that_the_model_type_imposes_is_reported_with_a_remedy_that_works(tmp_path):
    folder = made.save(made.config_alone(tmp_path, "qwen2"), true := trained("gpt-2"))
    assert read_tokens(folder).encode(TEXT) == plain_ids(true) != served(folder).encode(TEXT)
    (warning,) = tokenizer_warnings(locate(str(folder)))
    assert "without config.json" in warning
    (folder / "config.json").unlink()
    assert stock(folder).encode(TEXT) == plain_ids(true)


def test_a_tokenizer_that_loses_spaces_is_refused(tmp_path):
    """Loading and saving under the wrong class leaves such a file."""
    folder = made.save(made.config_alone(tmp_path), trained(), tokenizer_class="LlamaTokenizerFast")
    stock(folder).save_pretrained(folder)
    with pytest.raises(QuantizeError, match="comes back from it as 'thecat"):
        Encoder(folder)
    assert "does not give back the text" in tokenizer_warnings(locate(str(folder)))[0]


def test_a_pattern_that_backtracks_without_end_is_refused(tmp_path):
    tokenizer = trained()
    tokenizer.normalizer = normalizers.Replace(Regex(r"(.*.*)*\d\d\d\d\d\d\d\d\d"), "")
    with pytest.raises(QuantizeError, match="tokenizer"):
        Encoder(made.save(tmp_path, tokenizer))


def test_padding_truncation_and_dropout_that_were_saved_are_off(tmp_path):
    tokenizer = trained()
    tokenizer.enable_padding(pad_id=2, pad_token="</s>", length=16, direction="left")
    tokenizer.enable_truncation(16)
    tokenizer.model.dropout = 0.5
    tokens = read_tokens(made.save(tmp_path, tokenizer))
    assert (tokens.encode(TEXT), tokens.frame) == (plain_ids(trained()), ((1,), ()))


@pytest.mark.parametrize(
    ("settings", "options", "model_type"),
    [
        (None, {}, "llama"),
        ({}, {}, "llama"),
        ({"legacy": False}, {}, "mistral"),
        ({}, {"add_dummy_prefix": False}, "llama"),
        ({}, {"user_defined_symbols": "<tag>,▁end"}, "llama"),
        ({}, {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True}, "llama"),
        ({}, {"model_type": "unigram"}, "llama"),
    ],
)
def test_tokenizer_model_alone_gives_sentencepieces_own_tokens(tmp_path, settings, options, model_type):
    original = made.save_sentencepiece(made.config_alone(tmp_path, model_type), settings, **options)
    texts = [TEXT, "a<tag>b <tag> the end", "x" + " " * 37 + "y", *(text[:3000].strip() for text in corpus())]
    tokens, as_served = read_tokens(tmp_path), served(tmp_path)
    assert [tokens.encode(text) for text in texts] == original.encode(texts)
    assert as_served(texts)["input_ids"] == original.encode(texts, add_bos=True)
    assert (as_served.bos_token_id, as_served.eos_token_id) == (1, 2)


def test_the_settings_beside_a_tokenizer_model_add_and_rename_tokens(tmp_path):
    listed = {"3": {"content": "<|im_start|>", "special": True}, "900": {"content": "<|im_end|>", "special": True}}
    settings = {"added_tokens_decoder": listed, "eos_token": "<|im_end|>", "add_bos_token": False}
    made.save_sentencepiece(made.config_alone(tmp_path), settings | {"add_eos_token": True}, control_symbols="<spare>")
    tokens = read_tokens(tmp_path)
    assert (tokens.encode("<|im_start|><|im_end|>"), tokens.frame) == ([3, 900], ((), (900,)))


@pytest.mark.parametrize(
    ("splitter", "tokenizer_class", "model_type"),
    [
        ("gpt-2", "GPT2Tokenizer", "llama"),
        ("gpt-2", "LlamaTokenizer", "llama"),
        ("qwen2", "Qwen2Tokenizer", "qwen2"),
        ("qwen2", "Qwen2Tokenizer", "granite"),
    ],
)
def test_vocab_json_and_merges_txt_alone_give_their_tokens(tmp_path, splitter, tokenizer_class, model_type):
    true = made.save_merges(made.config_alone(tmp_path, model_type), splitter, tokenizer_class)
    assert read_tokens(tmp_path).encode(TEXT) == plain_ids(true) == served(tmp_path).encode(TEXT)


def test_an_added_token_keeps_its_id_after_a_gap(tmp_path):
    folder = made.save(made.config_alone(tmp_path), trained(), added_tokens_decoder={"510": {"content": "<muse>"}})
    assert read_tokens(folder).encode("<muse>") == [510] == served(folder).encode("<muse>", add_special_tokens=False)


@pytest.mark.parametrize(
    ("config", "generation", "expected"),
    [
        ({"eos_token_id": 5}, {"eos_token_id": [7, 2, 9]}, (2, 7, 9)),
        ({"eos_token_id": [5, 6]}, {}, (2, 5, 6)),
        ({"text_config": {"eos_token_id": 5}}, {"eos_token_id": None}, (2, 5)),
    ],
)
def test_the_stop_tokens_are_the_tokenizers_and_those_of_generation(tmp_path, config, generation, expected):
    write_json(tmp_path / "config.json", config)
    write_json(tmp_path / "generation_config.json", generation)
    assert read_tokens(made.save(tmp_path, trained())).stop_ids == expected


def swapped(folder):
    content = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["Q"], vocabulary["Z"] = vocabulary["Z"], vocabulary["Q"]
    write_json(folder / "tokenizer.json", content)


def split_otherwise(folder):
    tokenizer = trained()
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    made.save(folder, tokenizer)


@pytest.fixture(scope="module")
def source_and_gguf(tmp_path_factory, run):
    source = made.save(made.bare_model(tmp_path_factory.mktemp("source")), trained())
    shutil.copy(run("gguf_f16", source).checkpoint / "model.gguf", lone := tmp_path_factory.mktemp("lone"))
    return source, lone


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda folder: None, None),
        (lambda folder: made.save(folder, trained(special=["<extra>"]), tokenizer_class="LlamaTokenizer"), None),
        (lambda folder: (folder / "tokenizer.json").unlink(), None),
        (swapped, "token 51 is 'Q' in one and 'Z' in the other"),
        (split_otherwise, "they split the same text into other tokens"),
    ],
)
def test_two_checkpoints_are_told_apart_by_their_tokens(source_and_gguf, tmp_path, change, expected):
    change(other := shutil.copytree(source_and_gguf[0], tmp_path / "other"))
    for first in source_and_gguf:
        assert tokenizer_difference(locate(str(first)), locate(str(other))) == expected
