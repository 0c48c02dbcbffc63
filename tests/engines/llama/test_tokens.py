"""llama.cpp's tokens, stop tokens and chat prompts, against the source's. It must agree, or the run must say so."""

import gguf
import pytest
import transformers
from tokenizers import AddedToken, normalizers, processors

from quantize.formats.gguf.splitting import SPLITTERS
from quantize.formats.gguf.stored_vocabulary import KNOWN_TEXTS
from quantize.formats.tokenizers import served_tokens
from quantize.source.files import locate
from quantize.tokens import read_tokens
from tests import tiny
from tests.engines.llama import programs
from tests.formats.gguf_models import corpus
from tests.tokens import vocabularies as made
from tests.tokens.vocabularies import CHATML, HI, TEXT, trained, write_json

MARKS = ["<|im_start|>", "<|im_end|>"]
CHAT = "<|im_start|>user\nthe end<|im_end|>\n<|im_start|> the end"
slow = pytest.mark.slow


def about_llama(made_run):
    return [
        warning for warning in made_run.manifest["warnings"] if "llama.cpp" in warning and "fallback" not in warning
    ]


def llama_tokens(checkpoint, text, folder):
    """Return llama.cpp's tokens for `text`, after checking that `generate` gets the same from the file."""
    ids = programs.tokens(checkpoint, text, folder)
    assert served_tokens(locate(str(checkpoint))).tokenizer(text)["input_ids"] == ids
    return ids


def padded(folder):
    tokenizer = trained("qwen2")
    tokenizer.enable_padding(pad_id=2, pad_token="</s>", length=64)
    tokenizer.enable_truncation(64)
    made.save(folder, tokenizer)
    return trained("qwen2").encode(TEXT).ids


def misnamed(folder):
    made.save(folder, trained(), tokenizer_class="LlamaTokenizerFast")
    return trained().encode(TEXT).ids


def with_no_merges(folder):
    tiny.save_tokenizer(folder)
    return transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)


def ending(folder):
    tokenizer = trained(special=["<fin>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A <fin>", special_tokens=[("<s>", 1), ("<fin>", 504)]
    )
    write_json(made.save(folder, tokenizer) / "generation_config.json", {"eos_token_id": [2, 504]})
    return tokenizer.encode(TEXT).ids


def like_gemma(folder):
    """Save a tokenizer in which, as in Gemma's, runs of spaces and of line ends are added tokens."""
    made.save_sentencepiece(folder, add_dummy_prefix=False)
    tokenizer = read_tokens(folder).tokenizer.backend_tokenizer
    runs = [token for token in tokenizer.get_vocab() if len(token) > 1 and not token.strip("▁")]
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("\n", "\n\n", *runs)])
    assert runs
    made.save(folder, tokenizer, tokenizer_class="GemmaTokenizer")
    return transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)


AGREEING = {
    "like Gemma's": like_gemma,
    "saved with padding": padded,
    "under the wrong class": misnamed,
    "with no merges": with_no_merges,
    "ending with a second stop token": ending,
    "tokenizer.model alone": lambda folder: made.save_sentencepiece(folder, {}).encode(TEXT, add_bos=True),
    "tokenizer.model with no prefix": lambda folder: made.save_sentencepiece(folder, add_dummy_prefix=False).encode(
        TEXT, add_bos=True
    ),
    "tokenizer.model like Gemma's": lambda folder: made.save_sentencepiece(
        folder, add_dummy_prefix=False, user_defined_symbols="▁▁,▁▁▁,<tag>"
    ).encode(TEXT, add_bos=True),
    "vocab.json alone": lambda folder: made.plain_ids(made.save_merges(folder, "gpt-2", "GPT2Tokenizer")),
}
QUICK = ("saved with padding", "tokenizer.model alone")


@pytest.mark.parametrize("case", [case if case in QUICK else pytest.param(case, marks=slow) for case in AGREEING])
def test_the_tokens_are_the_sources_and_nothing_is_reported(run, tmp_path, case):
    expected = AGREEING[case](folder := made.bare_model(tmp_path / "source"))
    result = run("gguf_f16", folder)
    assert llama_tokens(result.checkpoint, TEXT, tmp_path) == expected
    assert about_llama(result) == []


@slow
def test_sentencepieces_tokens_hold_on_a_long_text_and_on_runs_of_spaces(run, tmp_path):
    original = made.save_sentencepiece(folder := made.bare_model(tmp_path / "source"))
    text = "  " + "\n".join(corpus()) + "x".join(" " * count for count in range(40))
    assert llama_tokens(run("gguf_f16", folder).checkpoint, text, tmp_path) == original.encode(text, add_bos=True)


def normalizing(folder):
    tokenizer = trained("qwen2")
    tokenizer.normalizer = normalizers.NFC()
    made.save(folder, tokenizer)


def framed_twice(folder):
    tokenizer = trained("qwen2", special=["<a>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> <a> $A", special_tokens=[("<s>", 1), ("<a>", 504)])
    made.save(folder, tokenizer)


def not_legacy(folder):
    made.save(folder, trained("default", special=MARKS), tokenizer_class="LlamaTokenizer", legacy=False)


DIFFERING = {
    "not legacy": (not_legacy, CHAT, "adds a space after each added token"),
    "not legacy, at the start": (not_legacy, " the end", "text that begins with a space"),
    "stripping": (
        lambda folder: made.save(folder, trained(special=[AddedToken("<x>", rstrip=True)])),
        "a <x> b",
        "for <x>, or for the space beside",
    ),
    "whole words only": (
        lambda folder: made.save(folder, trained(added=[AddedToken("zq", single_word=True)])),
        "azqa",
        "for zq, or",
    ),
    "normalizing": (normalizing, "e\u0301", "text that the source normalizes"),
    "collapsing spaces": (
        lambda folder: made.save_sentencepiece(folder, remove_extra_whitespaces=True),
        "a   b",
        "runs of spaces",
    ),
    "two tokens first": (framed_twice, "a", "puts <s> before plain text, where transformers puts <s><a>"),
    "BOS in the settings alone": (
        lambda folder: made.save(folder, trained("qwen2"), add_bos_token=True),
        "a",
        "puts <s> before plain text, where transformers puts nothing",
    ),
}


@pytest.mark.parametrize(
    "case", [case if case == "not legacy" else pytest.param(case, marks=slow) for case in DIFFERING]
)
def test_a_difference_that_cannot_be_mended_is_reported(run, tmp_path, case):
    save, text, expected = DIFFERING[case]
    save(folder := made.bare_model(tmp_path / "source"))
    result = run("gguf_f16", folder)
    assert llama_tokens(result.checkpoint, text, tmp_path) != read_tokens(folder).tokenizer(text)["input_ids"]
    assert expected in " ".join(about_llama(result))


@slow
@pytest.mark.parametrize("name", ["source", "my-Phi3-tune"])
def test_a_legacy_tokenizer_agrees_around_added_tokens_whatever_the_models_name(run, tmp_path, name):
    folder = made.bare_model(tmp_path / name)
    made.save(folder, true := trained("default", special=MARKS))
    result = run("gguf_f16", folder)
    assert llama_tokens(result.checkpoint, CHAT, tmp_path) == true.encode(CHAT).ids
    assert about_llama(result) == []


def aliases_here(splitter):
    return splitter.aliases if programs.is_9222() else (*splitter.aliases, *splitter.later_aliases)


@slow
@pytest.mark.parametrize(("name", "alias"), [(name, a) for name in SPLITTERS for a in aliases_here(SPLITTERS[name])])
def test_other_names_of_a_pre_tokenizer_split_as_it_does(run, tmp_path, name, alias):
    made.save(folder := made.bare_model(tmp_path / "source"), true := trained(name))
    checkpoint = run("gguf_f16", folder, f"export.pre_tokenizer={alias}").checkpoint
    assert llama_tokens(checkpoint, text := TEXT + corpus()[0], tmp_path) == true.encode(text).ids


def ask(result, *options, index=2, **more):
    """Ask llama-server, forcing the token `index`: the server fails on the bytes that a random model writes."""
    file = programs.first_file(result.checkpoint)
    return programs.chat("hi", "-m", file, "--verbose", *options, logit_bias=[[index, 100]], **more)


def stops_at(result, index, *options, **more):
    return ask(result, *options, index=index, **more)["choices"][0]["finish_reason"] == "stop"


def with_stops(folder, names):
    made.save(made.bare_model(folder), trained("qwen2", special=[*names, "<|im_start|>", "<go>"]), chat_template=CHATML)
    write_json(folder / "generation_config.json", {"eos_token_id": [2, *range(504, 504 + len(names))]})
    return folder


def test_a_second_stop_token_ends_the_answer(run, tmp_path):
    result = run("gguf_f16", with_stops(tmp_path / "source", ["<fin>"]))
    assert (stops_at(result, 504), stops_at(result, 506), about_llama(result)) == (True, False, [])


@slow
def test_each_stop_token_ends_the_answer_or_is_reported_with_a_remedy(run, tmp_path):
    result = run("gguf_f16", with_stops(tmp_path / "source", ["<|im_end|>", "<a>", "<b>", "<c>"]))
    assert [stops_at(result, index) for index in (2, 504, 505, 506, 507)] == [True, True, True, True, False]
    (warning,) = about_llama(result)
    assert "will not stop at <c> (507)." in warning
    assert stops_at(result, 507, "--special", stop=["<c>"])


@slow
@pytest.mark.parametrize("absent", [{"<|return|>", "<|flush|>", "<|tool_response>"}, set()])
def test_the_tokens_that_llama_cpp_stops_at_by_their_text_are_known(run, tmp_path, monkeypatch, absent):
    tokenizer = trained("qwen2", special=[*sorted(KNOWN_TEXTS - absent), "<fin>"])
    folder = made.save(made.bare_model(tmp_path / "source"), tokenizer, eos_token="<fin>")
    (folder / "generation_config.json").write_text('{"eos_token_id": []}')
    checkpoint = run("gguf_f16", folder).checkpoint
    monkeypatch.setenv("LLAMA_ARG_LOG_VERBOSITY", "5")  # later builds list them only when asked
    log = programs.call("tokenize", "-m", programs.first_file(checkpoint), "-p", "a")
    theirs = {int(line.split("=")[1].split()[0]) for line in log.splitlines() if "EOG token" in line and " = " in line}
    assert set(served_tokens(locate(str(checkpoint))).stop_ids) == theirs


def test_the_prompt_is_that_of_transformers_with_and_without_tools(run, tmp_path):
    folder = made.bare_model(tmp_path / "source")
    made.save(folder, trained("qwen2", special=MARKS), chat_template="old" + CHATML, bos_token=None, pad_token="<pad>")
    (folder / "chat_template.jinja").write_text("new{{ pad_token }}{{ bos_token }}" + CHATML)
    (folder / "additional_chat_templates").mkdir()
    listing = "{% for tool in tools %}[{{ tool.function.name }}]{% endfor %}"
    (folder / "additional_chat_templates/tool_use.jinja").write_text(listing + CHATML)
    result, stock = run("gguf_f16", folder), transformers.AutoTokenizer.from_pretrained(folder)
    tool = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}
    for more in ({}, {"tools": [tool]}):
        expected = stock.apply_chat_template(HI, add_generation_prompt=True, tokenize=False, **more)
        assert ask(result, "--jinja", **more)["__verbose"]["prompt"] == expected
    assert gguf.GGUFReader(programs.first_file(result.checkpoint)).fields["tokenizer.chat_templates"].contents() == [
        "tool_use"
    ]


@slow
def test_a_bos_that_only_llama_cpp_puts_before_a_chat_is_reported(run, tmp_path):
    result = run(
        "gguf_f16", made.save(made.bare_model(tmp_path / "source"), trained(special=MARKS), chat_template=CHATML)
    )
    assert ask(result, "--jinja")["__verbose"]["prompt"].startswith("<s><|im_start|>")
    assert about_llama(result) == ["llama.cpp begins each chat with the token <s>, which the chat template leaves out."]


@slow
def test_the_remedy_for_spaces_after_added_tokens_gives_chats_their_tokens(run, tmp_path):
    folder = made.save(
        made.bare_model(tmp_path / "source"),
        trained("default", special=MARKS),
        tokenizer_class="LlamaTokenizer",
        chat_template="{{ bos_token }}" + CHATML,
    )
    result, stock = run("gguf_f16", folder), transformers.AutoTokenizer.from_pretrained(folder)
    remedy = " ".join(about_llama(result)).partition("With ")[2].split()[:2]
    expected = stock.apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
    assert ask(result)["usage"]["prompt_tokens"] > ask(result, *remedy)["usage"]["prompt_tokens"] == len(expected)


def test_a_pad_token_beyond_the_table_is_left_out_with_a_note(run, tmp_path):
    folder = made.bare_model(tmp_path / "source", rows=504)
    result = run("gguf_f16", made.save(folder, trained(special=["<late>"]), pad_token="<late>"))
    assert llama_tokens(result.checkpoint, text := f"{TEXT}<late>", tmp_path) == trained().encode(text).ids
    assert about_llama(result) == ["The embedding table has no row for <late>, so to llama.cpp that is plain text."]
